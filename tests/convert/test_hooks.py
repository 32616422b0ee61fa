"""Layers under the hooks of accelerate and diffusers, which replace `forward` on the instance."""

import copy
import inspect
import pickle
import warnings

import accelerate
import cloudpickle
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import syncnorm
from syncnorm._convert.reporting import rows_of
from tests.compat import models
from tests.convert.fusing import Parts, assert_same, example, reason, recorded_calls
from tests.convert.libraries import language_model
from tests.support.twins import convert_quietly, perturb_vectors, statuses

SHAPE = (8, 8, 8, 8)
NORMS = [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm2d, lambda width: nn.GroupNorm(2, width)]
NORMS += [lambda width: nn.InstanceNorm2d(width, affine=True), models.PlainBatchNorm]
NORMS += [models.DoubledLayerNorm, models.ChannelsFirstLayerNorm, models.FunctionalRMSNorm]
NORMS += [models.OffsetRMSNorm]


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def run(model, x):
    """Its output, and how often it called our operators."""
    operators = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(func.namespace)
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Recording():
        return model(x), operators.count("syncnorm")


def check(layer, x, expected, *, is_ours):
    output, calls = run(layer, x)
    assert_close(output, expected)
    assert bool(calls) == is_ours
    assert set(statuses(layer).values()) == {"converted" if is_ours else "skipped"}


def revert_quietly(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return syncnorm.revert(model)


@pytest.mark.parametrize("make", NORMS)
def test_an_offloaded_norm(device, make):
    layer, x = perturb_vectors(make(8)), torch.randn(SHAPE, device=device)
    expected, cls = copy.deepcopy(layer).to(device)(x), type(layer)
    accelerate.cpu_offload(layer, execution_device=torch.device(device))
    check(convert_quietly(layer), x, expected, is_ours=True)
    assert all(each.is_meta for each in layer.parameters())
    check(revert_quietly(layer), x, expected, is_ours=False)
    assert type(layer) is cls


STEPS = {
    "hook": lambda layer: add_hook_to_module(layer, Doubling()),
    "append": lambda layer: add_hook_to_module(layer, Doubling(), append=True),
    "remove": remove_hook_from_module,
    "convert": convert_quietly,
    "revert": revert_quietly,
    "copy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),  # which refuses accelerate's hook
    "cloudpickle": lambda layer: cloudpickle.loads(cloudpickle.dumps(layer)),
}


@pytest.mark.parametrize("make", NORMS)
@pytest.mark.parametrize(
    "steps",
    [
        "hook convert copy cloudpickle append hook remove pickle hook revert copy remove pickle",
        "convert hook append copy revert convert remove revert",
        "hook remove convert hook remove pickle revert",
    ],
)
def test_any_order(make, steps):
    layer, x = perturb_vectors(make(8)), torch.randn(SHAPE)
    expected, hooks, is_ours = layer(x), 0, False
    for step in steps.split():
        layer = STEPS[step](layer)
        hooks = {"hook": 1, "append": hooks + 1, "remove": 0}.get(step, hooks)
        is_ours = {"convert": True, "revert": False}.get(step, is_ours)
        output, calls = run(layer, x)
        assert_close(output / 2**hooks, expected)
        assert bool(calls) == is_ours, step
        assert [*statuses(layer).values()] == ["converted" if is_ours else "skipped"], step
    assert layer.forward.__func__ is type(layer).forward


@pytest.mark.parametrize("place", ["under", "over"])
def test_any_other_forward_is_still_left(place):
    layer = nn.LayerNorm(8)
    if place == "under":
        layer.forward = nn.LayerNorm(8).forward
    hooked = add_hook_to_module(layer, Doubling()).forward
    if place == "over":
        layer.forward = lambda x: hooked(x) + 1
    with pytest.warns(UserWarning, match="its forward has been replaced"):
        assert type(syncnorm.convert(layer)) is nn.LayerNorm


def test_a_hook_sees_torchs_layout():
    class Viewing(ModelHook):
        def post_forward(self, module, output):
            return output.view(-1).view(SHAPE)

    model = nn.Sequential(nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 3))
    add_hook_to_module(model.to(memory_format=torch.channels_last)[0], Viewing())
    x = torch.randn(SHAPE).to(memory_format=torch.channels_last)
    expected = model(x)
    check(convert_quietly(model), x, expected, is_ours=True)


