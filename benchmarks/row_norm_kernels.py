"""GPU time of LayerNorm, RMSNorm and their fused forms, as multiples of the memory floor."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_timing import Step, floor_step, microseconds, rotating_inputs
from harness import announce_gpu, print_header, print_row, shapes
from syncnorm import functional as F

EPS = 1e-5
Function = Callable[..., Any]


def contenders(centred: bool, with_compile: bool) -> dict[str, Function]:
    """Each takes the input, the weight and, if centred, the bias."""
    name = "layer_norm" if centred else "rms_norm"

    def over_rows(module: Any) -> Function:
        return lambda x, *affine: getattr(module, name)(x, x.shape[-1:], *affine, EPS)

    functions = {"syncnorm": over_rows(F), "torch": over_rows(torch.nn.functional)}
    if with_compile:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(functions["torch"], dynamic=False)
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        liger = LigerLayerNormFunction if centred else LigerRMSNormFunction
        spare_the_gradient = () if centred else (0.0, "llama", False)
        functions["Liger"] = lambda *operands: liger.apply(*operands, EPS, *spare_the_gradient)
    if importlib.util.find_spec("quack") and not centred:
        from quack.rmsnorm import rmsnorm

        functions["quack"] = lambda x, weight: rmsnorm(x, weight, eps=EPS)
    return functions


def new_parameters(count: int, width: int) -> list[Tensor]:
    options: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    return [torch.randn(width, **options) for _ in range(count)]


def as_step(function: Function, parameters: list[Tensor], backward: bool) -> Step:
    """Forward is that of training: it saves what backward needs."""

    def step(x: Tensor, grad: Tensor) -> object:
        output = function(x, *parameters)
        return output.detach(), backward and torch.autograd.grad(output, [x, *parameters], grad)

    return step


def copy_step(x: Tensor, _: Tensor) -> object:
    return x.detach().neg()


def measure_floors(inputs: list[tuple[Tensor, Tensor]]) -> list[float]:
    """The better of two, since a floor that is too high would flatter every contender."""
    rounds = [[microseconds(step, inputs) for step in (copy_step, floor_step)] for _ in range(2)]
    return [min(times) for times in zip(*rounds, strict=True)]


class Table:
    """Times in µs beside their floors, and at the end each column's geometric mean multiple."""

    def __init__(self, title: str) -> None:
        print(f"{title}\n")
        self.multiples: dict[str, list[list[float]]] = {}

    def add(self, shape: tuple[int, ...], cells: dict[str, list[tuple[float, float]]]) -> None:
        if not self.multiples:
            print_header("shape", *cells)
        for name, pairs in cells.items():
            self.multiples.setdefault(name, []).append([time / floor for time, floor in pairs])
        texts = (" / ".join(f"{t:.1f} ({t / floor:.2f})" for t, floor in c) for c in cells.values())
        print_row(shape, *texts)

    def close(self) -> None:
        def means(rows: list[list[float]]) -> str:
            return " / ".join(
                f"{statistics.geometric_mean(c):.3f}" for c in zip(*rows, strict=True)
            )

        print_row("geometric mean", *(f"**{means(rows)}**" for rows in self.multiples.values()))
        print()


def measure_norm(section: str, centred: bool, with_compile: bool) -> None:
    table = Table(f"{'LayerNorm' if centred else 'RMSNorm'}: forward / forward + backward")
    for shape in shapes(section):
        inputs, parameters = rotating_inputs(shape), new_parameters(1 + centred, shape[-1])
        floors = measure_floors(inputs)
        cells = {"floor": [(floor, floor) for floor in floors]}
        for name, function in contenders(centred, with_compile).items():
            steps = (as_step(function, parameters, backward) for backward in (False, True))
            cells[name] = [(microseconds(s, inputs), f) for s, f in zip(steps, floors, strict=True)]
        table.add(shape, cells)
    table.close()


class Fusion(NamedTuple):
    function: Function  # of the input, a residual and the parameters; returns a pair
    parameters: int
    arrays: tuple[int, ...]  # read or written: by forward, then by forward and backward together


FUSIONS = {
    "add_rms_norm": Fusion(F.add_rms_norm, 1, (4, 8)),
    "add_layer_norm": Fusion(F.add_layer_norm, 2, (4, 8)),
    "dual_layer_norm": Fusion(lambda x, _, *affine: F.dual_layer_norm(x, *affine), 4, (3, 7)),
    "add_rms_norm_": Fusion(F.add_rms_norm_, 1, (4,)),
    "add_layer_norm_": Fusion(F.add_layer_norm_, 2, (4,)),
}


def fused_step(fusion: Fusion, inputs: list[tuple[Tensor, Tensor]], backward: bool) -> Step:
    parameters = new_parameters(fusion.parameters, inputs[0][0].size(-1))
    # A residual and a second gradient for each input, so that no array is read twice.
    extras = {
        x: pair for (x, _), pair in zip(inputs, rotating_inputs(inputs[0][0].shape), strict=True)
    }

    def step(x: Tensor, grad: Tensor) -> object:
        residual, second_grad = extras[x]
        if len(fusion.arrays) == 1:
            with torch.no_grad():
                return fusion.function(x.detach(), residual.detach(), *parameters)
        outputs, leaves = fusion.function(x, residual, *parameters), [x, residual, *parameters]
        grads = backward and torch.autograd.grad(
            outputs, leaves, [grad, second_grad], allow_unused=True
        )
        return [output.detach() for output in outputs], grads

    return step


def measure_fusions() -> None:
    """The floor is the plain norm's, scaled to the number of arrays that the form moves."""
    table = Table("Fused forms: forward / forward + backward")
    for shape in shapes("row_norm"):
        inputs = rotating_inputs(shape)
        forward_floor, both_floor = measure_floors(inputs)
        one_array = forward_floor / 2, both_floor / 5
        cells = {
            name: [
                (
                    microseconds(fused_step(fusion, inputs, index == 1), inputs),
                    count * one_array[index],
                )
                for index, count in enumerate(fusion.arrays)
            ]
            for name, fusion in FUSIONS.items()
        }
        table.add(shape, cells)
    table.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    with_compile = not parser.parse_args().no_compile
    announce_gpu()
    for section in "row_norm", "row_norm_small":
        for centred in False, True:
            measure_norm(section, centred, with_compile)
    measure_fusions()


if __name__ == "__main__":
    main()
