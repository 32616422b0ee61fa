"""The option `out_dtype`, as `convert` sets it and as another library's layer obeys it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import Proxy

from .._common.precision import OutDType, cast_output, split_out_dtype

# The attribute that holds what `convert` has set, which is no obstacle to `revert`.
GIVEN_OUT_DTYPE = "_given_out_dtype"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_out_dtype(out_dtype: OutDType) -> None:
    dtype, _ = split_out_dtype(out_dtype)  # raises for anything but a dtype or "autocast"
    if dtype is not None and dtype not in _FLOATS:
        raise ValueError(f"out_dtype must be float16, bfloat16, float32 or float64, but is {dtype}")


def give_out_dtype(model: nn.Module, layers: list[nn.Module], out_dtype: OutDType) -> None:
    """`layers` are those that `convert` selected, and whose kind takes the option."""
    for layer in layers:
        vars(layer).update({"out_dtype": out_dtype, GIVEN_OUT_DTYPE: out_dtype})


def is_given(layer: nn.Module, option: str) -> bool:
    """Whether the option still has the value that `convert` gave it."""
    return option == "out_dtype" and vars(layer).get(GIVEN_OUT_DTYPE) == layer.out_dtype


def in_dtype(output: Any, out_dtype: OutDType) -> Any:
    if not out_dtype:
        return output
    if not isinstance(output, Proxy):
        return cast_output(output, out_dtype) if isinstance(output, Tensor) else output
    if out_dtype == "autocast":  # only a call can tell
        return output.tracer.create_proxy("call_function", cast_output, (output, out_dtype), {})
    return output.to(out_dtype)
