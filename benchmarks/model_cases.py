"""One row of the whole-model tables: reading it from the config, and measuring its variants."""

import argparse
import dataclasses
import functools
import gc
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from architectures import Architecture
from harness import CONFIGS, join_group_of_one
from step_timing import SharedMemory, TrainingStep, busy_milliseconds, wall_milliseconds
from syncnorm._common import torch_compat
from turns import locked
from variants import VARIANTS, new_inputs, new_model, new_step

WARM_UP_STEPS = 3  # DistributedDataParallel rebuilds its buckets in the second
_LACKS_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED")

Figures = dict[str, dict[str, float]]  # by variant, and then "wall", "busy" or "peak"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    table: str
    architecture: Architecture
    variants: list[str]
    data_parallel: bool = False
    ddp_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    by_default: bool = True


def read_cases(file: Path) -> list[Case]:
    cases = []
    for table, settings in yaml.safe_load(file.read_bytes()).items():
        for name, fields in settings.pop("models").items():
            cases.append(Case(name, table, Architecture(**fields), **settings))
        if unknown := set(settings["variants"]) - VARIANTS.keys():
            raise ValueError(f"{file} names unknown variants: {', '.join(sorted(unknown))}")
    return cases


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, default=CONFIGS / "benchmark_models.yaml", help="lists the models"
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out"
    )


class Contest:
    """A case's variants, side by side on one device. One that fails is left out."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.inputs = new_inputs(case.architecture, device)
        self.memory = SharedMemory()
        self.steps: dict[str, TrainingStep] = {}

    def enter(self, variant: str) -> str | None:
        """Builds it and warms it up. Returns the error, if there is one."""
        failure = None
        try:
            self.steps[variant] = self._warm_step(variant)
        except Exception as error:
            print(f"{self.case.name}, {variant}:\n{traceback.format_exc()}", file=sys.stderr)
            self.memory.remove(variant)
            failure = repr(error)
        gc.collect()
        torch.cuda.empty_cache()  # other processes share the GPU
        return failure

    def _warm_step(self, variant: str) -> TrainingStep:
        build = functools.partial(new_model, self.case.architecture, VARIANTS[variant], self.inputs)
        model = self.memory.add(variant, build)
        step = new_step(
            model, self.inputs, data_parallel=self.case.data_parallel, **self.case.ddp_options
        )
        step.run(WARM_UP_STEPS)
        return step

    def has_peak(self, variant: str) -> bool:
        """The allocator's count misses a graph's pool, and holds the others' optimiser states."""
        is_graphed = VARIANTS[variant].mode == "graphed"
        return self.inputs[0].is_cuda and not is_graphed and not self.case.data_parallel


def autotune_under(lock: Path) -> None:
    """Inductor picks kernels by timing them, which must not happen in two processes at once."""
    benchmarker = torch_compat.inductor_benchmarker()
    benchmarker.benchmark_gpu = locked(lock)(benchmarker.benchmark_gpu)


def measure(
    wait_for_turn: Callable[[], None], *, case: Case, device: str, rounds: int, lock: Path
) -> Iterator[Figures]:
    """A job for `take_turns`. It yields after each part, so that a crash loses only the rest."""
    join_group_of_one(device)
    compiled = [variant for variant in case.variants if VARIANTS[variant].mode == "compiled"]
    if compiled and device == "cuda":
        autotune_under(lock)
    contest = Contest(case, torch.device(device))
    # The compiled ones come first, while few models take up memory: they hold their activations
    # for as long as backward compiles.
    failures = {name: contest.enter(name) for name in dict.fromkeys([*compiled, *case.variants])}
    wait_for_turn()
    for variant, failure in failures.items():
        if failure and _LACKS_MEMORY.search(failure):
            contest.enter(variant)  # the other processes now hold only their weights

    walls = wall_milliseconds(contest.steps, rounds)
    figures = {variant: {"wall": wall} for variant, wall in walls.items()}
    yield figures
    for variant in filter(contest.has_peak, figures):
        figures[variant]["peak"] = contest.memory.peak_mebibytes(variant, contest.steps[variant])
    yield figures
    for variant, step in contest.steps.items():
        figures[variant]["busy"] = busy_milliseconds(step)
        yield figures
