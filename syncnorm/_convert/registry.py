"""Telling a layer's kind, by what users have registered or else by the layer itself."""

import inspect
import re
from typing import NamedTuple

from torch import nn

from .._common.known_forward import KnownForward, library_forward
from .._common.torch_compat import InstanceNormBase, buffers_of
from . import forwards
from .bytecode import calls_super_forward
from .classes import Forward, unadapted
from .kinds import BATCH, INSTANCE, KINDS, Kind, KindName, in_prose, inherited_kind, torch_class_of


class _Registration(NamedTuple):
    kind: Kind
    forward: Forward | None
    replaced: KnownForward


_registered: dict[type, _Registration] = {}
# By name, so that the library needn't be imported.
_KNOWN = {
    "timm.layers.norm_act.BatchNormAct2d": forwards.run_timm_norm_act,
    "timm.layers.norm_act.SyncBatchNormAct": forwards.run_timm_sync_norm_act,
    "timm.layers.norm_act.GroupNormAct": forwards.run_timm_group_norm_act,
    "timm.layers.norm_act.GroupNorm1Act": forwards.run_timm_group_norm_act,
}


def register(
    cls: type[nn.Module], forward: Forward | None = None, *, kind: KindName | None = None
) -> type[nn.Module]:
    """Let `convert` take a norm class of your own, which it would otherwise leave.

    A registration changes no layer by itself, so call `convert` afterwards. See
    docs/custom-norms.md for the classes that need none.

    Args:
        cls: A subclass of `torch.nn.Module`. The registration also covers its subclasses that
            inherit its `forward`.
        forward: A function that converted layers run instead of the class's method, with the layer
            as its first argument. `convert` sets `memory_efficient` on a batch norm, LayerNorm or
            RMSNorm, and `process_group` and `exchange` on a batch norm, for the function to pass
            on. None keeps the class's own method. That must call `super().forward`, which then runs
            syncnorm's code.
        kind: Which kind of norm it is: "batch", "layer", "rms", "group" or "instance". It may be
            None if `cls` is a subclass of one of torch's norms.

    Returns:
        `cls` itself, so that `register` can decorate a class.

    Raises:
        TypeError: `cls` isn't a subclass of `torch.nn.Module`, or `forward` isn't a function.
        ValueError: `kind` is missing, unknown or at odds with the class; or `forward` is None, and
            the class's own doesn't reach one of torch's norms through `super().forward`.

    Example:
        @syncnorm.register
        class NormThenTanh(nn.BatchNorm2d):
            def forward(self, x):
                return super().forward(x).tanh()


        assert isinstance(syncnorm.convert(NormThenTanh(8)), syncnorm.SyncBatchNorm)
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register expects a subclass of torch.nn.Module, but got {cls!r}")
    if forward is not None and not inspect.isfunction(forward):
        raise TypeError(f"forward must be a function, but got {forward!r}")
    inherited = inherited_kind(cls)
    if kind not in ((None, inherited.name) if inherited else tuple(KINDS)):
        expected = repr(inherited.name) if inherited else in_prose(map(repr, KINDS), "or")
        raise ValueError(f"kind must be {expected} for {cls.__name__}, but is {kind!r}")
    if forward is None and not (inherited and reaches_torch_forward(cls)):
        raise ValueError(
            f"{cls.__name__}.forward doesn't call the forward of one of torch's norms through "
            f"super(), so register needs a forward to replace it with"
        )
    replaced = KnownForward(cls)
    replaced.accept()
    _registered[cls] = _Registration(inherited or KINDS[str(kind)], forward, replaced)
    return cls


def is_frozen(layer: nn.Module) -> bool:
    return "FrozenBatchNorm" in type(layer).__name__


def kind_of(layer: nn.Module) -> Kind | None:
    """None for a layer that is no norm, or that only holds norms, as timm's blocks do."""
    original = vars(layer).get("_converted_from") or unadapted(type(layer))
    if registration := registration_for(original):
        return registration.kind
    if kind := inherited_kind(type(layer)):
        return kind
    if not is_scripted(layer) and {"running_mean", "running_var"} <= buffers_of(layer).keys():
        return INSTANCE if isinstance(layer, InstanceNormBase) else BATCH
    if next(layer.children(), None) is not None and not is_frozen(layer):
        return None
    name = getattr(layer, "original_name", None) if is_scripted(layer) else type(layer).__name__
    return next((KINDS[key] for key in KINDS if re.search(f"{key}_?norm", str(name), re.I)), None)


def is_scripted(layer: nn.Module) -> bool:
    """By name, since torch is removing TorchScript."""
    return any(cls.__name__ == "ScriptModule" for cls in type(layer).__mro__)


def registration_for(cls: type) -> _Registration | None:
    for each in cls.__mro__:
        if found := _registered.get(each):
            return found
        if forward := _KNOWN.get(f"{each.__module__}.{each.__qualname__}"):
            return _Registration(inherited_kind(each) or BATCH, forward, library_forward(each))
        if "forward" in vars(each):
            break
    return None


def own_forwards_of(cls: type) -> list[Forward]:
    """The class's forward and each that it overrides, down to torch's."""
    owners = cls.__mro__[: cls.__mro__.index(torch_class_of(cls))]
    return [vars(each)["forward"] for each in owners if "forward" in vars(each)]


def reaches_torch_forward(cls: type) -> bool:
    return all(map(calls_super_forward, own_forwards_of(cls)))
