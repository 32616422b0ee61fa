import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from model import residual_cnn


def test_a_converted_model_computes_the_same(device):
    original = residual_cnn(8, 10).to(device, torch.float64)
    converted = syncnorm.convert(copy.deepcopy(original))
    assert sum(type(each) is syncnorm.SyncBatchNorm for each in converted.modules()) == 6
    x = torch.randn(4, 1, 8, 8, device=device, dtype=torch.float64)
    for training in True, False:
        results = []
        for model in converted, original:
            output = model.train(training)(x)
            results.append([output, torch.autograd.grad(output.square().sum(), model.parameters())])
        assert_close(*results)
    assert_close(converted.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_a_lone_layer_keeps_its_settings(kind):
    layer = syncnorm.convert(kind(3, 1e-3, None, False, False), exchange="collective")
    assert type(layer) is syncnorm.SyncBatchNorm
    assert (layer.eps, layer.momentum, layer.exchange) == (1e-3, None, "collective")
    assert layer.state_dict() == {}


def test_parameters_hooks_modes_and_sharing_survive():
    shared = nn.BatchNorm1d(3).eval()
    shared.bias.requires_grad_(False)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append("hook"))
    model = nn.Sequential(shared, shared)
    weight = shared.weight

    assert syncnorm.convert(syncnorm.convert(model)) is model
    model(torch.randn(2, 3))
    assert type(model[0]) is syncnorm.SyncBatchNorm
    assert model[0] is model[1]
    assert model[0].weight is weight
    assert not model[0].training
    assert not model[0].bias.requires_grad
    assert calls == ["hook", "hook"]


def test_layers_that_may_compute_something_else_are_named_and_left():
    class NormThenTanh(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    patched = nn.BatchNorm1d(3)
    patched.forward = torch.tanh
    model = nn.Sequential(NormThenTanh(3), patched, nn.BatchNorm1d(3))
    with pytest.warns(UserWarning, match=r"0 \(NormThenTanh\), 1 \(BatchNorm1d\)"):
        syncnorm.convert(model)
    assert list(map(type, model)) == [NormThenTanh, nn.BatchNorm1d, syncnorm.SyncBatchNorm]


@pytest.mark.parametrize(
    "options", [{"fuse": True}, {"memory_efficient": True}, {"exchange": "peer"}], ids=str
)
def test_an_unbuilt_option_converts_nothing(options):
    layer = nn.BatchNorm1d(3)
    with pytest.raises(NotImplementedError):
        syncnorm.convert(layer, **options)
    assert type(layer) is nn.BatchNorm1d


def groups_after_conversion(rank):
    own, given = rank.group([0, 1]), rank.group([0, 1, 2])
    kept = syncnorm.convert(nn.SyncBatchNorm(3, process_group=own))
    replaced = syncnorm.convert(nn.SyncBatchNorm(3, process_group=own), given)
    return kept.process_group is own and replaced.process_group is given


def test_a_sync_layer_keeps_its_group_unless_given_another(ranks):
    assert all(ranks.run(groups_after_conversion))
