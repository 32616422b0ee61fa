"""Converting and fusing group and instance norms."""

import copy
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import group_calls, reason
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    perturb_vectors,
    statuses,
)


class Plain(nn.InstanceNorm2d):
    pass


class Widening(nn.GroupNorm):
    """As diffusion models write it."""

    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).type(x.dtype)


class WithActivation(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 4)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


class OwnGroupNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return F.group_norm(x, num_groups=2, weight=self.gain, eps=0.1)


class Shifted(nn.InstanceNorm2d):
    def forward(self, x):
        return F.instance_norm(x, self.running_mean, self.running_var, momentum=0.3) + 1


def timm_layer(name, *arguments, **options):
    from timm import layers

    return getattr(layers, name)(*arguments, **options)


LAYERS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "unbatched": lambda: nn.InstanceNorm3d(2),
    "plain subclass": lambda: Plain(4),
    "super": lambda: Widening(2, 4),
    "own activation": WithActivation,
    "no subclass": OwnGroupNorm,
    "function": lambda: Shifted(4, track_running_stats=True),
    "timm": lambda: timm_layer("GroupNorm", 4, 2),
    "timm, one group": lambda: timm_layer("GroupNorm1", 4),
    "timm, activation": lambda: timm_layer("GroupNormAct", 4, 2),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def images(device="cpu", dtype=torch.float64):
    return torch.randn(2, 4, 3, 5, device=device, dtype=dtype)


@each_layer
def test_a_layer_there_and_back(device, make):
    original = nn.Sequential(perturb_vectors(make()), nn.SiLU()).to(device, torch.float64)
    model, x = copy.deepcopy(original), images(device)
    layer, cls, attributes = model[0], type(model[0]), set(vars(model[0]))
    convert_quietly(model, fuse=True, memory_efficient=True, out_dtype="autocast")
    assert model[0] is layer
    assert isinstance(layer, cls)
    assert type(layer).__name__ == cls.__name__
    assert statuses(model)["0"] in ("converted", "fused")
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_function(each, copy.deepcopy(original), lambda m: m(x))
        assert len(group_calls(each, x)) == 1
    syncnorm.revert(model)
    assert (type(layer), set(vars(layer))) == (cls, attributes)


@each_layer
@pytest.mark.parametrize("function", [False, True])
def test_a_patch_runs(make, function):
    original = nn.Sequential(make(), nn.ReLU()).double()
    model, x = converted_copy(original, fuse=True), images()
    name = "instance_norm" if hasattr(original[0], "running_mean") else "group_norm"
    owner, name = (F, name) if function else (type(original[0]), "forward")
    old = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: old(*args, **kwargs) * 3):
        assert_close(model(x), original(x))
        if function:
            assert statuses(model)["0"] == "replaced"
            with pytest.warns(UserWarning, match=f"F.{name} has been patched"):
                syncnorm.convert(original)
    assert len(group_calls(model, x)) == 1


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "plain subclass"])
def test_torch_fx(name):
    original = nn.Sequential(LAYERS[name](), nn.ReLU()).double()
    traced = torch.fx.symbolic_trace(converted_copy(original, fuse=True))
    nodes = [[n.name for n in m.graph.nodes] for m in (traced, torch.fx.symbolic_trace(original))]
    assert nodes[0] == nodes[1]
    assert_close(traced(x := images()), original(x))


def test_all_compile_as_one_graph():
    layers = [each for make in LAYERS.values() for each in (make(), nn.SiLU())]
    original, x = perturb_vectors(nn.Sequential(*layers)).double(), images()
    model = converted_copy(original, fuse=True, out_dtype="autocast")
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_lazy_layer(has_run):
    original, model = (nn.Sequential(nn.LazyInstanceNorm2d(), nn.ReLU()) for _ in range(2))
    model = pickle.loads(pickle.dumps(convert_quietly(model, fuse=True)))
    if has_run:
        assert_close(model(x := images().float()), original(x))
        assert isinstance(model[0], syncnorm.InstanceNorm2d)
        assert [call.activation for call in group_calls(model, x)] == ["relu"]
    assert type(syncnorm.revert(model)[0]) is type(original[0])


class ByHand(nn.GroupNorm):
    def forward(self, x):
        return x - x.mean()


class OwnStep(nn.InstanceNorm2d):
    def _apply_instance_norm(self, input):
        return input


