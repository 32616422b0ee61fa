"""The class of a fused module stands for the class that it had."""

import abc
import copy
import inspect
import pickle
import sys
import weakref
from math import sqrt
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    apply_activation_checkpointing,
)
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.fusion.classes import runs_rewritten
from tests.convert.fusing import Block, Parts, assert_same, example, fused_calls
from tests.support import jobs
from tests.support.twins import convert_quietly, converted_copy, output_and_gradients


class Derived(Block):
    pass


def varied_blocks():
    """Each fuses other calls than the others, or none."""
    blocks = [Block(), Block(), Block(), Block(), Derived()]
    blocks[1].gate = nn.Identity()
    blocks[2].relu = nn.Identity()
    blocks[3].bn = nn.Identity()
    return nn.Sequential(*blocks, nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())).double()


def relations(model, others=None):
    pairs = [(a, b) for a in model.modules() for b in (others or model).modules()]
    containers = [(a, b) for a, b in pairs if list(a.children())]
    return [(isinstance(b, type(a)), issubclass(type(b), type(a))) for a, b in containers]


ROUTES = {
    "whole": lambda m: convert_quietly(m, fuse=True),
    "excluded": lambda m: convert_quietly(m, fuse=True, exclude="1"),
    "twice": lambda m: convert_quietly(convert_quietly(m, fuse=True, include="0"), fuse=True),
    "one part": lambda m: convert_quietly(m[0], fuse=True) and m,
    "copied": lambda m: copy.deepcopy(convert_quietly(m, fuse=True)),
    "unpickled": lambda m: pickle.loads(pickle.dumps(convert_quietly(m, fuse=True))),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_modules_class_finds_the_modules_that_it_found(route):
    original, fused = varied_blocks(), route(varied_blocks())
    assert runs_rewritten(fused[0])
    assert relations(fused) == relations(fused, original) == relations(original)
    assert_same(fused, syncnorm.revert(copy.deepcopy(fused)))


def test_checkpointing_by_one_blocks_class():
    original = varied_blocks()
    fused = converted_copy(original, fuse=True)
    cls, x = type(fused[0]), example()
    apply_activation_checkpointing(fused, check_fn=lambda module: isinstance(module, cls))
    assert [isinstance(block, CheckpointWrapper) for block in fused] == [True] * 5 + [False]
    results = (output_and_gradients(model, lambda m: m(x)) for model in (fused, original))
    assert_close(*(list(each.values()) for each in results))


def test_the_hooks_of_a_class_statement_do_not_run_again():
    made = []

    class Counting(abc.ABCMeta):
        def __init__(cls, *arguments, **keywords):
            made.append(cls)

    class Base(Parts, metaclass=Counting):
        def __init_subclass__(cls, scale=1.0):
            cls.scale = scale
            made.append(cls)

        def forward(self, x):
            return self.relu(self.bn(x)) * self.scale

    class Model(Base, scale=0.1):
        def forward(self, x):
            return self.silu(self.other_bn(super().forward(x))) + self.scale

    original = Model()
    fused = converted_copy(original, fuse=True)
    assert (fused.scale, made) == (0.1, [Base, Model, Model])
    assert isinstance(type(fused), Counting)
    assert isinstance(original, type(fused))
    assert not any(isinstance(Parts(), cls) for cls in (Base, Model, type(fused)))
    assert fused_calls(fused, example()) == ["relu", "silu"]
    assert_same(fused, original)


def test_a_subclass_of_a_fused_class_is_an_ordinary_class(monkeypatch):
    block = convert_quietly(Block(), fuse=True)

    class Doubled(type(block), abc.ABC):
        def forward(self, x):
            return 2 * super().forward(x)

    Doubled.__qualname__, Doubled.flag = "Doubled", True
    monkeypatch.setitem(globals(), "Doubled", Doubled)
    model, x = convert_quietly(Doubled(), fuse=True), example()
    assert not isinstance(block, Doubled)
    assert not hasattr(block, "flag")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(twin) is Doubled
        assert fused_calls(twin, x) == ["add relu"]
        assert_close(twin(x), 2 * Block.forward(model, x))


def test_a_patch_of_one_blocks_class_reaches_all_until_it_is_undone():
    original, x, before = varied_blocks(), example(), dict(vars(Block))
    fused = converted_copy(original, fuse=True)
    outputs = []
    for model in fused, original:
        cls = type(model[0])
        forward = cls.forward
        cls.forward = lambda self, x, forward=forward: 2 * forward(self, x)
        try:
            assert not runs_rewritten(fused[0])
            outputs.append([block(x) for block in model])
        finally:
            cls.forward = forward
    assert_close(*outputs)
    assert dict(vars(Block)).items() >= before.items()
    assert runs_rewritten(fused[0])

    with mock.patch.object(type(fused[0]), "forward", return_value=1):
        with mock.patch.object(type(fused[0]), "forward", return_value=2):
            assert [block(x) for block in fused[:5]] == [2] * 5
        assert [block(x) for block in fused[:5]] == [1] * 5
    with mock.patch.object(type(fused[0]), "flag", True, create=True):
        assert all(block.flag for block in fused[:5])
    assert not hasattr(Block, "flag")
    assert fused_calls(fused[0], x) == ["add relu"]
    assert_same(fused, original)


def test_a_patch_of_a_blocks_class_keeps_an_earlier_patch(monkeypatch):
    def plus(forward, term):
        return lambda self, x: forward(self, x) + term

    block, x = convert_quietly(Block(), fuse=True), example()
    cls, plain = type(block), block(x)
    monkeypatch.setattr(Block, "forward", plus(Block.forward, 1))
    cls.forward = plus(cls.forward, 10)
    assert_close(block(x), plain + 11)
    before = cls.forward
    cls.forward = plus(before, 100)
    assert_close(block(x), plain + 111)
    cls.forward = before
    assert_close(block(x), plain + 11)
    monkeypatch.undo()
    assert runs_rewritten(block)


def test_what_a_forward_stores_on_its_class_does_not_pile_up():
    class Model(Parts):
        def forward(self, x):
            type(self).last = self.relu(self.bn(x))
            return self.last

    model = convert_quietly(Model(), fuse=True)
    assert runs_rewritten(model)
    outputs = [weakref.ref(model(example())) for _ in range(10)]
    assert [each() for each in outputs[:-2]] == [None] * 8


def test_patches_of_a_class_attribute_are_undone(monkeypatch):
    cls = type(convert_quietly(type("Model", (Block,), {"scale": 1})(), fuse=True))
    monkeypatch.setattr(cls, "scale", 2)
    with mock.patch.object(cls, "scale", 3):
        assert cls.scale == 3
    assert cls.scale == 2
    monkeypatch.undo()
    assert cls.scale == 1


ROUND_TRIP = """
import cloudpickle, syncnorm
from torch import nn

class Stack(nn.Sequential):
    pass

for cls in nn.Sequential, Stack:
    model = syncnorm.convert(cls(nn.BatchNorm1d(4), nn.ReLU()), fuse=True)
    before, stored = dict(vars(cls)), cloudpickle.dumps(type(model))
    assert cloudpickle.loads(stored) is type(model)
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # as in another process
    assert cloudpickle.loads(stored) is not type(model)
    assert dict(vars(cls)) == before
"""


def test_cloudpickle_of_a_fused_class_leaves_the_original_alone():
    result = jobs.run([sys.executable, "-c", ROUND_TRIP])  # it changes the classes that it loads
    assert result.status == 0, result.output


class Slicing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4)).double()

    def forward(self, x):
        return self.layers[-1](self.layers[:2](x)) + self.layers(x)


