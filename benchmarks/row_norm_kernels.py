"""GPU time of LayerNorm, RMSNorm and their fused forms, as multiples of the memory floor.

The peers take long to compile, so with any of them each row has a process. The processes compile
at once, and are then timed one after another.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from graph_timing import Step, as_step, microseconds, random_pair, rotating_inputs
from harness import gpu_run, print_header, print_row, shapes
from model_cases import autotune_under
from passes import (
    Cell,
    Function,
    as_text,
    floors_of,
    geometric_means,
    measure_floors,
    new_parameters,
)
from row_norm_forms import EPS, FUSED, GATED, Inputs
from syncnorm import functional as F
from syncnorm._common import operators
from turns import one_by_one, take_turns

IS_CENTRED = {"RMSNorm": False, "LayerNorm": True}
TABLES = (*IS_CENTRED, "decoding", "gated", "fused")
COMPILED = "torch.compile"
PEERS = {COMPILED: "torch", "Liger": "liger_kernel", "quack": "quack", "cuDNN": "cudnn"}  # modules
FLOOR_ARRAYS = (2, 5)
TIMEOUT = 600


class Row(NamedTuple):
    table: str
    form: str  # of IS_CENTRED or GATED
    shape: tuple[int, ...]

    def labels(self) -> dict[str, object]:
        if self.table == "gated":
            return {"form": self.form, "shape": self.shape}
        if self.table == "decoding":
            return {"layer": f"{self.form} {self.shape}"}
        return {"shape": self.shape}

    def contenders(self, peers: list[str]) -> list[str]:
        is_plain = self.form in IS_CENTRED
        return ["syncnorm", "torch", *(peer for peer in peers if is_plain or peer == COMPILED)]


def rows_of(table: str) -> list[Row]:
    if table == "gated":
        return [Row(table, name, at) for name, form in GATED.items() for at in shapes(form.section)]
    if table == "decoding":
        return [Row(table, norm, at) for at in shapes("row_norm_small") for norm in IS_CENTRED]
    return [Row(table, table, at) for at in shapes("row_norm")] if table in IS_CENTRED else []


def plain_norm(contender: str, centred: bool) -> Function:
    """It takes the input, the weight and, if centred, the bias."""
    if contender == "Liger":
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        liger = LigerLayerNormFunction if centred else LigerRMSNormFunction
        spare_the_gradient = () if centred else (0.0, "llama", False)
        return lambda *operands: liger.apply(*operands, EPS, *spare_the_gradient)
    if contender == "quack" and centred:
        import quack_peer

        return lambda *operands: quack_peer.LayerNorm.apply(*operands, EPS)
    if contender == "quack":
        from quack.rmsnorm import rmsnorm

        return lambda x, weight: rmsnorm(x, weight, eps=EPS)
    if contender == "cuDNN":
        import cudnn_peer

        peer: Function = (cudnn_peer.LayerNorm if centred else cudnn_peer.RMSNorm).apply
        return peer
    module = F if contender == "syncnorm" else torch.nn.functional
    norm: Function = module.layer_norm if centred else module.rms_norm
    return lambda x, *affine: norm(x, x.shape[-1:], *affine, EPS)


def function_for(row: Row, contender: str) -> Function:
    function: Any
    if form := GATED.get(row.form):
        function = form.ours if contender == "syncnorm" else form.torchs
    else:
        function = plain_norm(contender, IS_CENTRED[row.form])
    if contender == COMPILED:
        return torch.compile(function, dynamic=False, fullgraph=True)
    return function  # type: ignore[no-any-return]


def steps_for(row: Row, contender: str, function: Function, inputs: Inputs) -> list[Step]:
    """Forward, and forward plus backward."""
    if form := GATED.get(row.form):
        extras = [random_pair(row.shape, torch.contiguous_format) for _ in inputs]
        return [form.step(function, inputs, extras, backward) for backward in (False, True)]
    parameters = new_parameters(1 + IS_CENTRED[row.form], row.shape[-1])
    if (contender, row.form) == ("quack", "LayerNorm"):  # it takes no other dtype
        parameters = [each.detach().float().requires_grad_() for each in parameters]
    return [as_step(function, parameters, backward) for backward in (False, True)]


def warmed_up(row: Row, contender: str) -> Function:
    function, inputs = (
        function_for(row, contender),
        [random_pair(row.shape, torch.contiguous_format)],
    )
    with contextlib.ExitStack() as stack:
        if contender == "cuDNN":  # it times its plans later, when the GPU is its own
            stack.enter_context(sys.modules["cudnn_peer"].only_building())
        steps_for(row, contender, function, inputs)[1](*inputs[0])
    return function


def scaled(floors: list[float], arrays: tuple[int, ...]) -> list[float]:
    """The plain norm's floors, for the numbers of arrays that a form moves."""
    return [floors[index] * count / FLOOR_ARRAYS[index] for index, count in enumerate(arrays)]


