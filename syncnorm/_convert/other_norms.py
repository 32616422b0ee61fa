"""The norms that `convert` doesn't take for one of its kinds, so that the report can list them."""

import inspect
import re

from torch import nn

from .kinds import KINDS, in_prose
from .registry import is_scripted, kind_of

_FAMILY_NAME = r"(batch|layer|rms|group|instance)_?norm"
_NORM_NAME = r"[Nn]orm(?![a-z])|Normalization|[GL]RN(?![A-Z])"
_FUNCTIONS = {
    "batch_norm",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "instance_norm",
    "local_response_norm",
}
_WEIGHTED = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def why_unknown(layer: nn.Module) -> str | None:
    """For a layer of no kind: why it is left, or None if it is no norm either."""
    if isinstance(layer, nn.LocalResponseNorm | nn.CrossMapLRN2d):
        return "syncnorm has no LocalResponseNorm"
    if not _seems_a_norm(layer):
        return None
    if is_scripted(layer):
        return "it is compiled by TorchScript"
    if any(re.search(f"{key}_?norm", class_name(layer), re.I) for key in KINDS):
        return "it holds other layers, so its formula isn't read: see syncnorm.register"
    titles = in_prose((kind.title for kind in KINDS.values()), "or")
    return f"its class isn't known as a {titles}"


def class_name(layer: nn.Module) -> str:
    if is_scripted(layer):
        return str(getattr(layer, "original_name", type(layer).__name__))
    return str(vars(layer).get("_converted_from", type(layer)).__name__)


def _seems_a_norm(layer: nn.Module) -> bool:
    name = class_name(layer)
    if isinstance(layer, _WEIGHTED) or re.search("(Weight|Spectral|No)Norm", name):
        return False  # these normalise a weight, or nothing
    _, *inner = layer.modules()
    if any(next(each.parameters(), None) is not None for each in inner):
        is_named = re.search(rf"{_FAMILY_NAME}(\dd)?$", name, re.I)  # not so a ConvNorm
    else:
        is_named = re.search(_NORM_NAME, name)
    if not is_named and (inner or not _calls_torchs_norm(layer)):
        return False
    return not any(kind_of(each) or why_unknown(each) for each in inner)  # those have the rows


def _calls_torchs_norm(layer: nn.Module) -> bool:
    forward = inspect.unwrap(inspect.getattr_static(type(layer), "forward"))
    return inspect.isfunction(forward) and not _FUNCTIONS.isdisjoint(forward.__code__.co_names)
