"""Train a small residual CNN with synchronised batch norm, or a transformer, on handwritten digits.

torchrun --standalone --nproc-per-node 2 launch/train.py configs/digits.yaml
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import cluster
import syncnorm
from config import Config, ConfigError, read_config
from digits import CLASSES, Examples, load_splits
from model import residual_cnn
from transformer import HEADS, Transformer


def new_model(config: Config, image_size: int) -> nn.Module:
    if config.model == "cnn":
        return syncnorm.convert(residual_cnn(config.width, CLASSES))
    if config.width % HEADS:
        raise ConfigError(f"width {config.width} can't be divided among {HEADS} attention heads")
    return Transformer(config.width, CLASSES, image_size)


def new_optimiser(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    if config.model == "transformer":
        return torch.optim.AdamW(model.parameters(), config.lr, weight_decay=config.weight_decay)
    return torch.optim.SGD(
        model.parameters(), config.lr, momentum=0.9, weight_decay=config.weight_decay
    )


def autocast(config: Config, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=config.precision == "bfloat16")


def own_batches(data: Examples, config: Config, steps_per_epoch: int) -> Iterator[Examples]:
    """Every rank shuffles alike, and takes its own slice of each joint batch."""
    shuffler = torch.Generator().manual_seed(config.seed)
    shape = (steps_per_epoch, dist.get_world_size(), config.batch_size)
    for _ in range(config.epochs):
        order = torch.randperm(len(data.labels), generator=shuffler).to(data.labels.device)
        for indices in order[: torch.Size(shape).numel()].view(shape)[:, dist.get_rank()]:
            yield Examples(data.images[indices], data.labels[indices])


def train(model: nn.Module, data: Examples, config: Config) -> None:
    steps_per_epoch = len(data.labels) // (config.batch_size * dist.get_world_size())
    if steps_per_epoch == 0:
        raise ConfigError(
            f"batch_size {config.batch_size} on {dist.get_world_size()} ranks is more than the "
            f"{len(data.labels)} training images"
        )
    steps = config.epochs * steps_per_epoch
    parallel = DistributedDataParallel(model)
    optimiser = new_optimiser(model, config)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, config.lr, total_steps=steps)

    batches = own_batches(data, config, steps_per_epoch)
    progress = tqdm(batches, total=steps, unit="step", disable=dist.get_rank() != 0)
    loss_sum = torch.zeros((), device=data.images.device)
    for step, (images, labels) in enumerate(progress, start=1):
        with autocast(config, images.device):
            loss = nn.functional.cross_entropy(parallel(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        loss_sum += loss.detach()
        if step % steps_per_epoch == 0:  # reading the loss waits for the device, so do it rarely
            progress.set_postfix(
                epoch=step // steps_per_epoch, loss=f"{loss_sum.item() / steps_per_epoch:.3f}"
            )
            loss_sum.zero_()


@torch.no_grad()
def count_correct(model: nn.Module, data: Examples, config: Config) -> int:
    model.eval()
    with autocast(config, data.images.device):
        scores: Tensor = model(data.images)
    return int((scores.argmax(dim=1) == data.labels).sum())


def run(config: Config, device: torch.device) -> None:
    train_set, test_set = load_splits(device)
    torch.manual_seed(config.seed)
    model = new_model(config, train_set.images.size(-1)).to(device)
    if config.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dist.get_rank() == 0:
        print(
            f"Training on {dist.get_world_size()} rank(s) of {config.batch_size} images, "
            f"on {device.type} over {dist.get_backend()}.",
            flush=True,
        )
    train(model, train_set, config)
    if dist.get_rank() == 0:  # eval exchanges nothing, so one rank can do it alone
        correct, total = count_correct(model, test_set, config), len(test_set.labels)
        print(f"Test accuracy: {correct / total:.2%} ({correct} of {total})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path, help="a YAML file; see configs/")
    try:
        config = read_config(parser.parse_args().config)
        run(config, cluster.join())
    except ConfigError as error:
        sys.exit(f"error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
