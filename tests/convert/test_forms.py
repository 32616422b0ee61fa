"""Converting gated and grouped norms, norms over the channels, and those that only cast."""

import copy
import itertools
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import syncnorm
from syncnorm._convert.forwards import formula_arguments
from syncnorm._convert.plans import why_bypassed
from syncnorm._convert.reporting import rows_of
from tests.support.twins import assert_same_function, convert_quietly, converted_copy, statuses

WIDTH, GROUP = 16, 4


class Makers(OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


class Swish(nn.Module):
    def forward(self, x):
        return F.silu(x)


# Longer than what a call may check, as transformers' is.
ACTIVATIONS = Makers({str(n): nn.Tanh for n in range(40)}, silu=Swish, sigmoid=nn.Sigmoid)


def rms(x, dim=-1):
    return x * (x.square().mean(dim, keepdim=True) + 1e-3).rsqrt()


def in_groups(x):
    *others, width = x.shape
    return rms(x.view(*others, width // GROUP, GROUP)).view(*others, width)


def standardised(x, dim):
    mean = x.mean(dim, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(dim, keepdim=True) + 1e-3)


def random_parameter(shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


class GateLastRMSNorm(nn.Module):
    def __init__(self, activation="silu"):
        super().__init__()
        self.weight, self.activation = random_parameter(WIDTH), activation

    def forward(self, x, gate):
        weighted = self.weight * rms(x.float()).to(x.dtype)
        return (weighted * ACTIVATIONS[self.activation](gate.float())).to(x.dtype)


class GateFirstRMSNorm(GateLastRMSNorm):
    def forward(self, x, gate=None):
        gated = x.float() if gate is None else x.float() * F.silu(gate.float())
        return self.weight * in_groups(gated).to(x.dtype)


class GatedChannelsRMSNorm(GateLastRMSNorm):
    def forward(self, x, gate):
        return (rms(x.float(), 1) * self.weight.view(-1, 1, 1) * F.silu(gate.float())).to(x.dtype)


class PerHeadLayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = random_parameter((3, WIDTH))

    def forward(self, x):
        return (self.weight.float() * standardised(x.float(), -1)).to(x.dtype)


class BiasedRMSNorm(nn.Module):
    def __init__(self, shape=WIDTH):
        super().__init__()
        self.weight, self.bias = random_parameter(shape), random_parameter(shape)

    def forward(self, x):
        return (rms(x.float()) * self.weight + self.bias).to(x.dtype)


class ChannelsLayerNorm(BiasedRMSNorm):
    def forward(self, x):
        return self.weight[:, None, None] * standardised(x, 1) + self.bias[:, None, None]


class UnitRMSNorm(BiasedRMSNorm):
    def __init__(self):
        super().__init__((WIDTH, 1, 1))

    def forward(self, x):
        return F.normalize(x.float(), dim=1).to(x.dtype) * WIDTH**0.5 * self.weight + self.bias


class Float32LayerNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)
        self.weight, self.bias = random_parameter(WIDTH), random_parameter(WIDTH)

    def forward(self, x):
        weight, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(x.float(), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


class WideningRMSNorm(nn.RMSNorm):
    def __init__(self):
        super().__init__(WIDTH, 1e-3, elementwise_affine=False)

    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


# Each with what the report says of it.
LAYERS = {
    "gate last": (GateLastRMSNorm, "SiLU gate last, rounded before the weight"),
    "sigmoid": (lambda: GateLastRMSNorm("sigmoid"), "sigmoid gate last, rounded before the weight"),
    "gate first": (GateFirstRMSNorm, "in groups of 4, SiLU gate first, rounded before the weight"),
    "gated channels": (GatedChannelsRMSNorm, "over the channels, SiLU gate last, for 4-D inputs"),
    "heads": (PerHeadLayerNorm, "LayerNorm's formula, in groups of 16"),
    "bias": (BiasedRMSNorm, "RMSNorm's formula"),
    "channels": (ChannelsLayerNorm, "for 4-D inputs, fewer roundings in half precision"),
    "unit": (UnitRMSNorm, "fewer roundings in half precision"),
    "casts": (Float32LayerNorm, "LayerNorm's formula"),
    "casts for super": (WideningRMSNorm, "RMSNorm's formula"),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(scope="module")
def pairs():
    """Reading a formula is slow, and a copy keeps the reading."""
    made = {}

    def pair(name):
        if name not in made:
            original = LAYERS[name][0]()
            made[name] = converted_copy(original), original
        return copy.deepcopy(made[name])

    return pair


def inputs_for(layer, device="cpu", dtype=torch.float32):
    shape, count = (5, WIDTH, 3, WIDTH), 1 + isinstance(layer, GateLastRMSNorm)
    return [
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(count)
    ]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += [] if func.is_view else [func.overloadpacket.__name__]
        return func(*args, **kwargs or {})


def operators_in(layer, *arguments, **keywords):
    with torch.no_grad(), Operators() as seen:
        layer(*arguments, **keywords)
    return seen.names


def results_of(layer, inputs, direction):
    output = layer(*inputs)
    return output, *torch.autograd.grad(
        output, [*inputs, *layer.parameters()], direction.to(output)
    )


@each_layer
def test_outputs_and_gradients_are_as_near_to_float64_as_before(device, pairs, name):
    converted, original = pairs(name)
    assert rows_of(converted)[0].why.endswith(LAYERS[name][1])
    float32, bfloat16 = torch.float32, torch.bfloat16
    for dtype, weight_dtype, autocast in [
        (float32, float32, False),
        *itertools.product([bfloat16], (float32, bfloat16), (False, True)),
    ]:
        layers = [copy.deepcopy(each).to(device, weight_dtype) for each in (converted, original)]
        inputs = inputs_for(original, device, dtype)
        direction = torch.randn_like(inputs[0])
        with torch.autocast(device, bfloat16, enabled=autocast):
            ours, theirs = (results_of(layer, inputs, direction) for layer in layers)
        assert autocast or "row_norm_forward" in operators_in(layers[0], *inputs)
        exact = results_of(layers[1].double(), [each.double() for each in inputs], direction)
        for got, expected, truth in zip(ours, theirs, exact, strict=True):
            assert got.dtype == expected.dtype
            errors = [(each - truth).norm() / truth.norm() for each in (got, expected)]
            assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(dtype).eps
        if (
            dtype == bfloat16 and "fewer" not in LAYERS[name][1]
        ):  # another rounding changes a quarter
            assert (~torch.isclose(ours[0], theirs[0], rtol=1e-5)).float().mean() < 0.005


@each_layer
def test_copies_graphs_and_options_work_and_it_reverts(pairs, name):
    layer, original = pairs(name)
    inputs = inputs_for(original)
    expected = original(*inputs)
    torch.compiler.reset()
    others = [
        pickle.loads(pickle.dumps(layer)),
        torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager"),
        torch.export.export(layer, tuple(inputs)).module(),
    ]
    assert "row_norm_forward" in operators_in(others[0], *inputs)
    assert "row_norm" in others[2].code
    if name not in ("gate last", "sigmoid", "gate first"):  # torch.fx refuses their originals too
        calls = {1: lambda self, x: self[0](x), 2: lambda self, x, gate: self[0](x, gate)}
        caller = type("Caller", (nn.Sequential,), {"forward": calls[len(inputs)]})
        others.append(torch.fx.symbolic_trace(caller(layer)))
    for other in others:
        assert_close(other(*inputs), expected)
        assert other(*inputs).stride() == expected.stride()

    layer.memory_efficient = True
    direction = torch.randn_like(expected)
    results = [results_of(each, inputs, direction) for each in (layer, original)]
    assert_close(*results, atol=1e-4, rtol=1e-4)
    layer.out_dtype = "autocast"
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(*inputs).dtype == torch.bfloat16
    assert layer(*inputs).dtype == torch.float32
    layer.out_dtype = None
    syncnorm.revert(layer)
    assert (type(layer), vars(layer).keys()) == (type(original), vars(original).keys())


@each_layer
def test_only_a_plain_row_is_offered_to_fusion_and_runs_as_one_operator(pairs, name):
    layer = pairs(name)[0].bfloat16()
    is_plain = name in ("bias", "casts", "casts for super")
    assert (formula_arguments(layer, torch.bfloat16) is not None) == is_plain
    if is_plain:
        assert operators_in(layer, *inputs_for(layer, dtype=torch.bfloat16)) == ["row_norm_forward"]


def test_a_subclass_that_casts_keeps_its_options_and_its_checks(pairs, monkeypatch):
    (layer, original), x = pairs("casts"), torch.randn(3, WIDTH)
    layer.zero_centered_weight = True
    with torch.no_grad():
        original.weight += 1
    assert_close(layer(x), original(x))
    layer, _ = pairs("casts for super")
    with pytest.raises(RuntimeError, match="shape"):
        layer(x[:, :4])
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: x + 1)
    assert_close(layer(x), x + 1)


@pytest.mark.parametrize("name", ["channels", "unit"])
def test_a_norm_over_channels_keeps_the_strides(device, pairs, name):
    layer, original = (each.to(device) for each in pairs(name))
    x = torch.randn(2, WIDTH, 3, 6, device=device)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    for each in x, channels_last, x.transpose(2, 3), channels_last[..., ::2]:
        assert_close(layer(each), original(each), check_stride=True)
    assert operators_in(layer, channels_last) == ["row_norm_forward"]


def test_an_ensemble_of_norms_over_channels_shares_an_input(pairs):
    def run(layer):
        stacked = {name: torch.stack([each, -each]) for name, each in layer.named_parameters()}
        return torch.vmap(lambda each: torch.func.functional_call(layer, each, x))(stacked)

    x = torch.randn(2, WIDTH, 3, 3)
    assert_close(*map(run, pairs("channels")))


def test_statistics_in_half_precision_are_left_to_autocast_where_it_may_widen_the_output(pairs):
    layer, _ = pairs("channels")
    (x,) = inputs_for(layer, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert "row_norm_forward" in operators_in(layer, x)
        assert "row_norm_forward" not in operators_in(layer.bfloat16(), x)


def test_rows_below_the_floor_of_normalize(device, pairs):
    layers = [each.to(device) for each in pairs("unit")]
    sizes = torch.tensor([0, 1e-14, 1e-11], device=device).view(3, 1, 1, 1)
    x = (torch.randn(3, WIDTH, 2, 2, device=device) * sizes).requires_grad_()
    direction = torch.randn_like(x) * 1e-12  # the input's gradient is then about 1
    assert_close(*(results_of(layer, [x], direction) for layer in layers))


def test_calls_that_were_not_read_run_the_layers_own_forward(pairs):
    x, gate = torch.randn(2, 5, WIDTH)
    for name, arguments, keywords, is_ours in [
        ("gate first", (x,), {}, True),
        ("gate first", (x, None), {}, True),
        ("gate first", (), {"gate": gate, "x": x}, True),
        ("gate last", (x,), {"gate": gate.bfloat16()}, True),
        ("gate last", (x, gate[:1]), {}, False),
        ("gate last", (x[0], gate[0]), {}, False),
        ("gate last", (x.double(), gate), {}, False),
        ("heads", (x[:, None],), {}, False),
        ("channels", (torch.randn(WIDTH, 2, 2),), {}, False),
    ]:
        layer, original = pairs(name)
        assert_close(layer(*arguments, **keywords), original(*arguments, **keywords))
        assert ("row_norm_forward" in operators_in(layer, *arguments, **keywords)) == is_ours
    layer, _ = pairs("gate last")
    for arguments, keywords in ((x,), {}), ((x,), {"z": gate}), ((), {"gate": gate}):
        with pytest.raises(TypeError, match="argument"):
            layer(*arguments, **keywords)


CHANGES = {
    "name": lambda patch, layers: [setattr(each, "activation", "0") for each in layers],
    "entry": lambda patch, layers: patch.setitem(ACTIVATIONS, "silu", nn.Tanh),
    "table": lambda patch, layers: patch.setitem(globals(), "ACTIVATIONS", {"silu": torch.tanh}),
    "lookup": lambda patch, layers: patch.setattr(Makers, "__getitem__", lambda *_: torch.tanh),
    "class": lambda patch, layers: patch.setattr(Swish, "forward", lambda self, x: x.tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gate_follows_a_change_of_its_activation(pairs, monkeypatch, change):
    layers = pairs("gate last")
    inputs = inputs_for(layers[0])
    monkeypatch.setitem(globals(), "ACTIVATIONS", ACTIVATIONS)
    try:
        CHANGES[change](monkeypatch, layers)
        assert_close(*(layer(*inputs) for layer in layers))
        assert "has changed since" in why_bypassed(layers[0])
    finally:
        monkeypatch.undo()
        ACTIVATIONS["silu"] = Swish  # monkeypatch restores what the table's `get` gave it


def doubles_a_view(m, x, z):
    output = rms(x) * m.weight * F.silu(z)
    output.view(-1).mul_(2)
    return output


def by_columns(x):
    return rms(x.unflatten(-1, (GROUP, -1)), -2).flatten(-2)


NEAR_MISSES = [
    ("calls gelu", lambda m, x, z: rms(x) * m.weight * F.gelu(z)),
    ("neither", lambda m, x, z: rms(x) * m.weight * z),
    ("neither", lambda m, x, z: rms(x + z) * m.weight),
    ("neither", lambda m, x, z: rms(x * F.silu(z)) * m.weight * F.silu(z)),
    ("neither", lambda m, x, z: standardised(x, -1) * m.weight * F.silu(z)),
    ("neither", lambda m, x, z: F.normalize(x, dim=-1) * 3.99 * m.weight),
    ("neither", lambda m, x, z: in_groups(rms(x)) * m.weight * F.silu(z)),
    ("more than the input", lambda m, x, z: rms(x) * m.weight),
    ("calls detach", lambda m, x, z: rms(x) * m.weight * F.silu(z.detach())),
    ("calls mean", lambda m, x, z: by_columns(x) * m.weight * F.silu(z)),
    ("calls var", lambda m, x, z: (x - x.mean(-1, True)) * x.var(-1, keepdim=True).rsqrt()),
    ("calls linalg_vector_norm", lambda m, x, z: F.normalize(x, 1, -1) * 4 * m.weight),
    ("calls slice", lambda m, x, z: rms(x)[:2] * m.weight),
    ("calls squeeze", lambda m, x, z: (rms(x) * m.weight * F.silu(z)).squeeze()),
    ("line up", lambda m, x, z: rms(x) * m.weight.view(-1, 1, 1, 1, 1, 1) * F.silu(z)),
    ("input's shape", lambda m, x, z: (rms(x) * m.weight * F.silu(z)).view(-1)),
    ("input's layout", lambda m, x, z: (rms(x, 1) * m.weight[:, None] * F.silu(z)).contiguous()),
    ("uses shape", lambda m, x, z: x if x.shape[0] == 1 else rms(x) * m.weight * F.silu(z)),
    ("uses shape", lambda m, x, z: x if x.shape != z.shape else rms(x) * m.weight * F.silu(z)),
    ("uses shape", lambda m, x, z: rms(x) * m.weight * F.silu(z) / x.size(0)),
    ("shares its memory", doubles_a_view),
    ("rounds to half", lambda m, x, z: rms(x) * m.weight * F.silu(z.half().float())),
]


class NearRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.formula = random_parameter(WIDTH), formula

    def forward(self, x, gate):
        return self.formula(self, x.float(), gate.float())


@pytest.mark.parametrize(("reason", "formula"), NEAR_MISSES)
def test_a_near_miss_is_named_and_left(reason, formula):
    with pytest.warns(UserWarning, match=f"Why: .*{reason}"):
        assert type(syncnorm.convert(NearRMSNorm(formula))) is NearRMSNorm


def test_groups_without_a_weight_are_not_taken_for_rows():
    class GroupsRMSNorm(nn.Module):
        def forward(self, x):
            return rms(x.float().view(-1, 8)).view_as(x)

    with pytest.warns(UserWarning, match="calls view"):
        syncnorm.convert(GroupsRMSNorm())


def test_a_buffer_that_the_forward_never_names_is_no_obstacle():
    class IdleRMSNorm(nn.Module):
        def forward(self, x):
            return rms(x.float())

    class NotingRMSNorm(nn.Module):
        def forward(self, x):
            self.last = x
            return rms(x.float())

    model = nn.Sequential(IdleRMSNorm(), NotingRMSNorm())
    for layer in model:
        layer.register_buffer("last", torch.ones(WIDTH))
    with pytest.warns(UserWarning, match="or buffers"):
        assert statuses(syncnorm.convert(model)) == {"0": "converted", "1": "skipped"}


def test_a_subclass_may_call_its_bases_forward_by_name():
    class Transposes(nn.LayerNorm):
        def forward(self, x):
            return nn.LayerNorm.forward(self, x.mT).mT

    original, x = Transposes(WIDTH), torch.randn(2, WIDTH, 3)
    assert_close(converted_copy(original)(x), original(x))
    assert "row_norm_forward" in operators_in(converted_copy(original), x)


def mamba2():
    from transformers import Mamba2Config, Mamba2Model

    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 2}
    return Mamba2Model(Mamba2Config(vocab_size=50, num_hidden_layers=1, chunk_size=4, **sizes))


def qwen3_next():
    from transformers import Qwen3NextConfig, Qwen3NextModel

    config = Qwen3NextConfig(
        **{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
    )
    return Qwen3NextModel(config)


def wan_block():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanMidBlock

    return WanMidBlock(12)


@pytest.mark.parametrize(("make", "norms"), [(mamba2, 3), (qwen3_next, 8), (wan_block, 5)])
def test_real_models_give_the_same_outputs_and_gradients(device, make, norms):
    original = make().to(device)
    with torch.no_grad():
        for name, parameter in original.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 * ("norm" in name))
    converted = convert_quietly(copy.deepcopy(original))
    assert list(statuses(converted).values()) == ["converted"] * norms
    tokens, video = torch.randint(3, 50, (2, 6)).to(device), torch.randn(2, 12, 2, 3, 3).to(device)

    def run(model):
        return model(video) if make is wan_block else model(tokens, use_cache=False)[0]

    assert operators_in(run, converted).count("row_norm_forward") == norms
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_function(converted, original, run, atol=1e-4, rtol=1e-4)
