"""The row norms that a fused call can stand in for, and the operator's arguments for each."""

from typing import Any

import torch
from torch import nn

from .._common.known_forward import library_forward
from .._common.precision import split_out_dtype
from .._common.torch_compat import all_modules_have_hooks, parameter, runs_forward_alone
from .._row_norm.modules import LayerNorm, RMSNorm, _keep_forward
from .forwards import formula_arguments, run_formula, run_permuted

_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD = LayerNorm.forward, RMSNorm.forward
_TORCH_LAYER_NORM, _TORCH_RMS_NORM = library_forward(nn.LayerNorm), library_forward(nn.RMSNorm)
_CALL_HOOKS = tuple(name for name in vars(nn.Module()) if name.endswith("hooks") and "ward" in name)


def is_fusing_row_norm(cls: Any) -> bool:
    """Whether fused calls should be made for it. Each of those asks `arguments_of`."""
    return cls.forward in (_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD, run_formula, run_permuted)


def arguments_of(norm: Any, dtype: torch.dtype) -> dict[str, Any] | None:
    """For an input of that dtype. None if the layer's call would do anything but run `row_norm`."""
    forward = getattr(type(norm), "forward", None)
    if forward is _LAYER_NORM_FORWARD:
        is_plain = _TORCH_LAYER_NORM.is_unchanged()
    elif forward is _RMS_NORM_FORWARD:
        is_plain = _TORCH_RMS_NORM.is_unchanged()
    elif forward is run_permuted:  # as timm's LayerNorm does, which permutes nothing
        assumptions = norm._assumptions
        is_read = assumptions is not None and not assumptions.broken_for(norm)
        is_plain = is_read and norm._permutations == (None, None)
    else:
        is_plain = forward is run_formula
    if not (is_plain and (runs_forward_alone(norm) or _has_only_our_hook(norm))):
        return None
    if forward is run_formula:
        arguments = formula_arguments(norm, dtype)
        if arguments and arguments["weight"] is None and isinstance(norm, (LayerNorm, RMSNorm)):
            arguments["normalized_shape"] = norm.normalized_shape  # so another width still raises
        return arguments
    out_dtype, to_autocast = split_out_dtype(norm.out_dtype)
    centred = norm._centred
    return {
        "normalized_shape": norm.normalized_shape,
        "weight": parameter(norm, "weight"),
        "bias": parameter(norm, "bias") if centred else None,
        "eps": norm.eps,
        "centred": centred,
        "out_dtype": out_dtype,
        "to_autocast": to_autocast,
        "zero_centered_weight": norm.zero_centered_weight,
        "round_before_weight": norm.round_before_weight,
        "memory_efficient": norm.memory_efficient,
    }


def _has_only_our_hook(norm: nn.Module) -> bool:
    """That one does nothing."""
    if all_modules_have_hooks() or type(norm).__call__ is not nn.Module.__call__:
        return False
    state = norm.__dict__
    hooks = [hook for name in _CALL_HOOKS for hook in state[name].values()]
    return "forward" not in state and all(hook is _keep_forward for hook in hooks)
