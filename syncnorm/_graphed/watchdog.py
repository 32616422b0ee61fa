"""The group's timeout for the collectives in a graph, which torch's watchdog doesn't see."""

import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from .._common import torch_compat

_POLL_SECONDS = 1.0
# With these values of TORCH_NCCL_ASYNC_ERROR_HANDLING, torch's watchdog leaves the process alive.
_ONLY_REPORTING = ("0", "2")


class Watchdog:
    """After each replay the GPU writes its number to the host's memory, where a thread reads it.

    The thread calls no CUDA, which may block while the GPU is stuck, or fail another's capture.
    """

    def __init__(self, groups: list[dist.ProcessGroup], device: torch.device) -> None:
        self._groups = groups
        self._started = 0
        self._on_device = torch.zeros((), dtype=torch.int64, device=device)
        self._on_host = torch.zeros(
            (), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        self._finished = ctypes.c_int64.from_address(self._on_host.data_ptr())
        self._stuck: tuple[int, float] | None = None  # after which replay, and since when
        threading.Thread(
            target=_watch, args=(weakref.ref(self),), name="syncnorm.graphed", daemon=True
        ).start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a replay's launch."""
        try:
            self._started += 1
            yield
        finally:
            self._on_host.copy_(self._on_device.fill_(self._started), non_blocking=True)

    def poll(self) -> bool:
        """Returns whether to go on."""
        finished, now = self._finished.value, time.monotonic()
        if finished >= self._started:
            self._stuck = None
        elif self._stuck is None or self._stuck[0] != finished:
            self._stuck = finished, now
        elif now - self._stuck[1] > (limit := min(map(torch_compat.timeout_seconds, self._groups))):
            _give_up(
                f"syncnorm.graphed: a replay has waited for the other ranks for more than the "
                f"group's timeout of {limit:g} s. If a rank has died, or couldn't replay this "
                f"call, its own output says why."
            )
            return False
        return True


def _watch(reference: "weakref.ref[Watchdog]") -> None:
    while (watchdog := reference()) is not None and watchdog.poll():
        del watchdog
        time.sleep(_POLL_SECONDS)


def _give_up(message: str) -> None:
    """The program is waiting for the GPU, where no exception can reach it."""
    try:
        print(message, file=sys.stderr, flush=True)
    finally:
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in _ONLY_REPORTING:
            os._exit(1)
