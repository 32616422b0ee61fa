"""The norms that a fused call can hand an add and an activation to."""

from typing import Any

import torch
from torch import Tensor, nn

from .._batch_norm.modules import SyncBatchNorm
from .._common.torch_compat import InstanceNormBase
from .._group_norm.modules import GroupNorm, _InstanceNorm
from .frozen import FrozenNorm
from .group_norms import Inner

# The attribute by which a norm shows that convert(fuse=True) selected it.
MAY_FUSE = "_may_fuse"
# Our classes that have `_normalise(input, residual, activation)` and `memory_efficient`.
FUSING_NORMS = (SyncBatchNorm, FrozenNorm, GroupNorm, _InstanceNorm)
# The batch norms whose forward is `_normalise` and no more. Adapted classes join as they are made.
PLAIN_NORMS: set[type] = {SyncBatchNorm}

_NORM_FORWARD = SyncBatchNorm.forward
_GROUP_FORWARDS = (GroupNorm.forward, _InstanceNorm.forward, Inner.forward)


def is_plain_norm(norm: Any, cls: Any) -> bool:
    """Whether it would normalise and do no more, as an instance of `cls`."""
    if cls not in PLAIN_NORMS:
        is_ours = getattr(cls, "forward", None) in _GROUP_FORWARDS
        return is_ours and getattr(norm, "activation", None) is None
    if SyncBatchNorm.forward is not _NORM_FORWARD:
        return False
    return getattr(norm, "activation", None) is None if cls in FUSING_NORMS else cls._is_plain(norm)


def takes_add(norm: nn.Module) -> bool:
    """Converted or not. A norm that takes no add takes no drop-path either."""
    return not isinstance(norm, nn.GroupNorm | InstanceNormBase)


def output_dtype(norm: Any, input: Tensor) -> torch.dtype | None:
    """Which a fused residual must have. None if the norm would take none.

    Under autocast, a frozen norm turns a convolution's half precision into its buffers' float32.
    """
    if isinstance(norm, SyncBatchNorm):
        return input.dtype
    return norm._out_dtype_for(input) if isinstance(norm, FrozenNorm) else None
