"""GPU time of LayerNorm, RMSNorm and their fused forms, as multiples of the memory floor."""

import argparse
import importlib.util
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_timing import Step, microseconds, rotating_inputs
from harness import gpu_run, print_header, print_row, shapes
from passes import (
    Cell,
    Function,
    as_text,
    floors_of,
    geometric_means,
    measure_floors,
    measure_row,
    new_parameters,
)
from syncnorm import functional as F

EPS = 1e-5
IS_CENTRED = {"RMSNorm": False, "LayerNorm": True}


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
    if importlib.util.find_spec("cudnn"):
        import cudnn_peer

        functions["cuDNN"] = (cudnn_peer.LayerNorm if centred else cudnn_peer.RMSNorm).apply
    return functions


def measure_contenders(
    shape: tuple[int, ...], centred: bool, with_compile: bool
) -> dict[str, Cell]:
    inputs, parameters = rotating_inputs(shape), new_parameters(1 + centred, shape[-1])
    floors = measure_floors(inputs)
    return measure_row(contenders(centred, with_compile), parameters, inputs, floors=floors)


def measure_norm(norm: str, with_compile: bool) -> None:
    rows: list[dict[str, Cell]] = []
    for shape in shapes("row_norm"):
        row = measure_contenders(shape, IS_CENTRED[norm], with_compile)
        if not rows:
            print_header("shape", "floor, µs", *row, table=norm)
        print_row(shape, floors_of(row), *map(as_text, row.values()))
        rows.append(row)
    print_row("geometric mean", "", *geometric_means(rows))


def measure_decoding(with_compile: bool) -> None:
    rows = {
        f"{norm} {shape}": measure_contenders(shape, centred, with_compile)
        for shape in shapes("row_norm_small")
        for norm, centred in IS_CENTRED.items()
    }
    names = dict.fromkeys(name for row in rows.values() for name in row)
    print_header("layer", "floor, µs", *names, table="decoding")
    for layer, row in rows.items():
        print_row(layer, floors_of(row), *(as_text(row.get(name, [])) for name in names))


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
    print_header("shape", *FUSIONS, table="fused")
    rows = []
    for shape in shapes("row_norm"):
        inputs = rotating_inputs(shape)
        forward_floor, both_floor = measure_floors(inputs)
        one_array = forward_floor / 2, both_floor / 5
        row = {
            name: [
                (
                    microseconds(fused_step(fusion, inputs, index == 1), inputs),
                    count * one_array[index],
                )
                for index, count in enumerate(fusion.arrays)
            ]
            for name, fusion in FUSIONS.items()
        }
        print_row(shape, *map(as_text, row.values()))
        rows.append(row)
    print_row("geometric mean", *geometric_means(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    with_compile = not parser.parse_args().no_compile
    with gpu_run("triton", "liger-kernel", "quack-kernels", "nvidia-cudnn-frontend"):
        for norm in IS_CENTRED:
            measure_norm(norm, with_compile)
        measure_decoding(with_compile)
        measure_fusions()


if __name__ == "__main__":
    main()
