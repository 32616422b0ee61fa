"""All that the converter knows of each kind of norm."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

from torch import nn

from .._batch_norm.modules import SyncBatchNorm
from .._common.torch_compat import BatchNormBase, InstanceNormBase
from .._exchange.groups import MissingGroup
from .._exchange.layer_tags import LayerName
from .._group_norm import modules as groups
from .._row_norm.modules import AddLayerNorm, AddRMSNorm, GatedRMSNorm, LayerNorm, RMSNorm
from . import group_norms
from .batch_norms import BATCH_NORMS, ConvertedBatchNorm
from .forwards import InnerBatchNorm, InnerSyncBatchNorm
from .frozen import FrozenNorm
from .layouts.routes import ROUTE
from .out_dtypes import LEFT_OUT

KindName: TypeAlias = Literal["batch", "layer", "rms", "group", "instance"]


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    name: KindName  # a class is taken for this kind if its name holds this and "norm"
    title: str
    ours: type[nn.Module]
    twin: type[nn.Module]  # what `revert` makes of a layer that was made as ours
    beyond_twin: tuple[str, ...]  # with any of these set, ours computes what its twin doesn't
    torch_classes: tuple[type, ...]  # these become ours
    bases: dict[type, type]  # a subclass of a key gains the first such value as a base
    # The attributes that a layer must not have already, given the class that it would take on.
    reserved: Callable[[nn.Module, type], list[str]]
    fused_with: Callable[[Any], object]  # what a layer fuses by its own options, if anything
    lazy_classes: tuple[type, ...] = ()
    # Where ours isn't a subclass of torch's classes: the subclass of both that each becomes.
    subclasses: dict[type, type[nn.Module]] = dataclasses.field(default_factory=dict)
    # Where it has several public classes: the twin of each.
    twins: dict[type, type[nn.Module]] = dataclasses.field(default_factory=dict)
    other_base: type = nn.Module  # what a class gains that derives from none of `bases`
    options: tuple[str, ...] = ("memory_efficient",)  # the arguments of `convert` that it takes
    takes_out_dtype: bool = False  # from `convert`, which sets it on converted layers too
    attributes: tuple[tuple[str, Any], ...] = ()  # with which ours behaves as torch's classes do
    state: tuple[str, ...] = ()  # what `revert` removes
    twin_needs: tuple[str, ...] = ()  # the options that it hands to the twin of one made as ours
    is_recognised: bool = False  # whether a forward of the class's own is read, or just refused
    is_fx_leaf: bool = False  # even in another library's class
    # Called with each selected layer of our class, its name and the options, once it is converted.
    finish: Callable[[Any, str, dict[str, Any]], None] = lambda layer, name, options: None


def _batch_norm_names(layer: nn.Module, new_class: type) -> list[str]:
    has_group = isinstance(layer, nn.SyncBatchNorm) or not isinstance(layer, BatchNormBase)
    return ["exchange", "memory_efficient", "_normalise", *([] if has_group else ["process_group"])]


def _own_activation(layer: Any) -> object:
    """In any other class, `activation` is the class's affair."""
    is_ours = type(layer) is SyncBatchNorm or isinstance(layer, ConvertedBatchNorm)
    return layer.activation if is_ours else None


def _join_group(layer: SyncBatchNorm, name: str, options: dict[str, Any]) -> None:
    if "process_group" in vars(layer):  # in our class it is a property
        layer.process_group = vars(layer).pop("process_group")
    if options["process_group"] is not None and isinstance(layer.process_group, MissingGroup):
        layer.process_group = options["process_group"]
    if layer._sync_name is None or (name and not layer._sync_name.text):
        layer._sync_name = LayerName(name)


def _row_norm_names(layer: nn.Module, new_class: type) -> list[str]:
    if not issubclass(new_class, (LayerNorm, RMSNorm)):
        own_options = getattr(new_class, "_own_options", ())
        return ["memory_efficient", "_formula", "_assumptions", "_affine", *own_options]
    added = set(dir(LayerNorm)) - set(dir(nn.LayerNorm))  # RMSNorm adds the same
    return sorted(name for name in added if not name.startswith("__"))


def _row_partner(layer: Any) -> object:
    if isinstance(layer, GatedRMSNorm):
        return "the gate"
    return isinstance(layer, AddLayerNorm | AddRMSNorm) and "the residual add"


def _frozen_names(layer: nn.Module, new_class: type) -> list[str]:
    return ["_assumptions", *sorted(set(dir(FrozenNorm)) - set(dir(nn.Module)))]


