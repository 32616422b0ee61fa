"""Deciding, for one layer, whether and how it can be converted. Nothing here changes the layer."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.modules import FX_LEAF
from .._common.known_forward import known_forward, library_forward, patched_function
from .._common.torch_compat import InstanceNormBase, buffers_of, children_of
from . import forwards, registry
from .bytecode import calls_super_forward, direct_names_in
from .classes import Forward, adapted_class, replaces_forward, unadapted
from .frozen import FrozenNorm
from .fusion.classes import recipe_of
from .hooks import has_other_forward, without_hooks
from .kinds import (
    BATCH,
    FROZEN,
    GROUP,
    INSTANCE,
    KINDS,
    LAYER,
    RMS,
    Kind,
    inherited_kind,
    torch_class_of,
)
from .recognise import readings
from .recognise.readings import Attributes, Reader, formula_attributes, permutation_attributes
from .recognise.stand_in import as_instance_of
from .refusal import CallsTorchNormError, UnconvertibleError

_MODULE_STATE = frozenset(vars(nn.Module()))
# The methods that torch's forward is made of, and that ours doesn't call.
_INSTANCE_NORM_STEPS = sorted(
    name
    for name, member in vars(InstanceNormBase).items()
    if inspect.isfunction(member) and not hasattr(nn.Module, name)
)
_BASES_WITH_FORMULA = {LAYER: forwards.LayerNormWithFormula, RMS: forwards.RMSNormWithFormula}


class Plan(NamedTuple):
    kind: Kind
    new_class: type[nn.Module]
    attributes: dict[str, Any]
    how: str


def is_ours(layer: nn.Module) -> bool:
    """Whether `revert` has work to do on it."""
    is_changed = "_converted_from" in vars(layer) or recipe_of(layer) is not None
    return is_changed or any(isinstance(layer, kind.ours) for kind in KINDS.values())


def why_bypassed(layer: nn.Module) -> str | None:
    """What keeps a layer of ours from running our code. None if nothing does."""
    if has_other_forward(layer):
        return "its forward has been replaced since"
    cls: Any = type(layer)
    original = vars(layer).get("_converted_from")
    if original is None:
        return None
    _, _, forward = getattr(cls, "_syncnorm_recipe", (None, None, None))
    keeps_forward = forward is None and not registry.reaches_torch_forward(original)
    is_stale = replaces_forward(forward) and not known_forward(original).has_same_code()
    if keeps_forward or is_stale or not _reaches_our_forward(cls):
        return "its class's forward has been replaced since"
    if patched := patched_function(_functions_behind(original, forward)):
        return f"{patched} has been patched"
    if forward in (None, forwards.run_timm_sync_norm_act):
        return _torch_patch(cls, "has been patched since")
    # Any other class keeps our kernels when it changes.
    if forward in (forwards.run_formula, *forwards.FROZEN_FORWARDS):
        assumptions: Any = layer._assumptions
        changed = assumptions.broken_for(layer) if assumptions else "forward"
        what = "its class's code" if changed in ("forward", "__code__") else changed
        return f"{what} has changed since, so its own forward runs" if changed else None
    return None


def _functions_behind(original: type, forward: Forward | None) -> tuple[str, ...]:
    """Those of torch's norm functions whose patches a converted layer checks for."""
    if forward in (forwards.run_rerouted, forwards.run_permuted):
        return ("layer_norm", "rms_norm")
    if forward is forwards.run_group_rerouted:
        return ("group_norm", "instance_norm")
    if forward is None and issubclass(original, InstanceNormBase):
        return ("instance_norm",)
    if forward is None or forward is forwards.run_timm_sync_norm_act:
        return known_forward(torch_class_of(original)).calls
    return known_forward(original).calls if replaces_forward(forward) else ()


def _reaches_our_forward(cls: type) -> bool:
    for forward in (vars(each)["forward"] for each in cls.__mro__ if "forward" in vars(each)):
        if getattr(forward, "__globals__", {}).get("__name__", "").startswith("syncnorm."):
            return True
        if not calls_super_forward(forward):
            break
    return False


def _torch_patch(cls: type, verb: str) -> str | None:
    ancestor = torch_class_of(cls)
    if ancestor is nn.Module or library_forward(ancestor).has_same_code():
        return None
    return f"nn.{ancestor.__name__}.forward {verb}"


