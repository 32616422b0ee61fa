"""A fused model runs the code that its classes have now, however they came by it."""

import copy
import functools
import gc
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.fusion.classes import runs_rewritten
from tests.convert.fusing import Block, Parts, assert_same, example, fused_calls, stack
from tests.support import jobs
from tests.support.twins import convert_quietly, converted_copy, statuses


def new_class():
    factor = 2.0

    class Base(Parts):
        def forward(self, x, shift=1.0, *, scale=3.0):
            return self.relu(self.bn(x)) * factor * scale + shift

    class Model(Base):
        def forward(self, x, **options):
            return super().forward(x, **options)

    def edited(self, x, shift=1.0, *, scale=3.0):
        return self.silu(self.bn(x)) / factor * scale - shift

    return Model, Base, edited


def with_other_defaults(self, x, shift=5.0, *, scale=7.0):
    return self.leaky(self.bn(x)) * scale + shift


# Each with what a model that is converted afterwards fuses.
EDITS = {
    "method": (lambda base, edited: setattr(base, "forward", edited), ["silu"]),
    "signature": (lambda base, _: setattr(base, "forward", with_other_defaults), ["leaky"]),
    "partial": (
        lambda base, edited: setattr(base, "forward", functools.partialmethod(edited, scale=9.0)),
        [],
    ),
    "code": (lambda base, edited: setattr(base.forward, "__code__", edited.__code__), ["silu"]),
    "defaults": (lambda base, _: setattr(base.forward, "__defaults__", (4.0,)), ["relu"]),
    "keyword defaults": (
        lambda base, _: setattr(base.forward, "__kwdefaults__", {"scale": 4.0}),
        ["relu"],
    ),
    "one keyword default": (lambda base, _: base.forward.__kwdefaults__.update(scale=4), ["relu"]),
    "closure": (lambda base, _: setattr(base.forward.__closure__[0], "cell_contents", 4), ["relu"]),
}


@pytest.mark.parametrize(("edit", "calls"), EDITS.values(), ids=EDITS)
def test_an_edit_reaches_old_and_new_models(edit, calls):
    cls, base, edited = new_class()
    original, x = cls(), example()
    old = converted_copy(original, fuse=True)
    assert fused_calls(old, x) == ["relu"]
    edit(base, edited)
    new = converted_copy(original, fuse=True)
    assert fused_calls(new, x) == calls
    assert isinstance(new, type(old))
    for model in old, new, copy.deepcopy(old):
        assert_same(model, copy.deepcopy(original))
    assert runs_rewritten(convert_quietly(old, fuse=True)) == bool(calls)


@pytest.mark.parametrize("name", ["method", "code", "defaults", "keyword defaults", "closure"])
def test_an_edit_reaches_a_compiled_model(name):
    cls, base, edited = new_class()
    original, x = cls().eval(), example()
    torch._dynamo.reset()
    compiled = torch.compile(converted_copy(original, fuse=True), fullgraph=True, backend="eager")
    assert_close(compiled(x), original(x))
    EDITS[name][0](base, edited)
    assert_close(compiled(x), original(x))


def test_a_patch_gets_its_arguments_as_they_were_given():
    cls, base, _ = new_class()
    model = convert_quietly(cls(), fuse=True)
    cls.forward = lambda self, *arguments, **options: super(cls, self).forward(
        *arguments, **options
    )
    base.forward = lambda self, *arguments, **options: (arguments, options)
    assert model(1, 2, 3, other=4) == ((1, 2, 3), {"other": 4})
    assert model(x=1, layer=2) == ((), {"x": 1, "layer": 2})


def test_a_method_that_was_kept_outlives_revert_and_a_patch(monkeypatch):
    model, x = convert_quietly(Block(), fuse=True), example()
    forward, expected = model.forward, model(x)
    syncnorm.revert(model)
    monkeypatch.setattr(Block, "forward", None)
    assert_close(forward(x), expected)


@pytest.mark.parametrize("place", ["instance", "class", "base"])
def test_a_module_whose_forward_is_replaced_does_not_run_the_rewritten_one(monkeypatch, place):
    cls, base, _ = new_class()
    assert not runs_rewritten(cls())
    model = convert_quietly(cls(), fuse=True)
    assert runs_rewritten(model)
    holder = {"instance": model, "class": cls, "base": base}[place]
    monkeypatch.setattr(holder, "forward", lambda *_: 1)
    assert (runs_rewritten(model), model(0)) == (False, 1)


SOURCE = """
from tests.convert.fusing import Parts
class Model(Parts):
    def forward(self, x):
        return self.relu(self.bn(x))
"""


def test_a_reloaded_file_is_read_again(tmp_path):
    path = tmp_path / "reloaded.py"

    def load(source):
        path.write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("m", path))
        exec(compile(source, path, "exec"), vars(module))
        return module.Model

    original = load(SOURCE)()
    old = converted_copy(original, fuse=True)
    reloaded = load(SOURCE.replace("relu", "leaky"))
    type(original).forward.__code__ = reloaded.forward.__code__
    assert not runs_rewritten(old)
    assert_same(old, original)
    assert fused_calls(converted_copy(original, fuse=True), example()) == ["leaky"]


def test_a_class_that_autoreload_replaces_is_followed(monkeypatch):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    (old, *_), (new, base, edited) = new_class(), new_class()
    original = old()
    fused = converted_copy(original, fuse=True)
    base.forward = edited
    for each in gc.get_referrers(old):  # as autoreload does
        if type(each) is old:
            each.__class__ = new
    event, callback = ipython.get_ipython().events.register.call_args.args
    assert event == "post_run_cell"
    callback(None)
    assert isinstance(fused, new)
    assert_same(fused, original)
    assert fused_calls(convert_quietly(fused, fuse=True), example()) == ["silu"]


