"""Stopping every rank when one can't go on: alone, it would leave the others in a collective."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch.distributed as dist

from training.config import ConfigError


class RunError(Exception):
    """The images, the output folder or the installation can't be used, or the run diverged."""


_failures: list[Exception] = []


def fail_later(error: Exception) -> None:
    """Have the next `stop_if_any_rank_failed` raise `error` on every rank."""
    _failures.append(error)


def stop_if_any_rank_failed() -> None:
    """A collective: every rank must call it. The error has a line for each distinct failure."""
    errors: list[list[Exception]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(errors, _failures)
    _failures.clear()
    lines: dict[str, str] = {}
    for rank, own in enumerate(errors):
        for error in own:
            lines.setdefault(str(error), str(error) if all(errors) else f"on rank {rank}: {error}")
    if lines:
        first = next(own[0] for own in errors if own)
        raise type(first)("\n".join(lines.values()))


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raise the block's error on every rank. The block must not hold a collective."""
    try:
        yield
    except (ConfigError, RunError) as error:
        fail_later(error)
    except OSError as error:
        fail_later(RunError(str(error)))
    stop_if_any_rank_failed()


def require(package: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RunError(f"{needed_for} needs {package} ({error}): pip install {package}") from None
