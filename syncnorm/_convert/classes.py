"""The classes that other libraries' layers take on: subclasses, so that isinstance still holds."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx.proxy import Proxy

from .._batch_norm.modules import SyncBatchNorm, as_fx_leaf
from .._common.exporters import refuse_scripting
from .._common.known_forward import KnownForward, known_forward, library_forward
from .._common.torch_compat import PRINTED_NAME_METHOD, let_ddp_take_on_cpu
from .._row_norm.modules import LayerNorm, RMSNorm
from . import forwards
from .batch_norms import BATCH_NORMS
from .frozen import FrozenNorm
from .fusing_norms import PLAIN_NORMS
from .group_norms import ConvertedGroupNorm
from .hooks import without_hooks
from .kinds import BATCH, GROUP, LAYER, torch_class_of
from .options import check_not_ignored, mentioned_by, names_used_by
from .out_dtypes import in_dtype
from .patched_batch_norms import run_synchronised
from .recognise import readings
from .refusal import UnconvertibleError
from .reloads import follow_reloads
from .subclassing import subclass

Forward = Callable[..., Any]
Recipe = tuple[Any, Any, Forward | None]  # the arguments of `adapted_class`


def _past_hooks(read: readings.Reader) -> readings.Reader:
    return lambda layer: read(without_hooks(layer))


_READERS: dict[Forward | None, readings.Reader] = {
    forwards.run_formula: _past_hooks(readings.formula_attributes),
    forwards.run_permuted: _past_hooks(readings.permutation_attributes),
    forwards.run_frozen: _past_hooks(readings.frozen_attributes),
    forwards.run_frozen_act: _past_hooks(readings.frozen_act_attributes),
}
# These run the class's own forward, or check for themselves that it is as it was.
_FOLLOWING = (*_READERS, forwards.run_rerouted, forwards.run_group_rerouted)


@functools.cache
def adapted_class(original: Any, base: Any, forward: Forward | None) -> type[nn.Module]:
    """`original`, with `base` between it and its torch.nn ancestor, and `forward` if given."""
    if issubclass(original, nn.SyncBatchNorm):
        let_ddp_take_on_cpu(SyncBatchNorm)
    is_lazy = original in BATCH.lazy_classes and forward is None
    if base is SyncBatchNorm or is_lazy:
        return BATCH_NORMS[original]

    recipe = original, base, forward
    members = {
        "__module__": "syncnorm",
        "__doc__": original.__doc__,
        # The name stays, since transformers picks the layers to initialise by it.
        PRINTED_NAME_METHOD: lambda _: f"{original.__name__}[syncnorm]",
        "__reduce_ex__": lambda layer, protocol: reduced(layer, protocol, recipe),
        "__prepare_scriptable__": _reverted if base is FrozenNorm else refuse_scripting,
        "_converted_from": original,
        "_syncnorm_recipe": recipe,
    }
    try:
        adapted: Any = subclass(original, _bases(original, base), members)
    except TypeError as error:
        raise UnconvertibleError(f"its class can't be subclassed ({error})") from error
    for add in _add_forward, _add_options, _add_reading_on_load:
        for name, member in add(adapted, *recipe).items():
            type.__setattr__(adapted, name, member)
    if forward in _FOLLOWING:  # pickle finds a bound method, as a removed hook leaves, by its name
        type.__setattr__(adapted, adapted.forward.__name__, forward)
    follow_reloads(adapted, original, _move_to_reloaded)
    return adapted  # type: ignore[no-any-return]


def _reverted(layer: nn.Module) -> nn.Module:
    """For TorchScript, which needn't refuse a frozen norm: its own forward does the same."""
    from .model import revert_layers  # which imports this module

    revert_layers({"": layer})
    return layer


def unadapted(cls: type) -> type[nn.Module]:
    """The original of an adapted class, and any other class itself."""
    original: type[nn.Module] = vars(cls).get("_converted_from", cls)
    return original


def _move_to_reloaded(layer: Any, reloaded: Any) -> None:
    original, base, forward = layer._syncnorm_recipe
    if replaces_forward(forward) and known_forward(reloaded).function is None:
        known_forward(reloaded).function = known_forward(original).function  # what it stands for
    layer.__class__ = adapted_class(reloaded, base, forward)
    vars(layer)["_converted_from"] = reloaded
    if forward in _READERS:
        vars(layer)["_assumptions"] = None
        readings.read_again(layer, reloaded, _READERS[forward])


def blank(original: type, base: type, forward: Forward | None) -> nn.Module:
    """For pickle, which can't find an adapted class by name."""
    return object.__new__(adapted_class(original, base, forward))


def reduced(layer: nn.Module, protocol: int, recipe: Recipe) -> Any:
    if type(layer) is not adapted_class(*recipe):  # a subclass of it goes by its own name
        return object.__reduce_ex__(layer, protocol)
    return blank, recipe, layer.__getstate__()


def replaces_forward(forward: Forward | None) -> bool:
    """Whether it stands in for the class's forward without having read it: a registered one."""
    return forward is not None and forward not in _FOLLOWING


def _bases(original: type, base: type) -> tuple[type, ...]:
    if issubclass(base, SyncBatchNorm):
        # Ours must come before BatchNorm2d too, or a forward that is set there would hide it.
        ancestor = torch_class_of(original)
        bases = (base,) if issubclass(base, ancestor) else (base, ancestor)
        base = subclass(base, bases, {"_torch_forward": library_forward(ancestor)})
    return (base,) if issubclass(base, original) else (original, base)