class Planner:
    """Remembers what it has read of each forward, since a model has many layers alike."""

    def __init__(self) -> None:
        self._readings: dict[tuple[object, ...], Any] = {}
        self._last_frozen: dict[tuple[object, ...], Attributes] = {}
        self._inside_refused: set[tuple[Kind, int]] = set()

    def plan(self, layer: nn.Module, kind: Kind) -> Plan:
        """Takes a layer before those inside it."""
        if (kind, id(layer)) in self._inside_refused:
            raise UnconvertibleError(f"it is part of a {kind.title} that is left")
        if not has_other_forward(layer):
            layer = without_hooks(layer)
        if (original := unadapted(type(layer))) is not type(layer):  # made by type(converted)(...)
            layer = as_instance_of(original, layer)
        try:
            _check_is_ordinary(layer, kind)
            plan = self._read_frozen(layer) if kind is FROZEN else self._choose(layer, kind)
            _check_functions(layer, plan)
            reserved = plan.kind.reserved(layer, plan.new_class)
            if taken := [name for name in reserved if hasattr(layer, name)]:
                raise UnconvertibleError(f"it has an attribute {taken[0]!r}, which syncnorm needs")
        except UnconvertibleError:
            if kind is BATCH:
                self._inside_refused.update((kind, id(each)) for each in layer.modules())
            raise
        if kind.is_fx_leaf or type(layer) in kind.torch_classes:
            plan.attributes.update(FX_LEAF)
        return plan

    def _choose(self, layer: nn.Module, kind: Kind) -> Plan:
        cls: Any = type(layer)
        bases = (new for old, new in kind.bases.items() if issubclass(cls, old))
        base = next(bases, kind.other_base)
        is_subclass = base is not kind.other_base
        attributes = dict(kind.attributes if is_subclass else ())
        # The options that our class sets in its constructor, which a conversion doesn't run.
        unset = dict.fromkeys(name for name in kind.beyond_twin if not hasattr(kind.ours, name))

        def adapted(forward: Forward | None, how: str) -> Plan:
            return Plan(kind, adapted_class(cls, base, forward), attributes, how)

        registration = registry.registration_for(cls)
        replacement = registration.forward if registration else None
        if replacement is None or replacement in forwards.TIMM_NORM_ACTS:
            patch = _torch_patch(cls, "has been patched")
            if patch and registry.reaches_torch_forward(cls):
                raise UnconvertibleError(patch)
        if registration:
            is_sound = registration.replaced.has_same_code()
            if not (is_sound if replacement else registry.reaches_torch_forward(cls)):
                raise UnconvertibleError("its class's forward has been patched or reloaded")
            known_forward(cls).accept()
            return adapted(replacement, "registered")
        is_torchs = cls in kind.torch_classes and not any(hasattr(layer, name) for name in unset)
        if is_torchs or cls in kind.lazy_classes:
            ours: Any = kind.ours
            ours = (
                adapted_class(cls, ours, None) if kind is BATCH else kind.subclasses.get(cls, ours)
            )
            return Plan(kind, ours, attributes | unset, "torch's own" if is_torchs else "lazy")
        own_forwards = [direct_names_in(each) for each in registry.own_forwards_of(cls)]
        if is_subclass and not own_forwards:
            known_forward(cls).accept()
            return adapted(None, "it has torch's forward")
        if kind in (GROUP, INSTANCE):
            if any(names & {"group_norm", "instance_norm"} for names in own_forwards):
                return adapted(forwards.run_group_rerouted, "its forward is kept")
            if is_subclass and registry.reaches_torch_forward(cls):
                return adapted(None, "its forward is kept")
        if not kind.is_recognised:
            # Such as a ghost batch norm, whose small batches are its purpose.
            raise UnconvertibleError("it has a forward of its own: see syncnorm.register")

        calls_function = any(names & {"layer_norm", "rms_norm"} for names in own_forwards)
        if calls_function and (reading := self._once(permutation_attributes, layer)):
            attributes.update(reading)
            return adapted(forwards.run_permuted, "it calls torch's function")
        # Reading is slow, and only a forward that widens its input has one dtype to read.
        widens = is_subclass and any(names & {"float", "float32"} for names in own_forwards)
        reaches_torch = registry.reaches_torch_forward(cls)
        if widens and (calls_function or reaches_torch) and (own := self._own_formula(layer, kind)):
            attributes.update(own)
            base = _BASES_WITH_FORMULA[kind]
            return adapted(forwards.run_formula, _describe(own["_formula"]))
        # As in `nn.LayerNorm.forward(self, x)`, which goes past our class to torch's function.
        names_base = any({kind.twin.__name__, "forward"} <= names for names in own_forwards)
        if is_subclass and (calls_function or (names_base and not reaches_torch)):
            return adapted(forwards.run_rerouted, "its forward is kept")
        if is_subclass and reaches_torch:
            return adapted(None, "its forward is kept")
        try:
            reading = self._once(formula_attributes, layer)
        except CallsTorchNormError:
            base = forwards.IsRerouted
            return adapted(forwards.run_rerouted, "its forward is kept")
        new_class = adapted_class(cls, forwards.HasFormula, forwards.run_formula)
        formula = reading["_formula"]
        return Plan(LAYER if formula.centred else RMS, new_class, dict(reading), _describe(formula))

    def _own_formula(self, layer: nn.Module, kind: Kind) -> Attributes | None:
        """For a subclass of torch's layer: its reading, if it computes what that layer does."""
        try:
            reading = self._once(formula_attributes, layer)
        except UnconvertibleError:
            return None
        formula = reading["_formula"]
        is_alike = formula.centred == (kind is LAYER) and formula.weight in ("weight", None)
        is_row = len(layer.normalized_shape) == 1  # type: ignore[arg-type]
        return reading if is_alike and is_row and not formula.zero_centered else None

    def _read_frozen(self, layer: nn.Module) -> Plan:
        cls: Any = type(layer)
        if inherited_kind(cls):
            raise UnconvertibleError("it derives from one of torch's norms")
        if children_of(layer):
            read, forward = readings.frozen_act_attributes, forwards.run_frozen_act
        else:
            read, forward = readings.frozen_attributes, forwards.run_frozen
        # Reading is slow, and such layers differ mostly in a width that their forward never reads.
        key = (cls, *_parts_of(layer))
        if not readings.fits(reading := self._last_frozen.get(key, {}), layer):
            reading = self._last_frozen[key] = self._once(read, layer)
        return Plan(FROZEN, adapted_class(cls, FrozenNorm, forward), dict(reading), "frozen")

    def _once(self, read: Reader, layer: nn.Module) -> Attributes:
        settings = [
            (name, repr(value) if isinstance(value, (int, float, str, tuple)) else id(value))
            for name, value in vars(layer).items()
            if name not in _MODULE_STATE
        ]
        key = (read, type(layer), *settings, *_parts_of(layer))
        if key not in self._readings:
            try:
                self._readings[key] = read(layer)
            except UnconvertibleError as refusal:
                self._readings[key] = refusal
        reading: Attributes | UnconvertibleError = self._readings[key]
        if isinstance(reading, UnconvertibleError):
            raise reading
        return reading