def _group_norm_names(layer: nn.Module, new_class: type) -> list[str]:
    torchs = torch_class_of(new_class)
    ours = (GROUP.bases | INSTANCE.bases).get(torchs, GROUP.other_base)
    return sorted(name for name in set(dir(ours)) - set(dir(torchs)) if not name.startswith("__"))


def _group_activation(layer: Any) -> object:
    is_ours = isinstance(layer, groups.GroupNorm | groups._InstanceNorm)
    return layer.activation if is_ours and not isinstance(layer, group_norms.Inner) else None


BATCH = Kind(
    name="batch",
    title="batch norm",
    ours=SyncBatchNorm,
    twin=nn.SyncBatchNorm,
    beyond_twin=("activation",),
    torch_classes=(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    bases={nn.SyncBatchNorm: InnerSyncBatchNorm, BatchNormBase: InnerBatchNorm},
    reserved=_batch_norm_names,
    fused_with=_own_activation,
    lazy_classes=(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
    subclasses=BATCH_NORMS,
    options=("memory_efficient", "process_group", "exchange"),
    state=("_sync_name", "_sync_group", "_tracks_repeats"),
    twin_needs=("process_group",),
    is_fx_leaf=True,
    finish=_join_group,
)
LAYER = Kind(
    name="layer",
    title="LayerNorm",
    ours=LayerNorm,
    twin=nn.LayerNorm,
    beyond_twin=("out_dtype", "zero_centered_weight", "round_before_weight"),
    torch_classes=(nn.LayerNorm,),
    bases={nn.LayerNorm: LayerNorm},
    reserved=_row_norm_names,
    fused_with=_row_partner,
    takes_out_dtype=True,
    state=(LEFT_OUT,),
    is_recognised=True,
)
RMS = dataclasses.replace(
    LAYER,
    name="rms",
    title="RMSNorm",
    ours=RMSNorm,
    twin=nn.RMSNorm,
    torch_classes=(nn.RMSNorm,),
    bases={nn.RMSNorm: RMSNorm},
    attributes=(("_takes_any_weight", True),),
)
GROUP = Kind(
    name="group",
    title="GroupNorm",
    ours=groups.GroupNorm,
    twin=nn.GroupNorm,
    beyond_twin=("activation", "out_dtype"),
    torch_classes=(nn.GroupNorm,),
    bases={nn.GroupNorm: group_norms.InnerGroupNorm},
    reserved=_group_norm_names,
    fused_with=_group_activation,
    subclasses={nn.GroupNorm: group_norms.GroupNorm},
    other_base=group_norms.ConvertedGroupNorm,
    options=(),
    takes_out_dtype=True,
    state=(ROUTE,),
)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_LAZY_INSTANCE_NORMS = (nn.LazyInstanceNorm1d, nn.LazyInstanceNorm2d, nn.LazyInstanceNorm3d)
INSTANCE = dataclasses.replace(
    GROUP,
    name="instance",
    title="InstanceNorm",
    ours=groups._InstanceNorm,
    twin=InstanceNormBase,
    torch_classes=_INSTANCE_NORMS,
    bases={cls: getattr(group_norms, f"Inner{cls.__name__}") for cls in _INSTANCE_NORMS},
    lazy_classes=_LAZY_INSTANCE_NORMS,
    subclasses={
        cls: getattr(group_norms, cls.__name__) for cls in _INSTANCE_NORMS + _LAZY_INSTANCE_NORMS
    },
    twins={getattr(groups, cls.__name__): cls for cls in _INSTANCE_NORMS},
)
# It isn't in KINDS: users select it as "batch", and only `fuse=True` converts it.
FROZEN = Kind(
    name="batch",
    title="frozen batch norm",
    ours=FrozenNorm,
    twin=nn.Module,
    beyond_twin=(),
    torch_classes=(),
    bases={},
    reserved=_frozen_names,
    fused_with=lambda layer: None,
    options=(),
    is_recognised=True,
)
KINDS: dict[str, Kind] = {kind.name: kind for kind in (BATCH, LAYER, RMS, GROUP, INSTANCE)}


def inherited_kind(cls: type) -> Kind | None:
    return next((k for k in KINDS.values() if issubclass(cls, (*k.bases, *k.lazy_classes))), None)


def torch_class_of(cls: type) -> type:
    """The nearest of torch's norms that it derives from, or nn.Module."""
    torchs = set().union(*((*k.torch_classes, *k.lazy_classes, *k.bases) for k in KINDS.values()))
    return next((each for each in cls.__mro__ if each in torchs), nn.Module)


def in_prose(words: Iterable[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}"
