"""Real libraries' models, built from their configs, before and after conversion."""

import contextlib
import copy
import importlib
import itertools
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import syncnorm
from tests.convert.libraries import language_model, timm_model, torchvision_model
from tests.support.twins import (
    converted_copy,
    output_and_gradients,
    perturb_vectors,
    scripted,
    statuses,
)

# Each with its number of norms.
VISION = {
    "resnet50": (lambda: torchvision_model("resnet50"), 53),
    "deeplabv3": (lambda: torchvision_model("deeplabv3_resnet50", weights_backbone=None), 60),
    "efficientnet": (lambda: timm_model("efficientnet_b0"), 49),
    "convnext": (lambda: timm_model("convnext_nano"), 19),
}
LANGUAGE = {
    "llama": (lambda: language_model("Llama", "ForCausalLM"), 5),
    "gemma": (lambda: language_model("Gemma", "ForCausalLM"), 5),
    "t5": (lambda: language_model("T5", "ForConditionalGeneration"), 12),
    "bert": (lambda: language_model("Bert", "ForMaskedLM"), 6),
    "olmo": (lambda: language_model("Olmo", "ForCausalLM"), 5),
    "olmo2": (lambda: language_model("Olmo2", "ForCausalLM"), 9),
}
MODELS = VISION | LANGUAGE


def example_for(name):
    if name in VISION:
        return {"x": torch.randn(4, 3, 64, 64)}
    tokens = torch.randint(3, 50, (2, 12))
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if name == "t5" else {})


def scores(model, example):
    like = next(model.parameters())
    example = {k: x.to(like if x.is_floating_point() else like.device) for k, x in example.items()}
    output = model(**example)
    return output if torch.is_tensor(output) else output.get("out", output.get("logits"))


def without_dropout(model):
    """Its masks would differ from one dtype to another."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        if isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    return model


class Gates(TorchFunctionMode):
    """Makes ReLU and max pooling choose as they did in the first call.

    A rounding can tip a choice, and each that tips adds more to a gradient's error than all the
    roundings do, with torch's layers as with ours.
    """

    def __init__(self):
        super().__init__()
        self.choices = []

    def __enter__(self):
        self.position = 0
        return super().__enter__()

    def first(self, choice):
        if self.position == len(self.choices):
            self.choices.append(choice)
        self.position += 1
        return self.choices[self.position - 1]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.relu:
            return args[0] * self.first(args[0] > 0)
        if func is torch.nn.functional.max_pool2d:
            places = self.first(func(*args, **kwargs | {"return_indices": True})[1])
            return args[0].flatten(2).gather(2, places.flatten(2)).view_as(places)
        return func(*args, **kwargs)


def flattened(results):
    output, *gradients = results.values()
    gradients = torch.cat([each.flatten() for each in gradients if each is not None])
    return output.double(), gradients.double()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in MODELS), *((name, torch.bfloat16) for name in LANGUAGE)],
    ids=str,
)
def test_outputs_and_gradients_are_as_near_to_float64_as_before(device, name, dtype):
    make, norms = MODELS[name]
    original = without_dropout(perturb_vectors(make())).to(device, dtype)
    converted, exact = converted_copy(original), copy.deepcopy(original).double()
    assert list(statuses(converted).values()) == ["converted"] * norms
    example = example_for(name)

    def run(model):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), gates:
            return scores(model, example)

    for training in True, False:
        gates = Gates() if name in VISION else contextlib.nullcontext()
        results = [
            flattened(output_and_gradients(model.train(training), run))
            for model in (exact, converted, original)
        ]
        for truth, ours, theirs in zip(*results, strict=True):
            errors = [(each - truth).norm() / truth.norm() for each in (ours, theirs)]
            assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(dtype).eps
    assert list(converted.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("name", VISION)
def test_vision_models_agree_in_float64(device, name):
    original = perturb_vectors(MODELS[name][0]()).to(device, torch.float64)
    converted, example = converted_copy(original), example_for(name)
    results = [output_and_gradients(m, lambda m: scores(m, example)) for m in (converted, original)]
    assert_close(*results)
    assert_close(converted.state_dict(), original.state_dict())


def transformers_class(family, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "LlamaRMSNorm"),
        ("gemma", "GemmaRMSNorm"),
        ("t5", "T5LayerNorm"),
        ("olmo2", "Olmo2RMSNorm"),
        ("olmo", "OlmoLayerNorm"),
        ("cohere", "CohereLayerNorm"),
    ],
)
def test_each_class_keeps_its_own_rounding(device, family, name):
    """Another rounding would change about a quarter of the values."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for input_dtype, weight_dtype, autocast in itertools.product(dtypes, dtypes, (False, True)):
        original = perturb_vectors(transformers_class(family, name)(256)).to(device, weight_dtype)
        x = torch.randn(64, 256, device=device, dtype=input_dtype)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output, expected = converted_copy(original)(x), original(x)
        assert output.dtype == expected.dtype
        differs = ~torch.isclose(output.float(), expected.float(), rtol=1e-5, atol=1e-6)
        assert differs.float().mean() < 0.005, (input_dtype, weight_dtype, autocast)


