"""A folder of images, with a sub-folder for each class."""

import dataclasses
import hashlib
import math
import os
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from training import output
from training.config import Config
from training.failures import RunError

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
    ".webp",
)  # fmt: skip
SIZES_SAMPLED = 10_000  # asking a network file system for a million sizes takes minutes

_TRAINING_SPLITS = {"train", "training"}
_OTHER_SPLITS = {"val", "valid", "validation", "test", "testing"}


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    root: Path
    names: list[str]  # relative to the root
    labels: list[int]

    def fingerprint(self) -> str:
        """Changes if an image is added, removed or renamed, but not if the root is moved."""
        return hashlib.sha256(ascii((self.names, self.labels)).encode()).hexdigest()

    def size_fingerprint(self) -> str:
        """Tells other images of the same names apart, by the sizes of evenly spaced files."""
        sample = self.names[:: math.ceil(len(self.names) / SIZES_SAMPLED)]
        sizes = [_file_size(self.root / name) for name in sample]
        return hashlib.sha256(ascii(sizes).encode()).hexdigest()


def find_splits(root: Path, config: Config) -> tuple[ImageFiles, ImageFiles, list[str]]:
    """The training images, the validation images, and the name of each label's class."""
    training = _names_by_class(root, config.output, config.validation_data)
    classes = list(training)
    training_splits = [name for name in classes if name.lower() in _TRAINING_SPLITS]
    if training_splits and any(name.lower() in _OTHER_SPLITS for name in classes):
        raise RunError(
            f"{root} holds the splits {', '.join(classes)}, not classes: "
            f"set data to {root / training_splits[0]}, and validation_data to another of them"
        )
    if len(classes) < 2:
        raise RunError(f"{root} needs a sub-folder for each class, but has only {classes[0]}")

    if config.validation_data is None:
        validation = {}
        for label, names in training.items():
            training[label], validation[label] = _hold_out(names, config.held_out)
        if not any(validation.values()):
            raise RunError(f"held_out {config.held_out} leaves no image of {root} to validate on")
    else:
        validation = _names_by_class(config.validation_data, config.output)
        if unknown := [label for label in validation if label not in training]:
            raise RunError(f"{config.validation_data / unknown[0]} is a class that {root} lacks")
    return (
        _labelled(root, training, classes),
        _labelled(config.validation_data or root, validation, classes),
        classes,
    )


def _file_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:  # it is reported when it is read
        return None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _is_earlier_output(files: list[str]) -> bool:
    """Among images, one such name may be chance. A run may have only its lock left."""
    has_images = any(map(_is_image, files))
    return len(output.FILES.intersection(files)) > 1 or (output.LOCK in files and not has_images)


def _names_by_class(
    root: Path, own_output: Path | None, validation_root: Path | None = None
) -> dict[str, list[str]]:
    """Sorted, since the order of a listing differs from one file system to the next."""

    def refuse(error: OSError) -> NoReturn:
        raise RunError(f"can't list the image folder {error.filename}: {error.strerror}")

    found: dict[str, list[str]] = {}
    skipped: list[str] = []
    visited: dict[str, str] = {}
    outputs: list[tuple[str, ...]] = []  # each run's folder, by its parts
    around_outputs: set[str] = set()  # these are classes only if they hold images too
    real_output = os.path.realpath(own_output) if own_output else ""
    real_validation_root = os.path.realpath(validation_root) if validation_root else None
    for folder, sub_folders, files in os.walk(root, onerror=refuse, followlinks=True):
        sub_folders[:] = sorted(name for name in sub_folders if not _is_hidden(name))
        parts = Path(folder).relative_to(root).parts
        real = os.path.realpath(folder)
        is_output = real == real_output or _is_earlier_output(files)
        if is_output:
            files = [file for file in files if file not in output.FILES]
            outputs.append(parts)
        if is_output or real_output.startswith(real + os.sep):
            around_outputs.update(parts[:1])
        if visited.setdefault(real, folder) != folder and (sub_folders or not is_output):
            raise RunError(
                f"{folder} is {visited[real]} again, through a symbolic link, "
                f"so its images would count more than once: remove the link"
            )
        if parts and real == real_validation_root:
            raise RunError(
                f"validation_data {validation_root} lies inside data {root}, "
                f"so its images would be trained on: move {folder} out"
            )
        if len(parts) == 1:
            found[parts[0]] = []
        for file in sorted(file for file in files if not _is_hidden(file)):
            is_example = parts and _is_image(file)
            (found[parts[0]] if is_example else skipped).append("/".join((*parts, file)))
    for parts in filter(None, outputs):
        if images := [name for name in found[parts[0]] if name.startswith("/".join(parts) + "/")]:
            raise RunError(
                f"{root.joinpath(*parts)} is a run's output folder, but also holds images such as "
                f"{images[0]}, which may or may not be a class's: keep runs outside {root}"
            )
    found = {label: names for label, names in found.items() if names or label not in around_outputs}
    if not found:
        raise RunError(f"{root} needs a sub-folder for each class, but has none")
    if empty := [label for label, names in found.items() if not names]:
        raise RunError(f"{root / empty[0]} holds no image ({' '.join(SUFFIXES)})")
    if skipped and dist.get_rank() == 0:
        print(f"Skipping {len(skipped)} file(s) that are no class's image, such as {skipped[0]!r}.")
    for label in sorted(around_outputs & found.keys()):
        if dist.get_rank() == 0:
            print(
                f"A run's output goes into {root / label}. That folder still counts as a class, "
                f"since it holds {len(found[label])} image(s), such as {found[label][0]!r}."
            )
    return found


def _hold_out(names: list[str], share: float) -> tuple[list[str], list[str]]:
    """Split by a hash of the name, so that runs of any seed are scored on the same images."""
    shuffled = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    count = min(round(share * len(names)), len(names) - 1)
    return sorted(shuffled[count:]), sorted(shuffled[:count])


def _labelled(root: Path, found: dict[str, list[str]], classes: list[str]) -> ImageFiles:
    names: list[str] = []
    labels: list[int] = []
    for label, name in enumerate(classes):
        names += found.get(name, [])
        labels += [label] * len(found.get(name, []))
    return ImageFiles(root, names, labels)
