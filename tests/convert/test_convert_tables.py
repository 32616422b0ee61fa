"""That every entry of the tables of kinds and activations takes effect in the converter."""

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm._common.activations import TABLE
from syncnorm._convert.kinds import KINDS


def new_layer(cls):
    return cls(2, 4) if issubclass(cls, nn.GroupNorm) else cls(4)


def calling(function):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x):
            return function(self.norm(x))

    return Block()


@pytest.mark.parametrize(
    "entry", [each for each in TABLE if each.module], ids=lambda entry: entry.name
)
def test_an_activation_fuses_as_a_module_and_as_each_function(entry):
    x = torch.randn(6, 4)
    for model in nn.Sequential(nn.BatchNorm1d(4), entry.module()), *map(calling, entry.functions):
        expected = model(x)
        row = syncnorm.report(syncnorm.convert(model, fuse=True)).splitlines()[1]
        assert row.split()[2:] == ["fused", "with", entry.module.__name__]
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_kind_converts_its_own_classes_and_reverts_without_a_trace(kind):
    for cls in kind.torch_classes:
        layer = new_layer(cls)
        attributes = set(vars(layer))
        assert type(syncnorm.convert(layer, kinds=KINDS.keys() - {kind.name})) is cls
        assert type(syncnorm.convert(layer, kinds=kind.name)) is kind.subclasses.get(cls, kind.ours)
        assert isinstance(layer, kind.ours)
        assert isinstance(layer, cls)
        assert type(syncnorm.revert(layer)) is cls
        assert set(vars(layer)) == attributes
    for ours, twin in (kind.twins or {kind.ours: kind.twin}).items():
        assert type(syncnorm.revert(new_layer(ours))) is twin


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_kind_reserves_the_options_that_it_sets(kind):
    reserved = kind.reserved(new_layer(kind.torch_classes[0]), kind.ours)
    assert set(kind.options) <= set(reserved)
    inherited = dir(kind.twin)
    assert {name for name in kind.beyond_twin if name in dir(kind.ours)} <= {*reserved, *inherited}
