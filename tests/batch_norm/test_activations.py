"""Each activation at its kinks and extremes, in higher derivatives, and as its options change."""

import math

import pytest
import torch
from torch import func, nn
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from tests.batch_norm.cases import ACTIVATIONS

NAMES = [name for name in ACTIVATIONS if name]
each_activation = pytest.mark.parametrize("name", NAMES)


def activated(activation, z):
    """In eval, with statistics that leave each value exactly as it is."""
    options = {"device": z.device, "dtype": torch.promote_types(z.dtype, torch.float32)}
    running = torch.zeros(z.size(1), **options), torch.ones(z.size(1), **options)
    return F.sync_batch_norm(z, *running, eps=0.0, activation=activation)


def value_and_derivatives(function, z, order=1):
    z = z.clone().requires_grad_()
    results = [function(z)]
    for left in reversed(range(order)):
        (grad,) = torch.autograd.grad(results[-1].sum() + 0 * z.sum(), z, create_graph=left > 0)
        results.append(grad)
    return results


def as_batch(values, device, dtype):
    # Whole vectors, since torch's CPU kernels treat NaN otherwise in a remainder.
    return torch.tensor(values, device=device, dtype=dtype)[:, None].repeat(1, 64)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_at_and_beside_the_kinks(device, name, dtype):
    values = [kink + step for kink in (-3, 0, 3, 6) for step in (-1 / 32, 0, 1 / 32)]
    z, activation = as_batch([*values, -30, 30, -1e4, 1e4], device, dtype), ACTIVATIONS[name]
    expected = value_and_derivatives(activation, z.double())
    ours = value_and_derivatives(lambda z: activated(activation, z), z)
    assert_close(ours, [each.to(dtype) for each in expected])


@each_activation
def test_nan_and_the_infinities(device, name):
    z = as_batch([math.nan, math.inf, -math.inf], device, torch.float32)
    activation = ACTIVATIONS[name]
    ours = value_and_derivatives(lambda z: activated(activation, z), z)
    assert_close(ours, value_and_derivatives(activation, z), equal_nan=True)


@each_activation
def test_second_derivatives_at_the_kinks(device, name):
    z, activation = as_batch([-4, -3, -1, 0, 1, 3, 6, 7], device, torch.float64), ACTIVATIONS[name]
    ours = value_and_derivatives(lambda z: activated(activation, z), z, order=2)
    assert_close(ours, value_and_derivatives(activation, z, order=2))


def penalty_gradient(function, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


TRANSFORMS = {
    "create_graph": penalty_gradient,
    "hessian": lambda function, x: func.hessian(lambda x: function(x).square().sum())(x),
    "vmap": lambda function, x: func.vmap(function)(torch.stack([x, x.flip(0)])),
    "vectorised jacobian": lambda function, x: jacobian(function, x, vectorize=True),
}


@each_activation
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_of_a_training_call(device, name, transform):
    x = torch.randn(8, 2, device=device, dtype=torch.float64)
    weight, activation = x.new_tensor([5, -2]), ACTIVATIONS[name]

    def ours(x):
        options = {"training": True, "residual": x.cos(), "activation": activation}
        return F.sync_batch_norm(x, None, None, weight, **options)

    def torchs(x):
        return activation(nn.functional.batch_norm(x, None, None, weight, training=True) + x.cos())

    assert_close(transform(ours, x), transform(torchs, x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_gelus_approximation_can_change(device, compiled, training):
    gelu, x = nn.GELU(), torch.randn(8, 3, device=device, dtype=torch.float64)
    layer = syncnorm.SyncBatchNorm(3, activation=gelu).to(x).train(training)
    twin = nn.BatchNorm1d(3).to(x).train(training)
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for gelu.approximate in "none", "tanh":
        assert_close(run(x), gelu(twin(x)))


@pytest.mark.parametrize(("bound", "value"), [("min_val", -1.0), ("max_val", 4.0)])
def test_a_relu6_with_other_bounds_is_refused(bound, value):
    layer = syncnorm.SyncBatchNorm(3, activation=nn.ReLU6())
    setattr(layer.activation, bound, value)
    with pytest.raises(ValueError, match=f"must have the bounds 0 and 6, but has .*{value}"):
        layer(torch.randn(8, 3))
    assert layer.num_batches_tracked == 0
