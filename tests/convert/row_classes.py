"""Row norms of each sort that `convert` takes, made from their width."""

import importlib

import torch
from torch import nn

from tests.compat import models


class CastsBack(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class HasOutDtypeRMSNorm(models.OffsetRMSNorm):
    def __init__(self, width):
        super().__init__(width)
        self.out_dtype = torch.float32

    def forward(self, x):
        return super().forward(x.float()).to(self.out_dtype).float()


def from_library(module, name):
    return lambda width: getattr(importlib.import_module(module), name)(width)


def from_transformers(family, name):
    return from_library(f"transformers.models.{family}.modeling_{family}", name)


TORCH_BASED = [nn.LayerNorm, nn.RMSNorm, models.PlainLayerNorm, CastsBack]
TORCH_BASED += [models.ChannelsFirstLayerNorm, models.SquashedLayerNorm]
HAND_WRITTEN = [
    from_transformers("llama", "LlamaRMSNorm"),
    from_transformers("gemma", "GemmaRMSNorm"),
    from_transformers("t5", "T5LayerNorm"),
    models.FunctionalRMSNorm,
]
