"""Where a converted group or instance norm keeps channels_last. torch's InstanceNorm never does."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.convert.fusing import group_calls, reason
from tests.support.twins import assert_same_function, convert_quietly, converted_copy

NORMS = {"instance": lambda: nn.InstanceNorm2d(4), "group": lambda: nn.GroupNorm(2, 4)}
FORWARDS = {}  # each with what the report says


def saying(words):
    return lambda forward: FORWARDS.setdefault(forward, words) and forward


kept = saying("keeps the layout")


class Processor:
    def __call__(self, model, x):
        tokens = model.norm(x).flatten(2).transpose(1, 2)
        return model.linear(tokens).view(-1)


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.act, self.drop = norm, nn.SiLU(), nn.Dropout(0.5).eval()
        self.conv, self.linear = nn.Conv2d(4, 4, 1), nn.Linear(4, 4)
        self.layers = nn.ModuleList([nn.Tanh(), nn.Conv2d(4, 4, 3, groups=4)])
        self.optional, self.processor = None, Processor()
        self.double().to(memory_format=torch.channels_last)

    def _flat(self, x):
        return x.view(len(x), -1)


@kept
def into_convolution(self, x):
    x = self.act(self.norm(x))
    if self.optional is not None:
        x = self.optional(x)
    return self.conv(self.drop(x))


@kept
def through_arithmetic_and_a_list(self, x):
    x = torch.cat([F.relu(self.norm(x) * 2, inplace=True), x])[:2]
    for layer in self.layers:
        x = layer(x)
    return x


@kept
def as_a_shortcut(self, x):
    shortcut = y = self.norm(x)
    if self.drop is not None:
        shortcut = self.conv(y)
    return shortcut


@kept
def in_another_object(self, x):
    return self.processor(self, x)


@saying("it reaches the caller of")
def to_the_caller(self, x):
    return self.act(self.norm(x)) + 1


@saying("view() takes it in Net._flat")
def into_view(self, x):
    y = self.act(self.norm(x))
    return self.conv(y).sum() + self._flat(x=y)


@saying("view() takes it")
def after_a_function(self, x):
    return F.conv2d(self.norm(x), torch.ones(4, 4, 3, 3).to(x)).view(-1)


@saying("view() takes it")
def in_a_later_round(self, x):
    y = x.contiguous()
    for count in range(3):
        total, y = y.view(-1), self.norm(x)
        if count:
            continue
        y = x.contiguous()
    return total


@saying("view() takes it")
def in_a_handler(self, x):
    try:
        y = self.norm(x)
        y = self.conv(y[:, :1])
    except RuntimeError:
        return y.view(-1)


@saying("it is stored")
def stored(self, x):
    self.last = y = self.norm(x)
    return self.conv(y).sum() + self.last.view(-1)


@saying("can't follow")
def in_a_closure(self, x):
    def flat():
        return y.view(-1)

    y = self.norm(x)
    return flat()


@saying("can't follow")
def appended(self, x):
    outputs = []
    outputs.append(self.norm(x))
    return outputs[0].view(-1)


@saying("can't follow calls")
def called_by_other_code(self, x):
    return self.conv(self.norm(x)).sum() + checkpoint(self.norm, x, use_reentrant=False).view(-1)


@saying("changes it after a reshape")
def changed_through_an_alias(self, x):
    y = self.norm(x)
    y.flatten(1).mul_(2)
    return self.conv(y)


@saying("dropout() takes it")
def into_dropouts_function(self, x):
    return self.conv(F.dropout(self.norm(x), 0.5, training=False))


def net(forward, norm="instance"):
    return type("Net", (Net,), {"forward": forward})(NORMS[norm]())


def images(device="cpu"):
    x = torch.randn(2, 4, 3, 5, device=device, dtype=torch.float64)
    return x.to(memory_format=torch.channels_last)


def keeps(model, x):
    return any(call.kept_layout for call in group_calls(model, x))


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_the_layout_is_kept_only_where_nothing_can_tell(device, forward, fuse):
    for norm in NORMS:
        original, x = net(forward, norm).to(device), images(device)
        model = converted_copy(original, fuse=fuse)
        assert FORWARDS[forward] in reason(model, "norm")
        # Where torch's GroupNorm keeps the layout, as on the CPU, a view fails on its own.
        if original.norm(x).is_contiguous():
            assert_close(model(x), original(x), check_stride=True)
            assert keeps(model, x) == (FORWARDS[forward] == "keeps the layout")


def view_in_hook(layer, inputs, output=None):
    (inputs[0] if output is None else output).view(-1)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(-1).view(x.shape)


CHANGES = {
    "weight": lambda m: m.conv.to(memory_format=torch.contiguous_format),
    "layer": lambda m: setattr(m, "drop", Viewing()),
    "optional layer": lambda m: setattr(m, "optional", Viewing()),
    "hook": lambda m: m.norm.register_forward_hook(view_in_hook),
    "later hook": lambda m: m.conv.register_forward_pre_hook(view_in_hook),
    "dropout": lambda m: m.drop.train(),
    "forward": lambda m: setattr(m, "forward", lambda x: m.norm(x).view(-1)),
    "class": lambda m: setattr(type(m), "forward", into_view),
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_call_notices_a_change(device, change, fuse):
    model, x = convert_quietly(net(into_convolution).to(device), fuse=fuse), images(device)
    assert keeps(model, x)
    change(model)
    assert not keeps(model, x)
    assert "torch's layout: " in reason(model, "norm")


@pytest.mark.parametrize("cls", [nn.Dropout, nn.AlphaDropout, nn.Dropout2d])
def test_dropout_drops_the_same_elements(device, cls):
    original, x = net(into_convolution).to(device), images(device)
    original.drop = cls(0.0)
    model = converted_copy(original, fuse=True)
    assert keeps(model, x)
    model.drop.p = original.drop.p = 0.5
    assert_same_function(model, original, lambda m: m(x))
    assert keeps(model.eval(), x)


def test_an_optional_layer_that_goes():
    model = convert_quietly(net(as_a_shortcut))
    model.drop = None
    assert model(images()).is_contiguous()


def stack():
    inner = nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU(inplace=True))
    return nn.Sequential(inner, nn.Conv2d(4, 4, 1)).double()


def test_a_sequential_that_changes():
    model, x = convert_quietly(stack(), fuse=True), images()
    assert "the weight of the next Conv2d isn't channels_last" in reason(model, "0.0")
    assert keeps(model.to(memory_format=torch.channels_last), x)
    with mock.patch.object(nn.ReLU, "forward", Viewing.forward):
        assert not keeps(model, x)
    model[0].append(Viewing())
    assert not keeps(model, x)


def test_copies_pickles_and_parts():
    model, x = convert_quietly(stack().to(memory_format=torch.channels_last)), images()
    assert keeps(copy.deepcopy(model), x)
    loaded = pickle.loads(pickle.dumps(model))
    for apart in loaded, copy.deepcopy(model[0]):
        assert not keeps(apart, x)
    assert "convert again" in reason(loaded, "0.0")
    assert keeps(convert_quietly(loaded), x)
    assert not keeps(convert_quietly(loaded[0]), x)
    gc.disable()
    try:
        part, whole = model[0], weakref.ref(model)
        del model
        assert whole() is None
        assert not keeps(part, x)
    finally:
        gc.enable()


def test_a_copy_of_a_model_whose_layers_have_two_names():
    class Aliased(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.first, self.layers = layers[0][0], layers

        def forward(self, x):
            return self.layers(x)

    model = convert_quietly(Aliased(stack()).to(memory_format=torch.channels_last))
    assert keeps(model, images()) == keeps(copy.deepcopy(model), images())


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)

    def forward(self, x):
        return self.second(self.first(x.mT).unflatten(2, (3, 5))).view(-1)


def test_a_later_group_norm_may_hand_the_layout_on(device):
    original, x = Tokens().to(device), torch.randn(2, 15, 4, device=device)
    assert_close(converted_copy(original)(x), original(x))


def test_a_public_method_may_be_called_by_itself():
    class Encoder(Net):
        def features(self, x):
            return self.norm(x)

        def forward(self, x):
            return self.conv(self.features(x))

    model = convert_quietly(Encoder(nn.InstanceNorm2d(4)))
    assert model.features(images()).is_contiguous()
    assert "the caller of Encoder.features" in reason(model, "norm")


def test_code_without_source_may_do_anything():
    model = convert_quietly(net(eval("lambda self, x: self.conv(self.norm(x))")))
    assert not keeps(model, images())


def test_a_lazy_norm_and_a_subclass():
    class Casting(nn.InstanceNorm2d):
        def forward(self, x):
            return super().forward(x.double()).type(x.dtype)

    norms = nn.LazyInstanceNorm2d(dtype=torch.float64), Casting(4)
    model = nn.Sequential(*norms, nn.Conv2d(4, 4, 1).double().to(memory_format=torch.channels_last))
    assert [call.kept_layout for call in group_calls(convert_quietly(model), images())] == [
        True
    ] * 2


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 1)),
        lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 4, 2)),
        lambda: nn.ConvTranspose2d(4, 4, 2),
        lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv2d(4, 4, 3, groups=4),
        lambda: nn.Linear(5, 5),
        lambda: nn.LayerNorm(5),
    ],
)
def test_the_layers_that_hide_their_inputs_layout_do(device, layer):
    original = nn.Sequential(nn.InstanceNorm2d(4), layer())
    original.to(device, memory_format=torch.channels_last)
    model, x = converted_copy(original, kinds="instance"), images(device).float()
    assert keeps(model, x)
    assert model(x).stride() == original(x).stride()


@pytest.mark.parametrize("fuse", [False, True])
def test_compiled(device, fuse):
    torch.compiler.reset()
    original, x, asked = net(into_convolution).to(device), images(device), []
    model = converted_copy(original, fuse=fuse)

    def backend(graph, inputs):
        asked.extend(
            n.kwargs["keeps_layout"] for n in graph.graph.nodes if "keeps_layout" in n.kwargs
        )
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(compiled(x), original(x), check_stride=True)
    for each in model, original:
        # torch 2.11's compiler misses new strides in the same parameter, whatever the model.
        weight = each.conv.weight.detach().clone(memory_format=torch.contiguous_format)
        each.conv.weight = nn.Parameter(weight)
    assert_close(compiled(x), original(x), check_stride=True)
    assert asked == [True, False]
