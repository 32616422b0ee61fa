"""Converting a model in place, and reverting it. Both decide all before they change a layer."""

import contextlib
import itertools
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.lazy import LazyModuleMixin

from .._batch_norm.modules import FX_LEAF
from .._common import operators
from .._common.precision import OutDType
from .._common.weight_check import ChecksWeight
from .._exchange.groups import ROUTES, Exchange, MissingGroup, held_by, holder_of, route_of
from .classes import replaces_forward, unadapted
from .forwards import TIMM_NORM_ACTS
from .fusing_norms import FUSING_NORMS, MAY_FUSE
from .fusing_row_norms import is_fusing_row_norm
from .fusion.classes import recipe_of
from .fusion.kept_inputs import KEEPS_INPUT, find_kept_inputs, keep_inputs
from .fusion.notes import FUSE_ASKED
from .fusion.planning import apply_fusion, marked_norms, plan_fusion, unfused_class
from .group_norms import ConvertedGroupNorm
from .hooks import has_other_forward, set_class
from .kinds import BATCH, FROZEN, KINDS, Kind
from .layouts.following import find_routes
from .layouts.routes import ROUTE, Route
from .out_dtypes import GIVEN_OUT_DTYPE, check_out_dtype, give_out_dtype, is_given
from .plans import Plan, Planner, is_ours
from .refusal import CLASS_HAS_CHANGED, UnconvertibleError, a_few
from .registry import is_frozen, kind_of
from .selection import Names, selected_kinds, selected_layers

_Model = TypeVar("_Model", bound=nn.Module)
_Left = dict[str, list[tuple[str, nn.Module]]]  # by the reason, with their names

_KIND_OF_OURS: dict[type, Kind] = {
    cls: kind
    for kind in KINDS.values()
    for cls in (kind.ours, *kind.subclasses.values(), *kind.twins)
}
_TWINS = {ours: cls for kind in KINDS.values() for cls, ours in kind.subclasses.items()}
_TWINS |= {ours: cls for kind in KINDS.values() for ours, cls in kind.twins.items()}
_OWN_STATE = ["_converted_from", "_assumptions", "_weight_is_checked", KEEPS_INPUT, GIVEN_OUT_DTYPE]
_OWN_STATE += [name for kind in KINDS.values() for name in kind.state]


class _Default(str):
    """Equal to what a caller may pass, but not the same object."""


_NOT_GIVEN: Any = _Default("auto")


