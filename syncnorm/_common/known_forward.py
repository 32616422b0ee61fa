"""Noticing that a `forward` which our code stands in for has been patched or reloaded."""

import functools
import inspect
from pathlib import Path
from typing import Any


class KnownForward:
    """A class's forward as it was when it was accepted."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.function: Any = None
        self.code: Any = None  # IPython's %autoreload swaps this in place

    def accept(self) -> None:
        self.function = self.cls.forward
        self.code = getattr(self.function, "__code__", None)

    def is_unchanged(self) -> bool:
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
