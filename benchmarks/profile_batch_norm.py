"""One forward and backward pass of each batch norm case and route, for Nsight Compute.

Each has an NVTX range, and nothing else is profiled. docs/performance.md has the command.
"""

import torch

from batch_norm_kernels import LAYOUTS, ROUTES, cases, contenders
from graph_timing import rotating_inputs
from harness import nccl_group_of_one


def main() -> None:
    # A range covers one thread, so backward has to stay on this one.
    with nccl_group_of_one(), torch.autograd.set_multithreading_enabled(False):
        for shape, layout in cases("batch_norm"):
            *earlier, last = rotating_inputs(shape, LAYOUTS[layout])
            steps = contenders(shape[1], with_compile=False)
            for name in "floor", *ROUTES:
                results = [steps[name](*pair) for pair in earlier]  # leaves L2 as a timed step does
                label = f"{'x'.join(map(str, shape))} {layout} {name}"
                with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(label):
                    results.append(steps[name](*last))


if __name__ == "__main__":
    main()
