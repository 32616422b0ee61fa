"""The precisions that the stages compute in, and take their parameters in."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_kernel_parameter(parameter: Tensor | None, input: Tensor) -> Tensor | None:
    """The parameter in a dtype that the operators accept beside `input`."""
    if parameter is None or not isinstance(input, Tensor) or parameter.dtype == input.dtype:
        return parameter
    return parameter.to(torch.promote_types(input.dtype, torch.float32))
