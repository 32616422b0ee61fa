"""Where the host's time goes in one model's training step, by operator and by CUDA call.

A row's time leaves out that of the rows that it calls. The profiler slows the step, so compare
variants with each other, and take wall times from model_steps.py.
"""

import argparse
import gc
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from harness import gpu_run, group_of_one, print_header, print_row
from model_cases import Contest, add_common_options, read_cases
from step_timing import PROFILED_STEPS, TrainingStep, busy_microseconds
from variants import VARIANTS

_CUDA_CALL = re.compile(r"cu(da)?[A-Z]")  # of the runtime or the driver


def print_self_times(events: Iterable[Any], *, title: str, table: str, rows: int) -> None:
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        times[event.name] += event.self_cpu_time_total
        calls[event.name] += 1
    print_header(title, "calls a step", "µs a step", "µs a call", table=table)
    lines = [(name, calls[name], total) for name, total in times.most_common(rows)]
    for name, count, total in [*lines, ("all", calls.total(), times.total())]:
        each_step = f"{count / PROFILED_STEPS:g}", f"{total / PROFILED_STEPS:.0f}"
        print_row(name, *each_step, f"{total / max(count, 1):.1f}")


def print_profile(variant: str, step: TrainingStep, rows: int) -> None:
    activities = {ProfilerActivity.CPU, getattr(ProfilerActivity, step.device.type.upper())}
    step.run(1)
    with profile(activities=activities) as profiler:
        start = time.perf_counter()
        step.run(PROFILED_STEPS)
        wall = (time.perf_counter() - start) * 1e6
    events = [event for event in profiler.events() if event.device_type == DeviceType.CPU]
    operators = (event for event in events if not _CUDA_CALL.match(event.name))
    print_self_times(operators, title="operator", table=f"{variant}_operators", rows=rows)
    cuda_calls = (event for event in events if _CUDA_CALL.match(event.name))
    print_self_times(cuda_calls, title="CUDA call", table=f"{variant}_cuda_calls", rows=rows)
    outside = wall - busy_microseconds(events, DeviceType.CPU)
    print(
        f"\n{variant}: a profiled step takes {wall / PROFILED_STEPS:.0f} µs, of which "
        f"{outside / PROFILED_STEPS:.0f} are outside all operators and CUDA calls, as in Python."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model of the config")
    parser.add_argument(
        "variants", nargs="+", choices=VARIANTS, metavar="variant", help="any of %(choices)s"
    )
    parser.add_argument("--rows", type=int, default=20, help="in a table; default: %(default)s")
    add_common_options(parser)
    arguments = parser.parse_args()
    cases = {case.name: case for case in read_cases(arguments.config)}
    if arguments.model not in cases:
        parser.error(f"model must be one of {', '.join(cases)}")
    case, device = cases[arguments.model], arguments.device
    with gpu_run(case.architecture.library, device=device), group_of_one(device):
        contest = Contest(case, torch.device(device))
        failed = [variant for variant in arguments.variants if contest.enter(variant)]
        for variant in list(contest.steps):
            # Popped, because NCCL can't shut down while a CUDA graph holds its calls.
            print_profile(variant, contest.steps.pop(variant), arguments.rows)
        gc.collect()
        if failed:
            sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
