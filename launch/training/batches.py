"""Which images each rank gets at each step. That depends on the seed and the step alone."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from training.config import Config
from training.digits import Examples
from training.failures import RunError, fail_later
from training.image_folder import ImageFiles

Data: TypeAlias = Examples | ImageFiles


def seed_for(*purpose: int | str) -> int:
    """A seed of its own for each purpose, so that a checkpoint needs no generator's state."""
    return random.Random(repr(purpose)).getrandbits(63)


def own_batches(
    data: Data, config: Config, steps_per_epoch: int, first_step: int = 0
) -> Iterator[Examples]:
    """Every rank shuffles alike, and takes its own slice of each joint batch."""

    def own_indices() -> Iterator[tuple[int, Tensor]]:
        shuffler = torch.Generator().manual_seed(config.seed)
        shape = (steps_per_epoch, dist.get_world_size(), config.batch_size)
        for epoch in range(config.epochs):
            order = torch.randperm(len(data.labels), generator=shuffler)
            for indices in order[: torch.Size(shape).numel()].view(shape)[:, dist.get_rank()]:
                yield epoch, indices

    return _read(data, itertools.islice(own_indices(), first_step, None), config, augment=True)


def batches_in_order(data: Data, config: Config, share: slice) -> Iterator[Examples]:
    """Each image of `share` once, as it is. The last batch may be short, and there may be none."""
    indices = torch.arange(len(data.labels))[share]
    batches = [(0, batch) for batch in indices.split(config.batch_size) if len(batch)]
    return _read(data, batches, config, augment=False)


def _read(
    data: Data, batches: Iterable[tuple[int, Tensor]], config: Config, augment: bool
) -> Iterator[Examples]:
    """The examples of each (epoch, indices)."""
    if isinstance(data, Examples):
        for _, indices in batches:
            indices = indices.to(data.labels.device, non_blocking=True)
            yield Examples(data.images[indices], data.labels[indices])
        return

    from training.images import Images  # imports torchvision

    loader = DataLoader(
        Images(data, config.image_size, augment, config.pretrained_name),
        batch_sampler=(
            [(index, seed_for("image", config.seed, epoch, index)) for index in indices.tolist()]
            for epoch, indices in batches
        ),
        num_workers=config.workers,
        pin_memory=torch.cuda.is_initialized(),
    )
    for images, labels, problems in loader:
        # The other ranks await this step's gradients, so take it. Its result is never saved.
        for problem in filter(None, problems):
            fail_later(RunError(problem))
        yield Examples(images, labels)