def convert(
    model: _Model,
    process_group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    memory_efficient: bool = False,
    exchange: Exchange = _NOT_GIVEN,
    out_dtype: OutDType = None,
    kinds: Names | None = None,
    include: Names | None = None,
    exclude: Names | None = None,
) -> _Model:
    """Put a model's batch, layer, RMS, group and instance norms on syncnorm's kernels.

    The model is changed in place, and its batch norms then synchronise across ranks. The layers
    stay the same objects, so their parameters, buffers, hooks and state-dict keys are kept, and an
    optimiser that was made earlier still works. Call this before you wrap the model in
    `DistributedDataParallel` or FSDP.

    A norm that syncnorm can't reproduce is left as it was, with a warning. `report` says what
    happened to each norm, and `revert` undoes the conversion. See docs/converting.md for which
    layers are converted, and docs/fusing.md for which code is fused.

    Args:
        model: Any `torch.nn.Module`, on any device. It may be a single norm.
        process_group: The ranks over which the batch norms synchronise, such as a group from
            `new_sync_group`. None means all ranks, except that an `nn.SyncBatchNorm` keeps the
            group that it has. A layer that is converted already keeps its group too, unless it lost
            that in a pickle.
        fuse: Whether to move neighbouring operations into the norms' kernels. A batch norm takes
            the add and the activation after it. A group or instance norm takes the activation after
            it, and a scale and shift between the two. A LayerNorm or an RMSNorm takes the add
            before it, and the scale and shift after it. To do that, `convert` reads the source of
            the modules that call the norms, and gives them subclasses with rewritten methods.
            Frozen batch norms are converted only with this option.
        memory_efficient: Whether each batch norm, LayerNorm and RMSNorm keeps its output for
            backward instead of its input, which saves memory if the next layer keeps the output
            anyway. The gradients are then less precise, and wrong where a weight is zero. Backward
            raises if the output has been changed in place, so a model with in-place activations
            needs `fuse` too. With `fuse`, a batch norm that is seen to need its input keeps it, and
            a warning names it.
        exchange: How the batch norms' ranks add up their statistics. "auto" uses an all-reduce,
            unless there is only one rank or no process group. "collective" uses it even on one
            rank. "peer" writes straight into the other GPUs' memory, within one machine. "local"
            never communicates. If you pass this argument, it also applies to layers that are
            converted already.
        out_dtype: "autocast" or a float dtype for the norms' outputs, as in `LayerNorm`. Every
            group and instance norm gets it. A LayerNorm or an RMSNorm gets it only if autocast
            would round its output anyway, so a residual stream keeps its precision. It also applies
            to layers that are converted already. None leaves each layer's setting.
        kinds: Which kinds of norm to convert: one of "batch", "layer", "rms", "group" and
            "instance", or a list of them. None means all.
        include: Converts only these layers and the layers inside them. It is a name as in
            `model.named_modules()`, or a list of names, and they may have shell wildcards, as
            `"*.q_norm"` has. None means the whole model.
        exclude: Leaves these layers and the layers inside them as they are, even if `include` names
            them. It is written as `include` is.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` isn't a `torch.nn.Module`, `process_group` isn't a group, or `include` or
            `exclude` holds something other than names.
        ValueError: `exchange`, `out_dtype` or one of `kinds` is unknown, or a name in `include` or
            `exclude` matches no layer. The model is then unchanged.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.GroupNorm(2, 8))
        syncnorm.convert(model, fuse=True, kinds="batch")
        assert isinstance(model[1], syncnorm.SyncBatchNorm)
        assert type(model[3]) is nn.GroupNorm
    """
    check_is_module("convert", model)
    switches = exchange is not _NOT_GIVEN
    exchange = ROUTES[route_of(exchange)]  # raises for an unknown one
    if not isinstance(process_group, ProcessGroup | int | None):  # an int, outside the group
        raise TypeError(f"process_group must be a ProcessGroup or None, but got {process_group!r}")
    check_out_dtype(out_dtype)
    chosen, planner = selected_kinds(kinds), Planner()
    given = {
        "memory_efficient": memory_efficient,
        "process_group": process_group,
        "exchange": exchange,
    }
    options = {kind: {name: given[name] for name in kind.options} for kind in KINDS.values()}
    options[FROZEN] = {}
    plans: list[tuple[str, nn.Module, Plan]] = []
    switching: list[Any] = []
    left: _Left = {}
    layers = selected_layers(model, include, exclude)
    for name, layer in layers.items():
        kind = kind_of(layer)
        if kind is None:
            continue
        if is_frozen(layer):  # it has nothing to synchronise, so leaving it needs no warning
            if fuse and BATCH in chosen and not is_ours(layer):
                with contextlib.suppress(UnconvertibleError):
                    plans.append((name, layer, planner.plan(layer, FROZEN)))
            continue
        try:
            if is_ours(layer):
                _check_has_options(layer, options[kind])
                if kind is BATCH and kind in chosen and switches:
                    switching.append(layer)
            elif kind in chosen or kind.is_recognised:  # a formula may show another kind
                plan = planner.plan(layer, kind)
                if plan.kind in chosen:
                    plans.append((name, layer, plan))
        except UnconvertibleError as refusal:
            if kind in chosen:
                left.setdefault(str(refusal), []).append((name, layer))

    operators.load()
    fusion = None
    if fuse:
        classes = {layer: type(layer) for layer in layers.values() if kind_of(layer) in chosen}
        classes |= {layer: plan.new_class for _, layer, plan in plans}
        norms = {
            layer: cls
            for layer, cls in classes.items()
            if issubclass(cls, FUSING_NORMS) or is_fusing_row_norm(cls)
        }
        fusion = plan_fusion(model, marked_norms(model) | norms)
    _warn_of("convert", left, stacklevel=3)
    batch_norms = {name: layer for name, layer in layers.items() if kind_of(layer) is BATCH}
    unfrozen = {name: layer for name, layer in batch_norms.items() if not is_frozen(layer)}
    keeping_input = find_kept_inputs(fusion, unfrozen, memory_efficient) if fusion else []
    for _, layer, plan in plans:
        _apply(layer, plan, options[plan.kind])
    for layer in switching:
        layer.exchange = exchange
    for (name, layer), kind in itertools.product(layers.items(), chosen):
        if isinstance(layer, kind.ours):
            kind.finish(layer, name, options[kind])
    if fusion:
        apply_fusion(fusion)
        keep_inputs(keeping_input)
    if out_dtype:
        taking = [kind for kind in chosen if kind.takes_out_dtype]
        ours = [layer for layer in layers.values() if is_ours(layer) and kind_of(layer) in taking]
        give_out_dtype(model, ours, out_dtype)
    _set_routes(model)
    if fuse and not (fusion and fusion.norms):
        vars(model)[FUSE_ASKED] = True
    for name, layer, _ in plans:
        if isinstance(layer, ChecksWeight):
            layer._check_new_weight(f"{name or 'the model'}, a")
    return model


