"""What lets a fused class stand for its original.

The modules of one class may end up with several, as they fuse different calls or none. Code that
takes `type(block)` for the class of all such blocks, as FSDP's wrap policies do, must still work.

A fused class must not compare equal to its original. FSDP2 derives a class from each module's and
keeps it in a dict, and would then give a plain module the fused class, or the reverse.
"""

import abc
import contextlib
import copy
import functools
import sys
from typing import Any

from ..._common.torch_compat import is_fx_tracing
from ..subclassing import subclass
from .overrides import override_in

_ABSENT = object()


class StandsIn(abc.ABCMeta):  # so that a fused class can still be mixed with an abstract one
    """A class that merely derives from a fused one is an ordinary class."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if original := _original_of(cls):
            return isinstance(instance, original)
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, other: type) -> bool:
        if original := _original_of(cls):
            return type.__subclasscheck__(original, other)  # an ABC's own check would ask us again
        return super().__subclasscheck__(other)

    def __getattribute__(cls, name: str) -> Any:
        """torch.fx edits the code of the forward that it traces, so it must get the plain one."""
        member = super().__getattribute__(name)
        if name == "forward" and is_fx_tracing() and (override := override_in(member)):
            return getattr(override.owner, name)
        return member

    def __setattr__(cls, name: str, value: Any) -> None:
        """A patch of `type(block)` is one of the original, and so reaches every such block."""
        if not (original := _original_for(cls, name)):
            return super().__setattr__(name, value)
        for base in cls.__mro__:
            if override := override_in(vars(base).get(name)):
                override.reinstall()
        if override := override_in(value):  # a patch is being undone
            value = override.original
        displaced = vars(original).get(name, _ABSENT)
        setattr(original, name, value)
        # A forward may store a tensor in each step, so of data only the first and the last stay.
        stack = vars(cls)["_fusion_displaced"].setdefault(name, [])
        stack[1:] = filter(callable, stack[1:])
        stack.append(displaced)

    def __delattr__(cls, name: str) -> None:
        """unittest.mock undoes a patch by this, as it didn't find the name in the class itself."""
        if not (original := _original_for(cls, name)):
            return super().__delattr__(name)
        displaced = (vars(cls)["_fusion_displaced"].get(name) or [_ABSENT]).pop()
        if displaced is _ABSENT:
            delattr(original, name)
        else:
            setattr(original, name, displaced)


def stand_in(original: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    like = type.__new__(_metaclass(type(original)), original.__name__, (), names)
    fused = subclass(
        like, bases, names | members | {"_fusion_original": original, "_fusion_displaced": {}}
    )
    _register_with_diffusers(fused, original)
    return fused


def _register_with_diffusers(fused: type, original: type) -> None:
    """Its caches look up a block's exact class, and raise for one that they don't know."""
    helpers = sys.modules.get("diffusers.hooks._helpers")
    if registry := getattr(helpers, "TransformerBlockRegistry", None):
        with contextlib.suppress(ValueError):  # the original isn't there either
            registry.register(fused, copy.copy(registry.get(original)))


@functools.cache
def _metaclass(other: type) -> Any:
    return StandsIn if issubclass(StandsIn, other) else subclass(other, (StandsIn, other), {})


def _original_for(cls: type, name: str) -> type | None:
    """None for a member of our own, each of which cloudpickle sets when it loads the class."""
    return None if name in vars(cls) or name.startswith("_fusion_") else _original_of(cls)


def _original_of(cls: type) -> type | None:
    return vars(cls).get("_fusion_original")
