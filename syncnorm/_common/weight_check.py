"""The warning for weights that a backward pass from the output can't invert."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import torch_compat
from .precision import OutDType, split_out_dtype

_TINY_WEIGHT = 1e-4
_TOLERATED_ERROR = 0.05  # in the normalised value that is recovered


class Affine(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    zero_centered: bool
    out_dtype: OutDType


class ChecksWeight(nn.Module):
    """A layer that looks at its weight at its first training call, and whenever one is loaded."""

    memory_efficient = False
    _weight_is_checked = False

    def _affine(self) -> Affine:
        raise NotImplementedError

    def _own_name(self) -> str:
        return ""

    def _check_weight_for(self, output: Tensor) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            self._check_weight_once(output.dtype, "")

    def _check_new_weight(self, known_as: str) -> None:
        self._weight_is_checked = False
        if not self.memory_efficient:
            return
        weight, _, _, out_dtype = self._affine()
        dtype, _ = split_out_dtype(out_dtype)
        if weight is not None:
            self._check_weight_once(dtype or weight.dtype, known_as)

    @torch_compat.run_while_tracing
    def _check_weight_once(self, output_dtype: torch.dtype, known_as: str) -> None:
        """After a load that looks sound, the next call checks again, with the true output dtype."""
        if self._weight_is_checked:
            return
        weight, bias, zero_centered, _ = self._affine()
        # Reading the weight waits for the device, which a trace or a capture can't do.
        if weight is None or type(weight) not in (Tensor, nn.Parameter) or weight.is_meta:
            return
        if torch_compat.in_func_transform():
            return
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        gain = weight.detach().float() + zero_centered
        name = f"{known_as or self._own_name()} {self}".strip()
        warned = _warn_of_tiny_weights(name, gain, bias, output_dtype)
        self._weight_is_checked = warned or not known_as

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)
        self._check_new_weight(f"{prefix}weight of")


def _warn_of_tiny_weights(
    layer_name: str, gain: Tensor, bias: Tensor | None, output_dtype: torch.dtype
) -> bool:
    """Returns whether it warned. Waits for the device."""
    tiny = gain.abs() < _TINY_WEIGHT
    if bias is not None:
        rounding = bias.detach().float().abs() * torch.finfo(output_dtype).eps / 2
        tiny |= rounding > gain.abs() * _TOLERATED_ERROR
    if count := int(tiny.sum()):
        warnings.warn(
            f"{layer_name}: {count} of {gain.numel()} weights are zero or tiny, so a backward pass "
            f"from the output gets their gradients wrong. Use memory_efficient=False for "
            f"this layer.",
            stacklevel=2,
        )
    return count > 0
