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
    """A Lightning plugin that converts the model for `fit`, and reverts it afterwards.

    Write `Trainer(plugins=[SyncNorm()])` instead of `sync_batchnorm=True`. Lightning's DDP and FSDP
    strategies then call `apply` and `revert`. Its single-device strategy calls neither, so use
    `convert` yourself there. See docs/converting.md for what is converted.

    Args:
        group_size: How many ranks synchronise with each other, or "node" for those of one machine,
            as in `new_sync_group`. None means all ranks.
        **options: Any of the keyword-only options of `convert`, such as `fuse=True`.

    Attributes:
        group_size: The size that was given.
        options: The options that were given, as a dict.

    Raises:
        ImportError: Neither `lightning` nor `pytorch_lightning` has been imported yet.
        TypeError: `convert` has no such option.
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
        """Convert the model in place. Lightning calls this on every rank before it trains.

        Args:
            model: The `LightningModule`.

        Returns:
            `model` itself.
        """
        group = None if self.group_size is None else new_sync_group(self.group_size)
        before = set(_our_layers(model).values())
        convert(model, group, **self.options)
        self._converted = {id(layer) for layer in set(_our_layers(model).values()) - before}
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Undo the last `apply`, in place. Layers that were syncnorm's before it stay so.

        Args:
            model: The module that `apply` was given.

        Returns:
            `model` itself.
        """
        layers = _our_layers(model).items()
        revert_layers({name: layer for name, layer in layers if id(layer) in self._converted})
        vars(model).pop(FUSE_ASKED, None)
        return model


def _our_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if is_ours(layer)}