def measure(
    wait_for_turn: Callable[[], None], *, row: Row, peers: list[str], lock: Path
) -> Iterator[dict[str, Cell]]:
    """A job for `take_turns`. A peer that can't run the row is left out of it."""
    if COMPILED in peers:
        autotune_under(lock)
    functions = {}
    for contender in row.contenders(peers):
        try:
            functions[contender] = warmed_up(row, contender)
        except Exception:
            if contender not in peers:
                raise
            print(f"{contender} is left out of {row}:\n{traceback.format_exc()}", file=sys.stderr)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # other processes share the GPU
    wait_for_turn()

    inputs = rotating_inputs(row.shape)
    arrays = GATED[row.form].arrays if row.form in GATED else FLOOR_ARRAYS
    floors, cells = scaled(measure_floors(inputs), arrays), {}
    for contender, function in functions.items():
        times = [microseconds(step, inputs) for step in steps_for(row, contender, function, inputs)]
        cells[contender] = list(zip(times, floors, strict=True))
        yield cells


def measure_rows(rows: list[Row], peers: list[str]) -> list[str]:
    """Prints each row as it comes. Returns what failed."""
    failures = []
    with tempfile.NamedTemporaryFile() as lock:
        job = functools.partial(measure, peers=peers, lock=Path(lock.name))
        jobs = {str(row): functools.partial(job, row=row) for row in rows}
        with contextlib.closing(take_turns(jobs, TIMEOUT) if peers else one_by_one(jobs)) as turns:
            for table, (first, *rest) in itertools.groupby(rows, lambda row: row.table):
                names, measured = first.contenders(peers), []
                print_header(*first.labels(), "floor, µs", *names, table=table)
                for row, outcome in zip([first, *rest], turns, strict=False):
                    cells = {name: (outcome.result or {}).get(name, []) for name in names}
                    measured.append(cells)
                    print_row(
                        *row.labels().values(), floors_of(cells), *map(as_text, cells.values())
                    )
                    if outcome.failure:
                        failures.append(f"{row} ({outcome.failure})")
                if table in IS_CENTRED:
                    print_row("geometric mean", "", *geometric_means(measured))
    return failures


def measure_fusions() -> None:
    print_header("shape", *FUSED, table="fused")
    rows = []
    for shape in shapes("row_norm"):
        inputs, extras = rotating_inputs(shape), rotating_inputs(shape)
        floors = measure_floors(inputs)
        row = {
            name: [
                (microseconds(form.step(form.ours, inputs, extras, index == 1), inputs), floor)
                for index, floor in enumerate(scaled(floors, form.arrays))
            ]
            for name, form in FUSED.items()
        }
        print_row(shape, *map(as_text, row.values()))
        rows.append(row)
    print_row("geometric mean", *geometric_means(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="only these")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="only these, or none"
    )
    arguments = parser.parse_args()
    peers = [
        peer
        for peer, module in PEERS.items()
        if peer in arguments.peers and importlib.util.find_spec(module)
        if not (peer == COMPILED and arguments.no_compile)
    ]
    rows = [row for table in TABLES if table in arguments.tables for row in rows_of(table)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with gpu_run("triton", "liger-kernel", "quack-kernels", "nvidia-cudnn-frontend"):
        operators.load()  # a first build must not count against the processes' time
        failures = measure_rows(rows, peers)
        if "fused" in arguments.tables:
            measure_fusions()
        if failures:
            sys.exit(f"These failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
