"""Other libraries' and users' own classes fuse for as long as they are one of our activations."""

import copy
import functools
import gc
import math
import pickle
import random
import sys
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.known_activations import is_known, twin_of
from syncnorm._convert.recognise import activation_trial
from syncnorm._convert.recognise.activation_formula import OPERATORS, WIDENED_BY_AUTOCAST
from tests.convert.fusing import assert_same, example, fused_calls, reason
from tests.support import jobs
from tests.support.twins import convert_quietly, converted_copy, statuses

BETA = 1.0
COUNT = 0
LOG = []


class Pair(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.bn, self.act = nn.BatchNorm1d(4, dtype=torch.float64), activation
        nn.init.constant_(self.bn.weight, 5)  # so that values pass every kink

    def forward(self, x):
        return self.act(self.bn(x))


class Residual(Pair):
    def forward(self, x):
        return self.act(self.bn(x) + x)


def layer_of(forward, base=nn.Module, **attributes):
    layer = type("Own", (base,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def own(forward, **attributes):
    return lambda: layer_of(forward, **attributes)


def from_library(module, name, *arguments):
    return lambda: getattr(pytest.importorskip(module), name)(*arguments)


hugging_face = functools.partial(from_library, "transformers.activations")
timm = functools.partial(from_library, "timm.layers.activations")
mmcv = functools.partial(from_library, "mmcv.cnn.bricks")


def gate(x, beta=1.0, *, shift=0.0):
    return torch.sigmoid(beta * x + shift if shift else beta * x)


class Swish(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.options = types.SimpleNamespace(beta=1.0)
        self.inner, self.function = nn.Identity(), functools.partial(gate, shift=0.0)

    def forward(self, x):
        return self.scaled(x) * self.function(self.inner(x * self.options.beta * BETA))

    def scaled(self, x):
        return x * self.scale


class PlainReLU(nn.ReLU):
    pass


class CallsSuper(nn.LeakyReLU):
    def forward(self, x):
        return super().forward(x)


def in_steps(self, x):
    inner = F.relu6(x + 3)
    inner /= 6
    x *= inner
    return x


FUSING = {
    "SiLUActivation": (hugging_face("SiLUActivation"), "silu"),
    "GELUActivation": (hugging_face("GELUActivation"), "gelu"),
    "GELUActivation in Python": (hugging_face("GELUActivation", True), "gelu"),
    "GELUTanh": (hugging_face("GELUTanh"), "gelu_tanh"),
    "NewGELUActivation": (hugging_face("NewGELUActivation"), "gelu_tanh"),
    "FastGELUActivation": (hugging_face("FastGELUActivation"), "gelu_tanh"),
    "AccurateGELUActivation": (hugging_face("AccurateGELUActivation"), "gelu_tanh"),
    "timm's Swish": (timm("Swish"), "silu"),
    "timm's Swish in place": (timm("Swish", True), "silu"),
    "timm's HardSwish": (timm("HardSwish"), "hardswish"),
    "timm's HardSwish in place": (timm("HardSwish", True), "hardswish"),
    "timm's GELU": (timm("GELU"), "gelu"),
    "timm's GELUTanh": (timm("GELUTanh"), "gelu_tanh"),
    "mmcv's Swish": (mmcv("Swish"), "silu"),
    "mmcv's HSwish": (mmcv("HSwish", True), "hardswish"),
    "no forward": (PlainReLU, "relu"),
    "super": (lambda: CallsSuper(0.3), "leaky"),
    "Hardtanh": (lambda: nn.Hardtanh(0, 6), "relu6"),
    "helpers": (Swish, "silu"),
    "product": (own(lambda _, x: x * torch.sigmoid(x)), "silu"),
    "hardsigmoid": (own(lambda _, x: F.hardsigmoid(x) * x), "hardswish"),
    "in steps": (own(in_steps), "hardswish"),
    "static": (own(staticmethod(lambda x: x * F.hardtanh(x + 3, 0.0, 6.0) / 6.0)), "hardswish"),
    "method": (own(lambda _, x: x.relu_()), "relu"),
}


@pytest.mark.parametrize(("make", "name"), FUSING.values(), ids=FUSING)
def test_a_class_fuses(device, make, name):
    original = Pair(make()).to(device)
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example(device)) == [name]
    why = reason(fused, "bn").removesuffix(" only outside CUDA's autocast")
    assert why == f"with {type(original.act).__name__}"
    assert_same(fused, original, device)
    in_sequence = convert_quietly(nn.Sequential(nn.BatchNorm1d(4), make()).double(), fuse=True)
    assert fused_calls(in_sequence, example()) == [name]


def without_gradient(self, x):
    with torch.no_grad():
        factor = torch.sigmoid(x)
    return x * factor


def catching(self, x):
    try:
        return F.silu(x) * len(x)
    except Exception:
        return F.silu(x)


def overwritten_first(self, x):
    return x.sigmoid_() * x


class OwnCall(nn.ReLU):
    def __call__(self, x):
        return -super().__call__(x)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: F.relu(x))
    backward = staticmethod(lambda context, grad: grad)


APART = {
    "QuickGELU": hugging_face("QuickGELUActivation"),
    "clipped": hugging_face("ClippedGELUActivation", -10, 10),
    "squared": hugging_face("ReLUSquaredActivation"),
    "hard sigmoid": timm("HardSigmoid"),
    "bounds": lambda: nn.Hardtanh(0, 5),
    "constant": own(lambda _, x: x * 0.5 * (1 + torch.erf(x / 1.41421))),
    "clamp": own(lambda _, x: x.clamp(0, 6)),
    "rounding": own(lambda _, x: F.silu(x + 2.0**52 + -(2.0**52))),
    "alpha": own(lambda _, x: x * F.relu6(torch.add(x, 3, alpha=2)) / 6),
    "floor": own(lambda _, x: x * torch.div(F.relu6(x + 3), 6, rounding_mode="floor")),
    "overwritten": own(overwritten_first),
    "detached": own(lambda _, x: x * torch.sigmoid(x).detach()),
    "no_grad": own(without_gradient),
    "own backward": own(lambda _, x: Straight.apply(x)),
    "mode": own(lambda self, x: F.silu(x) if self.training else F.relu(x)),
    "grad mode": own(lambda _, x: F.silu(x) if torch.is_grad_enabled() else x),
    "compiler": own(lambda _, x: x if torch.compiler.is_dynamo_compiling() else F.silu(x)),
    "shape": own(lambda _, x: F.silu(x) if x.shape[0] < 100 else x),
    "dtype": own(lambda _, x: x if x.dtype == torch.float16 else F.silu(x)),
    "device": own(lambda _, x: x if x.is_cuda else F.silu(x)),
    "graph": own(lambda _, x: F.silu(x) if x.grad_fn is not None else x),
    "values": own(lambda _, x: F.silu(x) if x.sum() < 1e9 else x),
    "identity": own(lambda self, x: x if self.f is F.silu else self.f(x), f=F.silu),
    "truth": own(lambda self, x: F.silu(x) if self.items else x, items=[]),
    "exception": own(catching),
    "parameter": lambda: layer_of(lambda _, x: F.silu(x), unused=nn.Parameter(torch.ones(1))),
    "tensor": own(lambda self, x: x * torch.sigmoid(x * self.beta), beta=torch.ones(1)),
    "own call": OwnCall,
    # The model may overwrite this output, and a fused ReLU after an add would keep it.
    "copied ReLU": own(lambda _, x: F.relu(x) * 1),
}


@pytest.mark.parametrize("make", APART.values(), ids=APART)
def test_a_class_that_may_differ_stays_apart(make):
    fused = convert_quietly(Pair(make()), fuse=True)
    assert not is_known(fused.act)
    assert fused_calls(fused, example()) == []
    assert reason(fused, "bn").startswith("not fused: ")


def count_globally(self):
    global COUNT
    COUNT += 1


def count_in_dict(self):
    self.counts["calls"] += 1


def count_in_holder(self):
    self.holder.calls += 1


def count_in_class(self):
    self.__class__.calls = 1


def keep(self):
    self.last = 1


def import_late(self):
    import this  # noqa: F401, which prints


EFFECTS = [count_globally, count_in_dict, count_in_holder, count_in_class, keep, import_late]
EFFECTS += [
    lambda _: LOG.append(1),
    lambda _: print("called"),
    lambda _: warnings.warn("called", stacklevel=1),
    lambda _: random.random(),
    lambda _: torch.rand(1),
    lambda _: torch.manual_seed(5),
    lambda self: self.total.add_(1),
    lambda self: self.eval(),
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_prevents_fusion_and_does_not_happen(effect, capsys):
    def forward(self, x):
        effect(self)
        return F.silu(x)

    holder, total = types.SimpleNamespace(calls=0), torch.zeros(1)
    layer = layer_of(forward, counts={"calls": 0}, holder=holder, total=total)
    model = Pair(layer)

    def state():
        generators = random.getstate(), torch.get_rng_state().tolist()
        return repr((COUNT, LOG, vars(layer), list(vars(type(layer))), generators))

    before = state()
    assert statuses(convert_quietly(model, fuse=True)) == {"bn": "converted"}
    assert (state(), capsys.readouterr().out) == (before, "")


def test_a_layer_that_counts_its_calls_is_read_once():
    def forward(self, x):
        self.calls += 1
        return F.silu(x)

    layer = layer_of(forward, calls=0)
    real = activation_trial.ActivationTrial
    with mock.patch.object(activation_trial, "ActivationTrial", wraps=real) as trial:
        for _ in range(3):
            assert twin_of(layer) is None
            layer(example())
    assert trial.call_count == 1


def doubled(function):
    return functools.wraps(function)(
        lambda *arguments, **options: 2 * function(*arguments, **options)
    )


def wrap(patch, holder, name):
    patch.setattr(holder, name, doubled(getattr(holder, name)))


THIS_FILE = sys.modules[__name__]
CHANGES = {
    "forward": lambda patch, _: wrap(patch, Swish, "forward"),
    "call": lambda patch, _: wrap(patch, Swish, "__call__"),
    "method": lambda patch, _: wrap(patch, Swish, "scaled"),
    "own method": lambda _, layer: setattr(layer, "scaled", torch.sin),
    "code": lambda patch, _: patch.setattr(Swish.scaled, "__code__", (lambda _, x: -x).__code__),
    "class attribute": lambda patch, _: patch.setattr(Swish, "scale", 2.0),
    "attribute": lambda _, layer: setattr(layer, "scale", 2.0),
    "holder": lambda _, layer: setattr(layer.options, "beta", 2.0),
    "global": lambda patch, _: patch.setattr(THIS_FILE, "BETA", 2.0),
    "default": lambda patch, _: patch.setattr(gate, "__defaults__", (2.0,)),
    "partial": lambda _, layer: layer.function.keywords.update(shift=1.0),
    "inner layer": lambda _, layer: setattr(layer, "inner", nn.Tanh()),
    "inner hook": lambda _, layer: layer.inner.register_forward_hook(lambda *given: -given[2]),
    "inner forward": lambda _, layer: setattr(layer.inner, "forward", torch.sin),
    "hook": lambda _, layer: layer.register_forward_hook(lambda *given: -given[2]),
    "torch's function": lambda patch, _: patch.setattr(torch, "sigmoid", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_ends_the_fusion(monkeypatch, change):
    original, x = Pair(Swish()), example()
    fused, untouched = (converted_copy(original, fuse=True) for _ in range(2))
    assert_same(fused, original)
    before = original(x)
    assert_close(fused(x), before)
    for model in fused, original:
        change(monkeypatch, model.act)
    assert not any(torch.allclose(model(x), before) for model in (fused, original))
    assert fused_calls(fused, x) == []
    assert statuses(fused) == {"bn": "converted"}
    assert_same(fused, original)
    monkeypatch.undo()
    assert fused_calls(untouched, x) == ["silu"]


@pytest.mark.parametrize(
    "name", ["method", "code", "holder", "global", "default", "partial", "torch's function"]
)
def test_a_change_reaches_a_compiled_model(monkeypatch, name):
    original, x, graphs = Pair(Swish()).eval(), example(), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    fused = converted_copy(original, fuse=True)
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    assert_close(compiled(x), original(x))
    for model in fused, original:
        CHANGES[name](monkeypatch, model.act)
    assert_close(compiled(x), original(x))
    assert ["aten.silu" in each for each in graphs] == [True, False]


def test_equal_blocks_share_a_compiled_graph():
    graphs, x = [], example()
    torch.compiler.reset()
    compile = torch.compile(fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    for _ in range(3):
        compile(convert_quietly(Pair(Swish()).eval(), fuse=True))(x)
        assert is_known(layer_of(lambda _, x: F.gelu(x)))  # nor does another class disturb it
    assert ["aten.silu" in each for each in graphs] == [True]


@pytest.mark.parametrize(
    ("make", "holder", "name"),
    [
        (hugging_face("SiLUActivation"), F, "silu"),
        (hugging_face("NewGELUActivation"), math, "sqrt"),
        (timm("Swish"), torch.Tensor, "sigmoid"),
        (timm("HardSwish"), F, "relu6"),
        (mmcv("HSwish"), F, "hardtanh"),
        (mmcv("HSwish"), torch.Tensor, "__truediv__"),
        (PlainReLU, torch, "relu"),
        (CallsSuper, nn.LeakyReLU, "forward"),
    ],
)
def test_a_patch_of_what_a_class_calls_is_noticed(monkeypatch, make, holder, name):
    layer = make()
    assert twin_of(layer)
    wrap(monkeypatch, holder, name)
    assert twin_of(layer) is None
    monkeypatch.undo()
    assert twin_of(layer)


def test_a_formula_ignores_a_patch_of_the_function_that_it_equals(monkeypatch):
    original = nn.Sequential(Pair(Swish()), Residual(Swish()))
    fused = converted_copy(original, fuse=True)
    wrap(monkeypatch, F, "silu")
    assert fused_calls(fused, example()) == ["silu", "add"]
    assert_same(fused, original)


@pytest.mark.parametrize(
    ("make", "name", "value", "calls"),
    [
        (nn.ReLU6, "max_val", 4.0, []),
        (nn.ReLU6, "min_val", -1.0, []),
        (nn.GELU, "approximate", "tanh", ["gelu_tanh"]),
        (CallsSuper, "negative_slope", 0.5, ["leaky"]),
    ],
)
def test_a_changed_option_is_followed(make, name, value, calls):
    original = Pair(make())
    fused = converted_copy(original, fuse=True)
    assert_same(fused, original)
    for model in fused, original:
        setattr(model.act, name, value)
    assert fused_calls(fused, example()) == calls
    assert_same(fused, original)


def test_gelus_function_fuses_with_each_approximation():
    class Both(Pair):
        def forward(self, x):
            x = F.gelu(self.bn(x), approximate="tanh")
            return F.gelu(self.bn(x), approximate="none")

    class Wrong(Pair):
        def forward(self, x):
            return F.gelu(self.bn(x), approximate="sigmoid")

    original = Both(None)
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == ["gelu_tanh", "gelu"]
    assert_same(fused, original)
    with pytest.raises(RuntimeError, match="approximate argument must be"):
        convert_quietly(Wrong(None), fuse=True)(example())


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (PlainReLU, "add relu"),
        (own(lambda _, x: F.leaky_relu_(x, 0.2)), "add leaky"),
        (own(lambda _, x: F.leaky_relu(x, 0.2), inplace=True), "add"),
        (timm("Swish", True), "add"),
        (lambda: nn.ReLU6(True), "add"),
        (lambda: nn.Hardswish(True), "add"),
    ],
)
def test_after_an_add_the_output_is_kept_only_where_it_was(make, call):
    original = Residual(make())
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == [call]
    if call == "add":
        for model in fused, original:
            model.register_forward_hook(lambda _, __, output: output.mul_(2))
    assert_same(fused, original)


def test_a_power_is_not_fused_where_autocast_would_widen_the_output():
    widened = {
        name
        for name in OPERATORS
        for overload in getattr(torch.ops.aten, name).overloads()
        for key in ("AutocastCUDA", "AutocastCPU")
        if torch._C._dispatch_has_kernel(
            full := f"aten::{name}.{overload}".removesuffix(".default")
        )
        and torch._C._dispatch_has_kernel_for_dispatch_key(full, key)
    }
    assert widened == WIDENED_BY_AUTOCAST
    with_power, without = hugging_face("NewGELUActivation")(), hugging_face("FastGELUActivation")()
    torch.set_autocast_enabled("cuda", True)  # which needs no GPU
    try:
        assert (twin_of(with_power), type(twin_of(without))) == (None, nn.GELU)
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["NewGELUActivation", "FastGELUActivation", "SiLUActivation"])
def test_the_outputs_dtype_under_autocast(name):
    original, x = Pair(hugging_face(name)()).float().cuda(), example("cuda").bfloat16()
    fused = converted_copy(original, fuse=True)
    with torch.autocast("cuda", torch.bfloat16):
        assert fused(x).dtype == original(x).dtype


def test_the_layer_stays_untouched_and_can_be_freed():
    layer = Swish()
    closed = layer_of(lambda self, x: self.function(x))
    closed.function = lambda x, layer=closed: F.silu(x)
    before = pickle.dumps(layer)
    model = convert_quietly(nn.Sequential(Pair(layer), Pair(closed)), fuse=True)
    model(example())
    assert pickle.dumps(layer) == before
    assert type(syncnorm.revert(copy.deepcopy(model))[0]) is Pair
    references = weakref.ref(layer), weakref.ref(closed)
    del model, layer, closed
    gc.collect()
    assert [each() for each in references] == [None, None]


LOAD = """
import pickle, sys, torch
from tests.convert.fusing import fused_calls
model, x, expected = pickle.loads(open(sys.argv[1], "rb").read())
graphs = []
compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
torch.testing.assert_close(compiled(x), expected)
assert "aten.silu" in graphs[0] and "aten.relu" in graphs[0], graphs
assert fused_calls(model, x) == ["silu", "relu"]
"""


def test_another_process_compiles_a_pickle_before_it_has_run(tmp_path):
    original, x = nn.Sequential(Pair(Swish()), Pair(PlainReLU())).eval(), example()
    path = tmp_path / "model.pickle"
    path.write_bytes(pickle.dumps((converted_copy(original, fuse=True), x, original(x).detach())))
    status, output = jobs.run([sys.executable, "-c", LOAD, path])
    assert status == 0, output
