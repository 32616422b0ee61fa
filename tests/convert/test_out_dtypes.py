"""Which row norms get `convert`'s out_dtype: those whose output autocast would round anyway."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.compat import models
from tests.convert.fusing import reason
from tests.convert.row_classes import HAND_WRITTEN, TORCH_BASED, HasOutDtypeRMSNorm
from tests.support.twins import convert_quietly, converted_copy, perturb_vectors

GIVEN, STREAM = "; out_dtype=autocast", "; no out_dtype: it is the residual stream"
FORWARDS = {}  # each with what the report says


def saying(words):
    return lambda forward: FORWARDS.setdefault(forward, words) and forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other = nn.LayerNorm(8), nn.LayerNorm(8)
        self.linear, self.drop = nn.Linear(8, 8), nn.Dropout(0.0)
        self.style, self.cache, self.optional = "pre", None, None
        self.unknown = eval("lambda *arguments, **keywords: sum([*arguments, *keywords.values()])")

    def remember(self, x):
        self.cache = x


def modulated(self, x, adds=False):
    scale, shift = self.linear(x), self.linear(-x)
    y = self.norm(x) * (1 + scale) + shift
    return (y + self.linear(y) if adds else y), scale


def passing_on(function):
    @functools.wraps(function)
    def wrapper(self, *arguments, **keywords):
        return function(self, *arguments, **keywords)

    return wrapper


def with_shortcut(function):
    @functools.wraps(function)
    def wrapper(self, x):
        return x + function(self, x)

    return wrapper


@with_shortcut
def branch(self, x):
    return self.linear(x)


@torch.autocast("cpu", enabled=False)
def linear(x):
    return F.linear(x.float(), torch.eye(8))


def attend(kernel, query, key, value):
    return kernel(query=query, key=key, value=value)


@saying(GIVEN)
@passing_on
def before_a_branch(self, x):
    return x + self.linear(self.drop(F.gelu(self.norm(x))).flatten(0, 1)).view(x.shape)


@saying(GIVEN)
def modulated_in_a_tuple(self, x):
    y, gate = modulated(self, x)
    return x + gate * self.linear(y)


@saying(GIVEN)
def under_settings(self, x):
    y = self.norm(x)
    if self.optional is not None:
        y = self.optional(y)
    if self.style in ("pre", "sandwich") and not self.optional:
        return x + checkpoint(self.linear, y, use_reentrant=False)
    return y + self.linear(y)


@saying(GIVEN)
def rotated_and_attended(self, x):
    y = self.norm(x)
    y = y * x.cos() + torch.cat([-y[..., 4:], y[..., :4]], -1) * x.sin()
    return x + (y @ x.mT).to(y.dtype) @ x + self.linear(attend(self.unknown, y, x, x))


@saying(GIVEN)
def in_a_loop_under_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        for _ in range(2):
            x = x + self.linear(self.norm(x))
    return x


@saying(STREAM)
def after_a_sum(self, x):
    x = self.norm(x + self.linear(x))
    return self.linear(x + self.linear(x).relu())


@saying(STREAM)
def before_the_first_block(self, x):
    x = self.norm(x)
    return self.linear(torch.add(x, self.linear(self.other(x))))


@saying(STREAM)
def after_a_branch(self, x):
    for _ in range(2):
        x = x + self.norm(self.linear(x))
    return self.linear(x)


@saying(STREAM)
def added_in_place(self, x):
    y = self.norm(x)
    z = self.linear(y)
    z += y
    return self.linear(z)


@saying(STREAM)
def added_on_request(self, x):
    return self.linear(modulated(self, x, True)[0])


@saying(STREAM)
def added_by_a_decorator(self, x):
    return self.linear(branch(self, self.norm(x)))


@saying(STREAM)
def added_in_some_calls(self, x):
    y = self.norm(x)
    z = y + self.linear(y) if self.training else y
    return self.linear(z)


@saying("it reaches the caller of Net")
def once_something_is_remembered(self, x):
    y = self.norm(x)
    return self.linear(y) if self.cache is None else y


@saying("it reaches the caller of Net")
def lending_its_dtype(self, x):
    y = self.norm(x)
    return (x + self.linear(y)).to(y.dtype)


@saying("it is stored")
def lending_its_dtype_to_a_product(self, x):
    y, output = self.norm(x), torch.zeros_like(x)
    output[torch.arange(2)] = self.linear(y).to(y.dtype)
    return output


@saying("it reaches the caller of Net")
def in_joined_tuples(self, x):
    y = self.norm(x)
    outputs = (y,)
    return ((self.linear(y),) + outputs)[0]  # noqa: RUF005


def is_flat(self, x):
    if x.dim() == 2:
        return True


@saying("it reaches the caller of Net")
def unless_a_helper_returns_nothing(self, x):
    y, answer = self.norm(x), is_flat(self, x)
    return self.linear(y) if answer else y


@saying("bmm() takes it in")
def into_a_buffer(self, x):
    with torch.no_grad():
        return torch.bmm(self.norm(x), x.mT, out=torch.empty(0))


@saying("to() takes it in")
def into_float64(self, x):
    return (self.norm(x).to(torch.float64) @ x.double().mT).float()


@saying("view() takes it in")
def viewed_as_bits(self, x):
    return self.linear(self.norm(x).view(torch.float32))


@saying("it is stored")
def added_to_an_alias(self, x):
    stream = total = x.clone()
    total += self.norm(x)
    return stream + self.linear(total)


@saying("it is stored")
def added_to_an_alias_by_a_method(self, x):
    stream = x.clone()
    return self.linear(stream.add_(self.norm(x))) + stream


@saying("another norm takes it in")
def into_another_norm(self, x):
    return self.linear(self.other(self.norm(x)))


@saying("exp() takes it in")
def into_exp(self, x):
    return self.linear(self.norm(x).exp())


@saying("autocast may be switched in")
def into_a_block_without_autocast(self, x):
    y = self.norm(x)
    with torch.autocast("cpu", enabled=False):
        return self.linear(y.float())


@saying("autocast may be switched in")
def into_a_function_without_autocast(self, x):
    return linear(self.norm(x))


@saying("it is stored")
def stored(self, x):
    self.last = y = self.norm(x)
    return self.linear(y)


@saying("it is stored")
def accumulated(self, x):
    y, total = self.norm(x), x.clone()
    total.add_(y)
    return total + self.linear(y)


@saying("convert can't read")
def into_unknown_code(self, x):
    return self.linear(self.unknown(self.norm(x)))


@saying("convert can't see all the code that calls it")
def called_by_other_code(self, x):
    return self.linear(self.norm(x)) + torch.vmap(self.norm)(x)


@saying("nothing rounds it")
def unused(self, x):
    _ = self.norm(x)
    return x


def net(forward):
    return type("Net", (Net,), {"forward": forward})()


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_norm_gets_it_only_where_autocast_rounds_anyway(forward):
    original, x = net(forward), torch.randn(2, 3, 8)
    model = converted_copy(original, out_dtype="autocast")
    assert FORWARDS[forward] in reason(model, "norm")
    assert model.norm.out_dtype == ("autocast" if FORWARDS[forward] == GIVEN else None)
    assert_close(model(x), original(x))


def runs_the_model_in_a_block(self, x):
    with torch.autocast("cpu", enabled=False):
        return self(x)


def rounds_after_the_block(self, x):
    with torch.autocast("cpu", enabled=False):
        y = self.first(x)
    return self.linear(y)


def rounds_in_the_block(self, x):
    y = self.first(x)
    with torch.autocast("cpu", enabled=False):
        return self.last(y)


@pytest.mark.parametrize(
    ("generate", "words"),
    [
        (runs_the_model_in_a_block, GIVEN),
        (rounds_after_the_block, "autocast may be switched in"),
        (rounds_in_the_block, "autocast may be switched in"),
    ],
)
def test_a_block_in_another_method_counts_if_the_output_crosses_its_edge(generate, words):
    def forward(self, x):
        return self.last(self.first(x))

    model = type("Net", (Net,), {"forward": forward, "generate": generate})()
    model.first, model.last = nn.Sequential(nn.LayerNorm(8)), nn.Sequential(nn.Linear(8, 8))
    convert_quietly(model, out_dtype="autocast")
    assert words in reason(model, "first.0")


class PassesItsCallOn(nn.Linear):
    def __call__(self, *arguments, **keywords):
        return super().__call__(*arguments, **keywords)


class AddsInside(nn.LayerNorm):
    def forward(self, x):
        y = super().forward(x)
        return y + y @ torch.eye(8)


class RegisteredRMSNorm(models.OpaqueRMSNorm):
    pass


syncnorm.register(RegisteredRMSNorm, models.run_opaque_rms_norm, kind="rms")


def wrapped(layer):
    """As accelerate's hooks do."""
    layer.forward = functools.update_wrapper(functools.partial(layer.forward), layer.forward)
    return layer


