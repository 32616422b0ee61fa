"""`check`: does synchronised training work on this cluster, and how fast is it?"""

import socket

import torch
import torch.distributed as dist

from .. import _native
from .._build import __version__, fatbin
from .._cluster import collect, devices
from .._cluster.groups import init_distributed, new_sync_group
from .._cluster.launchers import find_launch
from .._exchange.groups import Exchange
from .._exchange.peers import PeersUnavailableError, connect_peers
from . import agreement, speed

_ROUTES: tuple[Exchange, ...] = ("peer", "collective")
_AGREEMENT = (
    f"{agreement.STEPS} training steps on uneven batches, against one process in float64 "
    f"(largest relative error; limit {agreement.TOLERANCE:.0e})"
)


class CheckError(RuntimeError):
    """The check failed, or could not start."""


def run(wanted_device: str | None, backend: str | None, timeout: float) -> None:
    launcher = find_launch().launcher
    try:
        device = init_distributed(backend=backend, device=wanted_device, timeout=timeout)
    except ValueError as error:
        raise CheckError(str(error)) from error
    try:
        _check(launcher, device)
    except CheckError:
        _leave_together(device)
        raise
    _leave_together(device)


def _check(launcher: str, device: torch.device) -> None:
    own = (socket.gethostname(), devices.identity(device), _lacks_kernels(device))
    answers = [tuple(each) for each in collect.from_every_rank(own, device)]
    if hosts := sorted({host for host, _, lacks in answers if lacks}):
        raise CheckError(
            f"the CUDA kernels are not built for the GPUs of {', '.join(hosts)}: "
            f"`python -m syncnorm info` there says how to build them"
        )
    machines = len({host for host, _, _ in answers})
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    _say(
        f"syncnorm {__version__}, torch {torch.__version__}: {len(answers)} rank(s) on {machines} "
        f"machine(s), started by {launcher}, on {hardware} over {dist.get_backend()}"
    )
    assert dist.group.WORLD is not None
    _say(f"\n{_AGREEMENT}")
    _check_agreement(device, dist.group.WORLD, "collective")
    node = new_sync_group("node")
    _report_latency(device, node)
    _report_speed(device)
    if device.type == "cuda":
        _check_peers(device, node)
    if device.type == "cpu":
        _say(
            "On the CPU syncnorm runs plain torch operations; nn.SyncBatchNorm doesn't run at all."
        )
    elif len(set(answers)) < len(answers):
        _say("Ranks share a GPU and take turns on it, so these times say nothing about speed.")
    _say("\nThe check passed.")


def _lacks_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    library, gpu = _native.find_kernels(), torch.cuda.get_device_capability(device)
    return library is None or bool(fatbin.unserved(library, [gpu]))


def _check_agreement(device: torch.device, group: dist.ProcessGroup, exchange: Exchange) -> None:
    errors = agreement.largest_errors(device, group, exchange)
    wrong = [kind for kind, error in errors.items() if error > agreement.TOLERANCE]
    for kind, error in errors.items():
        _say(f"  {kind:<21}{error:8.1e}  {'WRONG' if kind in wrong else 'ok'}")
    if wrong:
        raise CheckError(
            f"the check FAILED: the {', '.join(wrong)} differ from the single-process answer"
        )


def _check_peers(device: torch.device, node: dist.ProcessGroup) -> None:
    """GPUs that can't be mapped fail no check, since the route is a choice."""
    _say('\nexchange="peer", within each machine')
    try:
        connect_peers(node.group_name, torch.empty(0, device=device), has_kernels=True)
        refusal = None
    except PeersUnavailableError as error:
        refusal = str(error)
    if refusals := [each for each in collect.from_every_rank(refusal, device) if each]:
        _say(f"  not available: {refusals[0]}")
        return
    _check_agreement(device, node, "peer")
    _say(f"  {'one exchange':<21}{_microseconds(speed.peer_exchange_seconds(device, node))}")
    peer, collective = (speed.batch_norm_seconds(device, node, each) for each in _ROUTES)
    _say(f"  {'SyncBatchNorm':<21}{_microseconds(peer)}; by all-reduce{_microseconds(collective)}")


def _report_latency(device: torch.device, node: dist.ProcessGroup) -> None:
    _say(f"\nExchange latency (one all-reduce for {speed.CHANNELS} channels)")
    alone = "  (one rank: nothing travels)" if dist.get_world_size() == 1 else ""
    _say(f"  {'all ranks':<15}{_microseconds(speed.exchange_seconds(device))}{alone}")
    if node is not dist.group.WORLD:
        _say(f"  {'within a node':<15}{_microseconds(speed.exchange_seconds(device, node))}")


def _report_speed(device: torch.device) -> None:
    dtype = str(speed.dtype_for(device)).removeprefix("torch.")
    _say(f"\nForward and backward in {dtype}, wall clock on the slowest rank")
    _say(f"  {'layer':<15}{'input a rank':<14}{'syncnorm':>12}{'torch':>12}  speed-up  over")
    for layer, shape, ours, theirs, torch_layer in speed.comparisons(device):
        _say(
            f"  {layer:<15}{'x'.join(map(str, shape)):<14}{_microseconds(ours)}"
            f"{_microseconds(theirs)}{theirs / ours:9.2f}x  {torch_layer}"
        )


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:9.0f} us"


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _leave_together(device: torch.device) -> None:
    """A launcher stops every rank once one fails, so let rank 0 finish its report first."""
    arrived = torch.ones(1, device=device)
    dist.all_reduce(arrived)
    arrived.item()
    dist.destroy_process_group()
