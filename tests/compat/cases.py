"""The models that each release stores. Their state dicts must keep fitting, so change none."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import syncnorm
from syncnorm import functional
from tests.compat import models
from tests.compat.models import Each, HoldsFunction, Residual, WithResidual, convolution

SHAPE = (2, 4, 2, 8)  # batch norms have 4 channels, and row norms 8 columns

syncnorm.register(models.SquashingBatchNorm)
syncnorm.register(models.OpaqueRMSNorm, models.run_opaque_rms_norm, kind="rms")


def each(**layers):
    return Each(layers)


def own_batch_norms():
    norm = functools.partial(syncnorm.SyncBatchNorm, 4)
    return each(
        default=norm(),
        tuned=norm(0.05, 0.3, activation="relu"),
        cumulative=norm(momentum=None, bias=False, activation="leaky_relu"),
        bare=norm(affine=False, track_running_stats=False, activation="silu"),
        added=WithResidual(norm(activation=nn.LeakyReLU(0.3))),
        from_output=norm(activation="leaky_relu", memory_efficient=True),
    )


def own_row_norms():
    # In eval, torch's fast path skips a norm's forward unless the norm has a hook.
    encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    encoder.norm1 = syncnorm.LayerNorm(8, zero_centered_weight=True)
    return each(
        layer=syncnorm.LayerNorm(8),
        layer_tuned=syncnorm.LayerNorm((2, 8), 0.05, bias=False, memory_efficient=True),
        layer_bare=syncnorm.LayerNorm(8, elementwise_affine=False),
        rms=syncnorm.RMSNorm(8),
        rms_tuned=syncnorm.RMSNorm(8, 0.05, zero_centered_weight=True, memory_efficient=True),
        add_layer=WithResidual(syncnorm.AddLayerNorm(8, alpha=1.5, post_norm=True), True),
        add_layer_offset=WithResidual(syncnorm.AddLayerNorm(8, zero_centered_weight=True)),
        add_rms=WithResidual(syncnorm.AddRMSNorm(8, 0.05, alpha=0.5, memory_efficient=True)),
        encoder=nn.Sequential(nn.Flatten(1, 2), encoder),
    )


def half_precision():
    return each(
        layer=syncnorm.LayerNorm(8, out_dtype=torch.float32),
        rms=syncnorm.RMSNorm(8, dtype=torch.bfloat16, round_before_weight=True),
        add_rms=WithResidual(
            syncnorm.AddRMSNorm(8, residual_dtype=torch.float32, out_dtype=torch.float16)
        ),
        other_weight=nn.RMSNorm(8, 0.05, dtype=torch.float16),
        llama=models.RoundingRMSNorm(8, 0.05).bfloat16(),
        gemma=models.OffsetRMSNorm(8).bfloat16(),
        t5=models.MisnamedLayerNorm(8, 0.05),
    )


def functions():
    return each(
        layer=HoldsFunction(functional.layer_norm, 8),
        rms=HoldsFunction(functools.partial(functional.rms_norm, eps=0.05), 8),
        add_layer=HoldsFunction(functional.add_layer_norm, None),
        add_rms=HoldsFunction(functional.add_rms_norm, None),
        dual=HoldsFunction(functional.dual_layer_norm, None, None, None, None),
        batch=HoldsFunction(functional.sync_batch_norm, None, None, None, None, True),
    )


def torch_norms():
    return each(
        batch1d=nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4, momentum=None)),
        batch2d=nn.BatchNorm2d(4, 0.05, 0.3),
        batch3d=nn.Sequential(nn.Unflatten(3, (2, 4)), nn.BatchNorm3d(4, affine=False)),
        sync=nn.SyncBatchNorm(4),
        was_lazy=nn.LazyBatchNorm2d(),
        layer=nn.LayerNorm((2, 8), 0.05),
        rms=nn.RMSNorm(8, 0.05),
    )


def lazy():
    return each(batch=nn.LazyBatchNorm2d(0.05, 0.3))


def subclasses():
    return each(
        batch=models.PlainBatchNorm(4, 0.05),
        sync=models.PlainSyncBatchNorm(4, momentum=0.3),
        layer=models.PlainLayerNorm(8, 0.05),
        rms=models.PlainRMSNorm(8, 0.05),
        through_super=models.DoubledLayerNorm(8),
        registered=models.SquashingBatchNorm(4),
        registered_with_forward=models.OpaqueRMSNorm(8),
    )


def hand_written():
    return each(
        llama=models.RoundingRMSNorm(8, 0.05),
        gemma=models.OffsetRMSNorm(8),
        t5=models.MisnamedLayerNorm(8, 0.02),
        centred=models.CentredLayerNorm(8, 0.05),
        permuted=models.ChannelsFirstLayerNorm(4, 0.05),
        rerouted=models.SquashedLayerNorm(8, 0.05),
        rerouted_module=models.FunctionalRMSNorm(8),
    )


def fused():
    shortcut = nn.Sequential(convolution(), nn.BatchNorm2d(4))
    return each(
        sequential=nn.Sequential(nn.BatchNorm2d(4), nn.SiLU(), nn.BatchNorm2d(4), nn.Tanh()),
        stage=models.Stage(models.PlainBatchNorm(4), nn.LeakyReLU(0.3)),
        own=nn.Sequential(syncnorm.SyncBatchNorm(4), nn.ReLU()),
        residual=Residual(nn.ReLU(inplace=True), shortcut),
        add_alone=Residual(nn.SiLU()),
        inheriting=models.Inheriting(),
        expressions=models.Expressions(),
        sharing=models.Sharing(),
    )


def memory_efficient():
    return each(
        batch=nn.BatchNorm2d(4),
        leaky=nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU(0.3, inplace=True)),
        residual=Residual(nn.LeakyReLU(0.3)),
        keeps_input=nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        layer=nn.LayerNorm(8),
        gemma=models.OffsetRMSNorm(8),
        permuted=models.ChannelsFirstLayerNorm(4, 0.05),
        rerouted=models.FunctionalRMSNorm(8),
        registered=models.OpaqueRMSNorm(8),
    )


def torchvision_blocks():
    from torchvision.models.resnet import BasicBlock
    from torchvision.ops import Conv2dNormActivation

    return each(basic=BasicBlock(4, 4), stem=Conv2dNormActivation(4, 4, 1))


def timm_layers():
    from timm import layers

    return each(
        norm_act=layers.BatchNormAct2d(4, 0.05, act_layer=nn.SiLU),
        unfused=layers.BatchNormAct2d(4, act_layer=nn.Tanh, inplace=False),
        sync_norm_act=layers.convert_sync_batchnorm(layers.BatchNormAct2d(4)),
        layer=layers.LayerNorm(8, 0.05),
        layer2d=layers.LayerNorm2d(4, 0.05),
    )


def transformers_layers():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    return each(
        llama=LlamaRMSNorm(8, 0.05),
        gemma=GemmaRMSNorm(8, 0.05),
        t5=T5LayerNorm(8, 0.05),
        olmo=OlmoLayerNorm(8),
    )


def with_groups(sub_group, whole_group):
    model = each(
        own=syncnorm.SyncBatchNorm(4, process_group=sub_group, exchange="collective"),
        given=nn.BatchNorm2d(4),
        kept=nn.SyncBatchNorm(4, process_group=sub_group),
        whole=syncnorm.SyncBatchNorm(4, process_group=whole_group),
    )
    syncnorm.convert(model, sub_group, include="given")
    return syncnorm.convert(model)


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    conversion: dict | None = None  # the options of `convert`, if it is called
    dtype: torch.dtype = torch.float32
    library: str | None = None

    def build(self):
        with without_convert_warnings():
            return self.convert(self.make())

    def convert(self, model, exclude=None):
        if self.conversion is None:
            return model
        return syncnorm.convert(model, exclude=exclude, **self.conversion)


CASES = {
    "own_batch_norms": Case(own_batch_norms),
    "own_row_norms": Case(own_row_norms),
    "half_precision": Case(half_precision, {}, torch.bfloat16),
    "functions": Case(functions),
    "torch_norms": Case(torch_norms, {}),
    "lazy": Case(lazy, {}),
    "subclasses": Case(subclasses, {}),
    "hand_written": Case(hand_written, {}),
    "fused": Case(fused, {"fuse": True}),
    "memory_efficient": Case(memory_efficient, {"fuse": True, "memory_efficient": True}),
    "torchvision": Case(torchvision_blocks, {"fuse": True}, library="torchvision"),
    "timm": Case(timm_layers, {"fuse": True}, library="timm"),
    "transformers": Case(transformers_layers, {}, library="transformers"),
}


@contextlib.contextmanager
def without_convert_warnings():
    """Some layers are there because they can't be reverted, or must keep their input."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"syncnorm\.(revert left|convert: memory_efficient)")
        yield
