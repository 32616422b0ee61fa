"""What a forward read on trial, from the layer and from elsewhere, for each call to check."""

import functools
import types
from typing import Any

from ..._common.torch_compat import has_hooks_or_own_forward
from ..assumptions import Assumptions


class Expected:
    """Of one object, such as the layer, a layer inside it or a `functools.partial`.

    It doesn't refer to that object, so it keeps no model alive, and equal blocks can share one
    compiled graph. An owner of None is the object, and any other a class, a function or globals.
    """

    def __init__(self, cls: type) -> None:
        self.cls: Any = cls
        self.assumptions = Assumptions((), ())
        self.methods: tuple[str, ...] = ()  # its attributes that must be bound to it
        self.parts: tuple[tuple[Any, str, Expected], ...] = ()
        self.is_called = False

    def add_value(self, owner: Any, name: str, value: Any) -> None:
        entries = self.assumptions.entries
        if not any(each is owner and known == name for each, known, _ in entries):
            self.assumptions = Assumptions((*entries, (owner, name, value)), ())

    def add_part(self, owner: Any, name: str, cls: type) -> "Expected":
        for each, known, part in self.parts:
            if each is owner and known == name:
                return part
        part = Expected(cls)
        self.parts += ((owner, name, part),)
        return part

    def holds_for(self, value: Any) -> bool:
        if type(value) is not self.cls or self.assumptions.broken_for(value):
            return False
        if self.cls is functools.partial and len(value.args) > 0:  # these are never followed
            return False
        for name in self.methods:
            method = getattr(value, name)
            if not isinstance(method, types.MethodType) or method.__self__ is not value:
                return False
        for owner, name, part in self.parts:
            if not part.holds_for(getattr(value if owner is None else owner, name, None)):
                return False
        return True

    def calls_layer_with_hooks(self, value: Any) -> bool:
        """For a value that it holds for."""
        for owner, name, part in self.parts:
            inner = getattr(value if owner is None else owner, name)
            if part.is_called and has_hooks_or_own_forward(inner):
                return True
            if part.calls_layer_with_hooks(inner):
                return True
        return False
