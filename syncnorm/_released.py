"""The names that users' stored files hold, which must resolve wherever the code has since moved.

A pickle names each class and function by its module. It also holds the layers' attribute names and
the converter's role strings, so those can't be renamed either. tests/compat opens such files.
"""

import sys
import types
from typing import Any

from ._batch_norm.functional import sync_batch_norm
from ._batch_norm.modules import SyncBatchNorm
from ._convert import classes, convert, register, report, revert
from ._convert.batch_norms import BATCH_NORMS
from ._convert.fusion import classes as fused_classes
from ._exchange.groups import MissingGroup
from ._exchange.layer_tags import LayerName
from ._graphed import graphed
from ._group_norm.functional import group_norm, instance_norm
from ._group_norm.modules import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from ._row_norm import functional as rows
from ._row_norm.modules import (
    AddLayerNorm,
    AddRMSNorm,
    GatedRMSNorm,
    LayerNorm,
    RMSNorm,
    _keep_forward,
)

# Pickles also name what is in _convert/forwards.py, _convert/row_forms.py, _convert/frozen.py,
# _convert/group_norms.py and _cluster/groups.py, which must not move.
_PICKLED_NAMES: dict[str, list[Any]] = {
    "syncnorm": [
        *(AddLayerNorm, AddRMSNorm, GatedRMSNorm, LayerNorm, RMSNorm, SyncBatchNorm, graphed),
        *(GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d),
    ],
    "syncnorm._convert.classes": [classes.blank],
    "syncnorm._convert.fused_classes": [fused_classes.blank],
    "syncnorm._convert.model": [convert, revert],
    "syncnorm._convert.plans": [register],
    "syncnorm._convert.table": [report],
    "syncnorm._exchange": [MissingGroup],
    "syncnorm._layer_tags": [LayerName],
    "syncnorm._row_norm": [_keep_forward],
    "syncnorm._row_norm_functions": [
        *(rows.layer_norm, rows.add_layer_norm, rows.add_layer_norm_, rows.dual_layer_norm),
        *(rows.rms_norm, rows.add_rms_norm, rows.add_rms_norm_),
    ],
    "syncnorm.functional": [rows.gated_rms_norm, group_norm, instance_norm, sync_batch_norm],
}


def keep_pickled_names() -> None:
    """Old pickles then load, and new ones use the same names, so that this list needn't grow."""
    _update_pickled_batch_norms()
    for module_name, members in _PICKLED_NAMES.items():
        module = sys.modules.setdefault(module_name, types.ModuleType(module_name))
        for member in members:
            setattr(module, member.__name__, member)
            member.__module__ = module_name


def _update_pickled_batch_norms() -> None:
    """Older pickles hold torch's batch norms, once converted, as the plain SyncBatchNorm."""
    set_state = SyncBatchNorm.__setstate__

    def set_state_and_class(layer: Any, state: dict[str, Any]) -> None:
        set_state(layer, state)
        original = state.get("_converted_from")
        if type(layer) is SyncBatchNorm and original in BATCH_NORMS:
            torch_class = getattr(original, "cls_to_become", original)  # a lazy one has run
            both: Any = classes.adapted_class(torch_class, SyncBatchNorm, None)
            layer.__class__ = both

    SyncBatchNorm.__setstate__ = set_state_and_class  # type: ignore[method-assign, assignment]
