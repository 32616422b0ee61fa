"""A converted layer follows patches, reloads and new settings as its original does."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Interpreter
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.plans import why_bypassed
from tests.compat import models
from tests.support.jobs import ROOT
from tests.support.twins import convert_quietly, converted_copy, perturb_vectors

SHAPE = (4, 4, 4, 4)
POWER = 2


def mean_square(x):
    return x.pow(POWER).mean(-1, keepdim=True)


class SettingsRMSNorm(nn.Module):
    eps, offset = 0.01, 0

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.register_parameter("bias", None)
        self.config, self.dims, self.scales = types.SimpleNamespace(negates=False), [-1], True

    @property
    def gain(self):
        return self.weight.float() + self.offset if self.offset else self.weight.float()

    def _norm(self, x):
        return x * (mean_square(x) + self.eps).rsqrt()

    def forward(self, x):
        y = self._norm(x.float())
        y = y * self.gain if self.scales else y
        y = y if self.bias is None else y + self.bias
        y = -y if self.config.negates or getattr(self, "negates", False) else y
        return (y if self.dims == [-1] else y.flip(self.dims)).to(x.dtype)


class BoundedRMSNorm(models.RoundingRMSNorm):
    def forward(self, x):
        return x.float() * (mean_square(x.float()) + min(self.epsilon, 1.0)).rsqrt() * self.weight


class Registered(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, x):
        return nn.functional.layer_norm(x, (self.width,))


def run_registered(layer, x):
    return syncnorm.functional.layer_norm(x, layer.width)


syncnorm.register(Registered, run_registered, kind="layer")


class RegisteredBatchNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        state = self.running_mean, self.running_var
        return F.batch_norm(x, *state, None, None, self.training, 0.1, 1e-5)


def run_registered_batch_norm(layer, x):
    state, options = (layer.running_mean, layer.running_var), {"exchange": layer.exchange}
    return syncnorm.functional.sync_batch_norm(x, *state, training=layer.training, **options)


syncnorm.register(RegisteredBatchNorm, run_registered_batch_norm, kind="batch")


def norm_act(width):
    from timm.layers import BatchNormAct2d

    return BatchNormAct2d(width)


def sync_norm_act(width):
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(norm_act(width))


def patch(monkeypatch, cls):
    old = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(old)(lambda self, x: old(self, x) + 1))


def reload(monkeypatch, cls):
    """As %autoreload does. The new code must have as many free variables as the old."""

    class New:
        def forward(self, x):
            return x.sin()

        def with_cell(self, x):
            return x.sin() if __class__ else None

    new = New.with_cell if cls.forward.__closure__ else New.forward
    monkeypatch.setattr(cls.forward, "__code__", new.__code__)


def uses_our_operators(layer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(SHAPE))
    return any(event.key.startswith("syncnorm::") for event in profile.key_averages())


def pair(make):
    original = perturb_vectors(make(4))
    converted = converted_copy(original)
    assert why_bypassed(converted) is None
    assert uses_our_operators(converted)
    converted.load_state_dict(original.state_dict())
    return converted, original


def assert_agree(layer, original):
    x = torch.randn(SHAPE)
    assert_close(layer(x), original(x))


# What makes the layer, and the class to change if it isn't the layer's own.
LAYERS = [
    (nn.LayerNorm, None),
    (nn.RMSNorm, None),
    (nn.BatchNorm2d, None),
    (nn.BatchNorm2d, nn.BatchNorm2d.__base__),
    (nn.SyncBatchNorm, None),
    (models.PlainLayerNorm, nn.LayerNorm),
    (models.DoubledLayerNorm, nn.LayerNorm),
    (models.PlainBatchNorm, nn.BatchNorm2d),
    (models.PlainSyncBatchNorm, nn.SyncBatchNorm),
    (sync_norm_act, nn.SyncBatchNorm),
    (sync_norm_act, None),
    (norm_act, None),
    (Registered, None),
]
OWN_FORWARDS = [
    (models.PlainBatchNorm, None),
    (models.DoubledLayerNorm, None),
    (models.OffsetRMSNorm, None),
]
REROUTED = [(models.ChannelsFirstLayerNorm, None), (models.SquashedLayerNorm, None)]
each_change = pytest.mark.parametrize("change", [patch, reload])


@each_change
@pytest.mark.parametrize(("make", "cls"), LAYERS + OWN_FORWARDS + REROUTED)
def test_a_forward_that_changes_after_convert(monkeypatch, change, make, cls):
    converted, original = pair(make)
    change(monkeypatch, cls or type(original))
    assert_agree(converted, original)
    assert_close(converted.state_dict(), original.state_dict())
    calls_ours = (make, cls, change) == (models.DoubledLayerNorm, None, patch)
    assert (why_bypassed(converted) is None) == (calls_ours or (make, cls) in REROUTED)
    for each in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_agree(each, original)
    monkeypatch.undo()
    assert why_bypassed(converted) is None
    assert uses_our_operators(converted)


@each_change
@pytest.mark.parametrize(("make", "cls"), [*LAYERS, (models.OffsetRMSNorm, None)])
def test_a_forward_that_changed_before_convert(monkeypatch, change, make, cls):
    _, original = pair(make)
    change(monkeypatch, cls or type(original))
    with pytest.warns(UserWarning, match="patched|its forward calls|its formula"):
        layer = syncnorm.convert(copy.deepcopy(original))
    assert type(layer) is type(original)


def test_a_layer_that_was_made_as_ours_ignores_a_patch_of_torch(monkeypatch):
    layer, x = syncnorm.LayerNorm(4), torch.randn(SHAPE)
    expected = layer(x)
    patch(monkeypatch, nn.LayerNorm)
    assert_close(layer(x), expected)


def test_a_patch_that_would_ignore_an_option_raises(monkeypatch):
    layer, _ = pair(nn.LayerNorm)
    patch(monkeypatch, nn.LayerNorm)
    layer.out_dtype = torch.float16
    assert layer(torch.randn(SHAPE)).dtype == torch.float16
    layer.zero_centered_weight = True
    with pytest.raises(RuntimeError, match=r"has been patched.*zero_centered_weight"):
        layer(torch.randn(SHAPE))


def test_a_forward_that_is_replaced_on_the_layer_or_its_new_class(monkeypatch):
    layer, _ = pair(models.OffsetRMSNorm)
    patch(monkeypatch, type(layer))
    assert why_bypassed(layer) == "its class's forward has been replaced since"
    layer.forward = torch.tanh
    assert why_bypassed(layer) == "its forward has been replaced since"


@pytest.mark.parametrize("make", [nn.BatchNorm2d, models.PlainBatchNorm])
def test_a_fused_call_follows_a_patch_of_the_norm(monkeypatch, make):
    original = nn.Sequential(make(4), nn.ReLU())
    fused = converted_copy(original, fuse=True)
    for cls in make, nn.BatchNorm2d:
        patch(monkeypatch, cls)
        assert_agree(fused, original)
        monkeypatch.undo()


def test_a_fused_call_follows_an_activation_that_is_set_later():
    fused = convert_quietly(nn.Sequential(nn.BatchNorm2d(4), nn.SiLU()), fuse=True)
    fused[0].activation = "relu"
    assert_agree(fused, nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.SiLU()))


def means_under_a_patch(rank):
    layers = [nn.BatchNorm2d(4), models.PlainBatchNorm(4), norm_act(4), RegisteredBatchNorm(4)]
    x = torch.full(SHAPE, float(rank.index), device=rank.device)
    for layer in layers:
        cls = type(layer)
        syncnorm.convert(layer.to(rank.device))
        with pytest.MonkeyPatch.context() as monkeypatch:
            patch(monkeypatch, cls)
            layer(x)
    return torch.stack([layer.running_mean.cpu() for layer in layers])


def test_a_patched_batch_norm_still_synchronises(ranks):
    for means in ranks.run(means_under_a_patch):
        assert_close(means, torch.full((4, 4), 0.15))


NORM_FUNCTIONS = ("batch_norm", "layer_norm", "rms_norm")


class WideningRMSNorm(models.FunctionalRMSNorm):
    def forward(self, x):
        return F.rms_norm(x.float(), self.weight.shape, None, 0.03) * self.weight


CALLERS = [*dict.fromkeys(make for make, _ in LAYERS + REROUTED)]
CALLERS += [models.FunctionalRMSNorm, WideningRMSNorm]


def patch_functions(monkeypatch):
    def with_offset(old):
        return functools.wraps(old)(lambda *arguments, **keywords: old(*arguments, **keywords) + 1)

    for name in NORM_FUNCTIONS:
        monkeypatch.setattr(F, name, with_offset(getattr(F, name)))


@pytest.mark.parametrize("make", CALLERS)
def test_a_function_that_is_patched_after_convert(monkeypatch, make):
    converted, original = pair(make)
    patch_functions(monkeypatch)
    for training in True, False:
        assert_agree(converted.train(training), original.train(training))
    assert_close(converted.state_dict(), original.state_dict())
    assert "_norm has " in why_bypassed(converted)
    for each in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_agree(each, original)
    monkeypatch.undo()
    assert why_bypassed(converted) is None
    assert uses_our_operators(converted)


@pytest.mark.parametrize("make", CALLERS)
def test_a_function_that_was_patched_before_convert(monkeypatch, make):
    original = perturb_vectors(make(4))
    patch_functions(monkeypatch)
    if hasattr(original, "running_mean"):
        layer = converted_copy(original)
        assert isinstance(layer, syncnorm.SyncBatchNorm)
    else:
        with pytest.warns(UserWarning, match="_norm has been patched|its formula"):
            layer = syncnorm.convert(copy.deepcopy(original))
        assert type(layer) is type(original)
    assert_agree(layer, original)


@pytest.mark.parametrize("make", [nn.BatchNorm2d, nn.LayerNorm, norm_act, WideningRMSNorm])
def test_a_compiled_layer_follows_a_patched_function(monkeypatch, make):
    converted, original = pair(make)
    torch.compiler.reset()
    # The eager backend's code would name the function, and so run the patch a second time.
    compiled = torch.compile(converted, fullgraph=True, backend=lambda g, _: Interpreter(g).run)
    assert_agree(compiled, original)
    patch_functions(monkeypatch)
    assert_agree(compiled, original)


def test_a_function_that_was_patched_before_the_import(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = """
import torch, torch.distributed as dist, torch.nn.functional as F
old = F.batch_norm
F.batch_norm = lambda *arguments, **keywords: old(*arguments, **keywords) + 1
import syncnorm
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layer, x = syncnorm.convert(torch.nn.BatchNorm1d(2), exchange="collective"), torch.randn(4, 2)
for each in layer, torch.compile(layer, backend="eager"):
    torch.testing.assert_close(each(x), old(x, None, None, training=True) + 1)
