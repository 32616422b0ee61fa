"""convert(memory_efficient=True) on batch norms: which keep their input, and what that saves."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.convert.fusing import (
    Block,
    Parts,
    assert_same,
    counted,
    example,
    fused_calls,
    reason,
    stack,
)
from tests.convert.libraries import timm_model, torchvision_model
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    perturb_vectors,
)

BOTH = {"fuse": True, "memory_efficient": True}


def converted_with_warning(original, match="keep their input"):
    with pytest.warns(UserWarning, match=match):
        return syncnorm.convert(copy.deepcopy(original), **BOTH)


def test_the_layers_that_keep_their_input_are_named_once():
    original = stack()
    model = converted_with_warning(original, r"keep their input: 4\.bn\. Why: .* can invert only")
    assert "keeps its input despite memory_efficient" in reason(model, "4.bn")
    assert reason(model, "2") == "with LeakyReLU"
    assert_same(convert_quietly(model, **BOTH), original)
    assert vars(syncnorm.revert(model)[4].bn).keys() == vars(original[4].bn).keys()


def test_the_warning_names_a_few_layers_and_counts_the_rest():
    original = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()) for _ in range(30)))
    converted_with_warning(original, r"keep their input: 0\.0, 1\.0, .*, 4\.0 and 25 more\. Why")


def test_zero_weights_are_no_concern_of_a_layer_that_keeps_its_input():
    original = Block()
    nn.init.zeros_(original.bn.weight)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = syncnorm.convert(copy.deepcopy(original), **BOTH)
        model.load_state_dict(original.state_dict())
    assert ["keep their input" in str(each.message) for each in caught] == [True]
    assert_same(model, original)


def activation_that_the_kernels_lack(self, x):
    return self.elu_(self.bn(x))


def second_consumer(self, x):
    y = self.bn(x)
    z = self.relu(y)
    return y + z


def add_in_place(self, x):
    y = self.bn(x)
    y += 2 * x
    return self.mish(y)


def options_in_attributes(self, x):
    return F.leaky_relu(self.bn(x), self.slope, inplace=True)


@counted
def decorated(self, x):
    return self.relu(self.bn(x))


@pytest.mark.parametrize(
    "forward",
    [
        activation_that_the_kernels_lack,
        second_consumer,
        add_in_place,
        options_in_attributes,
        decorated,
    ],
)
def test_a_layer_whose_output_is_overwritten_keeps_its_input(forward):
    original = type("Model", (Parts,), {"forward": forward})()
    original.elu_ = nn.ELU(inplace=True)
    model, x = converted_with_warning(original, r"input: bn\. Why: .* may overwrite"), example()
    assert_same(model, original)
    # A checkpoint turns off autograd's own check for overwritten tensors.
    for each in model, original:
        each.bn.track_running_stats = False
    assert_same_function(model, original, lambda m: checkpoint(m, x, use_reentrant=False))


def test_an_activation_that_leaves_the_output_alone_is_no_obstacle():
    original = perturb_vectors(nn.Sequential(nn.BatchNorm1d(4), nn.Mish())).double()
    model = converted_copy(original, **BOTH)
    assert model[0].memory_efficient
    assert_same(model, original)


def test_an_output_that_other_code_overwrites_raises_until_the_layer_opts_out():
    def forward(self, x):
        return self.down(x).relu_()

    original = type("Model", (Parts,), {"forward": forward})()
    model = converted_copy(original, **BOTH)
    with pytest.raises(RuntimeError, match="memory_efficient=True keeps its output"):
        copy.deepcopy(model)(example()).sum().backward()
    model.down[1].memory_efficient = False
    assert_same(model, original)


class Adding(Parts):
    def forward(self, x):
        y = self.down(x)
        y += self.other_bn(x)
        return (x + self.bn(y)).relu_()


@pytest.mark.parametrize("hooked", ["", "down", "down.1", "other_bn", "bn"])
def test_norms_whose_add_is_fused_keep_their_input(hooked):
    original = Adding()
    model = converted_with_warning(original, r"input: bn, other_bn, down\.1\. Why: before an add")
    assert fused_calls(model, example()) == ["add", "add"]
    model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    assert_same(model, original)


def test_a_norm_that_is_set_to_keep_its_output_takes_no_add():
    original = Adding()
    model = converted_copy(original, fuse=True)
    for norm in model.bn, model.other_bn, model.down[1]:
        norm.memory_efficient = True
    assert fused_calls(model, example()) == []
    assert "would keep the sum and the residual" in reason(model, "bn")
    assert_same(model, original)


def test_an_activation_in_place_in_another_module_may_come_to_overwrite_the_output():
    original = nn.Sequential(nn.Sequential(nn.BatchNorm1d(4)), nn.LeakyReLU(inplace=True)).double()
    model = converted_with_warning(original, r"input: 0\.0\. Why: .* may overwrite")
    model[0].register_forward_hook(lambda *_: None)
    assert_same(model, original)


def test_a_hook_costs_no_copy_where_nothing_overwrites_the_output():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LeakyReLU(), nn.BatchNorm1d(4)).double()
    seen = []
    convert_quietly(model, **BOTH)[2].register_forward_hook(lambda _, __, y: seen.append(y))
    assert model(example()) is seen[0]


def test_a_hook_does_not_get_the_output_overwritten():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LeakyReLU(inplace=True), Block()).double()
    model[2].relu, outputs = model[1], []
    convert_quietly(model, **BOTH)
    for norm in model[0], model[2].bn:
        norm.register_forward_hook(lambda _, __, y: outputs.append((y, y.clone())))
    model(example()).sum().backward()
    assert [torch.equal(*pair) for pair in outputs] == [True, True]


def saved_activations(model, x):
    storages = set()

    def pack(tensor):
        if tensor.shape == x.shape:
            storages.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(x)
    return len(storages - {x.data_ptr(), output.data_ptr()})


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1), nn.SiLU()], ids=str)
def test_a_fused_layer_keeps_no_more_than_the_separate_ones(device, activation, with_residual):
    fused = syncnorm.SyncBatchNorm(4, activation=activation, device=device)
    plain = nn.BatchNorm1d(4, device=device)
    x = torch.randn(6, 4, device=device, requires_grad=True)
    ours = saved_activations(lambda x: fused(x, 2 * x if with_residual else None), x)
    theirs = saved_activations(lambda x: activation(plain(x) + 2 * x * with_residual), x)
    assert ours <= min(theirs, with_residual)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_residual_block_with_leaky_relu_keeps_only_its_ends(inplace):
    original = Block()
    original.down, original.relu = None, nn.LeakyReLU(0.1, inplace)
    with torch.no_grad():
        original.bn.weight[::2].neg_()
    model = converted_copy(original, **BOTH)
    assert fused_calls(model, example()) == ["add leaky"]
    assert reason(model, "bn") == "with the add and LeakyReLU"
    assert_same(model, original)
    assert [saved_activations(each.train(), example()) for each in (model, original)] == [
        0,
        1 if inplace else 2,
    ]


@pytest.mark.parametrize("fuse", [False, True])
def test_a_subclass_of_torchs_layer(fuse):
    class Derived(nn.BatchNorm1d):
        pass

    original = perturb_vectors(nn.Sequential(Derived(4), nn.LeakyReLU())).double()
    model = converted_copy(original, fuse=fuse, memory_efficient=True)
    assert_same(model, original)
    assert not hasattr(syncnorm.revert(model)[0], "activation")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (torchvision_model, "mobilenet_v2"),
        (torchvision_model, "resnet18"),
        (timm_model, "test_efficientnet"),
        (timm_model, "test_byobnet"),
    ],
)
def test_a_model(device, make, name):
    original = make(name).to(device, torch.float64)
    for layer in original.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
    x = torch.randn(4, 3, 40, 40, device=device, dtype=torch.float64)
    assert_same_function(converted_with_warning(original), original, lambda model: model(x))
