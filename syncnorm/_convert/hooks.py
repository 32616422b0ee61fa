"""Layers under the hooks of accelerate or diffusers, which replace `forward` on the instance.

Such a hook calls the method that the layer had when it was hooked, whatever its class has become.
Removing it leaves that method on the instance. Pickled models hold the name `run_forward`.
"""

import functools
import inspect
from types import MethodType
from typing import Any

from torch import nn

_HOOK_STATE = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook")


def run_forward(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """In place of a method of a class made at run time, which cloudpickle can't restore."""
    return type(layer).forward(layer, *arguments, **keywords)


def has_other_forward(layer: nn.Module) -> bool:
    """Whether the instance has a `forward` that is more than hooks around its class's."""
    return "forward" in vars(layer) and _place_of_method(layer, vars(layer), "forward") is None


def may_bypass_forward(layer: nn.Module) -> bool:
    """Like `has_other_forward`, but accelerate's mixed precision is known to call the method."""
    state = vars(layer)
    is_autocast = getattr(state.get("forward"), "__module__", "") == "accelerate.utils.operations"
    if is_autocast and _place_of_method(layer, state, "_original_forward"):
        return False
    return has_other_forward(layer)


def without_hooks(layer: nn.Module) -> nn.Module:
    """It or a shallow copy, whose `forward` is its class's and can be called on trial."""
    if "forward" not in vars(layer):
        return layer
    bare = object.__new__(type(layer))
    vars(bare).update({name: each for name, each in vars(layer).items() if name not in _HOOK_STATE})
    return bare


def set_class(layer: nn.Module, cls: type[nn.Module], *, is_original: bool = False) -> None:
    """Its hooks then run around the forward of that class."""
    place = _place_of_method(layer, vars(layer), "forward")
    object.__setattr__(layer, "__class__", cls)  # its own __setattr__ might refuse
    if place is None:
        return
    holder, name = place
    if holder is vars(layer) and name == "forward":  # its hooks have been removed
        del holder[name]
    elif is_original:
        holder[name] = MethodType(cls.forward, layer)
    elif isinstance(method := holder[name], MethodType):
        holder[name] = functools.partial(run_forward, layer)
        holder[name].__wrapped__ = method  # transformers reads a model's signature


def _place_of_method(
    layer: nn.Module, holder: dict[str, Any], name: str
) -> tuple[dict[str, Any], str] | None:
    """Where the innermost hook keeps the class's forward. None if it calls anything else."""
    call = holder.get(name)
    if isinstance(call, MethodType):
        is_own = call.__self__ is layer and call.__func__ is type(layer).forward
        return (holder, name) if is_own else None
    if type(call) is not functools.partial or call.keywords or [*map(id, call.args)] != [id(layer)]:
        return None
    if call.func is run_forward:
        return holder, name
    if not inspect.isfunction(call.func) or call.func.__name__ != "new_forward":
        return None
    if call.func.__module__ == "accelerate.hooks":
        return _place_of_method(layer, vars(layer), "_old_forward")
    if call.func.__module__ == "diffusers.hooks.hooks":
        reference = inspect.getclosurevars(call.func).nonlocals.get("function_reference")
        return _place_of_method(layer, getattr(reference, "__dict__", {}), "forward")
    return None
