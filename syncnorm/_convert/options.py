"""Which of our options a layer of another library's class obeys. Any other raises or warns."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from .._common.activations import KIND_OF_MODULE, NONE, TABLE
from .bytecode import names_in, strings_in
from .frozen import FrozenNorm

# A released program may keep any later activation, such as "gelu", in an attribute of its own,
# and any at all in a frozen norm's.
_LAST_RELEASED_KIND = KIND_OF_MODULE[nn.SiLU]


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
    kind = _kind_of(value) if name == "activation" else NONE
    is_option = kind != NONE if name == "activation" else value is not None and value is not False
    if not is_option or getattr(layer, name, None):
        return
    message = (
        f"a converted {type(layer).__name__} would ignore {name}={value!r}, since its function "
        f"is that of its own class. For this option, put one of syncnorm's layers in its place."
    )
    if kind <= _LAST_RELEASED_KIND and not isinstance(layer, FrozenNorm):
        raise ValueError(message)
    if not hasattr(layer, name):
        warnings.warn(message, stacklevel=3)


def _kind_of(value: Any) -> int:
    if isinstance(value, str):
        return next((kind for kind in KIND_OF_MODULE.values() if value == TABLE[kind].name), NONE)
    return KIND_OF_MODULE.get(type(value), NONE)
