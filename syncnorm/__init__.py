"""Synchronised batch norm for PyTorch, on its own CUDA kernels."""

from . import functional
from ._batch_norm import SyncBatchNorm
from ._convert import convert

__all__ = ["SyncBatchNorm", "convert", "functional"]
__version__ = "0.1.0"

# Pickles name a class by its module, so they should not depend on which file holds it.
SyncBatchNorm.__module__ = __name__
