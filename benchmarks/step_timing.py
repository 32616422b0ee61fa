"""A model's training step, and its wall time, busy time and peak memory."""

import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

ROUNDS = 5
STEPS_IN_ROUND = 5
PROFILED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """Forward and the loss under bfloat16 autocast, backward, and the optimiser if there is one."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    loss: Callable[[Any], Tensor]  # of the model's output
    optimiser: torch.optim.Optimizer | None = None

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device

    def run(self, steps: int) -> None:
        """Returns when the device has finished them."""
        device = self.device
        for _ in range(steps):
            with torch.autocast(device.type, torch.bfloat16):
                loss = self.loss(self.model(*self.inputs))
            loss.backward()
            if self.optimiser:
                self.optimiser.step()
            (self.optimiser or self.model).zero_grad()
        torch.get_device_module(device).synchronize()


def wall_milliseconds(steps: Mapping[str, TrainingStep], rounds: int) -> dict[str, float]:
    """They take turns, round after round, so that a drift of the host's speed falls on all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step.run(1)
            start = time.perf_counter()
            step.run(STEPS_IN_ROUND)
            times[name].append((time.perf_counter() - start) * 1000 / STEPS_IN_ROUND)
    return {name: statistics.median(each) for name, each in times.items()}


def busy_milliseconds(step: TrainingStep) -> float:
    """Call this after all wall times are taken: once started, CUPTI slows every launch."""
    kind = step.device.type.upper()
    step.run(1)
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        step.run(PROFILED_STEPS)
    return busy_microseconds(profiler.events(), getattr(DeviceType, kind)) / 1000 / PROFILED_STEPS


def busy_microseconds(events: Iterable[Any], device_type: DeviceType) -> float:
    """The length of the union of the events' intervals, since kernels overlap."""
    # An annotation, such as an optimiser's, is shown on the GPU too, and spans the gaps there.
    intervals = sorted(
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type == device_type and not event.is_user_annotation
    )
    if not intervals:
        raise RuntimeError(f"the profiler recorded nothing for {device_type}")
    total, reached = 0.0, -math.inf
    for start, end in intervals:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class SharedMemory:
    """The GPU's memory, while several contenders' models stay there together."""

    def __init__(self) -> None:
        self._resting_bytes: dict[str, int] = {}

    def add(self, name: str, new_model: Callable[[], nn.Module]) -> nn.Module:
        before = _live_bytes()
        model = new_model()
        self._resting_bytes[name] = _live_bytes() - before
        return model

    def remove(self, name: str) -> None:
        self._resting_bytes.pop(name, None)

    def peak_mebibytes(self, name: str, step: TrainingStep) -> float:
        """As if this contender were alone. Run the step before, so that cuDNN has chosen."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step.run(1)
        others = sum(self._resting_bytes.values()) - self._resting_bytes[name]
        return (torch.cuda.max_memory_allocated() - others) / 2**20


def _live_bytes() -> int:
    gc.collect()  # a model caught in a reference cycle would be counted
    return torch.cuda.memory_allocated()
