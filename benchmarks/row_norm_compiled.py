"""Under torch.compile, where do the row norms' kernels beat the same call in torch's operators?

This is the measurement behind the rule in syncnorm/_row_norm/compile.py. It times a compiled stack
of pre-norm residual blocks. A norm's neighbours are a transformer's, but the branch is two narrow
matmuls, which don't drown them. A cell is GPU µs / peak MiB, and their ratios to torch's.
"""

import argparse
import contextlib
import functools
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import linear

from graph_timing import Step, microseconds
from harness import gpu_run, print_header, print_row, shapes
from model_cases import autotune_under
from precompile import MOST_WORKERS
from syncnorm import functional as F
from syncnorm._common import operators, torch_compat
from syncnorm._row_norm import compile as row_norm_compile
from turns import take_turns

ELEMENTS = 2**25  # of an activation
SAMPLES, BLOCKS, BRANCH_WIDTH = 8, 3, 32
GATED_STREAM = 4096  # narrower rows are its heads
EPS, BF16 = 1e-5, torch.bfloat16
REPLAYS, TIMEOUT = 7, 120

RULES = {"torch": lambda *call: False, "kernels": lambda *call: True}

Figures = tuple[float, float]  # µs and MiB


class Form(NamedTuple):
    norm: str  # "rms", "layer", "modulated" or "gated"
    fuses_add: bool = False  # in every second block, as `convert(fuse=True)` does
    dtype: torch.dtype = BF16  # of the stream. LayerNorms run under autocast.
    section: str = "row_norm_compiled"  # of the shapes' file


FORMS = {
    "rms": Form("rms"),
    "rms_add": Form("rms", fuses_add=True),
    "layer": Form("layer", dtype=torch.float32),
    "layer_add": Form("layer", fuses_add=True, dtype=torch.float32),
    "modulated": Form("modulated", fuses_add=True, section="row_norm_compiled_modulated"),
    "gated": Form("gated", section="row_norm_compiled_gated"),
}


class Case(NamedTuple):
    form: str
    width: int
    way: str


def new_block(form: Form, width: int, stream: int) -> dict[str, Tensor]:
    sizes: dict[str, tuple[int, ...]] = {
        "down": (BRANCH_WIDTH, stream),
        "up": (stream, BRANCH_WIDTH),
    }
    if form.norm == "modulated":
        sizes["modulation"] = SAMPLES, 1, 3 * width
    else:
        sizes |= dict.fromkeys(["weight", "bias"] if form.norm == "layer" else ["weight"], (width,))
    if form.norm == "gated":
        sizes |= {"narrow": sizes["down"], "values": sizes["up"], "gate": sizes["up"]}
    return {
        name: (
            torch.randn(size, device="cuda", dtype=form.dtype) / size[-1] ** 0.5
        ).requires_grad_()
        for name, size in sizes.items()
    }


def gated_norm(x: Tensor, block: dict[str, Tensor]) -> Tensor:
    """Its input and its gate come from matmuls, as in a hybrid model's mixer."""
    hidden, heads = linear(x, block["narrow"]), (-1, len(block["weight"]))
    values, gate = (linear(hidden, block[name]).unflatten(-1, heads) for name in ("values", "gate"))
    return F.gated_rms_norm(values, gate, block["weight"], EPS).flatten(-2)


def stack(x: Tensor, blocks: list[dict[str, Tensor]], form: Form, way: str) -> Tensor:
    """`way` keeps the two ways' compiled code apart."""
    branch: Any = None  # the last block's, and its gate, until they are added
    gate: Any = None
    for index, block in enumerate(blocks):
        is_fused = form.fuses_add and index % 2 == 1
        if branch is not None and not is_fused:
            x = x + (branch if gate is None else gate * branch)
        options: dict[str, Any] = {
            name: block[name] for name in ("weight", "bias") if name in block
        }
        options |= {"eps": EPS, "out_dtype": "autocast"}
        input_scale = gate
        if form.norm == "modulated":
            options["shift"], options["scale"], gate = block["modulation"].chunk(3, dim=-1)
        if form.norm == "gated":
            y = gated_norm(x, block)
        elif is_fused:
            add_norm = F.add_rms_norm if form.norm == "rms" else F.add_layer_norm
            y, x = add_norm(branch, x, input_scale=input_scale, **options)
        else:
            y = (F.rms_norm if form.norm == "rms" else F.layer_norm)(x, x.shape[-1:], **options)
        branch = linear(linear(y, block["down"]), block["up"])
    total: Tensor = x + (branch if gate is None else gate * branch)
    return total


