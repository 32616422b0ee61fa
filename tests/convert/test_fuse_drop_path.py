"""Drop-path between a norm and its add. The random numbers stay the unconverted model's."""

import copy
import gc
import pickle
import sys
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm._batch_norm import op
from syncnorm._convert.drop_paths import is_drop_path
from syncnorm._convert.recognise import drop_path_trial
from tests.convert.fusing import fused_calls, reason, recorded_calls
from tests.graphed.pairs import assert_step_alike, pair, train
from tests.support import jobs
from tests.support.cpu_graphs import graphs_on
from tests.support.ranks import WORLD_SIZE
from tests.support.twins import converted_copy, output_and_gradients, perturb_vectors, statuses


def mask_for(x, keep):
    return x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(keep)


class Skip(nn.Module):
    def __init__(self, rate=0.4):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if not self.training or self.rate == 0:
            return x
        return x * mask_for(x, 1 - self.rate) / (1 - self.rate)


class Written(Skip):
    def __init__(self, in_training, **attributes):
        super().__init__()
        self.in_training = in_training
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.in_training(self, x) if self.training else x


class Block(nn.Module):
    """As timm's ResNet has it."""

    def __init__(self, drop, shortcut=None, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(4, 4, 1), norm(4), nn.ReLU(inplace=True)
        self.drop, self.shortcut = drop, shortcut
        perturb_vectors(self).double()

    def forward(self, x):
        out = self.bn(self.conv(x))
        if self.drop is not None:
            out = self.drop(out)
        if self.shortcut is not None:
            x = self.shortcut(x)
        out += x
        return self.relu(out)


def images(device="cpu"):
    return torch.randn(8, 4, 3, 3, device=device, dtype=torch.float64)


def random_state(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def assert_same(fused, original, x, run=lambda model, x: model(x), **tolerances):
    def results(model):
        input = x.clone().requires_grad_()
        model.zero_grad()
        torch.manual_seed(1)
        output = run(model, input)
        output.sin().sum().backward()
        gradients = [input.grad, *(each.grad for each in model.parameters())]
        return output, gradients, model.state_dict(), random_state(x.device)

    for training in False, True:
        assert_close(*(results(each.train(training)) for each in (fused, original)), **tolerances)


def timms(rate=0.4, **options):
    from timm.layers import DropPath

    return DropPath(rate, **options)


def torchvisions(rate=0.4, mode="row"):
    from torchvision.ops import StochasticDepth

    return StochasticDepth(rate, mode)


def hugging_faces(rate=0.4):
    from transformers.models.convnext.modeling_convnext import ConvNextDropPath

    return ConvNextDropPath(rate)


def mmcvs(rate=0.4):
    return pytest.importorskip("mmcv.cnn.bricks.drop").DropPath(rate)


def compared(layer, x):
    if not 0 <= layer.rate < 1:
        raise ValueError(f"{layer.rate:.2f} is no rate")
    draws = torch.rand(x.size(0), 1, 1, 1, dtype=x.dtype, device=x.device)
    return (draws >= layer.rate).to(x.dtype) * x


LIBRARIES = [timms, torchvisions, hugging_faces, mmcvs]
FORMS = {each.__name__: each for each in LIBRARIES} | {
    "not rescaled": lambda: timms(scale_by_keep=False),
    "always dropped": lambda: timms(1.0),
    "whole batch": lambda: torchvisions(mode="batch"),
    "divided last": Skip,
    "compared": lambda: Written(compared),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_of_drop_path(device, name):
    original, x = Block(FORMS[name]()).to(device), images(device)
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, x) == ["add relu"]
    assert reason(fused, "bn") == "with the add and ReLU"
    assert_same(fused, original, x)


def channels_mask(x):
    return x.new_empty(x.shape[0], x.shape[1], 1, 1).bernoulli_(0.6)


class AlsoInEval(Skip):
    def forward(self, x):
        return x * mask_for(x, 0.6)


class Counting(Skip):
    def forward(self, x):
        self.rate *= 0.9
        return super().forward(x)


def drop_block():
    from torchvision.ops import DropBlock2d

    return DropBlock2d(0.4, 3)


def timms_drop_block():
    from timm.layers import DropBlock2d

    return DropBlock2d(0.4, 3)


LOOK_ALIKES = {
    "dropout": nn.Dropout,
    "dropout of channels": nn.Dropout2d,
    "DropBlock": drop_block,
    "timm's DropBlock": timms_drop_block,
    "also in eval": AlsoInEval,
    "changes its rate": Counting,
    "learned": lambda: Written(
        lambda m, x: x * mask_for(x, 0.6) * m.gain, gain=nn.Parameter(torch.tensor(0.7))
    ),
    "a plain tensor": lambda: Written(
        lambda m, x: x * mask_for(x, 0.6) * m.gains, gains=torch.tensor([1.0, 2.0, 3.0])
    ),
    "calls a layer": lambda: Written(lambda m, x: m.inner(x), inner=Skip()),
} | {
    name: lambda function=function: Written(function)
    for name, function in {
        "each channel": lambda _, x: x * channels_mask(x),
        "each element": lambda _, x: x * x.new_empty(x.shape).bernoulli_(0.6),
        "last dimension": lambda _, x: x * x.new_empty(1, 1, 1, x.shape[3]).bernoulli_(0.6),
        "like the input": lambda _, x: x * torch.rand_like(x),
        "F.dropout": lambda _, x: F.dropout(x),
        "depends on values": lambda _, x: x * mask_for(x, 0.6) * x.mean((1, 2, 3), keepdim=True),
        "drawn from values": lambda _, x: x * x[:, :1, :1, :1].sigmoid().bernoulli(),
        "depends on width": lambda _, x: x * mask_for(x, 1 / x.shape[1]),
        "branches on width": lambda _, x: x * mask_for(x, 0.6) if x.shape[1] > 1 else x,
        "squared": lambda _, x: x * mask_for(x, 0.6) * x,
        "inverse": lambda _, x: mask_for(x, 0.6) / x,
        "noise added": lambda _, x: x + mask_for(x, 0.6),
        "shifted": lambda _, x: x * mask_for(x, 0.6) + 1,
        "rounded": lambda _, x: x.div(0.6, rounding_mode="floor") * mask_for(x, 0.6),
        "floored": lambda _, x: (x * mask_for(x, 0.6)).floor(),
        "in place": lambda _, x: x.mul_(mask_for(x, 0.6)),
        "at another rate": lambda m, x: x * mask_for(x, 0.6) if m.rate < 0.5 else x + 1,
        "by the rate's text": lambda m, x: x + 1 if f"{m.rate}" else x * mask_for(x, 0.6),
        "only with a graph": lambda _, x: x * mask_for(x, 0.6) if x.grad_fn is not None else x,
        "by a flag of the input": lambda _, x: x if x.is_leaf is False else x * mask_for(x, 0.6),
        "not random": lambda _, x: x * 2,
    }.items()
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays_apart(name):
    original = Block(LOOK_ALIKES[name]())
    fused = converted_copy(original, fuse=True)
    assert not is_drop_path(fused.drop)
    assert statuses(fused) == {"bn": "converted"}
    assert fused_calls(fused, images()) == []
    assert_same(fused, original, images())


def test_an_unknown_number_may_be_identical_to_a_constant():
    with pytest.warns(SyntaxWarning):
        function = eval("lambda _, x: x * x if x.shape[1] is 4 else x * mask_for(x, 0.6)")
    assert not is_drop_path(Written(function))


def test_a_mask_for_other_dimensions_stays_apart():
    """It broadcasts over the last dimensions of these inputs."""
    drop = Written(lambda _, x: x * x.new_empty(x.shape[0], 1).bernoulli_(0.6))
    original, x = Block(drop), torch.randn(3, 4, 3, 3, dtype=torch.float64)
    fused = converted_copy(original, fuse=True)
    assert is_drop_path(drop)
    assert fused_calls(fused, x) == []
    assert_same(fused, original, x)


class Around(Block):
    def __init__(self):
        super().__init__(Skip())
        self.dropout, self.second, self.silu = nn.Dropout(), Skip(), nn.SiLU()
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), Skip()).double()


class OnTheRight(Around):
    def forward(self, x):
        return self.dropout(x) + self.drop(self.bn(self.conv(x)))


class BeforeDropout(Around):
    def forward(self, x):
        return self.drop(self.bn(self.conv(x))) + self.dropout(x)


class InABranch(Around):
    def forward(self, x):
        return F.relu(self.branch(x) + x)


class InBothTerms(Around):
    def forward(self, x):
        return self.silu(self.drop(self.bn(self.conv(x))) + self.branch(x))


class Twice(Around):
    def forward(self, x):
        return self.second(self.drop(self.bn(self.conv(x)))) + x


class AfterTheAdd(Around):
    def forward(self, x):
        return self.relu(self.drop(self.bn(self.conv(x)) + x))


class UsedAgain(Around):
    def forward(self, x):
        out = self.drop(self.bn(self.conv(x)))
        return (out + x) * out


class WithoutAdd(Around):
    def forward(self, x):
        return self.relu(self.drop(self.bn(self.conv(x))))


class Broadcast(Around):
    def forward(self, x):
        mean = x.mean(0)
        return self.relu(self.drop(self.bn(self.conv(x))) + mean)


def with_random_shortcut():
    return Block(Skip(), nn.Sequential(nn.Dropout(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (OnTheRight, ["add"]),
        (BeforeDropout, []),
        (InABranch, ["add relu"]),
        (InBothTerms, ["add"]),
        (Twice, []),
        (AfterTheAdd, ["add"]),
        (UsedAgain, []),
        (WithoutAdd, []),
        (Broadcast, []),
        (with_random_shortcut, ["add relu"]),
    ],
)
def test_the_code_around_it(make, calls):
    original = make()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, images()) == calls
    assert_same(fused, original, images())
    if make not in (WithoutAdd, Broadcast):  # these fuse in some calls
        assert list(statuses(fused).values()).count("fused") == len(calls)


@pytest.mark.parametrize("make", LIBRARIES)
@pytest.mark.parametrize("rate", [0, 0.0])
def test_at_rate_zero_it_is_an_identity(make, rate):
    original = nn.Sequential(nn.BatchNorm2d(4), make(rate), nn.SiLU(), Block(make(rate))).double()
    fused = converted_copy(original, fuse=True)
    operator = mock.Mock(wraps=op.operator("sync_batch_norm"))
    with mock.patch.object(op, "operator", return_value=operator):
        copy.deepcopy(fused)(images())
    assert [each.kwargs.get("sample_scale") for each in operator.call_args_list] == [None, None]
    assert fused_calls(fused, images()) == ["silu", "add relu"]
    assert_same(fused, original, images())


def test_without_an_add_or_after_a_frozen_norm_it_fuses_only_as_an_identity():
    from torchvision.ops import FrozenBatchNorm2d

    for original, call, text in [
        (WithoutAdd(), "relu", "with ReLU"),
        (Block(Skip(), norm=FrozenBatchNorm2d), "add relu", "with the add and ReLU"),
    ]:
        fused = converted_copy(original, fuse=True)
        assert reason(fused, "bn") == f"{text}, while Skip is the identity"
        assert fused_calls(fused, images()) == []
        assert fused_calls(fused.eval(), images()) == [call]
        assert_same(fused, original, images())


def test_it_follows_its_own_mode_and_not_the_norms(device):
    original, x = Block(Skip()).to(device), images(device)
    fused = converted_copy(original.eval(), fuse=True)

    def run(model, x):
        model.drop.train(not model.training)
        return model(x)

    assert_same(fused, original, x, run)
    fused.eval().drop.train()
    assert fused_calls(fused, x) == ["add relu"]


def test_a_schedule_of_rates_needs_no_new_reading():
    original = Block(torchvisions(0.0))
    fused = converted_copy(original, fuse=True)
    with mock.patch.object(drop_path_trial, "_DropPathTrial") as trial:
        for rate in 0.2, 0.7, 1.0:
            fused.drop.p = original.drop.p = rate
            with recorded_calls() as calls:
                assert_same(fused, original, images())
            assert calls == ["add relu"] * 2
    trial.assert_not_called()
    fused.drop.p = 2.0
    for training in True, False:
        with pytest.raises(ValueError, match="between 0 and 1"):
            fused.train(training)(images())


def test_factors_of_a_wider_dtype_widen_the_output():
    drop = Written(lambda _, x: x * (torch.rand(x.shape[0], 1, 1, 1) + 0.6).floor())
    original, x = Block(drop).bfloat16(), images().bfloat16()
    fused = converted_copy(original, fuse=True)
    assert fused(x).dtype == original(x).dtype == torch.float32
    assert fused_calls(fused, x) == []


@pytest.mark.parametrize("make", [timms, hugging_faces])
def test_under_autocast_it_drops_the_same_samples(device, make):
    original, x = Block(make()).to(device).float(), images(device).bfloat16()
    fused, dropped = converted_copy(original, fuse=True), []
    with torch.autocast(x.device.type, torch.bfloat16):
        assert fused_calls(fused, x) == ["add relu"]
        for model in fused, original:
            torch.manual_seed(0)
            output = model(x.repeat(8, 1, 1, 1))
            is_dropped = (output == x.repeat(8, 1, 1, 1).relu()).flatten(1).all(1)
            dropped.append((output.dtype, is_dropped.tolist(), random_state(x.device).tolist()))
    assert dropped[0] == dropped[1]
    assert set(dropped[0][1]) == {True, False}


def per_channel(x, keep):
    return channels_mask(x)


class Called(Skip):
    def __call__(self, x):
        return super().__call__(x).square()


HOOKS = "drop has hooks"
CHANGES = {
    "hook": (lambda _, m: m.drop.register_forward_hook(lambda _, __, y: y.square()), HOOKS),
    "pre-hook": (lambda _, m: m.drop.register_forward_pre_hook(lambda _, x: x[0].sin()), HOOKS),
    "norm's hook": (lambda _, m: m.bn.register_forward_hook(lambda *_: None), "it has hooks"),
    "forward": (
        lambda _, m: setattr(m.drop, "forward", torch.sin),
        "drop has a replaced forward",
    ),
    "class": (
        lambda _, m: setattr(m.drop, "__class__", Called),
        "Called runs between it and the add",
    ),
    "layer": (
        lambda _, m: setattr(m, "drop", nn.Dropout()),
        "Dropout runs between it and the add",
    ),
    "method": (
        lambda patch, _: patch.setattr(Skip, "forward", AlsoInEval.forward),
        "Skip runs between it and the add",
    ),
    "helper": (
        lambda patch, _: patch.setitem(globals(), "mask_for", per_channel),
        "Skip runs between it and the add",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_makes_the_original_calls(monkeypatch, name):
    original, (change, why) = Block(Skip()), CHANGES[name]
    fused = converted_copy(original, fuse=True)
    assert_same(fused, original, images())
    for model in fused, original:
        change(monkeypatch, model)
    assert fused_calls(fused, images()) == []
    assert reason(fused, "bn") == f"not fused: {why}"
    assert_same(fused, original, images())


@pytest.mark.parametrize("name", ["bn", "drop"])
def test_a_hook_that_may_keep_the_left_term_is_the_shortcuts_obstacle(name):
    original = with_random_shortcut()
    fused = converted_copy(original, fuse=True)
    assert reason(fused, "shortcut.2") == "with the add and ReLU"
    fused.get_submodule(name).register_forward_hook(lambda *_: None)
    assert fused_calls(fused, images()) == []
    assert reason(fused, "shortcut.2") == f"not fused: {name} has hooks"
    assert_same(fused, original, images())


def test_a_hook_leaves_the_output_that_backward_needs():
    layers = nn.BatchNorm2d(4), Skip(0.0), nn.LeakyReLU(inplace=True)
    original = perturb_vectors(nn.Sequential(*layers)).double()
    fused = converted_copy(original, fuse=True, memory_efficient=True)
    assert fused_calls(fused, images()) == ["leaky"]
    for layer in fused[0], fused[1]:
        with layer.register_forward_hook(lambda *_: None):
            assert_same(fused, original, images())


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(device, reentrant):
    original = nn.Sequential(Block(Skip()), with_random_shortcut(), nn.Dropout()).to(device)
    for layer in original.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.0  # torch's would track the batch again
    fused = converted_copy(original, fuse=True)
    x, results = images(device), []
    for model in fused, original:
        input = x.clone().requires_grad_()
        torch.manual_seed(1)
        checkpoint(model, input, use_reentrant=reentrant).square().sum().backward()
        results.append([input.grad, *(p.grad for p in model.parameters()), random_state(x.device)])
    assert_close(*results)


def compiled_with_graphs(model, graphs):
    def backend(graph, inputs):
        graphs.append(graph.code.replace("sample_scale = None", ""))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize("make", LIBRARIES)
def test_it_compiles_as_one_graph_and_stays_fused(make):
    original, graphs = nn.Sequential(Block(make(0.3)), Block(make(0.6))), []
    fused = converted_copy(original, fuse=True)
    torch.compiler.reset()
    compiled = compiled_with_graphs(fused, graphs)
    assert_same(fused, original, images(), lambda m, x: (compiled if m is fused else m)(x))
    assert [each.count("sample_scale = ") for each in graphs] == [0, 2]


def test_a_change_reaches_a_compiled_model(monkeypatch):
    original, graphs = Block(Skip()), []
    fused = converted_copy(original, fuse=True)
    torch.compiler.reset()
    compiled = compiled_with_graphs(fused, graphs)

    def assert_same_with(x):
        models = compiled, original
        outputs = [output_and_gradients(each, lambda m: m(x))["output"] for each in models]
        assert_close(*outputs)
        return "sample_scale = " in graphs[-1]

    assert assert_same_with(images())
    fused.drop.rate = original.drop.rate = 0.7
    assert assert_same_with(images())
    assert assert_same_with(images()[:5])
    monkeypatch.setitem(globals(), "mask_for", per_channel)
    assert not assert_same_with(images())


def test_copies_fuse_and_revert_undoes_it():
    original = Block(timms())
    fused = converted_copy(original, fuse=True)
    assert pickle.dumps(fused.drop) == pickle.dumps(original.drop)
    for other in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert fused_calls(other, images()) == ["add relu"]
        assert_same(other, copy.deepcopy(original), images())
    assert type(syncnorm.revert(fused)) is Block
    assert_same(fused, original, images())
    reference = weakref.ref(fused.drop)
    del fused
    gc.collect()
    assert reference() is None


LOAD = """
import pickle, sys, torch
model, x = pickle.loads(open(sys.argv[1], "rb").read())
graphs = []
torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)(x)
assert "sample_scale = " in graphs[0].replace("sample_scale = None", ""), graphs
"""


def test_another_process_compiles_a_pickle_before_it_has_run(tmp_path):
    path = tmp_path / "model.pickle"
    path.write_bytes(pickle.dumps((converted_copy(Block(Skip()), fuse=True), images())))
    status, output = jobs.run([sys.executable, "-c", LOAD, path])
    assert status == 0, output


@pytest.mark.filterwarnings("error:syncnorm.graphed")
def test_a_replay_draws_anew(device):
    model = converted_copy(Block(Skip()).to(device, torch.float32), fuse=True)
    x = images(device).float().repeat(4, 1, 1, 1)
    flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with graphs_on(device) as replays, flags:
        models = pair(model, x)
        assert_step_alike(models, x + 1)
        torch.manual_seed(0)
        assert not torch.equal(train(models[0], x), train(models[0], x))
    assert replays == [0, 1] * 3
    del models
    gc.collect()  # during a later capture, a graph's end would fail that


def step_with_a_hook(rank, hooked):
    torch.manual_seed(0)
    model = nn.Sequential(with_random_shortcut(), Block(Skip()), Block(Skip())).to(rank.device)
    fused, unfused = converted_copy(model, fuse=True), converted_copy(model)
    if hooked[rank.index]:
        fused.get_submodule(hooked[rank.index]).register_forward_hook(lambda *_: None)
    fused[2].drop.rate = unfused[2].drop.rate = 0.2 * rank.index
    torch.manual_seed(rank.index)
    x = images(rank.device)[rank.index :]
    with recorded_calls() as calls:
        assert_same(fused, unfused, x)
    return calls.count("add relu")


def test_ranks_that_choose_differently_stay_in_step(ranks):
    hooked = ["0.drop", "1.drop", "2.bn", ""][:WORLD_SIZE]
    assert ranks.run(step_with_a_hook, hooked) == [4, 4, 4, 6]


def small_efficientnet():
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    stages = [FusedMBConvConfig(2, 3, 1, 8, 8, 2), MBConvConfig(2, 3, 2, 8, 16, 3)]
    return EfficientNet(stages, 0.2, stochastic_depth_prob=0.8, num_classes=10, last_channel=16)


def small_resnet():
    from timm.models.resnet import Bottleneck, ResNet

    return ResNet(Bottleneck, (2, 2, 1, 1), 10, channels=(4, 8, 8, 8), drop_path_rate=0.5)


def timms_efficientnet():
    from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual

    blocks = (cls(8, 8, drop_path_rate=0.4) for cls in (DepthwiseSeparableConv, InvertedResidual))
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=4), *blocks)


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (small_resnet, {"relu": 13, "add relu": 6}),
        (small_efficientnet, {"silu": 10, "add": 4}),
        (timms_efficientnet, {"relu": 3, "add": 2}),
    ],
)
def test_a_model(device, make, calls):
    original = perturb_vectors(make()).to(device, torch.float64)
    fused = converted_copy(original, fuse=True)
    x = torch.randn(6, 3, 40, 40, device=device, dtype=torch.float64)
    assert Counter(fused_calls(fused, x)) == calls
    assert list(statuses(fused).values()).count("fused") == sum(calls.values())
    assert_same(fused, original, x)