def _add_forward(adapted: Any, original: Any, base: Any, forward: Any) -> dict[str, Any]:
    if forward is forwards.run_frozen:
        PLAIN_NORMS.add(adapted)
        return {"forward": forward, "_unpatched_forward": forward}
    if forward is forwards.run_frozen_act:
        return {"forward": forward, "_syncnorm_forward": forwards.run_timm_norm_act}
    if forward in _FOLLOWING:
        return {"forward": forward}

    def kept(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        return super(adapted, layer).forward(*arguments, **keywords)

    is_batch_norm = issubclass(base, SyncBatchNorm)
    if not (forward or is_batch_norm):
        if adapted.forward is base.forward:
            return {}
        return {"forward": functools.wraps(original.forward)(_with_out_dtype(kept))}
    known = known_forward(original)
    if forward in forwards.TIMM_NORM_ACTS:
        library_forward(original)
    elif known.function is None:
        known.accept()
    run = _with_keywords_of(original.forward, forward) if forward else kept
    if issubclass(base, ConvertedGroupNorm):
        own = _with_out_dtype(_unless_patched(known, run))
        return {"forward": own, "_syncnorm_forward": forward}
    if not is_batch_norm:
        return {"forward": _unless_patched(known, run)}
    if not forward and adapted.forward is base.forward:
        run = base.forward
        if adapted.__call__ is nn.Module.__call__:
            PLAIN_NORMS.add(adapted)
    own = _as_batch_norm(known, run, kept)
    return {
        "forward": own,
        "_syncnorm_forward": forward,
        "_is_plain": lambda _: (
            adapted.forward is own
            and known.is_unchanged()
            and adapted._torch_forward.is_unchanged()
        ),
    }


def _with_out_dtype(kept: Forward) -> Forward:
    """Many a subclass casts what `super().forward` gives it."""

    def forward(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return in_dtype(kept(layer, *arguments, **keywords), layer.out_dtype)

    return forward


def _with_keywords_of(replaced: Forward, replacement: Forward) -> Forward:
    """The two may have different names for the argument in one place."""
    old, new = (_positional_names(each)[1:] for each in (replaced, replacement))
    taken = inspect.signature(replacement).parameters
    renamed = {name: other for name, other in zip(old, new, strict=False) if name not in taken}

    def forward(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords:
            keywords = {renamed.get(name, name): value for name, value in keywords.items()}
        return replacement(layer, *arguments, **keywords)

    return forward if renamed else replacement


def _positional_names(function: Forward) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _unless_patched(known: KnownForward, run: Forward) -> Forward:
    def forward(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if known.is_unchanged():
            return run(layer, *arguments, **keywords)
        if "exchange" in vars(layer).get("_conversion", {}).get("added", ()):  # a batch norm
            return run_synchronised(known.cls.forward, layer, *arguments, **keywords)
        return known.cls.forward(layer, *arguments, **keywords)

    return forward


def _as_batch_norm(known: KnownForward, run: Forward, kept: Forward) -> Forward:
    def forward(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        for each in (*arguments, *keywords.values()) if keywords else arguments:
            if isinstance(each, Proxy):
                return as_fx_leaf(layer, *arguments, **keywords)
        if known.is_unchanged():
            return run(layer, *arguments, **keywords)
        return run_synchronised(kept, layer, *arguments, **keywords)

    return forward


def _add_options(adapted: Any, original: Any, base: Any, forward: Any) -> dict[str, Any]:
    """`_own_options` are those that make it compute what its original doesn't."""
    is_registered = replaces_forward(forward) and forward not in forwards.TIMM_NORM_ACTS
    used = names_used_by(original, forward if is_registered else None)
    members: dict[str, Any] = {"_own_options": ()}
    is_batch_norm = issubclass(base, SyncBatchNorm | FrozenNorm)
    options = BATCH.beyond_twin if is_batch_norm else LAYER.beyond_twin
    if base is nn.Module:  # registered, as any kind
        options += BATCH.beyond_twin
    elif issubclass(base, ConvertedGroupNorm):
        options, members["_own_options"] = GROUP.beyond_twin, ("out_dtype",)
        used.add("out_dtype")
    elif issubclass(base, LayerNorm | RMSNorm):
        members["_own_options"] = options
        if not is_registered or "forward" in mentioned_by(forward):
            return members
    elif not is_batch_norm and forward in _FOLLOWING and "out_dtype" not in used:
        members = {"_own_options": ("out_dtype",), "out_dtype": None}
        used.add("out_dtype")
    ignored = set(options) - used

    def set_attribute(layer: nn.Module, name: str, value: Any) -> None:
        if name in ignored:
            check_not_ignored(layer, name, value)
        super(adapted, layer).__setattr__(name, value)

    return members | {"__setattr__": set_attribute}


def _add_reading_on_load(adapted: Any, original: Any, base: Any, forward: Any) -> dict[str, Any]:
    def set_state(layer: nn.Module, state: Any) -> None:
        super(adapted, layer).__setstate__(state)
        readings.read_again(layer, original, _READERS[forward])

    return {"_assumptions": None, "__setstate__": set_state} if forward in _READERS else {}