def _set_routes(model: nn.Module) -> None:
    """Of all converted group and instance norms, since the classes around any may have changed."""
    norms = []
    for layer in model.modules():
        if isinstance(layer, ConvertedGroupNorm):
            _, _, forward = getattr(layer, "_syncnorm_recipe", (None, None, None))
            if replaces_forward(forward) and forward not in TIMM_NORM_ACTS:
                vars(layer)[ROUTE] = Route("convert doesn't follow a registered forward")
            else:
                norms.append(layer)
    for norm, route in find_routes(model, norms).items() if norms else ():
        vars(norm)[ROUTE] = route


def _check_has_options(layer: nn.Module, options: dict[str, Any]) -> None:
    for name, value in options.items():
        own = getattr(layer, name, None)
        if name == "memory_efficient" and KEEPS_INPUT in vars(layer):
            continue  # asked for before, and turned down
        if name == "exchange":
            continue  # it can be switched
        if value not in (None, False, own) and not isinstance(own, MissingGroup):
            raise UnconvertibleError(f"it is converted already, and keeps its {name}")


def _apply(layer: nn.Module, plan: Plan, options: dict[str, Any]) -> None:
    # An option that isn't given stays as the layer has it.
    kept = {name: getattr(layer, name, None) for name, value in options.items() if value is None}
    state, attributes = vars(layer), plan.attributes | options | kept
    replaced = {name: holder_of(state[name]) for name in attributes if name in state}
    state.update(attributes, _converted_from=unadapted(type(layer)))
    state["_conversion"] = {"how": plan.how, "added": tuple(attributes), "replaced": replaced}
    set_class(layer, plan.new_class)


def revert(model: _Model) -> _Model:
    """Give each converted layer and fused module its own class back.

    The model is changed in place, and keeps its parameters and buffers. Call this before
    TorchScript, ONNX export, quantisation, or any other tool that goes by a layer's exact type.

    A layer that was made as a syncnorm layer becomes the matching `torch.nn` layer. A layer is left
    as it is, with a warning, if torch has none like it, as for `AddRMSNorm`, or if it uses an
    option that torch's lacks, such as `activation`. See docs/converting.md for what each exporter
    needs.

    Args:
        model: Any `torch.nn.Module`, whether or not it has been converted.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` isn't a `torch.nn.Module`.
    """
    check_is_module("revert", model)
    revert_layers(
        {
            name: layer
            for name, layer in model.named_modules()
            if is_ours(layer) or unadapted(type(layer)) is not type(layer)
        }
    )
    for layer in model.modules():
        vars(layer).pop(FUSE_ASKED, None)
    return model


