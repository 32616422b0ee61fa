"""The table of a model's norms."""

from collections import Counter

from torch import nn

from .._batch_norm.modules import SyncBatchNorm
from .._row_norm.modules import AddLayerNorm, AddRMSNorm
from .fusion.notes import fusion_notes
from .model import check_is_module
from .plans import Kind, Planner, is_ours, kind_of
from .refusal import UnconvertibleError


def report(model: nn.Module) -> str:
    """A table of `model`'s norms: which were converted, fused or skipped, and why."""
    check_is_module("report", model)
    planner, notes = Planner(), fusion_notes(model)
    rows = [
        (name or "(the model)", _class_name(layer), *_status(layer, kind, planner, notes))
        for name, layer in model.named_modules()
        if (kind := kind_of(layer))
    ]
    if not rows:
        return "The model has no batch norm, LayerNorm or RMSNorm."
    counts = Counter(row[2] for row in rows)
    rows.insert(0, ("layer", "class", "status", "why"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, ", ".join(f"{count} {status}" for status, count in counts.items())])


def _class_name(layer: nn.Module) -> str:
    cls: type = vars(layer).get("_converted_from", type(layer))
    return cls.__name__


def _status(
    layer: nn.Module, kind: Kind, planner: Planner, notes: dict[nn.Module, tuple[bool, str]]
) -> tuple[str, str]:
    if isinstance(layer, AddLayerNorm | AddRMSNorm):
        return "fused", "with the residual add"
    if type(layer) is SyncBatchNorm and layer.activation is not None:
        return "fused", f"with {layer.activation}"
    if layer in notes:
        is_fused, note = notes[layer]
        unfused = "converted" if "_conversion" in vars(layer) else "native"
        return "fused" if is_fused else unfused, note
    if conversion := vars(layer).get("_conversion"):
        return "converted", conversion["how"]
    if is_ours(layer):
        return "native", "made as a syncnorm layer"
    try:
        planner.plan(layer, kind)
    except UnconvertibleError as refusal:
        return "skipped", str(refusal)
    return "skipped", "convertible, but no call of convert selected it"
