"""Setting up `exchange="peer"`: each rank's receive buffer, mapped into all the others.

The operators call this at a group's first exchange. After each step the ranks tell each other how
it went, so that all of them go on or all refuse.
"""

import ctypes
import os
import socket
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._common import torch_compat
from .store import gather, listed, seconds_from

MOST_RANKS = 16  # kMaxPeers in csrc/kernels/batch_norm/comm/workspace.h
TIMEOUT_VARIABLE = "SYNCNORM_PEER_TIMEOUT"
SHARING_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
TEST_SECONDS = 10.0  # the ranks start the test together, but may have to take turns on one GPU


class PeersUnavailableError(RuntimeError):
    """Raised on every rank of the group alike."""


class Connection(NamedTuple):
    addresses: list[int]  # of the receive buffers, in the group's order; none for a lone rank
    seconds: float
    global_ranks: list[int]


connections: weakref.WeakKeyDictionary[dist.ProcessGroup, Connection] = weakref.WeakKeyDictionary()
_mapped: list[Any] = []  # never freed: a CUDA graph or another rank may hold their addresses


def connect_peers(group_name: str, like: Tensor, has_kernels: bool) -> Connection:
    group = torch_compat.group_named(group_name)
    if group not in connections:
        seconds = seconds_from(TIMEOUT_VARIABLE) or torch_compat.timeout_seconds(group)
        if like.is_cuda and group.size() > 1 and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "syncnorm: exchange='peer' sets itself up at a group's first training call, which "
                "can't be captured. Run one step before capturing a CUDA graph."
            )
        addresses = _Setup(group, like.device, seconds).run(has_kernels)
        connections[group] = Connection(addresses, seconds, dist.get_process_group_ranks(group))
    return connections[group]


class _Setup:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, seconds: float) -> None:
        self.group, self.device = group, device
        # A shorter limit than the group's is meant for the kernels.
        self.seconds = max(seconds, torch_compat.timeout_seconds(group))

    def run(self, has_kernels: bool) -> list[int]:
        self._check_places(has_kernels)
        if self.group.size() == 1:
            return []

        length = torch.ops.syncnorm.batch_norm_receive_buffer_bytes(self.group.size())
        buffer = self._together(
            lambda: _zeroed(torch_compat.empty_symmetric_bytes(length, self.device))
        )
        handle, addresses = self._together(lambda: torch_compat.map_symmetric(buffer, self.group))
        _mapped.append((buffer, handle))
        self._together(lambda: self._send_test_packets(buffer, addresses), "a test exchange failed")
        self._together(lambda: _zeroed(buffer))  # or the test's packets would pass for a layer's
        return list(addresses)

    def _send_test_packets(self, buffer: Tensor, addresses: list[int]) -> None:
        test = torch.ops.syncnorm.batch_norm_test_peers
        missing = test(buffer, addresses, self.group.rank(), TEST_SECONDS)
        if missing is not None:
            raise RuntimeError(
                f"rank {dist.get_process_group_ranks(self.group)[missing]}'s packets did not "
                f"arrive within {TEST_SECONDS:g} s, although the driver allows peer access"
            )

    def _check_places(self, has_kernels: bool) -> None:
        problem, gpu = None, None
        if self.group.size() > MOST_RANKS:
            problem = f"the group has more than {MOST_RANKS} ranks"
        elif self.group.size() > 1 and (setting := setting_against_p2p()):
            problem = f"{setting} forbids peer access"
        elif self.device.type != "cuda":
            problem = "the input is not on a GPU"
        elif not has_kernels:
            problem = "syncnorm's CUDA kernels are not built"
        else:
            gpu = _uuid(self.device.index)
        places = self._agree(problem, (_machine(), gpu, len(_mapped)))
        self._agree(placement_problem(places) or self._access_problem(places))

    def _access_problem(self, places: dict[int, Any]) -> str | None:
        visible = {_uuid(index): index for index in range(torch.cuda.device_count())}
        for rank, (_, gpu, _) in places.items():
            if gpu not in visible:
                return f"the GPU of rank {rank} is hidden, as by CUDA_VISIBLE_DEVICES"
            own, other = self.device.index, visible[gpu]
            if other != own and not torch.cuda.can_device_access_peer(own, other):
                return f"the GPU can't access the memory of rank {rank}'s"
        return None

    def _together(
        self, step: Callable[[], Any], preface: str = "torch's symmetric memory says"
    ) -> Any:
        def on_device() -> Any:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
                torch.cuda.current_stream().synchronize()  # gives the driver's calls a context
            return step()

        try:
            # While Inductor warms up a CUDA graph, this thread allocates from the graph's pool.
            # Nothing there may outlive the call, as the mapping's tables of pointers do.
            with ThreadPoolExecutor(1) as other_thread:
                result, problem = other_thread.submit(on_device).result(), None
        except RuntimeError as error:
            result, problem = None, f"{preface}: {error}".splitlines()[0]
        self._agree(problem)
        return result

    def _agree(self, problem: str | None, value: Any = None) -> dict[int, Any]:
        """Every rank's value, by global rank, unless any has a problem."""
        answers = gather(self.group, "peers", (problem, value), self.seconds)
        ranks_with: dict[str, list[int]] = {}
        for rank, answer in answers.items():
            if reason := answer[0] if answer else f"no first call within {self.seconds:g} s":
                ranks_with.setdefault(reason, []).append(rank)
        if ranks_with:
            reasons = "; ".join(f"on {listed(ranks)}, {why}" for why, ranks in ranks_with.items())
            raise PeersUnavailableError(
                f"syncnorm: exchange='peer' can't map this group's GPUs: {reasons}. "
                f"Use exchange='auto', which works anywhere."
            )
        return {rank: answer[1] for rank, answer in answers.items()}


def placement_problem(places: dict[int, Any]) -> str | None:
    """`places` has each rank's machine, its GPU, and how many groups it has set up."""
    machines, gpus, histories = (set(column) for column in zip(*places.values(), strict=True))
    if len(machines) > 1:
        return f"the group spans {len(machines)} machines, unlike new_sync_group('node')"
    if len(gpus) < len(places) and os.environ.get(SHARING_VARIABLE) != "1":
        return f"ranks share a GPU, which torch allows only with {SHARING_VARIABLE}=1"
    # Older versions number a process's rendezvous across its groups, and these would never meet.
    if len(histories) > 1 and torch.__version__ < "2.16":
        return "before torch 2.16, its ranks must have set up equally many other groups"
    return None


def setting_against_p2p() -> str | None:
    """Read as NCCL does, from C's environment, to which NCCL adds its configuration files."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    disable, level = (libc.getenv(name) or b"" for name in (b"NCCL_P2P_DISABLE", b"NCCL_P2P_LEVEL"))
    if libc.strtol(disable, None, 0) == 1:
        return f"NCCL_P2P_DISABLE={os.fsdecode(disable)}"
    if level == b"LOC" or (level[:1].isdigit() and libc.strtol(level, None, 0) == 0):
        return f"NCCL_P2P_LEVEL={os.fsdecode(level)}"
    return None


def _zeroed(buffer: Tensor) -> Tensor:
    buffer.zero_()
    torch.cuda.current_stream(buffer.device).synchronize()
    return buffer


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
