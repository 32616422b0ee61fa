"""The batch norms that fusion shows can't run backward from their output, whatever was asked."""

import warnings
from collections.abc import Iterable

from torch import nn

from ..._common.activations import is_invertible, kind_and_slope
from ..fusing_norms import MAY_FUSE
from ..refusal import a_few
from .planning import Candidate, Fusion

# The attribute by which a batch norm shows that convert turned its `memory_efficient` off.
KEEPS_INPUT = "_keeps_input"

_NO_INVERSE = "of the fused activations, backward can invert only a LeakyReLU of positive slope"
_OVERWRITTEN = "an activation or an add that isn't fused may overwrite the output"
_BEFORE_ADD = "before an add, keeping the output would save nothing"


def find_kept_inputs(fusion: Fusion, layers: dict[str, nn.Module], asked: bool) -> list[nn.Module]:
    """Changes nothing, and warns with a few of their names."""
    reasons = {each.norm: reason for each in fusion.candidates if (reason := _why_kept(each))}
    found = {
        name or "the model": layer
        for name, layer in layers.items()
        if layer in reasons
        and MAY_FUSE not in vars(layer)
        and getattr(layer, "memory_efficient", asked)
    }
    if found:
        why = "; ".join(dict.fromkeys(reasons[layer] for layer in found.values()))
        warnings.warn(
            f"syncnorm.convert: memory_efficient is off in these layers, which keep their input: "
            f"{a_few(list(found), ', ')}. Why: {why}.",
            stacklevel=3,
        )
    return list(found.values())


def keep_inputs(norms: Iterable[nn.Module]) -> None:
    for norm in norms:
        vars(norm).update({"memory_efficient": False, KEEPS_INPUT: True})


def _why_kept(candidate: Candidate) -> str | None:
    activation, add = candidate.activation, candidate.finding.add
    if candidate.finding.is_pending and add and not candidate.refusal():
        return _BEFORE_ADD
    if not candidate.refusal():
        if candidate.finding.crossed and getattr(activation, "inplace", False):
            return _OVERWRITTEN  # as soon as a module in between has a hook
        is_inside = candidate.fuses_activation(memory_efficient=True)
        has_inverse = is_invertible(*kind_and_slope(candidate.twin))
        return _NO_INVERSE if is_inside and not has_inverse else None
    if add:  # the activation then gets the sum
        return _OVERWRITTEN if add == "norm += residual" else None
    is_unknown = activation is None  # the method or the call couldn't be read
    return _OVERWRITTEN if is_unknown or getattr(activation, "inplace", False) else None
