"""Synchronised batch norm as a function."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.fx.proxy import Proxy, TraceError

from .._common.activations import Activation
from .._exchange.groups import Exchange, group_name
from . import op


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    process_group: ProcessGroup | None = None,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    memory_efficient: bool = False,
    exchange: Exchange = "auto",
    num_batches_tracked: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + residual)

    `torch.nn.functional.batch_norm`, with the mean and variance of a training batch taken over all
    ranks of `process_group`. The options and `mask` are those of `syncnorm.SyncBatchNorm`.

    In training, `num_batches_tracked` (one int64, on the input's device) is advanced if given.
    `momentum=None`, the cumulative average, needs it.
    """
    if isinstance(input, Proxy):  # the graph would keep the group, or the lack of one, for good
        raise TraceError("torch.fx can't trace sync_batch_norm: use the SyncBatchNorm module")
    kind, slope, route = op.check_options(activation, memory_efficient, exchange)
    if type(input) is not Tensor:
        op.refuse_dtensor(input)
    output: Tensor = op.operator("sync_batch_norm")(
        input,
        residual=residual,
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
        batches_tracked=num_batches_tracked,
        training=training,
        momentum=momentum,
        eps=eps,
        activation=kind,
        slope=slope,
        group=group_name(process_group, exchange) if training else None,
        route=route,
        from_output=memory_efficient,
        mask=mask,
    )
    return output
