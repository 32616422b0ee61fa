"""Calls that a replay wouldn't get right run eagerly, or are refused by name."""

import contextlib
import copy
import functools
import re
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import syncnorm
from tests.graphed.pairs import Net, assert_alike, assert_step_alike, batch, net_pair, pair, train
from tests.support.cpu_graphs import graphs_on

pytestmark = pytest.mark.filterwarnings("error:syncnorm.graphed")


def warns(text):
    return pytest.warns(UserWarning, match=f"eagerly, because .*{re.escape(text)}")


def test_on_the_cpu_the_model_is_left_as_it_is():
    model = Net()
    attributes = dict(vars(model))
    models = pair(model, batch("cpu"))
    assert vars(model) == attributes
    assert_step_alike(models, batch("cpu", 3))


def test_eval_no_grad_and_forward_run_eagerly_without_a_warning(device, replays):
    models = net_pair(device)
    with torch.no_grad():
        assert_alike(models, lambda model: model(batch(device)))
    assert_alike(models, lambda model: train(model.forward, batch(device)))
    assert_alike(models, lambda model: train(model.eval(), batch(device)))
    assert replays == []
    assert_alike(models, lambda model: train(model.train(), batch(device)))
    assert replays == [0, 1]


def test_another_shape_warns_once_and_the_graph_still_serves(device, replays):
    models = net_pair(device)
    with warns("args[0] differs from the sample's: it is a torch.float32 tensor of shape (4, 5)"):
        assert_step_alike(models, batch(device, 4))
    assert_step_alike(models, batch(device, 3))
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda model, x: model(x, scale=3), "kwargs['scale'] differs"),
        (lambda model, x: model(x, scale=2.0), "it is 2.0, and not 2"),
        (lambda model, x: model(x, scale=x[0, 0]), "kwargs['scale'] differs"),
        (lambda model, x: model(x), "number, keywords or nesting"),
        (lambda model, x: model(x.double(), scale=2), "torch.float64"),
        (lambda model, x: model(x.requires_grad_(), scale=2), "requires grad"),
    ],
)
def test_other_arguments(device, replays, call, reason):
    model = Net(lambda net, x, scale=1: net.plain(x.float()) * scale).to(device)
    models = pair(model, batch(device), scale=2)
    with warns(reason):
        assert_alike(models, lambda each: train(lambda x: call(each, x), batch(device)))
    assert replays == []


def assign_doubled(model):
    doubled = {name: 2 * each for name, each in model.state_dict().items()}
    model.load_state_dict(doubled, assign=True)


CHANGES = {
    "model.norm.momentum has changed": lambda m: setattr(m.norm, "momentum", 0.5),
    "model.norm.exchange has changed": lambda m: setattr(m.norm, "exchange", "local"),
    "model.norm.training has changed": lambda m: m.norm.eval(),
    "model.first.weight has another requires_grad": lambda m: m.first.requires_grad_(False),
    "model.first.weight has changed": assign_doubled,
    "model.last.bias has moved": lambda m: setattr(m.last.bias, "data", m.last.bias.data + 1),
    "model.norm.running_mean has changed": lambda m: m.double().float(),
    "model.last has changed": lambda m: setattr(m, "last", nn.Identity()),
    "model.last.forward has changed": lambda m: setattr(m.last, "forward", torch.sin),
    "model.scales[0] has changed": lambda m: m.scales.reverse(),
    "model.last._forward_hooks": lambda m: m.last.register_forward_hook(lambda *a: a[2] * 2),
    "model._forward_pre_hooks": lambda m: m.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "model.norm.": syncnorm.revert,
    "model.first has another class": lambda m: setattr(m.first, "__class__", nn.Identity),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_the_model(device, replays, reason):
    first = nn.Linear(4, 4)
    model = Net(lambda net, x: net.plain(x[:, :4]) * net.scales[0], scales=[1, 2], first=first)
    models = pair(model.to(device), batch(device))
    for each in models:
        CHANGES[reason](each)
    with warns(reason):
        assert_step_alike(models, batch(device))
    assert replays == []


def test_a_configurations_numbers_count_and_its_names_do_not(device, replays):
    config = types.SimpleNamespace(scale=2.0, saved_as=None)
    models = net_pair(device, lambda net, x: net.plain(x) * net.config.scale, config=config)
    config.saved_as = "Net"
    assert_step_alike(models, batch(device))
    for model in models:
        model.config.scale = 3.0
    with warns("model.config.scale has changed"):
        assert_step_alike(models, batch(device))
    assert replays == [0, 1]


def test_a_module_in_a_plain_list_is_restored_and_watched(device, replays):
    hidden = [nn.BatchNorm1d(5).to(device).requires_grad_(False)]
    models = net_pair(device, lambda net, x: net.plain(net.listed[0](x)), listed=hidden)
    assert hidden[0].num_batches_tracked == 0
    assert_step_alike(models, batch(device))
    for model in models:
        model.listed[0].eval()
    with warns("model.listed[0].training has changed"):
        assert_step_alike(models, batch(device))
    assert replays == [0, 1]


def test_undoing_a_change_brings_the_graph_back(device, replays):
    models = net_pair(device)
    hook = models[0].last.register_forward_hook(lambda *_: None)
    with warns("hooks"):
        assert_step_alike(models, batch(device))
    hook.remove()
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cpu_scalar_that_changes_in_place(device, replays):
    models = net_pair(device, lambda net, x: net.plain(x) * net.gain, gain=torch.tensor(2.0))
    assert_step_alike(models, batch(device))
    for model in models:
        model.gain.add_(1)
    with warns("model.gain has changed"):
        assert_step_alike(models, batch(device))
    assert replays == [0, 1]


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda device: torch.autocast(device, torch.bfloat16), "was off at the capture"),
        (lambda _: torch.autograd.graph.save_on_cpu(), "hooks on saved tensors"),
        (lambda _: FlopCounterMode(display=False), "dispatch mode"),
        (lambda _: nn.modules.module.register_module_forward_hook(lambda *_: None), "all modules"),
    ],
)
def test_another_context(device, replays, context, reason):
    models = net_pair(device)
    with warns(reason), context(device):
        assert_step_alike(models, batch(device))
    assert replays == []


