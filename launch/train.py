"""Train an image classifier with synchronised batch norm, on an image folder or on the digits.

torchrun --standalone --nproc-per-node 2 launch/train.py configs/digits.yaml
torchrun --standalone --nproc-per-node 8 launch/train.py configs/fine_tune.yaml data=photos
"""

import argparse
import dataclasses
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import syncnorm
from training import checkpoint
from training.architectures import new_model
from training.batches import Data, own_batches
from training.config import Config, ConfigError, read_config
from training.digits import CLASSES, Examples, load_splits
from training.failures import (
    RunError,
    fail_later,
    failing_together,
    require,
    stop_if_any_rank_failed,
)
from training.forward import autocast
from training.image_folder import find_splits
from training.metrics import Record
from training.output import Output
from training.trainer import Trainer, new_optimiser
from training.validation import check_readable, count_correct, validate
from training.weights import load_first_weights

__all__ = [
    "autocast",
    "count_correct",
    "main",
    "new_model",
    "new_optimiser",
    "own_batches",
    "run",
    "train",
]

CHECK_EVERY = 50  # steps between looks at whether a rank has failed: each waits for the device


def train(
    model: nn.Module,
    data: Data,
    config: Config,
    validation_set: Data | None = None,
    output: Output | None = None,
) -> list[Record]:
    """Train to the last epoch, from the checkpoint in `output` if any. Returns their records."""
    joint_batch = config.batch_size * dist.get_world_size()
    steps_per_epoch = len(data.labels) // joint_batch
    if steps_per_epoch == 0:
        raise ConfigError(
            f"batch_size {config.batch_size} on {dist.get_world_size()} ranks is more than the "
            f"{len(data.labels)} training images"
        )
    steps = config.epochs * steps_per_epoch
    any_batch = next(own_batches(data, dataclasses.replace(config, workers=0), steps_per_epoch))
    trainer = Trainer(model, config, steps, any_batch)

    def report_epoch() -> None:
        """A checkpoint is saved before this, so a run that resumes from there does it again."""
        history = trainer.progress.history
        if validation_set is not None:
            history[-1] |= validate(model, validation_set, config)
            model.train()
        if output:
            output.save_metrics(history)

    if output and (saved := output.load_checkpoint(config.accept_changed_images)):
        if checkpoint.DECAY_KEY not in saved["run"] and not config.decay_norms_and_biases:
            say(f"This run is older than {checkpoint.DECAY_KEY}, so it keeps decaying them.")
            as_it_began = dataclasses.replace(config, decay_norms_and_biases=True)
            trainer.optimiser.param_groups = new_optimiser(model, as_it_began).param_groups
            del output.run[checkpoint.DECAY_KEY]  # so that its next checkpoint is treated alike
        trainer.resume(saved, output.checkpoint_path, any_batch)
        del saved
        say(f"Resuming from {output.checkpoint_path} at step {trainer.progress.step} of {steps}.")
        if trainer.progress.step % steps_per_epoch == 0:
            report_epoch()
        else:
            output.save_metrics(trainer.progress.history)  # the files may be lost or torn
    elif validation_set is not None:
        check_readable(validation_set, config)
    progress = trainer.progress

    batches = own_batches(data, config, steps_per_epoch, progress.step)
    quiet = dist.get_rank() != 0
    timed_from, timed_step = time.perf_counter(), progress.step
    with tqdm(total=steps, initial=progress.step, unit="step", disable=quiet) as bar:
        for batch in batches:
            trainer.step(batch)
            bar.update()
            end_of_epoch = progress.step % steps_per_epoch == 0
            due = config.checkpoint_every and progress.step % config.checkpoint_every == 0
            if not (end_of_epoch or due or progress.step % CHECK_EVERY == 0):
                continue
            stop_if_any_rank_failed()
            trainer.stop_if_diverged()
            trainer.collect_loss()
            if end_of_epoch:
                seconds = time.perf_counter() - timed_from
                record: Record = {
                    "epoch": progress.step // steps_per_epoch,
                    "step": progress.step,
                    "images_per_second": (progress.step - timed_step) * joint_batch / seconds,
                    "train_loss": progress.loss_sum / steps_per_epoch,
                }
                progress.history.append(record)
                progress.loss_sum = 0.0
                bar.set_postfix(epoch=record["epoch"], loss=f"{record['train_loss']:.3f}")
            if output and (end_of_epoch or due):
                output.save_checkpoint(trainer.state())
            if end_of_epoch:
                report_epoch()
                timed_from, timed_step = time.perf_counter(), progress.step
    return progress.history


