"""GPU time of GroupNorm and its other forms, each with SiLU, as multiples of the memory floor."""

import argparse
import contextlib
import functools
import importlib.util
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from batch_norm_kernels import LAYOUTS, Case, cases
from graph_timing import as_step, random_pair, rotating_inputs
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
from precompile import precompiled
from syncnorm import functional as F

GROUPS, EPS = 32, 1e-5
REPLAYS = 5  # the peers take up to 10 ms a step
COMPILED, LIGER = "torch.compile", "Liger"
FLOOR_ARRAYS = (2, 5)


def ours(x: Tensor, weight: Tensor, bias: Tensor, groups: int = GROUPS, **options: Any) -> Tensor:
    return F.group_norm(x, groups, weight, bias, EPS, activation="silu", **options)


def torchs(x: Tensor, weight: Tensor, bias: Tensor, groups: int = GROUPS) -> Tensor:
    return torch_functional.silu(torch_functional.group_norm(x, groups, weight, bias, EPS))


def torchs_modulated(x: Tensor, weight: Tensor, bias: Tensor, *modulations: Tensor) -> Tensor:
    scale, shift = (each.view(*each.shape, *[1] * (x.dim() - 2)) for each in modulations)
    normalised = torch_functional.group_norm(x, GROUPS, weight, bias, EPS)
    return torch_functional.silu(normalised * (1 + scale) + shift)


def ligers(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """It makes its input and its gradient contiguous itself, so those copies count."""
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    normalised = LigerGroupNormFunction.apply(x, weight, bias, x.size(1), GROUPS, EPS)
    return torch_functional.silu(normalised)


class Form(NamedTuple):
    """Its functions take the input, the weight, the bias and the modulations."""

    ours: Function
    torchs: Function
    section: str = "group_norm_forms"  # of the shapes' file
    modulations: int = 0  # tensors with a value for each sample and channel
    out_dtype: torch.dtype = torch.bfloat16
    arrays: tuple[int, int] = FLOOR_ARRAYS  # read or written, in units of the input's bytes


FORMS = {
    "InstanceNorm": Form(
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b, activation="silu"),
        lambda x, w, b: torch_functional.silu(torch_functional.instance_norm(x, weight=w, bias=b)),
    ),
    "scale and shift": Form(
        lambda x, w, b, scale, shift: ours(x, w, b, scale=scale, shift=shift),
        torchs_modulated,
        modulations=2,
    ),
    "float32 output": Form(
        functools.partial(ours, out_dtype=torch.float32),
        lambda *operands: torchs(*(each.float() for each in operands)),  # as autocast runs it
        out_dtype=torch.float32,
        arrays=(3, 7),
    ),
    "one group": Form(functools.partial(ours, groups=1), functools.partial(torchs, groups=1)),
    "small planes": Form(ours, torchs, section="group_norm_awkward"),
}


def memory_format(case: Case) -> torch.memory_format:
    shape, layout = case
    is_3d = layout == "channels_last" and len(shape) == 5
    return torch.channels_last_3d if is_3d else LAYOUTS[layout]


def rival(name: str) -> Function:
    if name == LIGER:
        return ligers
    torch.compiler.reset()  # past its limit of recompilations, Dynamo would run it eagerly
    return torch.compile(torchs, dynamic=False)


def run_once(job: tuple[str, Case]) -> None:
    name, case = job
    step = as_step(rival(name), new_parameters(2, case[0][1]), backward=True)
    step(*random_pair(case[0], memory_format(case)))


def measure_case(case: Case, form: Form, rivals: list[str]) -> dict[str, Cell]:
    shape, _ = case
    inputs = rotating_inputs(shape, memory_format(case))
    scaled = zip(measure_floors(inputs), form.arrays, FLOOR_ARRAYS, strict=True)
    return measure_row(
        {"syncnorm": form.ours, "torch": form.torchs} | {name: rival(name) for name in rivals},
        new_parameters(2, shape[1]) + new_parameters(form.modulations, *shape[:2]),
        [(x, grad.to(form.out_dtype)) for x, grad in inputs],
        floors=[floor * moved / usual for floor, moved, usual in scaled],
        replays=REPLAYS,
    )


def measure_forms() -> None:
    print_header("form", "shape", "layout", "floor, µs", "syncnorm", "torch", table="forms")
    for name, form in FORMS.items():
        for case in cases(form.section):
            row = measure_case(case, form, rivals=[])
            print_row(name, *case, floors_of(row), *map(as_text, row.values()))


def measure_group_norm(rivals: list[str]) -> None:
    print_header("shape", "layout", "floor, µs", "syncnorm", "torch", *rivals, table="silu")
    rows = []
    for case in cases("group_norm"):
        row = measure_case(case, Form(ours, torchs), rivals)
        print_row(*case, floors_of(row), *map(as_text, row.values()))
        rows.append(row)
    print_row("geometric mean", "", "", *geometric_means(rows))
    for name in rivals:
        forward, both = (
            sum(row["syncnorm"][index][0] < row[name][index][0] for row in rows) for index in (0, 1)
        )
        wins = f"**{forward} / {both} of {len(rows)}**"
        print_row(f"ahead of {name}", "", "", wins, "", *[""] * len(rivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile and Liger (slow)"
    )
    rivals = [COMPILED, LIGER] if importlib.util.find_spec("liger_kernel") else [COMPILED]
    if parser.parse_args().no_compile:
        rivals = []
    with gpu_run("triton", "liger-kernel"), contextlib.ExitStack() as stack:
        measure_forms()  # first, so that a fault shows before the wait for the compiler
        # Liger's kernels take longest to compile, and are the same for both layouts.
        jobs = [(LIGER, (shape, "contiguous")) for shape in shapes("group_norm") if LIGER in rivals]
        jobs += [(COMPILED, case) for case in cases("group_norm") if COMPILED in rivals]
        if jobs:
            stack.enter_context(precompiled(run_once, jobs))
        measure_group_norm(rivals)


if __name__ == "__main__":
    main()