def negated(function):
    return functools.wraps(function)(lambda *arguments, **options: -function(*arguments, **options))


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (nn.Sequential, "forward"),
        (nn.LeakyReLU, "forward"),
        (nn.Identity, "forward"),
        (F, "relu"),
    ],
)
def test_a_patch_of_torch_runs(monkeypatch, holder, name, is_earlier):
    original, patch = stack(), negated(getattr(holder, name))
    if is_earlier:
        monkeypatch.setattr(holder, name, patch)
    fused = converted_copy(original, fuse=True)
    monkeypatch.setattr(holder, name, patch)
    assert len(fused_calls(fused, example())) == 1
    assert_same(fused, original)


class Calls(Parts):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(self.bn(x) + x)
        y = y + self.layer(self.bn(x))
        y = y + F.relu6(self.bn(x))
        y = y + F.hardswish(self.bn(x))
        return y + F.gelu(self.bn(x), approximate="tanh")


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("layer", "holder", "name", "fused"),
    [
        (nn.ReLU(), torch, "relu", ["relu6", "hardswish", "gelu_tanh"]),
        (nn.ReLU(True), torch, "relu_", ["relu6", "hardswish", "gelu_tanh"]),
        (nn.ReLU6(), F, "hardtanh", ["relu6", "hardswish", "gelu_tanh"]),
        (nn.ReLU6(), nn.Hardtanh, "forward", ["relu6", "hardswish", "gelu_tanh"]),
        (nn.ReLU6(), F, "relu6", ["add", "relu6", "hardswish", "gelu_tanh"]),  # it never calls it
        (nn.Hardswish(), F, "hardswish", ["relu6", "gelu_tanh"]),
        (nn.Hardswish(), nn.Hardswish, "forward", ["relu6", "hardswish", "gelu_tanh"]),
        (nn.GELU(), F, "gelu", ["relu6", "hardswish"]),
        (nn.GELU("tanh"), nn.GELU, "forward", ["relu6", "hardswish", "gelu_tanh"]),
    ],
)
def test_a_patch_of_an_activation_runs(monkeypatch, layer, holder, name, fused, is_earlier):
    original, patch = Calls(layer), negated(getattr(holder, name))
    if is_earlier:
        monkeypatch.setattr(holder, name, patch)
    model = converted_copy(original, fuse=True)
    monkeypatch.setattr(holder, name, patch)
    assert fused_calls(model, example()) == fused
    assert_same(model, original)


@pytest.mark.parametrize("whose", ["torch's", "ours", "converted", "derived", "derived, converted"])
def test_a_patch_of_a_norms_class_runs(monkeypatch, whose):
    cls = type("Derived", (nn.BatchNorm1d,), {}) if "derived" in whose else nn.BatchNorm1d
    model, x = convert_quietly(nn.Sequential(cls(4), nn.ReLU()).double(), fuse=True), example()
    expected = F.relu(-model[0](x))
    assert fused_calls(model, x) == ["relu"]
    cls = type(model[0]) if "converted" in whose else cls
    cls = syncnorm.SyncBatchNorm if whose == "ours" else cls
    monkeypatch.setattr(cls, "forward", negated(cls.forward))
    assert_close(model(x), expected)


def test_new_code_in_an_activations_forward_runs(monkeypatch):
    original = Block()
    fused = converted_copy(original, fuse=True)
    monkeypatch.setattr(nn.ReLU.forward, "__code__", (lambda _, x: x.sin()).__code__)
    assert "fused" not in statuses(fused).values()
    assert_same(fused, original)


PATCHED_BEFORE_THE_IMPORT = """
import copy, functools, torch, torch.nn.functional as F
from torch import nn

def negated(function):
    return functools.wraps(function)(lambda *arguments, **options: -function(*arguments, **options))

nn.Sequential.forward = negated(nn.Sequential.forward)
nn.LeakyReLU.forward = negated(nn.LeakyReLU.forward)
nn.Identity.forward = negated(nn.Identity.forward)
F.silu, F.hardswish = F.elu, F.relu6
F.hardtanh, F.gelu = negated(F.hardtanh), negated(F.gelu)
import syncnorm

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.leaky, self.silu = nn.BatchNorm1d(4), nn.LeakyReLU(), nn.SiLU()
        self.nothing, self.stack = nn.Identity(), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
        self.relu6, self.hardswish, self.gelu = nn.ReLU6(), nn.Hardswish(), nn.GELU()

    def forward(self, x):
        x = self.relu6(self.bn(x)) * self.hardswish(self.bn(x)) * self.gelu(self.bn(x))
        x = F.gelu(self.bn(x)) * F.hardswish(self.bn(x))
        y = self.bn(x)
        y = self.nothing(y)
        y = F.relu(y)
        return y, self.leaky(self.bn(x)), self.silu(self.bn(x)), F.silu(self.bn(x)), self.stack(x)

original, x = Model(), torch.randn(6, 4)
fused = syncnorm.convert(copy.deepcopy(original), fuse=True)
assert type(fused) is not Model
torch.testing.assert_close(fused(x), original(x))
"""


def test_patches_of_torch_from_before_the_import_run(tmp_path):
    path = tmp_path / "patched.py"
    path.write_text(PATCHED_BEFORE_THE_IMPORT)
    status, output = jobs.run([sys.executable, path])
    assert status == 0, output