def test_a_process_group_that_starts_after_the_capture(device, replays, request):
    models = net_pair(device)
    request.getfixturevalue("alone_on")
    with warns("process group has been started"):
        assert_step_alike(models, batch(device))
    assert replays == []


def test_two_forwards_before_one_backward(device, replays):
    def run(model):
        first, second = model(batch(device)), model(batch(device))
        (first * second).sum().backward()
        return first, second, train(model, batch(device))

    models = net_pair(device)
    with warns("whose backward hasn't run"):
        assert_alike(models, run)
    assert replays == [0, 1] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_it_tracks_the_batch_once(device, replays, reentrant):
    def run(model):
        x = batch(device).requires_grad_()
        checkpoint(lambda x: model(x).sin(), x, use_reentrant=reentrant).sum().backward()
        return x.grad

    models = pair(Net().to(device), batch(device).requires_grad_())
    with warns("inside a checkpoint"):
        assert_alike(models, run)
    assert models[0].norm.num_batches_tracked == 1
    assert replays == []


@pytest.mark.parametrize("as_part", [False, True])
def test_torch_compile_around_it_compiles_the_model_itself(device, replays, as_part):
    def run(model):
        whole = nn.Sequential(model) if as_part else model
        return train(torch.compile(whole, backend="eager", fullgraph=True), batch(device))

    assert_alike(net_pair(device), run)
    assert replays == []
    torch.compiler.reset()


def test_torch_compile_around_a_model_with_a_graph_break(device, replays):
    def body(net, x):
        hidden = net.hidden(x)
        torch._dynamo.graph_break()
        return net.last(hidden)

    def run(model):
        compiled = torch.compile(nn.Sequential(model, nn.Tanh()), backend="eager")
        return [train(compiled, batch(device)) for _ in range(2)]

    assert_alike(net_pair(device, body), run)
    assert replays == []
    torch.compiler.reset()


def test_a_second_backward_is_refused(device, replays):
    model, _ = net_pair(device)
    loss = model(batch(device)).sum()
    loss.backward(retain_graph=True)
    for later_call in (contextlib.nullcontext, lambda: model(batch(device))):
        _kept = later_call()
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            loss.backward(retain_graph=True)
    assert replays == [0, 1, 0]


def test_create_graph_is_refused(device, replays):
    model, _ = net_pair(device)
    with pytest.raises(RuntimeError, match=r"create_graph=True.*model\.forward"):
        torch.autograd.grad(model(batch(device)).sum(), model.first.bias, create_graph=True)


@pytest.mark.parametrize("name", ["last.weight", "gain"])
def test_a_change_between_forward_and_backward_is_refused_as_in_torch(device, replays, name):
    model = Net(lambda net, x: net.plain(x) * net.gain, gain=nn.Buffer(torch.ones(3))).to(device)
    for each in pair(model, batch(device)):
        loss = each(batch(device)).sum()
        each.state_dict()[name].add_(1)
        with pytest.raises(RuntimeError, match=f"model.{name} was changed|inplace operation"):
            loss.backward()
    assert replays == [0]


def test_the_desync_check_turns_graphs_off(device, replays, monkeypatch):
    monkeypatch.setenv("SYNCNORM_DEBUG", "1")
    model = Net().to(device)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="SYNCNORM_DEBUG"):
        syncnorm.graphed(model, batch(device))
    assert_step_alike((model, twin), batch(device))
    assert replays == []


def test_layers_in_another_order(device, replays):
    def body(net, x):
        return net.plain(functools.reduce(lambda x, layer: layer(x), net.steps.values(), x))

    models = net_pair(device, body, steps=nn.ModuleDict({"a": nn.Tanh(), "b": nn.Softplus()}))
    for model in models:
        model.steps["a"] = model.steps.pop("a")
    with warns("model.steps.b has changed"):
        assert_step_alike(models, batch(device))
    assert replays == []


def test_graphing_a_model_that_has_moved_to_the_cpu_removes_its_graphs(device):
    model = Net().to(device)
    attributes = set(vars(model))
    with graphs_on(device):
        syncnorm.graphed(model, batch(device))
    syncnorm.graphed(model.cpu(), batch("cpu"))
    assert set(vars(model)) == attributes
