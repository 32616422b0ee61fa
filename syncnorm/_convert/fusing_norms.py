"""The norms that a fused call can hand an add and an activation to."""

from typing import Any

import torch
from torch import Tensor

from .._batch_norm.modules import SyncBatchNorm
from .frozen import FrozenNorm

# The attribute by which a batch norm shows that convert(fuse=True) selected it.
MAY_FUSE = "_may_fuse"
# Our classes that have `_normalise(input, residual, activation)` and `memory_efficient`.
FUSING_NORMS = (SyncBatchNorm, FrozenNorm)
# The classes whose forward is `_normalise` and no more. Adapted classes join as they are made.
PLAIN_NORMS: set[type] = {SyncBatchNorm}

_NORM_FORWARD = SyncBatchNorm.forward


def is_plain_norm(norm: Any, cls: Any) -> bool:
    """Whether it would normalise and do no more, as an instance of `cls`."""
    if cls not in PLAIN_NORMS or SyncBatchNorm.forward is not _NORM_FORWARD:
        return False
    return getattr(norm, "activation", None) is None if cls in FUSING_NORMS else cls._is_plain(norm)


def output_dtype(norm: Any, input: Tensor) -> torch.dtype | None:
    """Which a fused residual must have. None if the norm would run its class's own forward.

    Under autocast, a frozen norm turns a convolution's half precision into its buffers' float32.
    """
    return norm._out_dtype_for(input) if isinstance(norm, FrozenNorm) else input.dtype
