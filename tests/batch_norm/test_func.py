"""torch.func, forward mode and batched gradients give torch's results without an exchange."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm


class Twin(nn.BatchNorm1d):
    def forward(self, input, residual):
        return nn.functional.leaky_relu(super().forward(input) + residual)


def layers(mode, device, **options):
    settings = {"device": device, "track_running_stats": mode != "untracked"}
    ours = syncnorm.SyncBatchNorm(3, activation="leaky_relu", **settings, **options)
    for tensor in ours.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    twin = Twin(3, ours.eps, ours.momentum, **settings)
    twin.load_state_dict(ours.state_dict())
    return ours.train(mode != "eval"), twin.train(mode != "eval")


def call_with(layer, parameters, buffers, x):
    return func.functional_call(layer, (parameters, buffers), (x, x.cos()))


def of_input(layer):
    return lambda x: layer(x, x.cos())


def per_sample_gradients(layer, x):
    def loss(parameters, sample):
        return call_with(layer, parameters, {}, sample[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)


def ensemble(layer, x):
    parameters, buffers = func.stack_module_state([layer, copy.deepcopy(layer)])
    return func.vmap(lambda *state: call_with(layer, *state, x))(parameters, buffers), buffers


def gradient_with_buffers(layer, x):
    loss = func.grad(lambda *state: call_with(layer, *state, x).square().sum())
    return loss(dict(layer.named_parameters()), dict(layer.named_buffers()))


def tangent_of(name):
    def tangent(layer, x):
        with forward_ad.dual_level():
            values = {"input": x, "residual": x.cos(), **dict(layer.named_parameters())}
            values[name] = forward_ad.make_dual(values[name], values[name].sin())
            inputs = values.pop("input"), values.pop("residual")
            return tuple(forward_ad.unpack_dual(func.functional_call(layer, values, inputs)))

    return tangent


# torch itself refuses these in training, since they would change buffers that they weren't given.
STATELESS = {
    "per-sample gradients": per_sample_gradients,
    "jacrev": lambda layer, x: func.jacrev(of_input(layer))(x),
    "jacfwd": lambda layer, x: func.jacfwd(of_input(layer))(x),
    "hessian": lambda layer, x: func.hessian(lambda x: of_input(layer)(x).square().sum())(x),
    "vmap": lambda layer, x: func.vmap(of_input(layer))(torch.stack([x, x + 1])),
}
ANY_MODE = {
    "ensemble": ensemble,
    "functionalize": lambda layer, x: func.functionalize(of_input(layer))(x),
    "grad": gradient_with_buffers,
    "vectorised jacobian": lambda layer, x: jacobian(of_input(layer), x, vectorize=True),
    "vectorised hessian": lambda layer, x: hessian(
        lambda x: of_input(layer)(x).square().sum(), x, vectorize=True
    ),
    **{f"dual {name}": tangent_of(name) for name in ("input", "residual", "weight", "bias")},
}
TRANSFORMS = STATELESS | ANY_MODE
CASES = [(name, mode) for name in TRANSFORMS for mode in ("eval", "untracked")]
CASES += [(name, "training") for name in ANY_MODE]


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_transform_gives_torchs_result(device, name, mode, memory_efficient):
    ours, twin = layers(mode, device, memory_efficient=memory_efficient)
    ours, twin, x = ours.double(), twin.double(), torch.randn(4, 3, 2, device=device).double()
    if memory_efficient and name == "vectorised hessian":
        with pytest.raises(RuntimeError, match="create_graph=True needs the input"):
            TRANSFORMS[name](ours, x)
        return
    assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](twin, x))
    assert_close(ours.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["vectorised jacobian", "dual input"])
def test_float32_and_a_cumulative_average(device, name):
    ours, twin = layers("training", device, momentum=None)
    for _ in range(2):
        x = torch.randn(4, 3, 5, device=device)
        assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](twin, x))
    assert_close(ours.state_dict(), twin.state_dict())


def test_forward_mode_in_a_checkpoint_tracks_once(device):
    ours, twin = layers("training", device)
    x = torch.randn(4, 3, 2, device=device, requires_grad=True)
    tangent = tangent_of("input")
    results = checkpoint(tangent, ours, x, use_reentrant=False), tangent(twin, x)
    assert_close(*(torch.autograd.grad(output.square().sum(), x) for output, _ in results))
    assert_close(ours.state_dict(), twin.state_dict())


def test_a_compiled_transform_on_a_group_of_one(alone_on):
    ours, twin = layers("untracked", alone_on)
    x = torch.randn(4, 3, 2, device=alone_on)
    torch.compiler.reset()
    compiled = torch.compile(per_sample_gradients, backend="aot_eager", fullgraph=True)
    assert_close(compiled(ours, x), per_sample_gradients(twin, x))


@pytest.mark.parametrize("name", ["jacrev", "vmap", "dual input", "vectorised jacobian"])
def test_a_layer_that_exchanges_says_that_it_is_the_obstacle(alone_on, name):
    layer, twin = layers("untracked", alone_on, exchange="collective")
    x = torch.randn(4, 3, 2, device=alone_on)
    with pytest.raises(NotImplementedError, match=r"syncnorm: .* exchange='local'"):
        TRANSFORMS[name](layer, x)
    layer.exchange = "local"
    assert_close(TRANSFORMS[name](layer, x), TRANSFORMS[name](twin, x))
