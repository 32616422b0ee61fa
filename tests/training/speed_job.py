"""A job that trains with and without the keys for speed, from one earlier run's weights.

Each run's folder lies in the one that is given, and has a file `replays` for each rank.
"""

import dataclasses
import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import syncnorm
import train
from tests.support.cpu_graphs import graphs_on
from training.config import Config

FAST = {"fuse": True, "memory_efficient": True, "cuda_graphs": True}
RUNS = {"plain": {}, "collective": FAST}
GPU_RUNS = {"peer": FAST | {"exchange": "peer"}, "torch": FAST | {"norm": "torch"}}

if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), syncnorm.init_distributed(timeout=120)
    torch.backends.cudnn.allow_tf32 = False
    first = Config(width=4, epochs=1, batch_size=200, lr=0.02, output=folder / "first")
    train.run(first, device)
    shared = {"start_from": first.output, "decay_norms_and_biases": False, "epochs": 2}
    for name, settings in (RUNS | (GPU_RUNS if device.type == "cuda" else {})).items():
        with graphs_on(device) as replays:
            train.run(
                dataclasses.replace(first, output=folder / name, **shared, **settings), device
            )
        (folder / name / f"replays{dist.get_rank()}").write_text(str(len(replays)))
        gc.collect()  # collected during the next capture, these graphs would fail it
    dist.destroy_process_group()
