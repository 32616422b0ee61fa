"""The precisions that the stages compute in, take their parameters in, and write."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

OutDType: TypeAlias = torch.dtype | Literal["autocast"] | None


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_kernel_parameter(
    parameter: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype | None = None
) -> Tensor | None:
    """The parameter in a dtype that the operators accept beside an input of `dtype`.

    A row norm's may also have the output's dtype, where that is known before the call.
    """
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    if parameter is None or parameter.dtype in (dtype, wide, out_dtype):
        return parameter
    return parameter.to(wide)


def split_out_dtype(out_dtype: OutDType) -> tuple[torch.dtype | None, bool]:
    """An operator's `out_dtype` and `to_autocast`.

    The operator looks at autocast itself, so that an exported program follows it as torch's do.
    """
    if out_dtype is None or isinstance(out_dtype, torch.dtype):
        return out_dtype, False
    if out_dtype != "autocast":
        raise ValueError(f"out_dtype must be None, a dtype or 'autocast', but got {out_dtype!r}")
    return None, True


def cast_output(output: Tensor, out_dtype: OutDType) -> Tensor:
    """Applies the option to a result that torch's operators computed."""
    dtype, to_autocast = split_out_dtype(out_dtype)
    if to_autocast and output.dtype != torch.float64:
        device = output.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
    return output if dtype is None else output.to(dtype)
