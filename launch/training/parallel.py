"""The model as a training step calls it: under DDP, and perhaps compiled or in CUDA graphs."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from training.config import Config
from training.digits import Examples
from training.forward import autocast, losses, to_device


def in_parallel(
    model: nn.Module, config: Config, any_batch: Examples | None
) -> tuple[DistributedDataParallel, Any]:
    """A collective. Returns the model under DDP, and what a step calls, which may be compiled.

    Each forward starts from rank 0's buffers, so a checkpoint needs no others.
    """
    device = next(model.parameters()).device
    if any_batch is None:
        if config.cuda_graphs:
            warnings.warn("cuda_graphs has no effect without any_batch to capture", stacklevel=3)
    elif config.norm == "syncnorm" and (config.exchange == "peer" or config.memory_efficient):
        # Only a step shows whether the GPUs reach each other, or the model overwrites an output.
        with _blaming(config, "exchange", "memory_efficient", "fuse"):
            losses(copy.deepcopy(model), any_batch, config, device)[0].backward()
    if any_batch is None or not config.cuda_graphs:
        parallel = DistributedDataParallel(model)
        return parallel, torch.compile(parallel) if config.compile else parallel

    # torch.compile would trace past the graphs, so here it goes inside them.
    inner: Any = torch.compile(model) if config.compile else model
    with _blaming(config, "cuda_graphs"), autocast(config, device):
        syncnorm.graphed(inner, to_device(any_batch, config, device).images)
    parallel = DistributedDataParallel(inner, gradient_as_bucket_view=True)
    return parallel, parallel


@contextlib.contextmanager
def _blaming(config: Config, *keys: str) -> Iterator[None]:
    """Exit at once: if this rank failed alone, the others wait in an exchange and can't be told."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        settings = " ".join(f"{key}={getattr(config, key)}".lower() for key in keys)
        problem = f"{config.model} can't train with {settings}: {error}"
        sys.exit(f"error: on rank {dist.get_rank()}: {problem}")
