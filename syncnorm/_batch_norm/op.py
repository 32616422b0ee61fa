"""The one way from Python into the batch norm operator, for the module and the function."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import _native
from .._common.activations import Activation, is_invertible, kind_and_slope
from .._exchange.groups import Exchange, check_exchange, group_name


def check_options(
    activation: Activation, memory_efficient: bool, exchange: Exchange
) -> tuple[int, float]:
    """Returns the activation's kind and slope."""
    kind, slope = kind_and_slope(activation)
    check_exchange(exchange)
    if memory_efficient and not is_invertible(kind, slope):
        raise ValueError(
            f"memory_efficient=True runs backward from the output, but the activation "
            f"{activation!r} can't be inverted. It takes none, or a leaky ReLU of positive slope."
        )
    return kind, slope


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
    tag: int = 0,
    tracks_repeats: bool = False,
) -> Tensor:
    """`training` takes the statistics from the batch; `synchronise` from every rank's."""
    kind, slope = check_options(activation, memory_efficient, exchange)
    if type(input) is not Tensor and hasattr(input, "device_mesh"):
        raise NotImplementedError("sync_batch_norm takes no DTensor: pass its to_local()")
    _native.load()
    output: Tensor = torch.ops.syncnorm.batch_norm.default(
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
        kind,
        slope,
        group_name(process_group, exchange) if synchronise else None,
        tag,
        exchange != "auto",
        tracks_repeats,
        memory_efficient,
        exchange == "peer",
    )
    return output