class OwnOption(nn.GroupNorm):
    out_dtype = "mine"


@pytest.mark.parametrize(
    ("layer", "why"),
    [
        (ByHand(2, 4), "a forward of its own"),
        (OwnStep(4), "its own _apply_instance_norm"),
        (OwnOption(2, 4), "an attribute 'out_dtype'"),
    ],
)
def test_a_layer_that_is_left(layer, why):
    cls = type(layer)
    with pytest.warns(UserWarning, match=why):
        assert type(syncnorm.convert(layer)) is cls


def test_a_registered_class():
    class Registered(ByHand):
        pass

    syncnorm.register(Registered, lambda layer, x: syncnorm.functional.group_norm(x, 2))
    layer, x = convert_quietly(Registered(2, 4), out_dtype=torch.float32), images()
    assert_close(layer(x), F.group_norm(x, 2).float())


@pytest.mark.parametrize("kinds", ["group", "instance", "batch"])
def test_kinds_select_what_converts_and_what_fuses(kinds):
    norms = {"group": nn.GroupNorm(2, 4), "instance": Plain(4), "batch": nn.BatchNorm2d(4)}
    model = nn.ModuleDict({name: nn.Sequential(each, nn.ReLU()) for name, each in norms.items()})
    for others in "skipped", "converted":
        found = statuses(converted_copy(model, fuse=True, kinds=kinds))
        assert found == {f"{name}.0": "fused" if name == kinds else others for name in norms}
        convert_quietly(model)


def test_our_own_layers_fuse_and_revert_to_their_twins():
    model = nn.Sequential(
        syncnorm.GroupNorm(2, 4), nn.SiLU(), syncnorm.InstanceNorm2d(4), nn.GELU()
    )
    convert_quietly(model.double(), fuse=True, out_dtype="autocast")
    assert [call.activation for call in group_calls(model, images())] == ["silu", "gelu"]
    assert [type(each) for each in syncnorm.revert(model)[::2]] == [nn.GroupNorm, nn.InstanceNorm2d]


@each_layer
def test_out_dtype(device, make):
    model, x = nn.Sequential(make(), nn.LayerNorm(5)).to(device), images(device, torch.float32)
    layer = convert_quietly(model, out_dtype="autocast")[0]
    assert model[1].out_dtype is None
    convert_quietly(model)  # which leaves it
    assert layer(x).dtype == torch.float32
    with torch.autocast(x.device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert convert_quietly(layer, out_dtype=torch.float16)(x).dtype == torch.float16
    layer.out_dtype = torch.bfloat16
    with pytest.warns(UserWarning, match="has no out_dtype"):
        syncnorm.revert(layer)


@pytest.mark.parametrize("value", ["bfloat16", True, torch.int8])
def test_a_bad_out_dtype_changes_nothing(value):
    layer = nn.GroupNorm(2, 4)
    with pytest.raises(ValueError, match="out_dtype must be"):
        syncnorm.convert(layer, out_dtype=value)
    assert type(layer) is nn.GroupNorm


def test_only_torchs_own_classes_take_an_activation():
    layer, x = convert_quietly(nn.GroupNorm(2, 4).double()), images()
    layer.activation = "relu"
    assert_close(layer(x), F.group_norm(x, 2).relu())
    with pytest.raises(ValueError, match="would ignore activation"):
        convert_quietly(Widening(2, 4)).activation = "relu"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.inner = (nn.GroupNorm(2, 4) for _ in range(3))
        self.branch, self.relu = nn.Sequential(self.inner), nn.ReLU(inplace=True)
        del self.inner

    def forward(self, x):
        out = self.relu(self.first(x))
        out = self.last(out)
        out += x
        out = self.relu(out)
        return self.relu(self.branch(out) + x)


def test_an_add_stays_apart():
    original, x = perturb_vectors(Residual()).double(), images()
    model = converted_copy(original, fuse=True)
    assert [call.activation for call in group_calls(model, x)] == ["relu", "", ""]
    assert all("fuse no add" in reason(model, name) for name in ("last", "branch.0"))
    assert_same_function(model, original, lambda m: m(x))


class WithDropout(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.drop, self.act = norm, nn.Dropout(0.0), nn.SiLU()

    def forward(self, x):
        x = self.norm(x)
        x = self.drop(x)
        return self.act(x)


@pytest.mark.parametrize("in_sequence", [False, True])
def test_dropout_is_passed_while_its_rate_is_0(in_sequence):
    original, x = WithDropout(nn.GroupNorm(2, 4)).double(), images()
    original = nn.Sequential(*original.children()) if in_sequence else original
    model = converted_copy(original, fuse=True)
    for rate, activation, status in (0.0, "silu", "fused"), (0.5, "", "converted"):
        for each in model, original:
            [*each.children()][1].p = rate
        assert [call.activation for call in group_calls(model, x)] == [activation]
        assert [*statuses(model).values()] == [status]
        assert_same_function(model, original, lambda m: m(x))


class TwoDropouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.0)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Dropout(0.5))

    def forward(self, x):
        out = self.conv(x)
        out = self.norm(out)
        out = self.drop(out)
        x = self.shortcut(x)
        return F.relu(out + x)


