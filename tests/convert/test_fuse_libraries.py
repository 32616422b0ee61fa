"""Real libraries' models: fused, unfused and as torch runs them."""

import copy
import pickle
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import fused_calls, reason
from tests.convert.libraries import timm_model, torchvision_model
from tests.support.twins import converted_copy, output_and_gradients, perturb_vectors, statuses

MODELS = {
    "resnet50": (torchvision_model, {"relu": 33, "add relu": 16}),
    "resnet18": (torchvision_model, {"relu": 9, "add relu": 8}),
    "shufflenet_v2_x0_5": (torchvision_model, {"relu": 37}),
    "mobilenet_v3_small": (torchvision_model, {"relu": 5, "hardswish": 18, "add": 6}),
    "mobilenet_v2": (torchvision_model, {"relu6": 35, "add": 10}),
    "resnet10t": (timm_model, {"relu": 7, "add relu": 4}),
    "seresnet18": (timm_model, {"relu": 9}),
    "resnet14t": (timm_model, {"relu": 11, "add relu": 4}),
    "test_efficientnet": (timm_model, {"silu": 9}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(device, name):
    make, calls = MODELS[name]
    original = perturb_vectors(make(name)).to(device, torch.float64)
    fused, unfused = converted_copy(original, fuse=True), converted_copy(original)
    x = torch.randn(4, 3, 40, 40, device=device, dtype=torch.float64)
    assert Counter(fused_calls(fused, x)) == calls
    assert list(statuses(fused).values()).count("fused") == sum(calls.values())
    for training in True, False:
        ours, *others = (
            (output_and_gradients(model.train(training), lambda m: m(x)), model.state_dict())
            for model in (fused, unfused, original)
        )
        for theirs in others:
            assert_close(ours, theirs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("synchronised", [False, True])
def test_timms_norm_with_activation(device, synchronised):
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    original = nn.Sequential(
        BatchNormAct2d(3, act_layer=nn.LeakyReLU),
        BatchNormAct2d(3, drop_layer=nn.Tanh),
        BatchNormAct2d(3, act_layer=nn.Mish),
        BatchNormAct2d(3, apply_act=False),
    )
    if synchronised:
        original = convert_sync_batchnorm(original)
    fused = converted_copy(perturb_vectors(original).to(device, torch.float64), fuse=True)
    x = torch.randn(4, 3, 5, 5, device=device, dtype=torch.float64)
    assert fused_calls(fused, x) == ["leaky"]
    assert "drop runs between" in reason(fused, "1")
    assert "lack the activation Mish" in reason(fused, "2")
    assert_close(fused(x), original(x))
    for model in fused, original:
        model[0].act.register_forward_hook(lambda _, __, y: y.square())
    assert_close(fused(x), original(x))
    for model in fused, original:
        del model[0].act
        model[0].act = torch.sin
    assert_close(fused(x), original(x))


def test_torchvisions_feature_extractor_finds_its_nodes():
    from torchvision.models.feature_extraction import create_feature_extractor

    original, x = torchvision_model("resnet18").double().eval(), torch.randn(2, 3, 32, 32).double()
    nodes = ["relu", "layer2.0.bn2", "layer2.0.add", "layer2.0.relu_1"]
    models = converted_copy(original, fuse=True), original
    assert_close(*(create_feature_extractor(model, nodes)(x) for model in models))


def test_fsdps_policy_finds_every_block_of_hugging_faces_resnet():
    import transformers
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    with torch.device("meta"):
        model = transformers.ResNetModel(transformers.ResNetConfig())
    syncnorm.convert(model, fuse=True)
    by_name = {type(module).__name__: type(module) for module in reversed([*model.modules()])}
    policy = ModuleWrapPolicy([by_name["ResNetConvLayer"], by_name["ResNetShortCut"]])
    assert (
        by_name["ResNetConvLayer"] is not transformers.models.resnet.modeling_resnet.ResNetConvLayer
    )
    assert sum(policy(module, recurse=False) for module in model.modules()) == 53


def test_another_process_loads_a_pickle():
    from torchvision.models.resnet import BasicBlock

    block = syncnorm.convert(BasicBlock(4, 4), fuse=True)
    program = "import pickle, sys, syncnorm; print(syncnorm.report(pickle.load(sys.stdin.buffer)))"
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(block))
    assert printed.decode().splitlines()[-1] == "2 fused"


def test_the_lightning_plugin_reverts_the_fusion():
    import lightning.pytorch  # noqa: F401

    from syncnorm.lightning import SyncNorm

    original = torchvision_model("resnet18")
    plugin = SyncNorm(fuse=True)
    model = plugin.apply(copy.deepcopy(original))
    assert statuses(model)["bn1"] == "fused"
    assert list(map(type, plugin.revert(model).modules())) == list(map(type, original.modules()))
