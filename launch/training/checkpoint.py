"""The checkpoint's format: tensors and plain Python values, so `weights_only=True` loads it."""

import dataclasses
import io
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from training.config import Config
from training.failures import RunError

FORMAT_VERSION = 1

Checkpoint: TypeAlias = dict[str, Any]

_PARTS = {"format_version", "run", "progress", "model", "optimiser", "schedule", "scaler"}
# These may change on resuming. The images are known by their names and sizes, wherever they lie.
_FREE_KEYS = {
    "accept_changed_images", "checkpoint_every", "data", "device", "output", "timeout",
    "validation_data", "workers",
}  # fmt: skip
# These may change too, as they alter only roundings, but all ranks must have the same.
# What exchange=local alters shows in the group size.
_SPEED_KEYS = {"cuda_graphs", "exchange", "fuse", "memory_efficient"}
# The shipped configs changed this under runs in progress. Their checkpoints lack it, and go on.
DECAY_KEY = "decay_norms_and_biases"


def _fixed_settings(config: Config) -> dict[str, Any]:
    settings = dataclasses.asdict(config)
    settings["start_from"] = config.start_from and str(config.start_from)
    return {key: value for key, value in settings.items() if key not in _FREE_KEYS}


def describe_run(
    config: Config, classes: list[str], images: str, file_sizes: str = ""
) -> dict[str, Any]:
    """What must be the same to resume. `images` and `file_sizes` are fingerprints of the data."""
    run = {"world_size": dist.get_world_size(), "classes": classes, "images": images}
    return _fixed_settings(config) | run | {"file_sizes": file_sizes}


def differences(theirs: dict[str, Any], ours: dict[str, Any], ignored: Collection[str] = ()) -> str:
    """How two descriptions of a run differ, or nothing."""
    theirs = _fixed_settings(Config()) | theirs  # a key added since then had its default
    return "; ".join(
        f"the {key.replace('_', ' ')} differ"
        if key in ("classes", "images", "file_sizes")
        else f"{key} is {theirs.get(key)} there and {ours.get(key)} here"
        for key in theirs | ours
        if theirs.get(key) != ours.get(key) and key not in ignored
    )


def encode(run: dict[str, Any], state: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, "run": run, **state}, file)
    return file.getvalue()


def load(path: Path, refusal: Callable[[Path, str], RunError]) -> Checkpoint:
    """The checkpoint, if it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
            intact = archive.testzip() is None
        saved = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except PermissionError:
        raise
    except Exception:  # damage shows as many kinds
        saved = None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise refusal(path, "it is damaged, or isn't a checkpoint of this program")
    if saved["format_version"] > FORMAT_VERSION:
        raise refusal(
            path,
            f"it has format version {saved['format_version']}, "
            f"newer than this program's {FORMAT_VERSION}",
        )
    if missing := _PARTS - saved.keys():
        raise refusal(path, f"it is damaged: it lacks {', '.join(sorted(missing))}")
    return saved


def read(path: Path, run: dict[str, Any], accept_changed_images: bool = False) -> Checkpoint:
    """The checkpoint, if it is whole and `run` can go on from it."""
    saved = load(path, refusal)
    ignored = _SPEED_KEYS | ({DECAY_KEY} - saved["run"].keys())
    if changed := differences(saved["run"], run, ignored | {"file_sizes"}):
        raise refusal(path, f"it is from another run: {changed}")
    if differences(saved["run"], run, ignored) and not accept_changed_images:
        raise refusal(
            path,
            "the images have the same names but other file sizes. If you replaced some on purpose, "
            "such as unreadable ones, add accept_changed_images=true",
        )
    return saved


def refusal(path: Path, reason: str) -> RunError:
    return RunError(
        f"can't resume from {path}: {reason}. "
        f"The file is left as it is; to start afresh, set another output folder."
    )