def test_transformers_still_initialises_a_converted_model():
    with torch.device("meta"):
        model = syncnorm.convert(LANGUAGE["gemma"][0]())
    norm = model.to_empty(device="cpu").model.norm
    torch.nn.init.constant_(norm.weight, 7.0)
    model._init_weights(norm)
    assert not norm.weight.any()


def test_frozen_batch_norms_are_left_without_a_warning():
    from torchvision.ops import FrozenBatchNorm2d

    model = converted_copy(torchvision_model("resnet18", norm_layer=FrozenBatchNorm2d))
    assert type(model.bn1) is FrozenBatchNorm2d
    assert "it is frozen" in syncnorm.report(model)


def test_a_split_batch_norm_is_left_whole():
    from timm.layers import SplitBatchNorm2d

    with pytest.warns(UserWarning, match=r"aux_bn\.0 .*part of a batch norm that is left"):
        layer = syncnorm.convert(SplitBatchNorm2d(4))
    assert set(statuses(layer).values()) == {"skipped"}


def test_a_feature_extractor_finds_the_same_features():
    from torchvision.models import VisionTransformer
    from torchvision.models.feature_extraction import create_feature_extractor

    original, x = perturb_vectors(VisionTransformer(16, 8, 1, 2, 16, 32)), torch.randn(2, 3, 16, 16)
    nodes = ["encoder.layers.encoder_layer_0.ln_1"]
    models = converted_copy(original), original
    assert_close(*(create_feature_extractor(model, nodes)(x) for model in models))


def test_timms_own_sync_layer_keeps_its_activation():
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    original, x = BatchNormAct2d(3), torch.randn(4, 3, 2, 2)
    assert_close(converted_copy(convert_sync_batchnorm(copy.deepcopy(original)))(x), original(x))


@pytest.mark.parametrize("name", ["efficientnet", "convnext", "llama"])
def test_a_converted_model_exports(name):
    model, example = converted_copy(perturb_vectors(MODELS[name][0]())).eval(), example_for(name)
    options = {} if name in VISION else {"use_cache": False}
    exported = torch.export.export(model, (), example | options).module()(**example, **options)
    assert_close(exported if name in VISION else exported.logits, scores(model, example))


@pytest.mark.parametrize("target", ["TorchScript", "ONNX"])
def test_a_reverted_model_exports(target):
    from timm.layers import BatchNormAct2d, LayerNorm2d

    layers = [torch.nn.BatchNorm2d(3), BatchNormAct2d(3), LayerNorm2d(3), torch.nn.LayerNorm(5)]
    model = converted_copy(perturb_vectors(torch.nn.Sequential(*layers)))
    x = torch.randn(4, 3, 5, 5)
    model(x)
    expected = model.eval()(x).detach()
    syncnorm.revert(model)
    if target == "ONNX":
        (output,) = torch.onnx.export(model, (x,), dynamo=True, verbose=False)(x)
    else:
        output = scripted(model)(x)
    assert_close(output, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("cls", "dynamo"),
    [(torch.nn.LayerNorm, True), (torch.nn.LayerNorm, False), (torch.nn.BatchNorm1d, False)],
)
def test_onnx_is_told_to_revert(cls, dynamo, tmp_path, request):
    # torch's older exporter turns autocast's cache off, and leaves it so if the trace raises.
    request.addfinalizer(lambda: torch.set_autocast_cache_enabled(True))
    model, x = syncnorm.convert(torch.nn.Sequential(cls(4))).eval(), torch.randn(3, 4)
    with pytest.raises(RuntimeError, match=r"syncnorm\.revert\(model\)"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)


def test_importing_syncnorm_imports_no_optional_library():
    optional = {"lightning", "mmengine", "mpi4py", "timm", "torchvision", "transformers"}
    code = "import sys, syncnorm, syncnorm.lightning; print(*sys.modules)"
    assert not optional & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
