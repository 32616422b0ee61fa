"""Synchronised batch norm, LayerNorm, RMSNorm and GroupNorm for PyTorch, on its own kernels.

`convert` puts them into an existing model. docs/api.md explains every public name.
"""

from . import _released, functional
from ._batch_norm.modules import SyncBatchNorm
from ._build import __version__ as __version__
from ._cluster.groups import init_distributed, new_sync_group
from ._convert import convert, register, report, revert
from ._graphed import graphed
from ._group_norm.modules import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from ._row_norm.modules import AddLayerNorm, AddRMSNorm, GatedRMSNorm, LayerNorm, RMSNorm

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "GatedRMSNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "convert",
    "functional",
    "graphed",
    "init_distributed",
    "new_sync_group",
    "register",
    "report",
    "revert",
]

_released.keep_pickled_names()
