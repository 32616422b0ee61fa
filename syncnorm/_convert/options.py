"""Which of our options a layer of another library's class obeys. Setting any other raises."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .._common.activations import KIND_OF_MODULE, TABLE
from .bytecode import names_in, strings_in


def names_used_by(cls: type, forward: Callable[..., Any] | None) -> set[str]:
    """In the class's methods, and in a forward that replaces its own, with that one's helpers."""
    members = [each for owner in cls.__mro__ for each in vars(owner).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    if forward:
        functions += [forward, *map(forward.__globals__.get, mentioned_by(forward))]
    return set().union(*map(mentioned_by, functions))


def mentioned_by(function: Any) -> set[str]:
    if not inspect.isfunction(function):
        return set()
    return names_in(function.__code__) | strings_in(function.__code__)


def check_not_ignored(layer: nn.Module, name: str, value: Any) -> None:
    """`name` is an option that nothing would read. Users' own attributes may be named alike."""
    if name == "activation":
        is_named = isinstance(value, str) and any(value == entry.name for entry in TABLE)
        is_option = is_named or type(value) in KIND_OF_MODULE
    else:
        is_option = value is not None and value is not False
    if is_option and not getattr(layer, name, None):
        raise ValueError(
            f"a converted {type(layer).__name__} would ignore {name}={value!r}, since its function "
            f"is that of its own class. For this option, put one of syncnorm's layers in its place."
        )
