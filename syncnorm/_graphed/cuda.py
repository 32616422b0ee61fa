"""All that `graphed` asks of CUDA."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

import torch

from .._common import torch_compat

_Result = TypeVar("_Result")


class Graphs:
    """CUDA graphs that share a memory pool, and so must be replayed in the order of capture."""

    DEVICE_TYPE = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.generator: torch.Generator = torch.cuda.default_generators[device.index]

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """For warm-up and capture alike, since libraries set up their workspaces by stream."""
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    def capture(self, work: Callable[[], _Result], *, checks_waits: bool) -> _Result:
        """On the side stream. Nothing runs on the GPU until `replay`.

        With `checks_waits`, torch refuses `.item()` and its like before CUDA does, so the capture
        ends cleanly. But it then refuses every synchronisation, on any stream and in any thread.
        """
        gc.collect()  # freeing an old graph during a capture would fail the capture
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)  # a failed one may hold collectives too, until it is released
        try:
            # Other threads may call CUDA meanwhile, as NCCL's watchdog and data loaders do.
            capturing = torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with capturing, _raising_on_synchronisation() if checks_waits else nullcontext():
                result = work()
        except BaseException:
            self._recover()
            raise
        return result

    def replay(self, index: int) -> None:
        self._graphs[index].replay()

    def release(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()

    def _recover(self) -> None:
        """If CUDA ends a capture, torch 2.11 leaves its allocator and its generator capturing."""
        with suppress(RuntimeError):
            torch_compat.stop_allocating_to(self._pool, self._device)
        with suppress(RuntimeError):  # the first error says more
            graph = torch.cuda.CUDAGraph()  # one that succeeds resets the generator
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self._device)


@contextmanager
def _raising_on_synchronisation() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
