"""Converting a model in place, and reverting it. Both decide all before they change a layer."""

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.lazy import LazyModuleMixin

from .. import _native
from .._batch_norm.modules import FX_LEAF, SyncBatchNorm
from .._common.weight_check import ChecksWeight
from .._exchange.groups import Exchange, MissingGroup, check_exchange, held_by, holder_of
from .._exchange.layer_tags import LayerName
from .._row_norm import op as _row_operators
from .._row_norm.modules import LayerNorm, RMSNorm
from .fused_calls import MAY_FUSE
from .fusion.classes import recipe_of
from .fusion.kept_inputs import KEEPS_INPUT, find_kept_inputs, keep_inputs
from .fusion.planning import Fusion, apply_fusion, marked_norms, plan_fusion, unfused_class
from .plans import Kind, Plan, Planner, is_frozen, is_ours, kind_of
from .refusal import UnconvertibleError
from .selection import Names, selected_kinds, selected_layers

_Model = TypeVar("_Model", bound=nn.Module)

_TWINS: dict[type, type[nn.Module]] = {
    SyncBatchNorm: nn.SyncBatchNorm,
    LayerNorm: nn.LayerNorm,
    RMSNorm: nn.RMSNorm,
}
# With any of these set, a layer computes what its twin doesn't.
_BEYOND_TWINS = ("activation", "out_dtype", "zero_centered_weight", "round_before_weight")
_OWN_STATE = (
    "_converted_from",
    "_weight_is_checked",
    "_sync_name",
    "_sync_group",
    "_tracks_repeats",
    KEEPS_INPUT,
)


def convert(
    model: _Model,
    process_group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    memory_efficient: bool = False,
    exchange: Exchange = "auto",
    kinds: Names | None = None,
    include: Names | None = None,
    exclude: Names | None = None,
) -> _Model:
    """Put `model`'s batch norms, LayerNorms and RMSNorms on syncnorm's kernels, in place.

    The layers stay the same objects, so their parameters, buffers, hooks, modes and sharing are
    kept. A norm whose function can't be kept is left alone with a warning; `report` lists them all.

    Args:
        process_group: for the batch norms. Without it, an `nn.SyncBatchNorm` keeps its own.
            A loaded `SyncBatchNorm` that lacks its group gets this one.
        fuse: run the activation after a batch norm, and an add between the two, in its kernels.
            The modules that call them take on subclasses with rewritten methods.
        memory_efficient: keep each norm's output for backward, and not its input. With `fuse`,
            batch norms that are seen to need their input keep it, and a warning names them.
        kinds: any of "batch", "layer" and "rms"; by default, all.
        include, exclude: names as in `model.named_modules()`, with shell wildcards. A name also
            stands for the layers inside it.

    Returns `model`.
    """
    check_is_module("convert", model)
    check_exchange(exchange)
    if not isinstance(process_group, ProcessGroup | int | None):  # an int, outside the group
        raise TypeError(f"process_group must be a ProcessGroup or None, but got {process_group!r}")
    chosen, planner = selected_kinds(kinds), Planner()
    plans: list[tuple[str, nn.Module, Plan]] = []
    left: dict[str, list[str]] = {}
    layers = selected_layers(model, include, exclude)
    for name, layer in layers.items():
        kind = kind_of(layer)
        if kind is None or is_frozen(layer):
            continue
        try:
            if is_ours(layer):
                _check_has_options(layer, _options(kind, process_group, memory_efficient, exchange))
            elif kind == "batch" and kind not in chosen:
                continue
            elif (plan := planner.plan(layer, kind)).kind in chosen:
                plans.append((name, layer, plan))
        except UnconvertibleError as refusal:
            if kind in chosen:
                left.setdefault(str(refusal), []).append(_label(name, layer))

    _native.load()
    if any(plan.kind != "batch" for *_, plan in plans):
        _row_operators.load()
    fusion = _plan_fusion(model, layers, plans) if fuse and "batch" in chosen else None
    _warn_of("convert", left, stacklevel=3)
    keeping_input = find_kept_inputs(fusion, layers, memory_efficient) if fusion else []
    for _, layer, plan in plans:
        _apply(layer, plan, _options(plan.kind, process_group, memory_efficient, exchange))
    for name, layer in layers.items():
        if isinstance(layer, SyncBatchNorm) and "batch" in chosen:
            if name and layer._sync_name is None:
                layer._sync_name = LayerName(name)
            if process_group is not None and isinstance(layer.process_group, MissingGroup):
                layer.process_group = process_group
    if fusion:
        apply_fusion(fusion)
        keep_inputs(keeping_input)
    for name, layer, _ in plans:
        if isinstance(layer, ChecksWeight):
            layer._check_new_weight(f"{name or 'the model'}, a")
    return model