def _parts_of(layer: nn.Module) -> list[object]:
    shapes = [(name, each.shape) for name, each in layer.named_parameters()]
    buffers = [(name, each is None) for name, each in buffers_of(layer).items()]
    return [*shapes, *buffers, *children_of(layer)]


def _describe(formula: forwards.Formula) -> str:
    features = ["LayerNorm's formula" if formula.centred else "RMSNorm's formula"]
    if form := formula.form:
        if form.over_channels:
            features.append("over the channels")
        if form.group_size:
            features.append(f"in groups of {form.group_size}")
        if gate := form.gate:
            activation = "sigmoid" if gate.is_sigmoid else "SiLU"
            features.append(f"{activation} gate {'first' if gate.is_first else 'last'}")
        if len(form.ranks) < 4:
            features.append(f"for {' or '.join(f'{rank}-D' for rank in form.ranks)} inputs")
    if formula.zero_centered:
        features.append("1 + weight")
    if any(early for _, early in formula.roundings.values()):
        features.append("rounded before the weight")
    if formula.rounds_less:
        features.append("fewer roundings in half precision")
    return ", ".join(features)


def _check_functions(layer: nn.Module, plan: Plan) -> None:
    _, _, forward = getattr(plan.new_class, "_syncnorm_recipe", (None, None, None))
    patched = patched_function(_functions_behind(type(layer), forward))
    if patched and plan.kind is not BATCH:  # which runs the patch, since it must still synchronise
        raise UnconvertibleError(f"{patched} has been patched")


def _check_is_ordinary(layer: nn.Module, kind: Kind) -> None:
    if registry.is_scripted(layer):
        raise UnconvertibleError("it is compiled by TorchScript")
    if "forward" in vars(layer):
        raise UnconvertibleError("its forward has been replaced")
    if is_parametrized(layer):
        raise UnconvertibleError("it is parametrized: convert it first")
    if type(layer).__module__.startswith("torch.ao."):
        raise UnconvertibleError("it is quantised")
    is_lazy = any(map(nn.parameter.is_lazy, layer.parameters()))
    if (is_lazy or isinstance(layer, LazyModuleMixin)) and type(layer) not in kind.lazy_classes:
        raise UnconvertibleError("it is lazy: run it once first")
    if isinstance(layer, InstanceNormBase):
        torchs = torch_class_of(type(layer))
        for name in _INSTANCE_NORM_STEPS:
            if inspect.getattr_static(layer, name) is not getattr(torchs, name, None):
                raise UnconvertibleError(f"it has its own {name}")