F.batch_norm = old
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    layer.eval()(x)
assert "syncnorm::sync_batch_norm" in {event.key for event in profile.key_averages()}
assert "converted" in syncnorm.report(layer)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_patched_function_keeps_an_exchange_out_of_a_compiled_graph(monkeypatch, alone):
    original = nn.Sequential(nn.BatchNorm2d(4), norm_act(4), nn.Tanh())
    converted = converted_copy(original, exchange="collective")
    patch_functions(monkeypatch)
    torch.compiler.reset()
    assert_agree(torch.compile(converted, backend="eager"), original)
    assert_close(converted.state_dict(), original.state_dict())
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"F\.batch_norm has been patched"):
        torch.compile(converted, fullgraph=True, backend="eager")(torch.randn(SHAPE))


def test_a_patched_forward_keeps_its_exchange_in_a_compiled_graph(monkeypatch, alone):
    original, graphs = nn.Sequential(nn.BatchNorm2d(4)), []
    converted = converted_copy(original, exchange="collective")
    patch(monkeypatch, nn.BatchNorm2d)
    torch.compiler.reset()
    compiled = torch.compile(converted, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_agree(compiled, original)
    assert "syncnorm.sync_batch_norm" in graphs[0].code


def test_fused_calls_and_options_under_a_patched_function(monkeypatch):
    original = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    fused, x = converted_copy(original, fuse=True), torch.randn(SHAPE)
    rows = [pair(make)[0] for make in (nn.LayerNorm, models.SquashedLayerNorm)]
    patch_functions(monkeypatch)
    assert_agree(fused, original)
    assert_close(fused[0](x, x), original[0](x) + x)
    for layer in rows:
        layer.out_dtype = torch.float16
        assert layer(x).dtype == torch.float16


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (nn.LayerNorm, "zero_centered_weight"),
        (nn.RMSNorm, "round_before_weight"),
        (models.PlainLayerNorm, "zero_centered_weight"),
        (models.ChannelsFirstLayerNorm, "zero_centered_weight"),
    ],
)
def test_options_apply_where_a_patch_calls_torchs_function(monkeypatch, make, option):
    layer, x = pair(make)[0].bfloat16(), torch.randn(SHAPE, dtype=torch.bfloat16)
    setattr(layer, option, True)
    expected = layer(x) + 1
    patch_functions(monkeypatch)
    torch.compiler.reset()
    for each in layer, torch.compile(layer, backend="eager"):
        assert_close(each(x), expected, rtol=0, atol=0)
    for name in NORM_FUNCTIONS:
        monkeypatch.setattr(F, name, lambda x, *_: x)
    with pytest.raises(RuntimeError, match=f"_norm has been patched.*{option}"):
        layer(x)


