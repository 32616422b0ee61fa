"""Wall-clock time and peak memory of an eager ResNet-50 step: bfloat16 autocast, channels_last.

A step is the forward pass, the loss and the backward pass. The contenders take turns, round after
round, so that a drift of the host's speed falls on all alike.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import nn

import syncnorm
from harness import nccl_group_of_one, print_header, print_row, shapes
from step_timing import ROUNDS, SharedMemory, TrainingStep, wall_milliseconds
from syncnorm._cli.speed import TorchSyncBatchNorm


class Contender(NamedTuple):
    norm: Callable[[int], nn.Module] = nn.BatchNorm2d
    conversion: dict[str, Any] | None = None  # the options of syncnorm.convert


def converted(**options: Any) -> Contender:
    return Contender(conversion=options)


OURS = {
    "syncnorm collective": converted(exchange="collective"),
    "fused collective": converted(exchange="collective", fuse=True),
    "fused peer": converted(exchange="peer", fuse=True),
}
WITH_RELU = OURS | {
    "nn.SyncBatchNorm": Contender(TorchSyncBatchNorm),
    "nn.BatchNorm2d": Contender(),
    "no norm": Contender(nn.Identity),
}
WITH_LEAKY_RELU = {
    "nn.BatchNorm2d": Contender(),
    "memory_efficient collective": converted(
        exchange="collective", fuse=True, memory_efficient=True
    ),
    "memory_efficient peer": converted(exchange="peer", fuse=True, memory_efficient=True),
}


@dataclasses.dataclass(frozen=True)
class Result:
    milliseconds: float
    peak_mebibytes: float

    def __str__(self) -> str:
        return f"{self.milliseconds:.1f} ms, {self.peak_mebibytes:,.1f} MiB"


def new_model(contender: Contender, leaky: bool) -> nn.Module:
    with torch.device("cuda"):
        model: nn.Module = torchvision.models.resnet50(norm_layer=contender.norm).to(
            memory_format=torch.channels_last
        )
    if leaky:
        for block in [module for module in model.modules() if hasattr(module, "relu")]:
            block.relu = nn.LeakyReLU(0.01, inplace=True)
    if contender.conversion is not None:
        syncnorm.convert(model, **contender.conversion)
    return model


class Field:
    """The contenders' models, which stay on the device together from one input to the next."""

    def __init__(self, contenders: dict[str, Contender], leaky: bool = False) -> None:
        self.memory = SharedMemory()
        self.models = {
            name: self.memory.add(name, functools.partial(new_model, contender, leaky))
            for name, contender in contenders.items()
        }

    def measure(self, shape: tuple[int, ...]) -> dict[str, Result]:
        images = torch.randn(shape, device="cuda").contiguous(memory_format=torch.channels_last)
        labels = torch.randint(1000, shape[:1], device="cuda")
        loss = functools.partial(nn.functional.cross_entropy, target=labels)
        steps = {name: TrainingStep(model, (images,), loss) for name, model in self.models.items()}
        return {
            name: Result(milliseconds, self.memory.peak_mebibytes(name, steps[name]))
            for name, milliseconds in wall_milliseconds(steps, ROUNDS).items()
        }


def measure_with_relu() -> None:
    field = Field(WITH_RELU)
    print_header("input", *WITH_RELU, "speed-ups over nn.SyncBatchNorm", table="relu")
    for shape in shapes("resnet50"):
        results = field.measure(shape)
        theirs = results["nn.SyncBatchNorm"].milliseconds
        speed_ups = " / ".join(f"{theirs / results[name].milliseconds:.2f}" for name in OURS)
        print_row(shape, *results.values(), speed_ups)


def measure_with_leaky_relu() -> None:
    shape = max(shapes("resnet50"), key=math.prod)
    print_header("input", *WITH_LEAKY_RELU, table="leaky_relu")
    print_row(shape, *Field(WITH_LEAKY_RELU, leaky=True).measure(shape).values())


def main() -> None:
    with nccl_group_of_one("torchvision"):
        measure_with_relu()
        measure_with_leaky_relu()


if __name__ == "__main__":
    main()
