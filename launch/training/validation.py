"""Scoring a model on the validation images."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.batches import Data, batches_in_order
from training.config import Config
from training.digits import Examples
from training.failures import stop_if_any_rank_failed
from training.forward import autocast, to_device
from training.metrics import Record


def validate(model: nn.Module, data: Data, config: Config) -> Record:
    """Each rank scores its own images. No share is padded, so each image counts exactly once."""
    # Ranks in different groups have different statistics. Score those that get saved: rank 0's.
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            dist.broadcast(buffer, src=0)
    sums = _score(model, data, config, _own_share())
    stop_if_any_rank_failed()
    dist.all_reduce(sums)
    loss, correct, images = sums.tolist()
    return {
        "val_loss": loss / images,
        "val_accuracy": correct / images,
        "val_correct": int(correct),
        "val_images": int(images),
    }


def check_readable(data: Data, config: Config) -> None:
    """Read each image once, so that a bad one is named now and not after an epoch of training."""
    for _ in batches_in_order(data, config, _own_share()):
        pass
    stop_if_any_rank_failed()


def _own_share() -> slice:
    return slice(dist.get_rank(), None, dist.get_world_size())


def count_correct(model: nn.Module, data: Examples, config: Config) -> int:
    """On this rank alone."""
    return int(_score(model, data, config, slice(None))[1])


@torch.no_grad()
def _score(model: nn.Module, data: Data, config: Config, share: slice) -> Tensor:
    """The summed loss, the right answers and the images. In eval mode, no layer exchanges."""
    device = next(model.parameters()).device
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    model.eval()
    for batch in batches_in_order(data, config, share):
        images, labels = to_device(batch, config, device)
        with autocast(config, device):
            scores = model(images)
        sums[0] += nn.functional.cross_entropy(scores.float(), labels, reduction="sum")
        sums[1] += (scores.argmax(dim=1) == labels).sum()
        sums[2] += len(labels)
    return sums