@pytest.mark.parametrize("make", [nn.SyncBatchNorm, models.PlainSyncBatchNorm, sync_norm_act])
def test_a_lone_rank_takes_the_cpu_under_a_patched_function(make, alone):
    layer, x = pair(make)[0], torch.randn(SHAPE)
    expected = layer(x)
    with mock.patch.object(F, "batch_norm", wraps=F.batch_norm):
        assert_close(layer(x), expected)


def steps_with_one_rank_patched(rank):
    torch.manual_seed(0)
    layers = nn.BatchNorm2d(4), nn.ReLU(), norm_act(4), nn.SyncBatchNorm(4), nn.Conv2d(4, 4, 1)
    original = perturb_vectors(nn.Sequential(*layers)).to(rank.device)
    x = (torch.randn(SHAPE) + rank.index).to(rank.device).requires_grad_()

    def step():
        model = converted_copy(original, fuse=True)
        output = model(x)
        return output, torch.autograd.grad(output.square().sum(), x), model.state_dict()

    expected = step()
    function = mock.Mock(wraps=F.batch_norm) if rank.index == 0 else F.batch_norm
    with mock.patch.object(F, "batch_norm", function):
        assert_close(step(), expected, rtol=1e-3, atol=1e-3)


def test_one_rank_alone_may_patch_the_function(ranks):
    """As a flop counter does."""
    ranks.run(steps_with_one_rank_patched)


