"""Hooks on every process group. torch has none for a group's end, so these wrap its methods."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# `destroy_process_group` calls the first on each group that it ends.
ENDING_METHODS = ("shutdown", "abort")

_hooks: dict[Callable[..., None], None] = {}  # in the order of their coming


def add_hook(hook: Callable[..., None]) -> None:
    """From now on, these methods of any group first call `hook(method's name, group, ...)`."""
    for name in (*ENDING_METHODS, "set_timeout"):
        _wrap(name)
    _hooks[hook] = None


@functools.cache
def _wrap(name: str) -> None:
    original = getattr(dist.ProcessGroup, name)

    def method(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        for hook in list(_hooks):
            hook(name, group, *arguments, **keywords)
        return original(group, *arguments, **keywords)

    # By the caller's name, pybind11 tells a subclass's call of its base from a new one.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(dist.ProcessGroup, name, functools.wraps(original)(method))