def replaced(layer):
    layer.forward = torch.exp
    return layer


@pytest.mark.parametrize(
    ("norm", "after", "words"),
    [
        (nn.LayerNorm, lambda: PassesItsCallOn(8, 8), GIVEN),
        (nn.LayerNorm, lambda: wrapped(nn.Linear(8, 8)), GIVEN),
        (nn.LayerNorm, lambda: replaced(nn.Linear(8, 8)), "code that convert can't follow"),
        (nn.RMSNorm, lambda: nn.ConvTranspose1d(8, 8, 1), GIVEN),
        (syncnorm.RMSNorm, lambda: nn.Conv2d(8, 8, 1, padding_mode="reflect"), GIVEN),
        (AddsInside, lambda: nn.Linear(8, 8), STREAM),
        (HasOutDtypeRMSNorm, lambda: nn.Linear(8, 8), "its class has an attribute of that name"),
        (RegisteredRMSNorm, lambda: nn.Linear(8, 8), "its forward is a registered one"),
    ],
)
def test_layers(norm, after, words):
    model = nn.Sequential(norm(8), after())
    own = getattr(model[0], "out_dtype", None)
    convert_quietly(model, out_dtype="autocast")
    assert words in reason(model, "0")
    assert getattr(model[0], "out_dtype", None) == ("autocast" if words == GIVEN else own)
    assert getattr(syncnorm.revert(model)[0], "out_dtype", None) == own


