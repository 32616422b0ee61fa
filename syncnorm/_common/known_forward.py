"""Noticing that a `forward` which our code stands in for has been patched or reloaded.

A patch of the norm function of torch's that it calls counts too.
"""

import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

# Each is torch's own function, or None for as long as only a patch of it has been seen.
NORM_FUNCTIONS: dict[str, Any] = dict.fromkeys(
    ("batch_norm", "layer_norm", "rms_norm", "group_norm", "instance_norm")
)


def _find_norm_functions() -> None:
    for name in NORM_FUNCTIONS:
        function = getattr(F, name)
        # functools.wraps copies a function's name, but not its globals or its code.
        if getattr(function, "__globals__", None) is vars(F) and function.__code__.co_name == name:
            NORM_FUNCTIONS[name] = function


_find_norm_functions()


def patched_function(names: Iterable[str]) -> str | None:
    """The first of these norm functions that isn't torch's own, as a message would name it."""
    return next((f"F.{name}" for name in names if is_patched(name)), None)


def is_patched(name: str) -> bool:
    if NORM_FUNCTIONS[name] is None and not is_dynamo_compiling():
        _find_norm_functions()  # the patch was older than the import of syncnorm, and may be gone
    return getattr(F, name) is not NORM_FUNCTIONS[name]


class KnownForward:
    """A class's forward as it was when it was accepted."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.function: Any = None
        self.code: Any = None  # IPython's %autoreload swaps this in place
        self.calls: tuple[str, ...] = ()  # of NORM_FUNCTIONS

    def accept(self) -> None:
        self.function = self.cls.forward
        self.code = getattr(self.function, "__code__", None)
        names = getattr(getattr(inspect.unwrap(self.function), "__code__", None), "co_names", ())
        self.calls = tuple(name for name in NORM_FUNCTIONS if name in names)

    def is_unchanged(self) -> bool:
        """Every call of a layer asks, so it usually calls no helper."""
        for name in self.calls:
            if getattr(F, name) is not NORM_FUNCTIONS[name] and is_patched(name):
                return False
        function = self.cls.forward
        return function is self.function and (self.code is None or function.__code__ is self.code)

    def has_same_code(self) -> bool:
        """Whatever has become of the functions that it calls."""
        function = self.cls.forward
        return function is self.function and (self.code is None or function.__code__ is self.code)


@functools.cache
def known_forward(cls: type) -> KnownForward:
    return KnownForward(cls)


def library_forward(cls: type) -> KnownForward:
    """For a class of torch's or timm's: it accepts the library's own code, and never a patch."""
    known = known_forward(cls)
    if known.function is None and _is_as_written(cls):
        known.accept()
    return known


def _is_as_written(cls: Any) -> bool:
    """By the globals and the code, which `functools.wraps` doesn't copy."""
    function = cls.forward
    if not inspect.isfunction(function):
        return False
    module = function.__globals__.get("__name__", "")
    methods = {(each.__module__, f"{each.__qualname__}.forward") for each in cls.__mro__}
    is_from_file = Path(function.__code__.co_filename).stem == module.rpartition(".")[2]
    return is_from_file and (module, function.__qualname__) in methods