def load_data(config: Config, device: torch.device) -> tuple[Data, Data, dict[str, Any]]:
    """The training set, the validation set, and the description of a run on them."""
    if config.data is None:
        classes = [str(digit) for digit in range(CLASSES)]
        return *load_splits(device), checkpoint.describe_run(config, classes, "digits")
    require("torchvision", "an image folder")
    train_set, validation_set, classes = find_splits(config.data, config)
    images = train_set.fingerprint() + validation_set.fingerprint()
    sizes = train_set.size_fingerprint() + validation_set.size_fingerprint()
    return train_set, validation_set, checkpoint.describe_run(config, classes, images, sizes)


def check_ranks_agree(description: dict[str, Any]) -> None:
    """Each machine may have its own copy of the config and the images."""
    first = [description]
    dist.broadcast_object_list(first, src=0)
    with failing_together():
        if changed := checkpoint.differences(first[0], description):
            raise RunError(f"rank 0 has another run: {changed}")


def new_group(config: Config) -> dist.ProcessGroup | None:
    if config.group_size == "all" or not config.synchronises:
        return None
    try:
        return syncnorm.new_sync_group(config.group_size)
    except ValueError as error:
        raise ConfigError(f"group_size {config.group_size}: {error}") from None


def actual_group_size(config: Config, group: dist.ProcessGroup | None) -> int | list[int]:
    """What `node` or `all` comes to in this job. Groups of several sizes give a list."""
    sizes = [0] * dist.get_world_size()
    dist.all_gather_object(sizes, dist.get_world_size(group) if config.synchronises else 1)
    return sizes[0] if len(set(sizes)) == 1 else sorted(set(sizes))


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def say_what_was_found(classes: list[str], train_set: Data, validation_set: Data) -> None:
    names = ", ".join(map(repr, classes[:10])) + (", ..." if len(classes) > 10 else "")
    say(
        f"Found {len(classes)} classes ({names}), with {len(train_set.labels)} training "
        f"and {len(validation_set.labels)} validation images."
    )


def run(config: Config, device: torch.device) -> None:
    with failing_together():
        train_set, validation_set, description = load_data(config, device)
    check_ranks_agree(description)
    say_what_was_found(description["classes"], train_set, validation_set)
    group = new_group(config)
    description["group_size"] = actual_group_size(config, group)
    output = Output(config.output, description) if config.output else None
    with failing_together():
        torch.manual_seed(config.seed)
        size = train_set.images.size(-1) if isinstance(train_set, Examples) else config.image_size
        model = new_model(config, size, len(description["classes"]), device, group)
        if dist.get_rank() == 0 and not (output and output.resumes):
            load_first_weights(model, config, size, description["classes"])
    has_options = config.fuse or config.memory_efficient or config.exchange != "auto"
    if has_options and config.norm != "syncnorm":
        say(f"With norm {config.norm}, fuse, exchange and memory_efficient have no effect.")
    if output is None:
        say("Nothing will be saved: set output to a folder to keep the model and the metrics.")
    say(
        f"Training on {dist.get_world_size()} rank(s) of {config.batch_size} images, "
        f"on {device.type} over {dist.get_backend()}."
    )
    last = train(model, train_set, config, validation_set, output)[-1]
    name = "Validation" if config.data else "Test"
    correct, total = last["val_correct"], last["val_images"]
    say(f"{name} accuracy: {correct / total:.2%} ({correct} of {total})")


def join(config: Config) -> torch.device:
    device = None if config.device == "auto" else config.device
    try:
        return syncnorm.init_distributed(device=device, timeout=config.timeout)
    except ValueError as error:  # no GPU, for one
        sys.exit(f"error: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path, help="a YAML file; see configs/")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="see docs/training.md"
    )
    arguments = parser.parse_args()
    # The loss scaler skips the first steps by design, while it looks for a scale that fits.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
    try:
        config = read_config(arguments.config, arguments.overrides)
    except ConfigError as error:
        fail_later(error)
        config = Config()  # join all the same, or ranks with a good copy would wait for this one
    device = join(config)
    try:
        stop_if_any_rank_failed()
        run(config, device)
    except (ConfigError, RunError) as error:  # every rank gets these, or none
        dist.destroy_process_group()
        sys.exit(f"error: {error}")
    # Not after any other error: it could wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