def test_a_fused_sequential_is_sliced_in_one_graph():
    original, x = Slicing().eval(), example()
    fused = converted_copy(original, fuse=True)
    assert runs_rewritten(fused.layers[:2])
    torch._dynamo.reset()
    assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x), original(x))
    assert_close(torch.export.export(fused, (x,), strict=True).module()(x), original(x))


class WithOptions(Parts):
    def forward(self, x, shift=1.0, *, scale=2.0, **options):
        """Its documentation."""
        return self.relu(self.bn(x)) * scale + shift / sqrt(x.shape[1])


def test_a_rewritten_method_looks_as_it_did():
    original = WithOptions()
    fused = converted_copy(original, fuse=True)
    assert runs_rewritten(fused)
    for read in inspect.signature, inspect.getfullargspec, inspect.getdoc, inspect.getsource:
        assert read(fused.forward) == read(original.forward)
    assert repr(type(fused)) == repr(WithOptions)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = WithOptions()

    def forward(self, x):
        return self.inner(x, scale=3.0)


@pytest.mark.parametrize("make", [WithOptions, Outer])
def test_fx_traces_a_forward_with_any_parameters(make):
    original = make()
    fused = converted_copy(original, fuse=True)
    assert torch.fx.symbolic_trace(fused).code == torch.fx.symbolic_trace(original).code


def test_equal_blocks_share_their_graphs_and_other_classes_have_their_own():
    classes = [type("Model", (Parts,), {"forward": WithOptions.forward}) for _ in range(3)]
    counter, x = CompileCounter(), example()
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for cls in classes * 3:
            block = convert_quietly(cls().eval(), fuse=True)
            assert_close(torch.compile(block, fullgraph=True, backend=counter)(x), block(x))
    assert counter.frame_count == len(classes)


def test_it_compiles_around_a_graph_break():
    class Model(Parts):
        def forward(self, x):
            x = self.relu(self.bn(x))
            torch._dynamo.graph_break()
            return self.silu(self.other_bn(x))

    original, counter, x = (
        nn.Sequential(Model(), nn.BatchNorm1d(4), nn.ReLU()),
        CompileCounter(),
        example(),
    )
    fused = converted_copy(original.double(), fuse=True)
    torch._dynamo.reset()
    assert_close(torch.compile(fused, backend=counter)(x), original(x))
    assert counter.frame_count >= 2
