"""The one way from Python into the batch norm operator, for the module and the function."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import _native
from ._activation import Activation, kind_and_slope
from ._exchange import Exchange, check_exchange, group_name


def check_options(memory_efficient: bool, exchange: Exchange) -> None:
    check_exchange(exchange)
    if memory_efficient:
        raise NotImplementedError("memory_efficient=True is not implemented for batch norm")


def _call_operator(
    process_group: ProcessGroup | None, exchange: Exchange | None, *arguments: object
) -> Tensor:
    _native.load()
    group = group_name(process_group, exchange) if exchange else None
    output: Tensor = torch.ops.syncnorm.batch_norm.default(*arguments, group)
    return output


# Under torch.compile the layer is a graph break: Inductor reorders independent operators by input
# size, so ranks with uneven inputs could pair one layer's message with another's.
# torch.compiler.disable does the same, but would add a second to `import syncnorm`.
_call_outside_graph: Callable[..., Tensor] = torch._disable_dynamo(_call_operator)


def run(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    *,
    training: bool,
    synchronise: bool,
    momentum: float | None,
    eps: float,
    process_group: ProcessGroup | None,
    activation: Activation,
    memory_efficient: bool,
    exchange: Exchange,
) -> Tensor:
    """`training` takes the statistics from the batch; `synchronise` from every rank's."""
    check_options(memory_efficient, exchange)
    call = _call_outside_graph if torch.compiler.is_dynamo_compiling() else _call_operator
    return call(
        process_group,
        exchange if synchronise else None,
        input,
        residual,
        weight,
        bias,
        running_mean,
        running_var,
        batches_tracked,
        training,
        momentum,
        eps,
        *kind_and_slope(activation),
    )