def test_a_tracer_that_wraps_the_functions_leaves_no_trace():
    makers = nn.BatchNorm2d, norm_act, nn.LayerNorm, models.ChannelsFirstLayerNorm
    converted, original = (nn.Sequential(*each) for each in zip(*map(pair, makers), strict=True))
    graph = torch.fx.Tracer(autowrap_modules=(F,)).trace(converted)
    # A GraphModule would register the wrapped names with torch.fx, and so break every later trace.
    assert_agree(Interpreter(converted, graph=graph).run, original)
    assert [why_bypassed(each) for each in converted] == [None] * 4


def through_the_builtin(x, mean, var, weight, bias, training, momentum, eps):
    return torch.batch_norm(x, weight, bias, mean, var, training, momentum, eps, False)


def means_under_a_patched_function(rank):
    makers = [nn.BatchNorm2d, models.PlainBatchNorm, norm_act, RegisteredBatchNorm]
    makers += [nn.SyncBatchNorm, models.PlainSyncBatchNorm, sync_norm_act]  # these don't call it
    layers = [syncnorm.convert(make(4).to(rank.device)) for make in makers]
    x = torch.full(SHAPE, float(rank.index), device=rank.device)
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_functions(monkeypatch)
        for layer in layers:
            layer(x)
        monkeypatch.setattr(F, "batch_norm", through_the_builtin)
        for layer in layers:
            layer(x)
        monkeypatch.setattr(F, "batch_norm", lambda x, *_: x)
        for layer in layers[:4]:
            with pytest.raises(RuntimeError, match=r"F\.batch_norm has been patched"):
                layer(x)
            layer.exchange = "local"
            assert_close(layer(x), x)
    return torch.stack([layer.running_mean.cpu() for layer in layers])


def test_under_a_patched_function_a_batch_norm_synchronises_or_raises(ranks):
    for means in ranks.run(means_under_a_patched_function):
        assert_close(means, torch.full((7, 4), 0.9 * 0.15 + 0.15))


def halved(self, x):
    return x / 2


SETTINGS = {
    "a class attribute, on the layer": lambda patch, m: setattr(m, "offset", 1),
    "a class attribute": lambda patch, m: patch.setattr(SettingsRMSNorm, "offset", 1),
    "an attribute": lambda patch, m: setattr(m, "scales", False),
    "an attribute that was absent": lambda patch, m: setattr(m, "negates", True),
    "a parameter that was None": lambda patch, m: setattr(m, "bias", nn.Parameter(torch.ones(4))),
    "a config": lambda patch, m: setattr(m.config, "negates", True),
    "a list": lambda patch, m: m.dims.append(0),
    "a tensor for eps": lambda patch, m: setattr(m, "eps", torch.arange(4.0)),
    "a method": lambda patch, m: patch.setattr(SettingsRMSNorm, "_norm", halved),
    "a method, on the layer": lambda patch, m: setattr(m, "_norm", torch.sin),
    "a method's code": lambda patch, m: patch.setattr(
        SettingsRMSNorm._norm, "__code__", halved.__code__
    ),
    "a property": lambda patch, m: patch.setattr(SettingsRMSNorm, "gain", 3.0),
    "a function": lambda patch, m: patch.setitem(globals(), "mean_square", torch.abs),
    "a global": lambda patch, m: patch.setitem(globals(), "POWER", 4),
}


