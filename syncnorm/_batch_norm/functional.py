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
    """Apply batch norm over all ranks' batches, with an optional residual add and activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias + residual)

    This is `SyncBatchNorm` as a function. Its arguments up to `eps` are those of
    `torch.nn.functional.batch_norm`. Every rank of the group must make the same training calls in
    the same order, or the job can hang. See docs/batch-norm.md for the details.

    Args:
        input: This rank's batch, of shape `(N, C, ...)`, in float32, float16, bfloat16 or float64.
            Ranks may differ in every size but `C`, and `N` may be 0.
        running_mean: The running mean, of shape `(C,)`. It has the input's dtype, or float32 if the
            input has 16 bits. Training updates it in place. In training it may be None, if
            `running_var` is too.
        running_var: The running unbiased variance. It follows the rules for `running_mean`.
        weight: The factor for each channel, or None for 1. Its shape and dtype follow the rules for
            `running_mean`.
        bias: The offset for each channel, or None for 0. It follows the rules for `weight`.
        training: Whether to use the mean and variance of all ranks' batches. Otherwise the call
            uses the running statistics, and doesn't communicate.
        momentum: How far each training batch moves the running statistics:
            `running = (1 - momentum) * running + momentum * batch`. None gives the plain average of
            all batches so far, and needs `num_batches_tracked`.
        eps: A number that is added to the variance, so that nothing is divided by zero. It must be
            positive in training.
        process_group: The ranks whose batches are normalised together, such as a group from
            `new_sync_group`. None means all ranks.
        residual: A float tensor of the input's shape, which is added before the activation.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and a
            weight of zero gets none. The activation must be None or a leaky ReLU of positive slope.
            The output and the residual must not be changed in place.
        exchange: How the ranks add up their statistics. "auto" uses an all-reduce, unless there is
            only one rank or no process group. "collective" uses it even on one rank. "peer" writes
            straight into the other GPUs' memory, within one machine. "local" never communicates, so
            each rank uses its own statistics.
        num_batches_tracked: A tensor of one number, usually int64, on the input's device. Training
            adds 1 to it for each batch.
        mask: For a padded batch, a bool tensor that is True at the positions that count. It has the
            input's shape without the channels, such as `(N, L)` for `(N, C, L)`. Where it is False,
            the output and the gradients of the input and the residual are 0.

    Returns:
        A tensor of the input's shape. It has the input's dtype, or that of `input + residual` if
        there is a residual.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit; the running statistics are None
            outside training; or `exchange` is "collective" or "peer", and there is no process
            group.
        ValueError: `activation` or `exchange` is unknown; `memory_efficient` can't be used with the
            activation; or a channel has only one value to take statistics from, and no other rank
            takes part.

    Example:
        mean, variance, batch = torch.zeros(8), torch.ones(8), torch.randn(4, 8, 5, 5)
        output = syncnorm.functional.sync_batch_norm(batch, mean, variance, training=True)
        torch.testing.assert_close(mean, 0.1 * batch.mean((0, 2, 3)))  # on one rank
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
