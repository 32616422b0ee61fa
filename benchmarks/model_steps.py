"""Wall time, busy time and peak memory of whole models' training steps, beside torch's.

Each model has a process, in which its variants take turns. The processes build and compile at
once, and are then timed one after another. A cell is wall ms / busy ms / peak MiB.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from harness import gpu_run, print_header, print_row
from model_cases import Case, Figures, add_common_options, measure, read_cases
from step_timing import ROUNDS
from turns import Outcome, take_turns
from variants import VARIANTS

FORMATS = {"wall": ".2f", "busy": ".2f", "peak": ",.0f"}
LEAST_COMPILE_THREADS = 4  # so that the last models to compile can use the cores that come free

# A figure, of one variant over another's.
RATIOS = [
    *(("wall", ours, "torch") for ours in ("collective", "peer", "local")),
    ("wall", "collective", "unfused"),
    *(("busy", norms, "no_norm") for norms in ("collective", "peer", "local", "torch")),
    ("busy", "collective", "unfused"),
    *(
        (figure, f"{ours}_compiled", "torch_compiled")
        for ours in ("collective", "peer", "local")
        for figure in ("wall", "peak")
    ),
    ("busy", "autocast", "no_norm"),
    *((figure, "autocast", "torch") for figure in ("wall", "busy", "peak")),
    *((figure, "autocast_compiled", "torch_compiled") for figure in ("wall", "busy", "peak")),
    ("wall", "torch_sync", "collective"),
    ("wall", "torch_sync", "collective_graphed"),
    ("wall", "torch_sync_graphed", "collective_graphed"),
]


def as_cell(figures: dict[str, float] | None) -> str:
    if figures is None:
        return "failed"
    return " / ".join(format(figures[key], spec) for key, spec in FORMATS.items() if key in figures)


def print_ratios(table: str, rows: dict[str, Figures]) -> None:
    """A mean is given only over all the models, since one over fewer would look the same."""
    lines = []
    for figure, variant, base in RATIOS:
        ratios = {
            model: row[variant][figure] / row[base][figure]
            for model, row in rows.items()
            if figure in row.get(variant, ()) and figure in row.get(base, ())
        }
        if ratios:
            cells = [f"{ratios[model]:.3f}" if model in ratios else "" for model in rows]
            mean = f"**{statistics.geometric_mean(ratios.values()):.3f}**"
            lines.append([f"{figure}: {variant} / {base}", *cells, mean if all(cells) else ""])
    if lines:
        print_header("ratio", *rows, "geometric mean", table=f"{table}_ratios")
    for line in lines:
        print_row(*line)


def print_tables(cases: list[Case], outcomes: Iterable[Outcome], saved: Path | None) -> list[str]:
    """Prints and saves each row as it comes. Returns what failed."""
    tables: dict[str, dict[str, Figures]] = {}
    failures = []
    for case, outcome in zip(cases, outcomes, strict=True):
        if case.table not in tables:
            print_header("model", *case.variants, table=case.table)
        rows = tables.setdefault(case.table, {})
        rows[case.name] = figures = outcome.result or {}
        print_row(case.name, *(as_cell(figures.get(variant)) for variant in case.variants))
        if saved:
            with saved.open("a") as file:
                print(json.dumps({"case": case.name, **figures}), file=file)
        if outcome.failure:
            failures.append(f"{case.name} ({outcome.failure})")
        else:
            failures += [f"{case.name} {each}" for each in case.variants if each not in figures]
        if len(rows) == sum(other.table == case.table for other in cases):
            print_ratios(case.table, rows)
    return failures


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    cases, asked = read_cases(arguments.config), set(arguments.models)
    known = dict.fromkeys(name for case in cases for name in (case.table, case.name))
    if unknown := asked - known.keys():
        sys.exit(f"Unknown models: {', '.join(sorted(unknown))}. There are: {', '.join(known)}.")
    chosen = []
    for case in cases:
        if not ({case.table, case.name} & asked if asked else case.by_default):
            continue
        variants = [
            variant
            for variant in dict.fromkeys(arguments.variants or case.variants)
            if not (arguments.no_compile and VARIANTS[variant].mode == "compiled")
        ]
        if not case.architecture.is_installed():
            print(f"{case.name} is left out: it needs {case.architecture.library}", file=sys.stderr)
        elif variants:
            chosen.append(dataclasses.replace(case, variants=variants))
    return chosen or sys.exit("Nothing is left to measure.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[], metavar="NAME", help="models or tables of the config"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        metavar="NAME",
        help="in place of the config's: any of %(choices)s",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    parser.add_argument(
        "--timeout",
        type=float,
        default=1200,
        metavar="SECONDS",
        help="give up a model that takes longer to compile, or to measure; default: %(default)s",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="append a line for each model")
    add_common_options(parser)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json:
        arguments.json.touch()  # a bad path must show before the wait for the compiler
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cases = chosen_cases(arguments)
    threads = max(LEAST_COMPILE_THREADS, len(os.sched_getaffinity(0)) // len(cases))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    libraries = dict.fromkeys(case.architecture.library for case in cases)
    with (
        gpu_run("triton", *libraries, device=arguments.device),
        tempfile.NamedTemporaryFile() as lock,
    ):
        options = {"device": arguments.device, "rounds": arguments.rounds, "lock": Path(lock.name)}
        jobs = {case.name: functools.partial(measure, case=case, **options) for case in cases}
        with contextlib.closing(take_turns(jobs, arguments.timeout)) as outcomes:
            failures = print_tables(cases, outcomes, arguments.json)
        if failures:
            sys.exit(f"These failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
