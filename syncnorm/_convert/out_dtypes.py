"""The option `out_dtype`, as `convert` sets it and as another library's layer obeys it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import Proxy

from .._common.precision import OutDType, cast_output, split_out_dtype

# The attribute that holds what `convert` has set, which is no obstacle to `revert`.
GIVEN_OUT_DTYPE = "_given_out_dtype"
# The attribute that says why `convert` has left a row norm without the option.
LEFT_OUT = "_why_no_out_dtype"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_out_dtype(out_dtype: OutDType) -> None:
    dtype, _ = split_out_dtype(out_dtype)  # raises for anything but a dtype or "autocast"
    if dtype is not None and dtype not in _FLOATS:
        raise ValueError(f"out_dtype must be float16, bfloat16, float32 or float64, but is {dtype}")


def give_out_dtype(model: nn.Module, layers: list[nn.Module], out_dtype: OutDType) -> None:
    """`layers` are those that `convert` selected, and whose kind takes the option.

    A row norm gets it only where autocast would round its output anyway.
    """
    from .rounding.choosing import obstacles_of  # which imports this module

    obstacles = obstacles_of(model, layers)
    for layer in layers:
        state, obstacle = vars(layer), obstacles.get(layer)
        state.pop(LEFT_OUT, None)
        if obstacle is None:
            layer.out_dtype = None  # type: ignore[assignment]  # drops the hook of one set by hand
            state.update({"out_dtype": out_dtype, GIVEN_OUT_DTYPE: out_dtype})
            continue
        state[LEFT_OUT] = obstacle
        if GIVEN_OUT_DTYPE in state and is_given(layer, "out_dtype"):
            del state["out_dtype"], state[GIVEN_OUT_DTYPE]


def out_dtype_note(layer: nn.Module) -> str | None:
    """For the report on a row norm. None unless `convert` was asked for the option."""
    state = vars(layer)
    if GIVEN_OUT_DTYPE not in state and LEFT_OUT not in state:
        return None
    if takes_out_dtype(layer) and layer.out_dtype:
        return f"out_dtype={layer.out_dtype}"
    return f"no out_dtype: {state[LEFT_OUT]}" if LEFT_OUT in state else None


def takes_out_dtype(layer: nn.Module) -> bool:
    """Another library's class may have an attribute of that name for a purpose of its own."""
    return "out_dtype" in getattr(layer, "_own_options", ("out_dtype",))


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
