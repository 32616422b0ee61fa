"""Group norm's output from what its backward keeps, so that a compiled graph needn't save it."""

from typing import Any

import torch
from torch import Tensor, fx

from .._common.activations import activate
from .._common.operators import Call, by_name
from .._common.precision import widened
from .._common.recompute import affine_map, recompute_output, stored
from .._common.torch_compat import traced_node


def trace_backward(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """The proxy mode's rule for the backward stage."""
    call = Call(**by_name(operator, arguments, keywords))
    moments: fx.Node | None = traced_node(mode, call.moments)
    for stage in moments.all_input_nodes if moments else ():
        if stage.target is torch.ops.syncnorm.group_norm_forward.default:
            recompute_output(mode, stage, lambda: _output(call))
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def _output(call: Call) -> Tensor:
    group_channels = call.input.size(1) // call.groups
    mean, factor = (call.moments[row].repeat_interleave(group_channels, dim=1) for row in (0, 1))
    offset = call.bias
    if call.weight is not None:
        factor = factor * call.weight
    if call.scale is not None:
        modulation = 1 + widened(call.scale).flatten(1)
        factor, offset = factor * modulation, None if offset is None else offset * modulation
    if call.shift is not None:
        shift = widened(call.shift).flatten(1)
        offset = shift if offset is None else offset + shift
    if offset is not call.bias and call.bias is not None:
        offset = stored(offset)
    if call.weight is not None or call.scale is not None:
        factor = stored(factor)
    z = affine_map(call.input, mean, factor, offset)
    return activate(z, call.activation, call.slope)