@pytest.mark.parametrize("what", SETTINGS)
def test_what_a_formula_depends_on(monkeypatch, what):
    converted, original = pair(SettingsRMSNorm)
    torch.compiler.reset()
    compiled = torch.compile(converted, fullgraph=True, backend="eager")
    assert_agree(compiled, original)
    for layer in converted, original:
        SETTINGS[what](monkeypatch, layer)
    if what in ("a method", "a property"):  # torch.compile doesn't guard those of a class
        torch.compiler.reset()
    for layer in converted, compiled, copy.deepcopy(converted):
        assert_agree(layer, original)


def test_eps_as_a_class_attribute_keeps_the_kernels(monkeypatch):
    layers = pair(SettingsRMSNorm)
    monkeypatch.setattr(SettingsRMSNorm, "eps", 3.0)
    assert_agree(*layers)
    for layer in layers:
        layer.eps = 10
    assert_agree(*layers)
    for layer in layers[0], copy.deepcopy(layers[0]), pickle.loads(pickle.dumps(layers[0])):
        assert_agree(layer, layers[1])
        assert uses_our_operators(layer)


def test_an_eps_that_the_forward_bounds():
    layers = pair(lambda width: BoundedRMSNorm(width, 0.01))
    for layer in layers:
        layer.epsilon = 10.0
    assert_agree(*layers)
    assert why_bypassed(layers[0]) == "epsilon has changed since, so its own forward runs"


def test_a_loaded_layer_follows_its_class_as_it_is_now(monkeypatch):
    converted, original = pair(SettingsRMSNorm)
    saved = pickle.dumps(converted)
    monkeypatch.setattr(SettingsRMSNorm, "offset", 1)
    for layer in pickle.loads(saved), converted_copy(original):
        assert_agree(layer, original)
        assert uses_our_operators(layer)


def test_equal_layers_share_a_compiled_graph():
    graphs = []
    torch.compiler.reset()
    model = convert_quietly(nn.Sequential(*(models.OffsetRMSNorm(4) for _ in range(3))))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in *model, converted_copy(models.OffsetRMSNorm(4)):
        torch.compile(layer, fullgraph=True, backend=backend)(torch.randn(SHAPE))
    assert len(graphs) == 1


def notebook_classes(factor):
    class ScaledRMSNorm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            y = x.float() * (mean_square(x.float()) + 0.01).rsqrt() * self.weight
            return y if factor == 1 else factor * y

    class ScaledBatchNorm(nn.BatchNorm2d):
        if factor != 1:

            def forward(self, x):
                return factor * super().forward(x)

    class Plain(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.width = width

        def forward(self, x):
            return factor * nn.functional.layer_norm(x, (self.width,))

    if factor == 1:
        syncnorm.register(Plain, run_registered, kind="layer")
    return ScaledRMSNorm, ScaledBatchNorm, Plain


@pytest.mark.parametrize("index", range(3))
def test_a_class_that_ipython_replaces(monkeypatch, index):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    old, new = (notebook_classes(factor)[index] for factor in (1, 2))
    converted, original = pair(old)
    for each in gc.get_referrers(old):  # as autoreload does
        if type(each) is old:
            each.__class__ = new
    _, after_a_cell = ipython.get_ipython().events.register.call_args.args
    after_a_cell(None)
    assert type(original) is new
    assert isinstance(converted, new)
    assert_agree(converted, original)
    assert type(syncnorm.revert(converted)) is new


class OptionsRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        config = types.SimpleNamespace(negates=False)
        self.options = {"eps": 0.01, "init": nn.init.ones_, "nested": ([-1], config)}
        self.signs = (1, config)

    def forward(self, x):
        dims, config = self.options["nested"]
        y = x.float() * (x.float().pow(2).mean(dims, keepdim=True) + self.options["eps"]).rsqrt()
        y = y.to(x.dtype) * self.weight
        return -y if config.negates or "negates" in self.options or self.signs[0] < 0 else y


OPTIONS = {
    "a value": lambda options: options.update(eps=10.0),
    "a new key": lambda options: options.update(negates=True),
    "a list inside": lambda options: options["nested"][0].append(0),
    "an object inside": lambda options: setattr(options["nested"][1], "negates", True),
}


@pytest.mark.parametrize("change", OPTIONS.values(), ids=OPTIONS)
def test_a_change_in_a_container_that_holds_objects(change):
    converted, original = pair(OptionsRMSNorm)
    torch._dynamo.reset()
    compiled = torch.compile(converted, fullgraph=True, backend="eager")
    assert_agree(compiled, original)
    for layer in converted, original:
        change(layer.options)
    assert_agree(converted, original)
    assert_agree(compiled, original)
    assert "has changed since" in why_bypassed(converted)
