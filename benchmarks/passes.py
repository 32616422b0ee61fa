"""Table cells that hold two times beside their floors: forward, and forward plus backward."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from graph_timing import REPLAYS, as_step, floor_step, microseconds

Function = Callable[..., Any]
Cell = list[tuple[float, float]]  # a time and its floor: forward, then forward plus backward


def new_parameters(count: int, *shape: int) -> list[Tensor]:
    options: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    return [torch.randn(shape, **options) for _ in range(count)]


def copy_step(x: Tensor, _: Tensor) -> object:
    return x.detach().neg()


def measure_floors(inputs: list[tuple[Tensor, Tensor]]) -> list[float]:
    """The better of two, since a floor that is too high would flatter every contender."""
    rounds = [[microseconds(step, inputs) for step in (copy_step, floor_step)] for _ in range(2)]
    return [min(times) for times in zip(*rounds, strict=True)]


def measure_row(
    functions: dict[str, Function],
    parameters: list[Tensor],
    inputs: list[tuple[Tensor, Tensor]],
    *,
    floors: list[float],
    replays: int = REPLAYS,
) -> dict[str, Cell]:
    """Each function takes an input and the parameters."""
    row = {}
    for name, function in functions.items():
        steps = (as_step(function, parameters, backward) for backward in (False, True))
        times = (microseconds(step, inputs, replays=replays) for step in steps)
        row[name] = list(zip(times, floors, strict=True))
    return row


def as_text(cell: Cell) -> str:
    return " / ".join(f"{time:.1f} ({time / floor:.2f})" for time, floor in cell)


def floors_of(row: dict[str, Cell]) -> str:
    return " / ".join(f"{floor:.1f}" for _, floor in row["syncnorm"])


def geometric_means(rows: list[dict[str, Cell]]) -> Iterator[str]:
    """A column with an empty cell has none, since one over fewer rows would look the same."""
    for name in rows[0]:
        if not all(row[name] for row in rows):
            yield ""
            continue
        passes = zip(*(row[name] for row in rows), strict=True)
        means = (statistics.geometric_mean(time / floor for time, floor in each) for each in passes)
        yield "**" + " / ".join(f"{mean:.3f}" for mean in means) + "**"
