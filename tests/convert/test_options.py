"""An option that is set on a converted layer works or raises."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.compat import models
from tests.convert.row_classes import (
    HAND_WRITTEN,
    TORCH_BASED,
    CastsBack,
    HasOutDtypeRMSNorm,
    from_library,
)
from tests.support.twins import convert_quietly, converted_copy, perturb_vectors

SHAPE = (8, 8, 8, 8)


class PassesItOn(models.OpaqueRMSNorm):
    out_dtype = None


def pass_it_on(layer, x):
    return syncnorm.functional.rms_norm(x, 8, layer.gain, 0.02, out_dtype=layer.out_dtype)


class Opaque(models.OpaqueRMSNorm):
    pass


syncnorm.register(PassesItOn, pass_it_on, kind="rms")
syncnorm.register(Opaque, models.run_opaque_rms_norm, kind="rms")


@pytest.mark.parametrize("make", [*TORCH_BASED, *HAND_WRITTEN, PassesItOn])
def test_out_dtype(device, make):
    original = perturb_vectors(make(8)).to(device)
    layer = converted_copy(original)
    dtypes = [torch.float32, torch.bfloat16]
    pairs = [(torch.float32, torch.float16), (torch.bfloat16, torch.float32), dtypes]
    for dtype, layer.out_dtype in pairs:
        if make is not CastsBack:
            layer.to(dtype), original.to(dtype)
        x = torch.randn(SHAPE, device=device, dtype=dtype)
        assert_close(layer(x), original(x).to(layer.out_dtype), atol=0.02, rtol=0.02)
    if type(layer).__name__ != "T5LayerNorm":  # it branches on a dtype
        assert torch.fx.symbolic_trace(nn.Sequential(layer))(x).dtype == torch.bfloat16


def test_out_dtype_where_the_layers_own_forward_runs():
    layer = convert_quietly(models.OffsetRMSNorm(8))
    layer.out_dtype = torch.float16
    assert layer(torch.randn(SHAPE, dtype=torch.float64)).dtype == torch.float16


def test_a_classs_own_out_dtype_keeps_its_meaning():
    original, x = HasOutDtypeRMSNorm(8), torch.randn(SHAPE)
    layer = converted_copy(original)
    layer.out_dtype = original.out_dtype = torch.bfloat16
    assert_close(layer(x), original(x))
    assert syncnorm.revert(layer).out_dtype == torch.bfloat16


@pytest.mark.parametrize("make", [*TORCH_BASED, *HAND_WRITTEN])
def test_revert_drops_no_option_in_silence(make):
    layer = convert_quietly(make(8))
    layer.out_dtype = torch.float16
    with pytest.warns(UserWarning, match="has no out_dtype"):
        syncnorm.revert(layer)
    layer.out_dtype = None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert vars(syncnorm.revert(layer)).keys() == vars(make(8)).keys()


@pytest.mark.parametrize("make", TORCH_BASED)
def test_zero_centered_weight(make):
    original, x = perturb_vectors(make(8)), torch.randn(SHAPE)
    layer = converted_copy(original)
    layer.zero_centered_weight = True
    layer.weight.data -= 1
    for each in layer, torch.fx.symbolic_trace(nn.Sequential(layer)):
        assert_close(each(x), original(x))


def test_round_before_weight_reaches_a_rerouted_call():
    class CallsFunction(nn.RMSNorm):
        def forward(self, x):
            return nn.functional.rms_norm(x, (8,), self.weight)

    ours = perturb_vectors(syncnorm.RMSNorm(8, dtype=torch.bfloat16, round_before_weight=True))
    layer, x = convert_quietly(CallsFunction(8)), torch.randn(SHAPE, dtype=torch.bfloat16)
    layer.weight = ours.weight
    assert not torch.equal(layer(x), ours(x))
    layer.round_before_weight = True
    assert torch.equal(layer(x), ours(x))


def test_an_option_reaches_a_norm_in_torchs_encoder_layer():
    original = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    model, x = converted_copy(original), torch.randn(2, 3, 8)
    model.norm2.zero_centered_weight = True
    with torch.no_grad():
        assert_close(model(x), 2 * original(x))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        *((make, "zero_centered_weight", True) for make in (*HAND_WRITTEN, PassesItOn)),
        *((make, "round_before_weight", True) for make in HAND_WRITTEN),
        (Opaque, "out_dtype", torch.float16),
        (models.PlainBatchNorm, "activation", "relu"),
        (from_library("timm.layers", "BatchNormAct2d"), "activation", nn.SiLU()),
    ],
)
def test_an_option_that_would_be_ignored_raises(make, name, value):
    layer = convert_quietly(make(8))
    setattr(layer, name, None)
    with pytest.raises(ValueError, match=f"{type(layer).__name__} would ignore {name}="):
        setattr(layer, name, value)
    assert getattr(layer, name) is None


@pytest.mark.parametrize("value", ["gelu", "relu6", nn.Hardswish()], ids=str)
def test_a_layers_own_activation_may_be_one_that_the_release_lacked(value):
    original, x = models.PlainBatchNorm(8), torch.randn(SHAPE)
    original.activation = None
    layer = converted_copy(original)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.activation = value
    assert_close(layer(x), original(x))
    del layer.activation
    with pytest.warns(UserWarning, match="PlainBatchNorm would ignore activation="):
        layer.activation = value
    assert layer.activation is value


def test_a_class_that_applies_its_own_gelu_gets_it_once():
    class Gated(nn.BatchNorm2d):
        activation = "gelu"

        def forward(self, x):
            return getattr(nn.functional, self.activation)(super().forward(x))

    syncnorm.register(Gated)
    original, x = nn.Sequential(Gated(8), nn.ReLU6()), torch.randn(SHAPE)
    model = converted_copy(original, fuse=True)
    assert_close(model(x), original(x))
    model[0].activation = original[0].activation = "hardswish"
    assert_close(model(x), original(x))


def test_a_hook_may_keep_its_activation_on_a_layer():
    layer = convert_quietly(models.PlainBatchNorm(8))
    layer.register_forward_hook(lambda layer, _, output: setattr(layer, "activation", output))
    for _ in range(2):
        assert layer(torch.randn(SHAPE)) is layer.activation
