"""Deciding, for one layer, whether and how it can be converted. Nothing here changes the layer."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.modules import FX_LEAF, SyncBatchNorm
from .._row_norm.modules import LayerNorm, RMSNorm
from . import forwards
from .classes import Forward, adapted_class
from .fusion.classes import recipe_of
from .recognise.permutations import permutations_of
from .refusal import CallsTorchNormError, UnconvertibleError

_Reading = TypeVar("_Reading")
Kind: TypeAlias = Literal["batch", "layer", "rms"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_TORCH_BASES: dict[Kind, type] = {"batch": _BatchNorm, "layer": nn.LayerNorm, "rms": nn.RMSNorm}
OUR_CLASSES: dict[Kind, type[nn.Module]] = {
    "batch": SyncBatchNorm,
    "layer": LayerNorm,
    "rms": RMSNorm,
}
_NAMES: dict[Kind, str] = {"batch": "batch_?norm", "layer": "layer_?norm", "rms": "rms_?norm"}
_TORCH_CLASSES = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)
_TORCH_LAZY_CLASSES: tuple[type, ...] = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_MODULE_STATE = frozenset(vars(nn.Module()))


class Plan(NamedTuple):
    kind: Kind
    new_class: type[nn.Module]
    attributes: dict[str, Any]
    how: str


class _Registration(NamedTuple):
    kind: Kind
    forward: Forward | None


_registered: dict[type, _Registration] = {}
# By name, so that the library needn't be imported.
_KNOWN = {
    "timm.layers.norm_act.BatchNormAct2d": _Registration("batch", forwards.run_timm_norm_act),
    "timm.layers.norm_act.SyncBatchNormAct": _Registration(
        "batch", forwards.run_timm_sync_norm_act
    ),
}


def register(
    cls: type[nn.Module], forward: Forward | None = None, *, kind: Kind | None = None
) -> type[nn.Module]:
    """Let `convert` swap layers of `cls`, and of its subclasses that inherit its forward.

    Args:
        forward: replaces the method, and takes the layer as its first argument. Without it the
            class's own stays, and must call `super().forward`, which then is syncnorm's.
        kind: "batch", "layer" or "rms"; needed if `cls` isn't a subclass of one of torch's norms.

    Returns `cls`, so that it can decorate a class.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register expects a subclass of torch.nn.Module, but got {cls!r}")
    if forward is not None and not inspect.isfunction(forward):
        raise TypeError(f"forward must be a function, but got {forward!r}")
    inherited = _inherited_kind(cls)
    if kind not in ((None, inherited) if inherited else KINDS):
        expected = repr(inherited) if inherited else "'batch', 'layer' or 'rms'"
        raise ValueError(f"kind must be {expected} for {cls.__name__}, but is {kind!r}")
    if forward is None and not (inherited and _reaches_torch_forward(cls)):
        raise ValueError(
            f"{cls.__name__}.forward doesn't call the forward of one of torch's norms through "
            f"super(), so register needs a forward to replace it with"
        )
    _registered[cls] = _Registration(inherited or kind or KINDS[0], forward)
    return cls


def is_ours(layer: nn.Module) -> bool:
    """Whether `revert` has work to do on it."""
    is_changed = "_converted_from" in vars(layer) or recipe_of(layer) is not None
    return is_changed or isinstance(layer, tuple(OUR_CLASSES.values()))


def is_frozen(layer: nn.Module) -> bool:
    return "FrozenBatchNorm" in type(layer).__name__


def kind_of(layer: nn.Module) -> Kind | None:
    """None for a layer that is no norm, or that only holds norms, as timm's blocks do."""
    if registration := _registration_for(type(layer)):
        return registration.kind
    if kind := _inherited_kind(type(layer)):
        return kind
    if not is_scripted(layer) and {"running_mean", "running_var"} <= layer._buffers.keys():
        return None if isinstance(layer, _InstanceNorm) else "batch"
    if next(layer.children(), None) is not None and not is_frozen(layer):
        return None
    name = getattr(layer, "original_name", None) if is_scripted(layer) else type(layer).__name__
    return next((kind for kind in KINDS if re.search(_NAMES[kind], str(name), re.I)), None)


