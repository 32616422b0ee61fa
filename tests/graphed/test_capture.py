"""A capture leaves no trace, and refuses by name what a replay would get wrong."""

import contextlib
import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.graphed.pairs import Net, assert_step_alike, batch, net_pair, state_of, train

pytestmark = pytest.mark.filterwarnings("error:syncnorm.graphed")


@contextlib.contextmanager
def leaving_no_trace(model, device):
    def observe():
        members = [list(vars(each).items()) for each in model.modules()]
        identities = [*map(id, model.parameters()), *map(id, model.buffers())]
        identities += [id(value) for _, value in members[-1]]
        generators = [torch.get_rng_state(), torch.tensor(np.random.get_state()[1].tolist())]
        generators += [torch.cuda.get_rng_state()] if device == "cuda" else []
        return (state_of(model), generators), (identities, random.getstate())

    tensors, rest = observe()
    yield
    tensors_now, rest_now = observe()
    assert_close(tensors_now, tensors, rtol=0, atol=0)
    assert list(tensors_now[0][0]) == list(tensors[0][0])
    assert rest_now == rest


def restless(net, x):
    net.count.add_(1)
    net.last.weight.data.mul_(0.5)
    return nn.functional.dropout(net.plain(x))


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_capture_in_the_middle_of_training_leaves_no_trace(device, replays, context):
    model, x = Net(restless, count=nn.Buffer(torch.zeros(()))).to(device), batch(device)
    loss = model(x).sum()  # keeps the parameters' autograd nodes, of the default stream
    loss.backward()
    with leaving_no_trace(model, device), context():
        syncnorm.graphed(model, x)
    train(model, x)
    assert replays == [0, 1]
    assert model.count == model.norm.num_batches_tracked == 2


@dataclasses.dataclass
class Box:
    value: torch.Tensor


def then(action):
    def body(net, x):
        output = net.plain(x)
        action(net, x, output)
        return output

    return body


def checkpointed_dropout(net, x):
    return checkpoint(lambda x: nn.functional.dropout(net.plain(x)).sin(), x, use_reentrant=False)


OUTSIDE = {}
REFUSED = {
    "capture of its forward failed": then(lambda net, x, y: nn.functional.dropout(y).sum().item()),
    r"model\.kept has changed": then(lambda net, x, y: setattr(net, "kept", y)),
    r"model\.log\[0\] has changed": then(lambda net, x, y: net.log.append(1)),
    r"model\.norm\.running_var has changed": then(
        lambda net, x, y: setattr(net.norm, "running_var", net.norm.running_var + 1)
    ),
    r"model\.last\.bias has moved": then(
        lambda net, x, y: setattr(net.last.bias, "data", net.last.bias.data + 1)
    ),
    r"model\.norm\.running_mean has moved": then(
        lambda net, x, y: setattr(net.norm.running_mean, "data", net.norm.running_mean + 1)
    ),
    "copies a tensor between devices": then(lambda net, x, y: y.to("meta")),
    "not compatible|incompatible": lambda net, x: checkpoint(
        net.last, net.hidden(x), use_reentrant=True
    ),
    "changes an argument in place": lambda net, x: net.plain(x.relu_()),
    "random numbers on the CPU": lambda net, x: net.plain(x) * random.random(),
    "draws random numbers on": lambda net, x: net.plain(x) * np.random.rand(),
    "backward draws random numbers": checkpointed_dropout,
    "neither an argument nor an attribute": lambda net, x: net.plain(x) * OUTSIDE["gain"],
    r"result\[1\] is a Box": lambda net, x: (net.plain(x), Box(x)),
    "shapes cannot be multiplied": lambda net, x: net.first(net.plain(x)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_its_cause_and_leaves_no_trace(device, replays, reason):
    OUTSIDE["gain"] = torch.ones(3, device=device, requires_grad=True)
    model, x = Net(REFUSED[reason], log=[]).to(device), batch(device)
    attributes = dict(vars(model))
    with leaving_no_trace(model, device), pytest.raises((RuntimeError, TypeError), match=reason):
        syncnorm.graphed(model, x)
    assert vars(model) == attributes
    assert model.log == []


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("reason", "action"),
    [
        ("random numbers on the CPU", lambda *_: torch.rand(())),
        ("capture of its forward failed", lambda *_: torch.cuda.current_stream().synchronize()),
        ("capture of its forward failed", lambda *_: torch.cuda.synchronize()),
    ],
)
def test_the_gpu_is_usable_after_a_failed_capture(device, replays, reason, action):
    model, x, stream = Net(then(action)).to(device), batch(device), torch.cuda.current_stream()
    with leaving_no_trace(model, device), pytest.raises(RuntimeError, match=reason):
        syncnorm.graphed(model, x)
    assert torch.cuda.current_stream() == stream
    assert torch.cuda.get_sync_debug_mode() == 0
    assert_step_alike(net_pair(device), batch(device))
    assert replays == [0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_failed_graph_is_freed_while_its_error_is_still_held(device):
    """Or `finally: destroy_process_group()` would wait for the collectives in it."""
    model, graph = Net(then(lambda net, x, y: y.sum().item())).to(device), torch.cuda.CUDAGraph
    with (
        mock.patch.object(graph, "reset", autospec=True, side_effect=graph.reset) as reset,
        pytest.raises(RuntimeError, match="capture of its forward failed"),
    ):
        syncnorm.graphed(model, batch(device))
    assert reset.call_count == 1


def test_a_failed_capture_keeps_the_earlier_graph(device, replays):
    models = net_pair(device)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        syncnorm.graphed(models[0], batch(device).t())
    assert_step_alike(models, batch(device))
    assert replays == [0, 1]


def test_a_forward_that_adds_to_its_arguments_is_refused(device, replays):
    model = Net(lambda net, data: data.setdefault("y", net.plain(data["x"]))).to(device)
    with pytest.raises(RuntimeError, match="changes a list or a dict"):
        syncnorm.graphed(model, {"x": batch(device)})


def test_bad_input_is_refused_before_the_model_runs(device, replays):
    model, x = Net(lambda *_: pytest.fail("it ran")).to(device), batch(device)
    with pytest.raises(TypeError, match=r"expects a torch\.nn\.Module"):
        syncnorm.graphed(model.forward, x)
    with pytest.raises(TypeError, match=r"args\[0\] is a Box"):
        syncnorm.graphed(model, Box(x))
    with pytest.raises(ValueError, match=r"kwargs\['y'\] is on meta"):
        syncnorm.graphed(model, x, y=x.to("meta"))
    with pytest.raises(ValueError, match=r"model\.train\(\)"):
        syncnorm.graphed(model.eval(), x)
    model.train().last.to("meta")
    with pytest.raises(ValueError, match=r"model\.last\.weight is a Parameter on meta"):
        syncnorm.graphed(model, x)
    model.norm.register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"model\.norm has hooks"):
        syncnorm.graphed(model, x)
