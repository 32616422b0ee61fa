"""One forward and backward pass of each kernel benchmark's case, for Nsight Compute.

Each has an NVTX range, and nothing else is profiled. docs/performance.md has the command.
"""

import torch
from torch import Tensor

import syncnorm
from batch_norm_kernels import LAYOUTS, ROUTES, cases, contenders, layer_step
from graph_timing import Step, floor_step, rotating_inputs
from harness import nccl_group_of_one, shapes


def profile(label: str, step: Step, inputs: list[tuple[Tensor, Tensor]]) -> None:
    *earlier, last = inputs
    results = [step(*pair) for pair in earlier]  # leaves L2 as it is before a timed step
    size = "x".join(map(str, last[0].shape))
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(f"{size} {label}"):
        results.append(step(*last))


def profile_batch_norm() -> None:
    for shape, layout in cases("batch_norm"):
        inputs = rotating_inputs(shape, LAYOUTS[layout])
        steps = contenders(shape[1], with_compile=False)
        for name in "floor", *ROUTES:
            profile(f"{layout} {name}", steps[name], inputs)


def profile_row_norms() -> None:
    for shape in shapes("row_norm") + shapes("row_norm_small"):
        inputs = rotating_inputs(shape)
        profile("floor", floor_step, inputs)
        for norm in syncnorm.RMSNorm, syncnorm.LayerNorm:
            profile(norm.__name__, layer_step(norm(shape[-1], dtype=torch.bfloat16)), inputs)


def main() -> None:
    # A range covers one thread, so backward has to stay on this one.
    with nccl_group_of_one(), torch.autograd.set_multithreading_enabled(False):
        profile_batch_norm()
        profile_row_norms()


if __name__ == "__main__":
    main()