class Planner:
    """Remembers what it has read of each forward, since a model has many layers alike."""

    def __init__(self) -> None:
        self._readings: dict[tuple[object, ...], Any] = {}
        self._inside_refused: set[int] = set()

    def plan(self, layer: nn.Module, kind: Kind) -> Plan:
        """Takes a layer before those inside it."""
        if kind == "batch" and id(layer) in self._inside_refused:
            raise UnconvertibleError("it is part of a batch norm that is left")
        try:
            _check_is_ordinary(layer)
            plan = self._choose(layer, kind)
            if taken := [name for name in _new_names(layer, plan) if hasattr(layer, name)]:
                raise UnconvertibleError(f"it has an attribute {taken[0]!r}, which syncnorm needs")
        except UnconvertibleError:
            if kind == "batch":
                self._inside_refused.update(map(id, layer.modules()))
            raise
        if kind == "batch" or type(layer) in _TORCH_CLASSES:
            plan.attributes.update(FX_LEAF)
        return plan

    def _choose(self, layer: nn.Module, kind: Kind) -> Plan:
        cls: Any = type(layer)
        base = _inner_base(layer, kind)
        attributes: dict[str, Any] = (
            {"_takes_any_weight": True} if isinstance(layer, nn.RMSNorm) else {}
        )

        def adapted(forward: Forward | None, how: str) -> Plan:
            return Plan(kind, adapted_class(cls, base, forward), attributes, how)

        if registration := _registration_for(cls):
            return adapted(registration.forward, "registered")
        if cls in _TORCH_CLASSES and not (kind == "batch" and hasattr(layer, "activation")):
            if kind == "batch":
                attributes["activation"] = None
            return Plan(kind, OUR_CLASSES[kind], attributes, "torch's own")
        if cls in _TORCH_LAZY_CLASSES:
            attributes.update(cls_to_become=SyncBatchNorm, activation=None)
            return adapted(None, "lazy")
        own_forwards = _own_forwards(cls)
        if _inherited_kind(cls) and not own_forwards:
            return adapted(None, "it has torch's forward")
        if kind == "batch":
            # Such as a ghost batch norm, whose small batches are its purpose.
            raise UnconvertibleError("it has a forward of its own: see syncnorm.register")

        names = {name for forward in own_forwards for name in _names_in(forward)}
        calls_function = bool(names & {"layer_norm", "rms_norm"})
        if calls_function and (permutations := self._once(permutations_of, layer)):
            attributes["_permutations"] = permutations
            return adapted(forwards.run_permuted, "it calls torch's function")
        if _inherited_kind(cls) and calls_function:
            return adapted(forwards.run_rerouted, "its forward is kept")
        if _inherited_kind(cls) and _reaches_torch_forward(cls):
            return adapted(None, "its forward is kept")
        from .recognise.formula import read_formula  # importing sympy takes half a second

        try:
            formula = self._once(read_formula, layer)
        except CallsTorchNormError:
            base = forwards.IsRerouted
            return adapted(forwards.run_rerouted, "its forward is kept")
        new_class = adapted_class(cls, forwards.HasFormula, forwards.run_formula)
        kind = "layer" if formula.centred else "rms"
        return Plan(kind, new_class, {"_formula": formula}, _describe(formula))

    def _once(self, read: Callable[[nn.Module], _Reading], layer: nn.Module) -> _Reading:
        settings = [
            (name, repr(value) if isinstance(value, (int, float, str, tuple)) else id(value))
            for name, value in vars(layer).items()
            if name not in _MODULE_STATE
        ]
        parts = [(name, each.shape) for name, each in layer.named_parameters()]
        key = (read, type(layer), *settings, *parts, *layer._buffers, *layer._modules)
        if key not in self._readings:
            try:
                self._readings[key] = read(layer)
            except UnconvertibleError as refusal:
                self._readings[key] = refusal
        reading: _Reading | UnconvertibleError = self._readings[key]
        if isinstance(reading, UnconvertibleError):
            raise reading
        return reading


def _describe(formula: forwards.Formula) -> str:
    features = ["LayerNorm's formula" if formula.centred else "RMSNorm's formula"]
    if formula.zero_centered:
        features.append("1 + weight")
    if any(early for _, early in formula.roundings.values()):
        features.append("rounded before the weight")
    return ", ".join(features)


def _check_is_ordinary(layer: nn.Module) -> None:
    if is_frozen(layer):
        raise UnconvertibleError("it is frozen, and has no statistics to synchronise")
    if is_scripted(layer):
        raise UnconvertibleError("it is compiled by TorchScript")
    if "forward" in vars(layer):
        raise UnconvertibleError("its forward has been replaced")
    if is_parametrized(layer):
        raise UnconvertibleError("it is parametrized: convert it first")
    if type(layer).__module__.startswith("torch.ao."):
        raise UnconvertibleError("it is quantised")
    is_lazy = isinstance(layer, LazyModuleMixin) or any(
        map(nn.parameter.is_lazy, layer.parameters())
    )
    if is_lazy and type(layer) not in _TORCH_LAZY_CLASSES:
        raise UnconvertibleError("it is lazy: run it once first")


def is_scripted(layer: nn.Module) -> bool:
    """By name, since torch is removing TorchScript."""
    return any(cls.__name__ == "ScriptModule" for cls in type(layer).__mro__)


def _new_names(layer: nn.Module, plan: Plan) -> list[str]:
    """The attributes that the converted layer would take for its options."""
    if plan.kind == "batch":
        has_group = isinstance(layer, nn.SyncBatchNorm) or not isinstance(layer, _BatchNorm)
        return [
            "exchange",
            "memory_efficient",
            "_normalise",
            *([] if has_group else ["process_group"]),
        ]
    if not issubclass(plan.new_class, (LayerNorm, RMSNorm)):
        return ["memory_efficient", "_formula", "_affine"]
    added = set(dir(OUR_CLASSES[plan.kind])) - set(dir(_TORCH_BASES[plan.kind]))
    return sorted(name for name in added if not name.startswith("__"))


def _inner_base(layer: nn.Module, kind: Kind) -> Any:
    if isinstance(layer, nn.SyncBatchNorm):
        return forwards.InnerSyncBatchNorm
    if isinstance(layer, _BatchNorm):
        return forwards.InnerBatchNorm
    return OUR_CLASSES[kind] if isinstance(layer, _TORCH_BASES[kind]) else nn.Module


def _inherited_kind(cls: type) -> Kind | None:
    return next((kind for kind, base in _TORCH_BASES.items() if issubclass(cls, base)), None)


def _registration_for(cls: type) -> _Registration | None:
    for each in cls.__mro__:
        if found := _registered.get(each) or _KNOWN.get(f"{each.__module__}.{each.__qualname__}"):
            return found
        if "forward" in vars(each):
            break
    return None


def _own_forwards(cls: type) -> list[Forward]:
    """The class's forward and those that it overrides, down to torch's."""
    found = []
    for each in cls.__mro__:
        if each in (*_TORCH_CLASSES, _BatchNorm, nn.Module):
            break
        if "forward" in vars(each):
            found.append(vars(each)["forward"])
    return found


def _reaches_torch_forward(cls: type) -> bool:
    return all({"super", "forward"} <= _names_in(forward) for forward in _own_forwards(cls))


def _names_in(function: Forward) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names) if code else set()