def test_dropout_keeps_its_turn_when_its_rate_is_raised():
    original, x = TwoDropouts().double(), images()
    model = converted_copy(original, fuse=True)
    model.drop.p = original.drop.p = 0.5
    assert_same_function(model, original, lambda m: m(x))


class Modulated(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.act = norm, nn.SiLU()
        self.condition = nn.Parameter(torch.randn(2, 8, 1, 1))

    def forward(self, x, part):
        scale, shift = self.condition[part].chunk(2, -3)
        x = self.norm(x) * (1 + scale) + shift
        return self.act(x)


@pytest.mark.parametrize(
    ("norm", "part", "activations"),
    [
        (nn.GroupNorm(2, 4), slice(2), ["silu"]),
        (nn.InstanceNorm2d(4), slice(2), ["silu"]),
        (nn.GroupNorm(2, 4), slice(1), [""]),  # one for all samples
        (nn.BatchNorm2d(4), slice(2), []),
    ],
)
def test_a_scale_and_a_shift(device, norm, part, activations):
    original = perturb_vectors(Modulated(copy.deepcopy(norm))).to(device, torch.float64)
    model, x = converted_copy(original, fuse=True), images(device)
    assert_same_function(model, original, lambda m: m(x, part))
    assert [call.activation for call in group_calls(model, x, part)] == activations
    assert ("with the scale, the shift and SiLU" in reason(model, "norm")) == bool(activations)


class WithKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.others = nn.GroupNorm(2, 4), nn.ModuleList([nn.GroupNorm(2, 4)])
        self.bn, self.act = nn.BatchNorm2d(4), nn.ReLU()

    def forward(self, x, vector, mask):
        x = self.act(self.norm(x, scale=vector))
        x = self.norm(x, shift=vector)
        x = self.act(x)
        for norm in self.others:
            x = norm(x, scale=vector, shift=vector)
        x = self.act(x)
        x = self.act(self.bn(x, mask=mask) + x)
        return self.act(self.norm(x))


def test_no_keyword_argument_is_dropped():
    model, x = perturb_vectors(WithKeywords()).double(), images()
    inputs, masks = (x, torch.randn(2, 4).double(), x[:, 0] > 0), []
    plain, fused = converted_copy(model), converted_copy(model, fuse=True)

    def note_mask(layer, input, residual=None, *, mask):
        masks.append(mask)
        return input

    with mock.patch.object(syncnorm.SyncBatchNorm, "forward", note_mask):
        assert [call.activation for call in group_calls(fused, *inputs)] == ["", "", "", "relu"]
        assert_close(fused(*inputs), plain(*inputs))
    assert [mask is inputs[2] for mask in masks] == [True] * 3


@pytest.mark.parametrize("patched", [(nn.BatchNorm2d, "forward"), (F, "batch_norm")])
def test_a_patched_batch_norm_refuses_a_mask(patched):
    layer, x = convert_quietly(nn.LazyBatchNorm2d()), images(dtype=torch.float32)
    with mock.patch.object(*patched, lambda *_: x), pytest.raises(RuntimeError, match="the mask"):
        layer(x, mask=x[:, 0] > 0)


def test_a_fused_call_keeps_only_its_input_under_autocast(device):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1))
    convert_quietly(model.to(device), fuse=True, out_dtype="autocast")
    x, saved = images(device, torch.bfloat16), []
    with (
        torch.autocast(x.device.type, torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda t: t
        ),
    ):
        model(x)
    # The inputs of the two convolutions and of the norm.
    assert Counter(each.dtype for each in saved if each.shape == x.shape) == {torch.bfloat16: 3}
