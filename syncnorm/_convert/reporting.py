"""The table of a model's norms."""

from collections import Counter

from torch import nn

from .fusion.notes import fusion_notes
from .kinds import KINDS, Kind, in_prose
from .model import check_is_module
from .plans import Planner, is_ours
from .refusal import UnconvertibleError
from .registry import kind_of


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
        return f"The model has no {in_prose((kind.title for kind in KINDS.values()), 'or')}."
    counts = Counter(row[2] for row in rows)
    rows.insert(0, ("layer", "class", "status", "why"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, ", ".join(f"{count} {status}" for status, count in counts.items())])


def _class_name(layer: nn.Module) -> str:
    return str(vars(layer).get("_converted_from", type(layer)).__name__)


def _status(
    layer: nn.Module, kind: Kind, planner: Planner, notes: dict[nn.Module, tuple[bool, str]]
) -> tuple[str, str]:
    if partner := kind.fused_with(layer):
        return "fused", f"with {partner}"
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
