"""The layers as functions."""

from ._batch_norm.functional import sync_batch_norm
from ._group_norm.functional import group_norm, instance_norm
from ._row_norm.functional import (
    add_layer_norm,
    add_layer_norm_,
    add_rms_norm,
    add_rms_norm_,
    dual_layer_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)

__all__ = [
    "add_layer_norm",
    "add_layer_norm_",
    "add_rms_norm",
    "add_rms_norm_",
    "dual_layer_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "sync_batch_norm",
]