def new_step(case: Case, training: bool) -> tuple[Step, tuple[Tensor, Tensor]]:
    """With its input and the output's gradient. A case's second step reuses the compiled code."""
    form = FORMS[case.form]
    stream = math.lcm(GATED_STREAM, case.width) if form.norm == "gated" else case.width
    tokens = max(8, ELEMENTS // (SAMPLES * stream) // 8 * 8)
    x, grad = (
        torch.randn(SAMPLES, tokens, stream, device="cuda", dtype=form.dtype) for _ in range(2)
    )
    blocks = [new_block(form, case.width, stream) for _ in range(BLOCKS)]
    parameters = [each for block in blocks for each in block.values()]
    compiled = torch.compile(stack, dynamic=False, fullgraph=True)

    def step(x: Tensor, grad: Tensor) -> object:
        with (
            mock.patch.object(row_norm_compile, "keeps_kernels", RULES[case.way]),
            torch.autocast(x.device.type, BF16, form.norm in ("layer", "modulated")),
            torch.set_grad_enabled(training),
        ):
            output = compiled(x, blocks, form, case.way)
        return torch.autograd.grad(output, [x, *parameters], grad) if training else output

    return step, (x.requires_grad_(), grad)


def measure_case(case: Case, training: bool) -> Figures:
    step, pair = new_step(case, training)
    duration = microseconds(step, [pair] * 2, replays=REPLAYS)  # a step moves far more than L2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*pair)
    return duration, (torch.cuda.max_memory_allocated() - before) / 2**20


def warm_up(case: Case, training: bool) -> None:
    step, pair = new_step(case, training)
    step(*pair)
    torch.cuda.synchronize()


def measure(
    wait_for_turn: Callable[[], None],
    *,
    cases: list[Case],
    training: bool,
    deadline: float,
    lock: Path,
) -> Iterator[dict[Case, Figures]]:
    """A job for `take_turns`. It leaves out a case that fails, or that comes too late."""
    autotune_under(lock)
    ready, figures = [], {}
    with torch_compat.recompile_limit(256):
        for case in cases:
            if time.time() > deadline:
                break
            try:
                warm_up(case, training)
                ready.append(case)
            except Exception:
                print(f"{case}:\n{traceback.format_exc()}", file=sys.stderr)
            torch.cuda.empty_cache()  # other processes share the GPU
        wait_for_turn()
        for case in ready:
            figures[case] = measure_case(case, training)
            yield figures


def as_cell(figures: Figures | None, torchs: Figures | None) -> str:
    if figures is None:
        return ""
    ratios = ""
    if torchs and torchs is not figures:
        ratios = f" ({figures[0] / torchs[0]:.3f} / {figures[1] / torchs[1]:.2f})"
    return f"{figures[0]:.0f} / {figures[1]:,.0f}{ratios}"


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    rows = [
        (name, width)
        for name in arguments.forms
        for (width,) in shapes(FORMS[name].section)
        if not arguments.widths or width in arguments.widths
    ]
    return [Case(name, width, way) for name, width in rows for way in arguments.ways]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="only these")
    parser.add_argument("--widths", nargs="+", type=int, help="only these of the config's")
    parser.add_argument("--ways", nargs="+", choices=RULES, default=list(RULES), help="only these")
    parser.add_argument("--inference", action="store_true", help="forward alone, under no_grad")
    parser.add_argument(
        "--compile-for",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="start no case after this, and time those that are ready; default: %(default)s",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    deadline = time.time() + arguments.compile_for
    cases = chosen_cases(arguments) or sys.exit("Nothing is left to measure.")
    workers = min(len(cases), len(os.sched_getaffinity(0)), MOST_WORKERS)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with gpu_run("triton"), tempfile.NamedTemporaryFile() as lock:
        operators.load()  # once, before all the processes need it
        options = {"training": not arguments.inference, "deadline": deadline}
        job = functools.partial(measure, lock=Path(lock.name), **options)
        jobs = {str(at): functools.partial(job, cases=cases[at::workers]) for at in range(workers)}
        figures: dict[Case, Figures] = {}
        with contextlib.closing(take_turns(jobs, arguments.compile_for + TIMEOUT)) as outcomes:
            for outcome in outcomes:
                figures |= outcome.result or {}
                if outcome.failure:
                    print(f"A process failed: {outcome.failure}", file=sys.stderr)
        print_header("form", "width", *arguments.ways)
        for form, width in dict.fromkeys(case[:2] for case in cases):
            row = {way: figures.get(Case(form, width, way)) for way in arguments.ways}
            print_row(form, width, *(as_cell(each, row.get("torch")) for each in row.values()))
        if missing := [" ".join(map(str, case)) for case in cases if case not in figures]:
            sys.exit(f"These were not measured: {', '.join(missing)}.")


if __name__ == "__main__":
    main()
