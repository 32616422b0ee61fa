"""The adds and modulations that fuse with a row norm, and those that just fail to."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import reason, row_calls
from tests.support.twins import assert_same_function, converted_copy, perturb_vectors

ADD, SCALED, MODULATION = "add", "scaled add", "modulation"
FORWARDS = []


class Gain(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.inplace, self.gain = inplace, nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x.mul_(self.gain) if self.inplace else self.gain * x


class LayerScale(Gain):
    """By its name alone."""

    def forward(self, x):
        return x * self.gain.exp()


class Skipping(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.5) if self.training else x


class PlainRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        wide = x.float()
        wide = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.weight * wide.to(x.dtype)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.other = nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8)
        self.gain, self.gain_, self.namesake = Gain(), Gain(inplace=True), LayerScale()
        self.skip, self.dropout, self.nothing = Skipping(), nn.Dropout(0.5), nn.Identity()
        self.mode, self.absent, self.bare = "on", None, nn.LayerNorm(8, elementwise_affine=False)
        perturb_vectors(self)

    def condition(self, x):
        return self.fc(x.mean(1, keepdim=True))


def case(*calls):
    def register(forward):
        FORWARDS.append(pytest.param(forward, list(calls), id=forward.__name__))
        return forward

    return register


@case(ADD)
def post_norm(self, x):
    return self.norm(self.dropout(self.fc(x)) + x)


@case(ADD)
def sum_under_two_names(self, x):
    x = x + self.fc(x)
    if self.absent is not None or x.ndim == 4:
        x = x.squeeze(1)
    residual = x
    x = self.other(x)
    return residual + self.fc(x)


@case(ADD)
def sum_of_two_norms(self, x):
    x = x + self.fc(x)
    first = self.norm(x)
    second = self.other(x)
    return first * (1 + second) + second


@case(ADD, ADD)
def in_a_loop(self, x):
    for _ in range(2):
        x = x + self.fc(x)
        x = x + self.fc(self.norm(x))
    return x


@case(SCALED)
def layer_scale_and_drop_path(self, x):
    x = x + self.skip(self.nothing(self.gain(self.fc(x))))
    return x + self.dropout(self.fc(self.norm(x)))


@case(f"{SCALED} {MODULATION}")
def across_branches(self, x):
    gate, scale, shift = self.fc(x[:, :3]).unbind(1)
    y = self.fc(x)
    if self.mode == "on":
        y = gate.unsqueeze(1) * y
    x = y + x
    if self.mode in ["on", "off"]:
        y = self.norm(x)
    else:
        raise ValueError(self.mode)
    if self.mode != "off":
        y = y * (1 + scale)[:, None, :] + shift[:, None]
    return self.fc(y) + x


@case(f"{ADD} {MODULATION}")
def in_one_expression(self, x):
    scale = self.condition(x)[:, 0]
    return self.other(x + self.fc(x)) * (1 + scale).unsqueeze(1) + scale.unsqueeze(1)


@case(MODULATION)
def modulation_that_is_overwritten(self, x):
    scale, shift = self.condition(x), self.condition(-x)
    y = self.norm(x) * (scale + 1.0) + shift
    scale += 1
    shift += 1
    return y


@case(MODULATION)
def constant_input_that_is_overwritten(self, x):
    x, scale = x.clone(), self.condition(x)
    x += self.bare(x) * (1 + scale) + scale
    return x


@case(ADD)
def term_that_is_overwritten(self, x):
    y = self.fc(x)
    x = x + y
    x = self.norm(x)
    y.zero_()
    return x + y


@case(ADD)
def gate_that_is_overwritten(self, x):
    gate = x[:, :1].clone()
    y = self.norm(self.fc(x) + gate * x)
    gate.zero_()
    return y


@case(ADD)
def product_with_a_second_consumer(self, x):
    y = self.condition(x) * self.fc(x)
    x = x + y
    return self.norm(x) - y


@case(ADD)
def layer_scale_in_place(self, x):
    return self.norm(x + self.gain_(self.fc(x)))


@case(ADD)
def layer_scale_by_name(self, x):
    return self.norm(x + self.namesake(self.fc(x)))


@case(ADD)
def product_in_another_layout(self, x):
    y = x.mT.contiguous().mT * self.fc(x)
    return self.norm(x + y)


@case(ADD)
def factor_with_no_dimension(self, x):
    return self.norm(x + x.mean() * self.fc(x))


@case()
def term_overwritten_before_the_norm(self, x):
    y = self.fc(x)
    x = x + y
    y.zero_()
    return self.norm(x)


@case()
def add_in_place(self, x):
    y = alias = self.fc(x)
    y += x
    return self.norm(y) + alias


@case()
def gradient_of_the_sum(self, x):
    x = x + self.fc(x)
    residual = x
    y = self.norm(x)
    return y + torch.autograd.grad(y.square().sum(), residual, retain_graph=True)[0]


@case()
def sum_in_a_closure(self, x):
    y = x + self.fc(x)
    return self.norm(y) + (lambda: y)()


@case()
def sum_in_another_layout(self, x):
    x = x.mT.contiguous().mT + self.fc(x)
    y = x + self.norm(x)
    return y.mT.view(4, -1)


@case()
def add_that_broadcasts(self, x):
    return self.norm(self.condition(x) + x)


@case()
def no_grad_in_between(self, x):
    x = x + self.fc(x)
    with torch.no_grad():
        y = self.norm(x)
    return x + y


@case()
def variable_that_may_be_unbound(self, x):
    if self.mode == "off":
        y = x + x
    if self.mode == "off":
        x = self.norm(y)
    return self.fc(x)


@case()
def modulation_that_grows_the_shape(self, x):
    y = self.fc(x)
    return self.norm(x[:, :1]) * (1 + y) + y


@case()
def modulation_by_numbers(self, x, scale=0.5):
    return self.norm(x) * (1 + scale) + scale


@case()
def modulation_in_float64(self, x):
    scale = self.condition(x).double()
    return self.norm(x) * (1 + scale) + scale


@case()
def scale_without_one(self, x):
    scale = self.condition(x)
    return self.norm(x) * (2 + scale) + scale


@case()
def norm_with_a_second_consumer(self, x):
    scale = self.condition(x)
    y = self.norm(x)
    z = y * (1 + scale) + scale
    return y - z


def pair(forward, device="cpu", **layers):
    original = type("Model", (Parts,), {"forward": forward})()
    for name, layer in layers.items():
        setattr(original, name, perturb_vectors(layer))
    return converted_copy(original.to(device), fuse=True), original


def example(device="cpu"):
    return torch.randn(4, 5, 8, device=device)


@pytest.mark.parametrize(("forward", "calls"), FORWARDS)
def test_a_forward(device, forward, calls):
    (fused, original), x = pair(forward, device), example(device)
    assert row_calls(lambda: fused(x)) == calls
    assert_same_function(fused, original, lambda model: model(x), rtol=1e-4, atol=1e-4)
    if forward is not gradient_of_the_sum:
        with torch.no_grad():
            assert_close(fused(x), original(x), rtol=1e-4, atol=1e-4, check_stride=True)


def every_step(self, x, y, gate, scale):
    x = x + gate * y
    y = self.norm(x) * (1 + scale) + scale
    return y, x * 1


def add_alone(self, x, y, gate, scale):
    x = x + y
    y = self.norm(x)
    return y, x * 1


@pytest.mark.parametrize("forward", [every_step, add_alone])
@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(8), lambda: nn.RMSNorm(8), PlainRMSNorm])
@pytest.mark.parametrize("out_dtype", [None, "autocast", torch.bfloat16])
def test_each_result_keeps_its_dtype(device, forward, make, out_dtype):
    fused, original = pair(forward, device, norm=make())
    apart = converted_copy(original)
    fused.norm.out_dtype = apart.norm.out_dtype = out_dtype
    values = [example(device), example(device), *(example(device)[:, :1] / 4 for _ in range(2))]
    mixes = [*itertools.product([torch.float32, torch.bfloat16], repeat=4)]
    mixes.append((torch.bfloat16, torch.float16, torch.float16, torch.float16))
    for dtypes, enabled in itertools.product(mixes, [False, True]):
        inputs = [
            each.to(dtype).requires_grad_() for each, dtype in zip(values, dtypes, strict=True)
        ]
        with torch.autocast(device, torch.bfloat16, enabled):
            assert row_calls(functools.partial(fused, *inputs)), dtypes
            for ours, theirs in zip(fused(*inputs), apart(*inputs), strict=True):
                assert ours.dtype == theirs.dtype, (dtypes, enabled)
                assert (ours - theirs).norm() < torch.finfo(torch.bfloat16).eps * theirs.norm()


def overwriting_hook(layer, inputs):
    inputs[0].data.abs_()


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda model: model.norm.register_forward_pre_hook(overwriting_hook), []),
        (lambda model: model.norm.register_full_backward_hook(lambda *_: None), []),
        (lambda model: setattr(model.norm, "forward", torch.tanh), []),
        (lambda model: setattr(model, "norm", nn.Tanh()), []),
        (lambda model: model.double(), []),
        (lambda model: model.skip.register_forward_pre_hook(overwriting_hook), [ADD]),
        (lambda model: model.nothing.register_forward_pre_hook(overwriting_hook), [SCALED]),
        (lambda model: setattr(model.gain, "inplace", True), [SCALED]),
        (lambda model: setattr(model, "skip", nn.Dropout(0.5)), [ADD]),
        (lambda model: setattr(model.norm, "memory_efficient", True), [ADD]),
    ],
)
def test_a_change_after_convert(change, calls):
    fused, original = pair(layer_scale_and_drop_path)
    change(fused), change(original)
    x = example().to(fused.fc.weight.dtype)
    assert row_calls(lambda: fused(x)) == calls
    assert_same_function(fused, original, lambda model: model(x), rtol=1e-4, atol=1e-4)


def identity_before_the_add(self, x):
    return self.norm(x + self.nothing(self.fc(x)))


def patched_call(layer, *inputs, call=nn.Module.__call__):
    return call(layer, *inputs).tanh()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda *seen: seen[2].tanh()),
        lambda layer: layer.register_forward_pre_hook(lambda *seen: seen[1][0].tanh()),
        lambda layer: layer.register_full_backward_hook(lambda *seen: (seen[1][0] * 2,)),
        lambda layer: layer.register_full_backward_pre_hook(lambda *seen: (seen[1][0] * 2,)),
        lambda _: nn.modules.module.register_module_forward_pre_hook(lambda _, x: x[0].tanh()),
        lambda layer: mock.patch.object(layer, "forward", torch.tanh),
        lambda layer: mock.patch.object(type(layer), "forward", lambda _, x: x.tanh()),
        lambda layer: mock.patch.object(type(layer), "__call__", patched_call),
        lambda _: mock.patch.object(nn.Module, "__call__", patched_call),
    ],
)
@pytest.mark.parametrize("name", ["nothing", "norm"])
def test_a_layer_whose_call_does_more_is_called(name, change):
    (fused, original), x, results = pair(identity_before_the_add), example(), []
    assert row_calls(lambda: fused(x)) == [ADD]
    for model in fused, original:
        with change(getattr(model, name)):
            output = model(x)
            results.append((output, torch.autograd.grad(output[..., 0].sum(), model.fc.weight)))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["nothing", "norm"])
def test_compiled_code_fuses_until_a_layer_gets_its_own_forward(name):
    (fused, original), x, graphs = pair(identity_before_the_add), example(), []
    compiled = torch.compile(fused, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_close(compiled(x), original(x))
    assert "add_row_norm" in graphs[0].code
    getattr(fused, name).forward = getattr(original, name).forward = torch.tanh
    assert_close(compiled(x), original(x))


def two_streams(self, x, y):
    first = x + x
    second = y + y
    return self.norm(first), self.other(second)


def test_a_hook_that_overwrites_a_term_of_another_add():
    (fused, original), x, y, outputs = pair(two_streams), example(), example(), []
    for model in fused, original:
        term = y.clone()
        model.norm.register_forward_pre_hook(lambda *_, term=term: overwriting_hook(None, [term]))
        outputs.append(model(x, term))
    assert_close(*outputs)
    assert reason(fused, "norm").startswith("not fused: it has hooks")


class Marked(torch.Tensor):
    pass


def test_subclasses_patches_and_global_hooks_get_the_original_calls():
    (fused, _), x, seen = pair(across_branches), example(), []
    assert row_calls(lambda: seen.append(type(fused(x.as_subclass(Marked))))) == []
    with mock.patch.object(F, "layer_norm", lambda x, *_: seen.append("patch") or x):
        assert row_calls(lambda: fused(x)) == []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        assert row_calls(lambda: fused(x)) == []
    assert seen[:2] == [Marked, "patch"]
    assert fused.norm in seen


def test_sizes_that_depend_on_data_compile_whole():
    def forward(self, x):
        rows, first = x[x[:, 0, 0] > 0], self.fc(x[:1])
        y = self.norm(rows + first * self.fc(rows)) * (1 + first) + first
        return self.other(y.sum(0) + rows.mT.sum(0).mT), self.norm(y + first)

    (fused, original), x = pair(forward), example()
    assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x), original(x))


def test_dropout_at_rate_zero_is_reported_as_no_scale():
    assert reason(pair(post_norm, dropout=nn.Dropout(0.0))[0], "norm") == "with the add"


def test_only_selected_norms_fuse():
    original = type("Model", (Parts,), {"forward": post_norm})()
    assert type(converted_copy(original, fuse=True, exclude=["norm"])) is type(original)
    original.norm = syncnorm.LayerNorm(8, zero_centered_weight=True)
    fused, x = converted_copy(original, fuse=True, kinds=["layer"]), example()
    assert row_calls(lambda: fused(x)) == [ADD]
    assert_same_function(fused, original, lambda model: model(x), rtol=1e-4, atol=1e-4)


def test_decorators_keep_their_state_and_a_change_inside_them_runs():
    def decorator(function):
        @functools.wraps(function)
        def wrapper(self, x):
            names.append(function.__name__)
            return function(self, x) * (3 if type(self).forward is wrapper else 2)

        return wrapper

    def forward(self, x):
        return self.norm(x + self.fc(x))

    def reloaded(self, x):
        return x

    names, x = [], example()
    fused, original = pair(decorator(decorator(forward)))
    assert row_calls(lambda: copy.deepcopy(fused)(x)) == [ADD]
    assert names == ["forward"] * 2
    assert_close(fused(x), original(x))
    forward.__code__ = reloaded.__code__
    assert_close(fused(x), x * 6)
