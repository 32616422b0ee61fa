"""Converting other classes than torch's: subclasses, hand-written norms and registered ones."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    perturb_vectors,
    statuses,
)

WIDTH = 16


def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class HandWrittenRMSNorm(nn.Module):
    def __init__(self, formula=None):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.unused, self.epsilon, self.seen = 1e-3, 1e-3, []
        self.formula = formula

    def forward(self, hidden):
        if self.formula:
            return self.formula(self, hidden)
        return rms(hidden.float(), self.epsilon).type_as(hidden) * self.scale


class WrappedRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return nn.functional.rms_norm(x, self.weight.shape, self.weight, 1e-3)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        rows = x.transpose(1, -1)
        rows = nn.functional.layer_norm(rows, self.normalized_shape, self.weight + 1, self.bias)
        return rows.transpose(1, -1)


class Permutes(nn.LayerNorm):
    def __init__(self, variant=None):
        super().__init__(WIDTH, 1e-3)
        self.variant = variant

    def forward(self, x):
        eps = 0.1 if self.variant == "own eps" else self.eps
        bias = None if self.variant == "no bias" else self.bias
        rows = nn.functional.layer_norm(x.permute(0, 2, 3, 1), (WIDTH,), self.weight, bias, eps)
        if self.variant == "in training" and self.training:
            rows = 2 * rows
        return rows if self.variant == "one way" else rows.permute(0, 3, 1, 2)


class TanhOfRMSNorm(nn.RMSNorm):
    def forward(self, x, gain=2.0):
        return super().forward(x).tanh() * gain


class OnlyInitialises(nn.BatchNorm1d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 0.5)


@syncnorm.register
class BatchNormWithActivation(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return rms(x * x.sigmoid()) * self.gain


def gated_on_syncnorm(layer, x):
    return syncnorm.functional.rms_norm(x * x.sigmoid(), WIDTH, layer.gain, 1e-6)


syncnorm.register(Gated, gated_on_syncnorm, kind="rms")

LAYERS = {
    "hand-written": HandWrittenRMSNorm,
    "calls the function": lambda: ChannelsFirst(WIDTH),
    "wraps the function": WrappedRMSNorm,
    "calls super": lambda: TanhOfRMSNorm(WIDTH),
    "no forward": lambda: OnlyInitialises(WIDTH),
    "registered": lambda: BatchNormWithActivation(WIDTH),
    "registered forward": Gated,
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def our_operators_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.key for event in profile.key_averages() if event.key.startswith("syncnorm::")}


@each_layer
def test_the_function_and_the_class_are_kept(device, make):
    original = perturb_vectors(make()).to(device)
    converted = converted_copy(original)
    x = torch.randn(5, WIDTH, WIDTH, device=device)
    assert_same_function(converted, original, lambda layer: layer(x), atol=1e-4, rtol=1e-4)
    assert our_operators_in(lambda: converted(x))
    assert isinstance(converted, type(original))
    assert repr(converted).startswith(f"{type(original).__name__}[syncnorm](")

    reverted = syncnorm.revert(converted)
    assert (type(reverted), vars(reverted).keys()) == (type(original), vars(original).keys())
    assert not our_operators_in(lambda: reverted(x))


@each_layer
def test_copies_traces_and_compiled_graphs_agree(make):
    model = convert_quietly(nn.Sequential(perturb_vectors(make()))).eval()
    x = torch.randn(5, WIDTH, WIDTH)
    torch.compiler.reset()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(type(each[0]) is type(model[0]) for each in copies)
    graphs = [
        torch.fx.symbolic_trace(model),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (x,)).module(),
    ]
    for other in *copies, *graphs:
        assert_close(other(x), model(x))


@pytest.mark.parametrize("variant", [None, "one way", "own eps", "no bias", "in training"])
def test_only_a_forward_that_just_permutes_calls_torchs_function(device, variant):
    original = perturb_vectors(Permutes(variant)).to(device)
    with torch.inference_mode():
        converted = convert_quietly(copy.copy(original))
    assert ("calls torch's function" in syncnorm.report(converted)) == (
        variant in (None, "one way")
    )
    x = torch.randn(2, WIDTH, 3, 5, device=device)
    assert_same_function(converted, original, lambda layer: layer(x), atol=1e-4, rtol=1e-4)
    assert our_operators_in(lambda: converted(x))
    torch.compiler.reset()
    assert_close(torch.compile(converted, fullgraph=True, backend="aot_eager")(x), original(x))


def test_formulas_are_read_in_inference_mode_too():
    with torch.inference_mode():
        model = convert_quietly(nn.Sequential(HandWrittenRMSNorm(), WrappedRMSNorm()))
    assert set(statuses(model).values()) == {"converted"}


def mean_of_a_shared_layer_and_a_subclass(rank):
    shared, calls = nn.BatchNorm1d(3), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, shared, BatchNormWithActivation(3))
    x = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0)).to(rank.device)
    expected = copy.deepcopy(model.to(rank.device))(x.flatten(0, 1)).view_as(x)[rank.index]
    calls.clear()
    return syncnorm.convert(model)(x[rank.index]).detach().cpu(), expected.detach().cpu(), calls


def test_a_shared_layer_and_a_registered_subclass_synchronise(ranks):
    for output, expected, calls in ranks.run(mean_of_a_shared_layer_and_a_subclass):
        assert_close(output, expected)
        assert len(calls) == 2


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return rms(x.float())

    @staticmethod
    def backward(context, grad):
        return grad


def counts_calls(layer, x):
    layer.calls = 1
    return rms(x.float()) * layer.scale


NOT_QUITE_NORMS = {
    "clamp": lambda m, x: rms(x.float()).clamp(-100, 100) * m.scale,
    "neither": lambda m, x: x / (x.float().square().mean(-1, True).sqrt() + 1e-6) * m.scale,
    "detach": lambda m, x: x * x.float().square().mean(-1, True).detach().rsqrt() * m.scale,
    "backward of its own": lambda m, x: StraightThrough.apply(x) * m.scale,
    "calls mean": lambda m, x: x * x.float().square().mean(0, True).rsqrt() * m.scale,
    "on the mode": lambda m, x: rms(x.float()) * (m.scale + int(m.training)),
    "on the dtype": lambda m, x: rms(x.float(), torch.finfo(x.dtype).eps) * m.scale,
    "on autocast": lambda m, x: (rms(x.float()) * m.scale).to(
        x.dtype if torch.is_autocast_enabled("cuda") else torch.float32
    ),
    "computes in": lambda m, x: rms(x.double()) * m.scale,
    "rounds to half": lambda m, x: rms(x.float()) * (m.scale + 1),
    "overwrites": lambda m, x: x.mul_(x.float().square().mean(-1, True).rsqrt()) * m.scale,
    "meta tensors": lambda m, x: rms(x.float()) * m.scale * len(x.tolist()),
    "uses stride": lambda m, x: x if x.stride(0) == 5 else rms(x.float()) * m.scale,
    "uses shape": lambda m, x: rms(x.float(), 1e-3 / x.shape[0]) * m.scale,
    "uses requires_grad": lambda m, x: rms(x.float()) * m.scale * (1 + x.requires_grad),
    "its attributes": lambda m, x: m.seen.append(x) or rms(x.float()) * m.scale,
    "changes its attributes": counts_calls,
}


@pytest.mark.parametrize("reason", NOT_QUITE_NORMS)
def test_what_only_looks_like_a_norm_is_named_and_left(reason):
    model = nn.Sequential(HandWrittenRMSNorm(), HandWrittenRMSNorm(NOT_QUITE_NORMS[reason]))
    with pytest.warns(UserWarning, match=rf": 1 \(HandWrittenRMSNorm\)\. Why: .*{reason}"):
        syncnorm.convert(model)
    assert statuses(model) == {"0": "converted", "1": "skipped"}
    assert type(model[1]) is HandWrittenRMSNorm
    assert not model[1].seen


def test_odd_classes_are_named_and_left():
    class OwnStatistics(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()
            for name in "running_mean", "running_var":
                self.register_buffer(name, torch.ones(3))

    class NoOrder(type):
        def mro(cls):
            if cls.__base__ is not nn.LayerNorm:
                raise TypeError("sealed")
            return super().mro()

    class Sealed(nn.LayerNorm, metaclass=NoOrder):
        pass

    lazy = HandWrittenRMSNorm()
    lazy.scale = nn.UninitializedParameter()
    model = nn.Sequential(OwnStatistics(), Sealed(3), lazy, nn.LocalResponseNorm(3))
    with pytest.warns(UserWarning, match=r"0 \(Own.*can't be subclassed \(sealed\); it is lazy"):
        syncnorm.convert(model)
    assert statuses(model) == dict.fromkeys("0123", "skipped")


def test_a_hand_written_norm_in_every_pair_of_dtypes(device):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    for input_dtype, weight_dtype in itertools.product(dtypes, dtypes):
        original = HandWrittenRMSNorm().to(device, weight_dtype)
        x = torch.randn(5, WIDTH, device=device, dtype=input_dtype)
        output, expected = converted_copy(original)(hidden=x), original(x)
        rounding = max(torch.finfo(each).eps for each in (input_dtype, expected.dtype, dtypes[0]))
        assert_close(output, expected, atol=0, rtol=4 * rounding)


def test_eps_is_still_read_from_its_attribute():
    layers = [HandWrittenRMSNorm()]
    layers.append(converted_copy(layers[0]))
    for layer in layers:
        layer.epsilon = 5.0
    x = torch.randn(3, WIDTH)
    assert_close(*(layer(x) for layer in layers))


@pytest.mark.parametrize("make", [HandWrittenRMSNorm, WrappedRMSNorm, lambda: TanhOfRMSNorm(WIDTH)])
def test_memory_efficient_drops_the_input_and_checks_the_weight(make):
    layer = convert_quietly(make(), memory_efficient=True)
    x, saved = torch.randn(3, WIDTH, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    assert saved
    assert all(each.data_ptr() != x.data_ptr() for each in saved)
    with pytest.warns(UserWarning, match="weights are zero or tiny"):
        layer.load_state_dict({name: 0 * each for name, each in layer.state_dict().items()})


def test_a_registration_ends_at_a_subclass_with_another_forward():
    class Inherits(BatchNormWithActivation):
        pass

    class Overrides(BatchNormWithActivation):
        def forward(self, x):
            return super().forward(x.chunk(2)[0])

    with pytest.warns(UserWarning, match=r"1 \(Overrides\).*see syncnorm.register"):
        model = syncnorm.convert(nn.Sequential(Inherits(3), Overrides(3)))
    assert statuses(model) == {"0": "converted", "1": "skipped"}


@pytest.mark.parametrize(
    ("arguments", "kind", "error", "message"),
    [
        ((nn.LayerNorm(3),), None, TypeError, "expects a subclass of torch.nn.Module"),
        ((Gated, "forward"), "rms", TypeError, "forward must be a function"),
        (
            (Gated, gated_on_syncnorm),
            None,
            ValueError,
            "kind must be 'batch', 'layer', .* or 'instance'",
        ),
        ((TanhOfRMSNorm,), "batch", ValueError, "kind must be 'rms' for TanhOfRMSNorm"),
        ((ChannelsFirst,), None, ValueError, "register needs a forward"),
    ],
)
def test_a_bad_registration_is_explained(arguments, kind, error, message):
    with pytest.raises(error, match=message):
        syncnorm.register(*arguments, kind=kind)
