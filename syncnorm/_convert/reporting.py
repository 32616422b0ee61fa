"""The table of a model's norms."""

from collections import Counter

from torch import nn

from .folding import Row, table
from .fusion.notes import fusion_notes, was_asked_to_fuse
from .group_norms import ConvertedGroupNorm
from .kinds import FROZEN, KINDS, LAYER, RMS, Kind, in_prose
from .layouts.routes import obstacle_of
from .model import check_is_module
from .other_norms import class_name, why_unknown
from .out_dtypes import out_dtype_note
from .plans import Planner, is_ours, why_bypassed
from .refusal import UnconvertibleError
from .registry import is_frozen, kind_of

_Notes = dict[nn.Module, tuple[bool, str]]


def report(model: nn.Module) -> str:
    """Describe what `convert` has done with each of a model's norms, and why.

    It changes nothing and needs no data, so it also works before `convert` and on the meta device.
    See docs/report.md for what to do about each reason.

    Args:
        model: Any `torch.nn.Module`. A large model's table is shortened to fit a screen, so pass a
            part of the model for more detail.

    Returns:
        A string to print. It is a table with the columns `layer`, `class`, `status` and `why`, and
        a last line of totals. Layers that are alike share a row, such as `layer*.*.bn1 (16)`. The
        status is `converted` if the layer runs syncnorm's code, `fused` if it also runs
        neighbouring operations, `native` if it was made as a syncnorm layer, `replaced` if it has
        since been given another `forward`, and `skipped` if it is as it was. For a model with no
        norms, the string is one sentence that says so.

    Raises:
        TypeError: `model` isn't a `torch.nn.Module`.

    Example:
        model = syncnorm.convert(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), fuse=True)
        print(syncnorm.report(model))
        # layer  class        status  why
        # 0      BatchNorm2d  fused   with ReLU
        # 1 fused
    """
    check_is_module("report", model)
    notes = fusion_notes(model)
    rows = rows_of(model, notes)
    counts = Counter(row.status for row in rows)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    if not rows:
        totals = f"The model has no {in_prose((kind.title for kind in KINDS.values()), 'or')}"
    if was_asked_to_fuse(model) and not any(is_fused for is_fused, _ in notes.values()):
        totals += "; fuse=True fused nothing"
        if not notes:
            totals += ": it selected no norm, or only row norms with no add or modulation to take"
    return "\n".join([*table(rows), totals]) if rows else f"{totals}."


def rows_of(model: nn.Module, notes: _Notes | None = None) -> list[Row]:
    """One for each norm, before any are folded."""
    planner, notes = Planner(), fusion_notes(model) if notes is None else notes
    rows = []
    for name, layer in model.named_modules():
        if kind := kind_of(layer):
            status, why = _status(layer, kind, planner, notes)
            if isinstance(layer, ConvertedGroupNorm) and status != "replaced":
                obstacle = obstacle_of(layer)
                why += f"; torch's layout: {obstacle}" if obstacle else "; keeps the layout"
            elif kind in (LAYER, RMS) and (note := out_dtype_note(layer)):
                why += f"; {note}"
        elif reason := why_unknown(layer):
            status, why = "skipped", reason
        else:
            continue
        rows.append(Row(name or "(the model)", class_name(layer), status, why))
    return rows


def _status(layer: nn.Module, kind: Kind, planner: Planner, notes: _Notes) -> tuple[str, str]:
    if is_ours(layer) and (reason := why_bypassed(layer)):
        return "replaced", reason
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
    if is_frozen(layer):
        return "skipped", f"it is frozen, and {_why_frozen_is_left(layer, planner)}"
    try:
        planner.plan(layer, kind)
    except UnconvertibleError as refusal:
        return "skipped", str(refusal)
    return "skipped", "convertible, but no call of convert selected it"


def _why_frozen_is_left(layer: nn.Module, planner: Planner) -> str:
    try:
        planner.plan(layer, FROZEN)
    except UnconvertibleError as refusal:
        return str(refusal)
    return "no call of convert with fuse=True selected it"