def test_a_module_that_fusion_has_rewritten():
    def forward(self, x):
        return self.linear(self.norm(F.relu(self.other(x))))

    model = net(forward)
    model.other = nn.BatchNorm1d(8)
    convert_quietly(model, fuse=True, out_dtype="autocast")
    assert reason(model, "other") == "with ReLU"
    assert reason(model, "norm").endswith(GIVEN)


def test_a_method_that_collects_outputs_keeps_the_reason_of_forward():
    class Collects(Net):
        forward = once_something_is_remembered

        def collect(self, x):
            return list(self.forward(x)) + list(self.linear(self.forward(x)))

    model = convert_quietly(Collects(), out_dtype="autocast")
    assert reason(model, "norm").endswith("it reaches the caller of Collects")


def with_fused_add(self, x):
    y, x = self.norm(x, x)
    return x + self.linear(y)


@pytest.mark.parametrize(("post_norm", "words"), [(False, GIVEN), (True, STREAM)])
def test_a_norm_with_the_add(post_norm, words):
    model = net(with_fused_add)
    model.norm = syncnorm.AddLayerNorm(8, post_norm=post_norm)
    assert words in reason(convert_quietly(model, out_dtype="autocast"), "norm")


@pytest.mark.parametrize("make", [*TORCH_BASED, *HAND_WRITTEN])
def test_copies_keep_it_and_revert_drops_it(device, make):
    original = perturb_vectors(nn.Sequential(make(8), nn.Linear(8, 8), make(8))).to(device)
    model = converted_copy(original, out_dtype="autocast")
    x = torch.randn(2, 8, 8, 8, device=device)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert not each[0]._forward_pre_hooks
        assert_close(each(x), original(x), atol=1e-4, rtol=1e-4)
        with torch.autocast(x.device.type, torch.bfloat16):
            assert [each[0](x).dtype, each[2](x).dtype] == [torch.bfloat16, torch.float32]
        assert "it reaches the caller of Sequential" in reason(each, "2")
        syncnorm.revert(each)
        assert [vars(layer).keys() for layer in each] == [vars(layer).keys() for layer in original]


def test_a_second_convert_switches_it():
    model = convert_quietly(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)))
    first, _, last = model
    first.out_dtype = last.out_dtype = torch.float16
    convert_quietly(model, out_dtype=torch.bfloat16)
    assert (first.out_dtype, last.out_dtype) == (torch.bfloat16, torch.float16)
    assert reason(model, "2").endswith("; out_dtype=torch.float16")
    assert not first._forward_pre_hooks
    convert_quietly(model, out_dtype="autocast", kinds="rms")
    convert_quietly(model, out_dtype="autocast", exclude="0")
    assert convert_quietly(model)[0].out_dtype == torch.bfloat16
    assert convert_quietly(model, out_dtype="autocast")[0].out_dtype == "autocast"
    model[1] = nn.Identity()
    assert convert_quietly(model, out_dtype="autocast")[0].out_dtype is None


def test_a_norm_that_is_converted_by_itself_obeys(device):
    model, x = net(after_a_sum).to(device), torch.randn(3, 8, device=device)
    convert_quietly(model, out_dtype="autocast")
    convert_quietly(model.norm, out_dtype="autocast")
    assert reason(model, "norm").endswith(GIVEN)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert model.norm(x).dtype == torch.bfloat16
    assert type(syncnorm.revert(model).norm) is nn.LayerNorm