class Overwriting(Parts):
    def forward(self, x):
        return self.leaky_(self.bn(self.fc(x)))


@pytest.mark.parametrize("hooks_come_first", [True, False])
@pytest.mark.parametrize("hooked", [[""], ["bn"], ["", "bn"]], ids=str)
def test_fusion(device, hooked, hooks_come_first):
    original = Overwriting().to(device)
    model, options = copy.deepcopy(original), {"fuse": True, "memory_efficient": True}
    if not hooks_come_first:
        convert_quietly(model, **options)
    for each in model, original:
        for name in hooked:
            add_hook_to_module(each.get_submodule(name), Doubling())
    if hooks_come_first:
        convert_quietly(model, **options)
    with recorded_calls() as calls:
        assert_same(model, original, device)
    if "bn" in hooked:
        assert (calls, reason(model, "bn")) == (["", ""], "not fused: it has a replaced forward")
    else:
        assert (calls, statuses(model)["bn"]) == (["leaky", "leaky"], "fused")
    unhooked = remove_hook_from_module(copy.deepcopy(model))
    assert inspect.signature(unhooked.forward) == inspect.signature(original.forward)
    assert_same(revert_quietly(model), original, device)
    assert run(model, example(device))[1] == 0
    assert remove_hook_from_module(model).forward.__func__ is Overwriting.forward


@pytest.fixture
def mixed_precision():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("converts_first", [True, False])
def test_the_report_sees_through_mixed_precision(mixed_precision, converts_first, is_hooked):
    model = add_hook_to_module(Overwriting(), ModelHook()) if is_hooked else Overwriting()
    steps = [lambda model: convert_quietly(model, fuse=True), mixed_precision.prepare]
    for step in steps if converts_first else reversed(steps):
        model = step(model)
    with recorded_calls() as calls:
        model(example())
    expected = (["leaky"], "fused") if converts_first else ([""], "converted")
    assert (calls, statuses(model)["bn"]) == expected


def test_llama_offloaded_to_disk(device, tmp_path):
    original = perturb_vectors(language_model("Llama", "Model")).eval()
    original.save_pretrained(tmp_path)
    home = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(["embed_tokens", "rotary_emb", "layers.0"], home)
    places |= {"layers.1": "disk", "norm": "disk"}
    model = type(original).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    tokens = torch.randint(50, (2, 7), device=device)
    expected = original.to(device)(tokens).last_hidden_state
    for change, count in (lambda model: convert_quietly(model, fuse=True), 5), (revert_quietly, 0):
        output, calls = run(change(model), tokens)
        assert_close(output.last_hidden_state, expected)
        assert calls == count == sum(row.status != "skipped" for row in rows_of(model))
        assert model.norm.weight.is_meta


def test_diffusers_hooks(device):
    from diffusers.hooks import HookRegistry, apply_group_offloading, hooks

    class Negating(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    model = perturb_vectors(nn.Sequential(nn.GroupNorm(2, 8), models.OffsetRMSNorm(8)))
    x = torch.randn(SHAPE, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
    registry = HookRegistry.check_if_exists_or_initialize(model[1])
    registry.register_hook(Negating(), "negating")
    check(convert_quietly(model), x, -expected, is_ours=True)
    assert run(model, x)[1] == 2
    registry.remove_hook("negating")
    check(model, x, expected, is_ours=True)
    check(revert_quietly(model), x, expected, is_ours=False)
