"""The norms that a fused call can hand an add and an activation to."""

from typing import Any

from .._batch_norm.modules import SyncBatchNorm

# The attribute by which a batch norm shows that convert(fuse=True) selected it.
MAY_FUSE = "_may_fuse"
# Our classes that have `_normalise(input, residual, activation)` and `memory_efficient`.
FUSING_NORMS = (SyncBatchNorm,)
# The classes whose forward is `_normalise` and no more. Adapted classes join as they are made.
PLAIN_NORMS: set[type] = {*FUSING_NORMS}

_NORM_FORWARD = SyncBatchNorm.forward


def is_plain_norm(norm: Any, cls: Any) -> bool:
    """Whether it would normalise and do no more, as an instance of `cls`."""
    if cls not in PLAIN_NORMS or SyncBatchNorm.forward is not _NORM_FORWARD:
        return False
    return getattr(norm, "activation", None) is None if cls in FUSING_NORMS else cls._is_plain(norm)
