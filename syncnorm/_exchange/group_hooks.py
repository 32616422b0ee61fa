"""Hooks on every process group. torch has none for a group's end, so these wrap its methods."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# `destroy_process_group` calls the first on each group that it ends.
ENDING_METHODS = ("shutdown", "abort")


@functools.cache
def before_method(name: str, hook: Callable[..., None]) -> None:
    """From now on, `group.<name>(...)` first calls `hook(name, group, ...)`."""
    original = getattr(dist.ProcessGroup, name)

    @functools.wraps(original)
    def method(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        hook(name, group, *arguments, **keywords)
        return original(group, *arguments, **keywords)

    setattr(dist.ProcessGroup, name, method)