def _plan_fusion(
    model: nn.Module, layers: dict[str, nn.Module], plans: list[tuple[str, nn.Module, Plan]]
) -> Fusion:
    norms = marked_norms(model)
    norms |= {layer: type(layer) for layer in layers.values() if isinstance(layer, SyncBatchNorm)}
    norms |= {
        layer: plan.new_class
        for _, layer, plan in plans
        if issubclass(plan.new_class, SyncBatchNorm)
    }
    return plan_fusion(model, norms)


def _options(
    kind: Kind, process_group: object, memory_efficient: bool, exchange: Exchange
) -> dict[str, Any]:
    batch_only = {"process_group": process_group, "exchange": exchange} if kind == "batch" else {}
    return {"memory_efficient": memory_efficient, **batch_only}


def _check_has_options(layer: nn.Module, options: dict[str, Any]) -> None:
    for name, value in options.items():
        own = getattr(layer, name, None)
        if name == "memory_efficient" and KEEPS_INPUT in vars(layer):
            continue  # asked for before, and turned down
        if value not in (None, False, "auto", own) and not isinstance(own, MissingGroup):
            raise UnconvertibleError(f"it is converted already, and keeps its {name}")


def _apply(layer: nn.Module, plan: Plan, options: dict[str, Any]) -> None:
    state, attributes = vars(layer), plan.attributes | options
    if plan.kind == "batch" and options["process_group"] is None:
        attributes["process_group"] = getattr(layer, "process_group", None)
    replaced = {name: holder_of(state[name]) for name in attributes if name in state}
    state.update(attributes, _converted_from=type(layer))
    state["_conversion"] = {"how": plan.how, "added": tuple(attributes), "replaced": replaced}
    layer.__class__ = plan.new_class
    if isinstance(layer, SyncBatchNorm):
        layer.process_group = state.pop("process_group")


def revert(model: _Model) -> _Model:
    """Give each converted layer its class back, in place, as TorchScript and ONNX need.

    A layer that was made as a syncnorm layer becomes its `torch.nn` twin. One that the twin can't
    stand in for, such as `AddRMSNorm`, is left alone with a warning.

    Returns `model`.
    """
    check_is_module("revert", model)
    revert_layers({name: layer for name, layer in model.named_modules() if is_ours(layer)})
    return model


def revert_layers(layers: dict[str, nn.Module]) -> None:
    classes = []
    left: dict[str, list[str]] = {}
    for name, layer in layers.items():
        try:
            classes.append((layer, _class_to_restore(layer)))
        except UnconvertibleError as refusal:
            left.setdefault(str(refusal), []).append(_label(name, layer))
    _warn_of("revert", left, stacklevel=4)
    for layer in layers.values():
        vars(layer).pop(MAY_FUSE, None)
    for layer, restored in classes:
        if recipe_of(layer):
            object.__setattr__(layer, "__class__", restored)
            continue
        state = vars(layer)
        conversion = state.pop("_conversion", {"added": ("exchange", *FX_LEAF), "replaced": {}})
        replaced = {name: held_by(value) for name, value in conversion["replaced"].items()}
        is_twin = restored is nn.SyncBatchNorm and "process_group" not in replaced
        if is_twin or isinstance(replaced.get("process_group"), MissingGroup):
            replaced["process_group"] = layer.process_group
        for name in (*conversion["added"], *_OWN_STATE):
            state.pop(name, None)
        state.update(replaced)
        layer.__class__ = restored


def _class_to_restore(layer: nn.Module) -> type[nn.Module]:
    if recipe := recipe_of(layer):
        return unfused_class(layer, recipe)
    cls, original = type(layer), vars(layer).get("_converted_from")
    if cls in _TWINS:
        if options := [name for name in _BEYOND_TWINS if _has_option(layer, name)]:
            raise UnconvertibleError(f"torch's layer has no {options[0]}")
    elif original is None:
        raise UnconvertibleError("torch has no such layer")
    elif "_get_name" not in vars(cls):
        raise UnconvertibleError("its class has changed since, as by FSDP or a parametrization")
    if "forward" in vars(layer):
        raise UnconvertibleError("its forward has been replaced")
    if original is None:
        return _TWINS[cls]
    has_run = issubclass(original, LazyModuleMixin) and not isinstance(layer, LazyModuleMixin)
    restored: type[nn.Module] = original.cls_to_become if has_run else original
    return restored


def _has_option(layer: nn.Module, name: str) -> bool:
    is_option = isinstance(layer, SyncBatchNorm) == (name == "activation")
    return is_option and bool(getattr(layer, name))


def check_is_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} expects a torch.nn.Module, but got {type(model).__name__}")


def _label(name: str, layer: nn.Module) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def _warn_of(function: str, labels_by_reason: dict[str, list[str]], stacklevel: int) -> None:
    if not labels_by_reason:
        return
    labels = ", ".join(label for labels in labels_by_reason.values() for label in labels)
    warnings.warn(
        f"syncnorm.{function} left these layers as they were: {labels}. "
        f"Why: {'; '.join(labels_by_reason)}.",
        stacklevel=stacklevel,
    )
