"""A Lightning plugin: `Trainer(plugins=[SyncNorm()])`, in place of `sync_batchnorm=True`."""

import importlib
import inspect
import sys
from typing import Any, Literal

from torch import nn

from ._cluster.groups import new_sync_group
from ._convert.fusion.notes import FUSE_ASKED
from ._convert.model import convert, revert_layers
from ._convert.plans import is_ours

__all__ = ["SyncNorm"]


class SyncNorm:
    """A `LayerSync` plugin, which converts the model for `fit` and reverts it afterwards.

    Args:
        group_size: for `syncnorm.new_sync_group`; by default, all ranks synchronise.
        options: the keyword options of `syncnorm.convert`.
    """

    def __init__(self, group_size: int | Literal["node"] | None = None, **options: Any) -> None:
        inspect.signature(convert).bind(None, None, **options)
        self.group_size, self.options = group_size, options
        self._converted: set[int] = set()
        # Lightning ships under two names, each with a LayerSync of its own.
        packages = [
            name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules
        ]
        if not packages:
            raise ImportError("import lightning or pytorch_lightning before you make a SyncNorm")
        for package in packages:
            importlib.import_module(f"{package}.plugins").LayerSync.register(SyncNorm)

    def apply(self, model: nn.Module) -> nn.Module:
        group = None if self.group_size is None else new_sync_group(self.group_size)
        before = set(_our_layers(model).values())
        convert(model, group, **self.options)
        self._converted = {id(layer) for layer in set(_our_layers(model).values()) - before}
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        layers = _our_layers(model).items()
        revert_layers({name: layer for name, layer in layers if id(layer) in self._converted})
        vars(model).pop(FUSE_ASKED, None)
        return model


def _our_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if is_ours(layer)}
