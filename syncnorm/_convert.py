"""Swapping a model's batch norms for ours."""

import warnings
from typing import TypeVar

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm

from . import _batch_norm_call, _native
from ._batch_norm import SyncBatchNorm
from ._exchange import Exchange

_Model = TypeVar("_Model", bound=nn.Module)

_TORCH_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def convert(
    model: _Model,
    process_group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    memory_efficient: bool = False,
    exchange: Exchange = "auto",
) -> _Model:
    """Turn each of torch's batch norms in `model` into a `syncnorm.SyncBatchNorm`, in place.

    The layers stay the same objects, so their parameters, buffers, hooks, modes and sharing are
    kept. An `nn.SyncBatchNorm` keeps its own group unless `process_group` is given. A subclass, or
    a layer with a replaced `forward`, may compute something else: it is left alone with a warning.

    Returns `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert expects a torch.nn.Module, but got {type(model).__name__}")
    if fuse:
        raise NotImplementedError("fuse=True is not implemented")
    _batch_norm_call.check_options(memory_efficient, exchange)
    _native.load()

    layers, skipped = [], []
    for name, module in model.named_modules():
        if type(module) in _TORCH_BATCH_NORMS and "forward" not in vars(module):
            layers.append(module)
        elif isinstance(module, _BatchNorm) and not isinstance(module, SyncBatchNorm):
            skipped.append(f"{name or 'the model'} ({type(module).__name__})")
    if skipped:
        warnings.warn(
            f"syncnorm.convert changes only torch's own batch norms, and left these as they were: "
            f"{', '.join(skipped)}",
            stacklevel=2,
        )
    for layer in layers:
        own_group = getattr(layer, "process_group", None)
        layer.__class__ = SyncBatchNorm
        vars(layer).update(
            process_group=own_group if process_group is None else process_group,
            activation=None,
            memory_efficient=memory_efficient,
            exchange=exchange,
        )
    return model