def revert_layers(layers: dict[str, nn.Module]) -> None:
    classes = []
    left: _Left = {}
    for name, layer in layers.items():
        try:
            classes.append((layer, _class_to_restore(layer)))
        except UnconvertibleError as refusal:
            left.setdefault(str(refusal), []).append((name, layer))
    _warn_of("revert", left, stacklevel=4)
    for layer in layers.values():
        vars(layer).pop(MAY_FUSE, None)
    for layer, restored in classes:
        if recipe_of(layer):
            set_class(layer, restored, is_original=True)
            continue
        state = vars(layer)
        conversion = state.pop("_conversion", None) or _as_if_converted(layer, restored)
        replaced = {name: held_by(value) for name, value in conversion["replaced"].items()}
        for name, value in replaced.items():
            if isinstance(value, MissingGroup):  # the layer may have been given one since
                replaced[name] = getattr(layer, name)
        for name in (*conversion["added"], *_OWN_STATE, *_own_options(type(layer))):
            state.pop(name, None)
        state.update(replaced)
        set_class(layer, restored, is_original=True)


def _as_if_converted(layer: nn.Module, restored: type) -> dict[str, Any]:
    """For a layer that a constructor made: ours, or that of a converted layer's class."""
    kind = next((kind for kind in KINDS.values() if isinstance(layer, kind.ours)), None)
    if kind is None:
        return {"added": (), "replaced": {}}
    needs = kind.twin_needs if issubclass(restored, kind.twin) else ()
    replaced = {name: getattr(layer, name) for name in needs}
    return {"added": (*kind.options, *FX_LEAF), "replaced": replaced}


def _own_options(cls: type) -> tuple[str, ...]:
    """With any of these set, a layer of this class computes what its original doesn't."""
    kind = _KIND_OF_OURS.get(cls)
    return kind.beyond_twin if kind else vars(cls)["_own_options"]


def _class_to_restore(layer: nn.Module) -> type[nn.Module]:
    if recipe := recipe_of(layer):
        return unfused_class(layer, recipe)
    cls = type(layer)
    original = vars(layer).get("_converted_from") or vars(cls).get("_converted_from")
    if cls not in _KIND_OF_OURS:
        if original is None:
            raise UnconvertibleError("torch has no such layer")
        if "_syncnorm_recipe" not in vars(cls):
            raise UnconvertibleError(CLASS_HAS_CHANGED)
    options = [name for name in _own_options(cls) if getattr(layer, name)]
    if options := [name for name in options if not is_given(layer, name)]:
        twin = "torch's layer" if cls in _KIND_OF_OURS else "its own class"
        raise UnconvertibleError(f"{twin} has no {options[0]}")
    if has_other_forward(layer):
        raise UnconvertibleError("its forward has been replaced")
    if original is None:
        return _TWINS.get(cls, _KIND_OF_OURS[cls].twin)
    has_run = issubclass(original, LazyModuleMixin) and not isinstance(layer, LazyModuleMixin)
    restored: type[nn.Module] = original.cls_to_become if has_run else original
    return restored


def check_is_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} expects a torch.nn.Module, but got {type(model).__name__}")


def _warn_of(function: str, left: _Left, stacklevel: int) -> None:
    layers = itertools.chain(*left.values())
    if labels := [f"{name or 'the model'} ({type(layer).__name__})" for name, layer in layers]:
        warnings.warn(
            f"syncnorm.{function} left these layers as they were: {a_few(labels, ', ')}. "
            f"Why: {a_few(list(left), '; ')}.",
            stacklevel=stacklevel,
        )
