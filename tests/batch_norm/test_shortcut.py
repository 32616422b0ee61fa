"""A fused norm adds the two gradients of its output itself, and nobody can tell."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.batch_norm.paths import by_each_path

CHANNELS = 8
ACTIVATIONS = {
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
}


class TorchNorm(nn.BatchNorm2d):
    def __init__(self, channels, activation):
        super().__init__(channels)
        self.activation = ACTIVATIONS[activation]

    def forward(self, x, residual):
        return self.activation(super().forward(x) + residual)


class Blocks(nn.Module):
    def __init__(self, norm, activation="relu", **options):
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.ModuleList(norm(CHANNELS, activation=activation, **options) for _ in "abc")
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        """Every block's output."""
        outputs = []
        for norm in self.norms:
            x = norm(x.sin(), x)
            outputs.append(x)
        return outputs


def loss_of(output):
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return (output * weights.to(output.dtype)).sum()


def example(device, dtype=torch.float64, shape=(4, CHANNELS, 3, 5)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return x.to(device, dtype).requires_grad_()


def gradients(model, x):
    return torch.autograd.grad(loss_of(model(x)[-1]), [x, *model.parameters()])


def assert_as_torch(run, device, **options):
    ours, torchs = (
        run(Blocks(norm).to(device, torch.float64).train(**options), example(device))
        for norm in (syncnorm.SyncBatchNorm, TorchNorm)
    )
    assert_close(ours, torchs)


class CountsAdds(TorchDispatchMode):
    adds = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.adds += operator.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("activation", "adds"), [("relu", 1), ("silu", 1), (None, 3)])
def test_autograd_adds_only_the_gradients_that_no_activation_gates(device, activation, adds):
    model = Blocks(syncnorm.SyncBatchNorm, activation).to(device)
    loss = loss_of(model(example(device, torch.float32))[-1])
    with CountsAdds() as counter:
        loss.backward()
    assert counter.adds == adds


@pytest.mark.parametrize("training", [True, False])
def test_gradients(device, training):
    assert_as_torch(gradients, device, mode=training)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_bits_are_those_of_autograds_own_sum(device, activation, dtype, layout):
    def run(differentiate, shape, scale, *, hooked):
        x = example(device, dtype, shape).contiguous(memory_format=layout)
        model, output = Blocks(syncnorm.SyncBatchNorm).to(device), x
        for norm in model.norms:
            output = norm._normalise(output.sin(), output, activation, scale)
            if hooked:
                output.register_hook(lambda grad: None)
        return differentiate(loss_of(output), [x, *model.parameters()])

    for shape in (4, CHANNELS, 3, 5), (3, CHANNELS, 7, 7), (5, CHANNELS, 48, 40):
        for scale in None, torch.arange(shape[0], device=device) / 2:
            for path in by_each_path(torch.autograd.grad, device):
                ours, autograds = (run(path, shape, scale, hooked=each) for each in (False, True))
                assert_close(ours, autograds, rtol=0, atol=0)


def by_a_hook(model, x):
    outputs, seen = model(x), []
    outputs[0].register_hook(lambda grad: seen.append(grad) or 2 * grad)
    loss_of(outputs[-1]).backward()
    return seen, x.grad


def by_retain_grad(model, x):
    outputs = model(x)
    outputs[1].retain_grad()
    loss_of(outputs[-1]).backward()
    return outputs[1].grad, x.grad


def by_grad(model, x):
    first, second, last = model(x)
    alone = torch.autograd.grad(loss_of(last), second, retain_graph=True)
    return alone, torch.autograd.grad(loss_of(last), [first, second, x])


def by_backwards_inputs(model, x):
    first, _, last = model(x)
    loss_of(last).backward(inputs=[first])
    return first.grad


def by_a_nodes_hooks(model, x):
    (first, second, last), seen = model(x), []
    first.grad_fn.register_prehook(lambda grads: seen.append(grads[0]))
    second.grad_fn.register_hook(lambda _, grads: seen.append(grads[0]))
    loss_of(last).backward()
    return seen


def by_a_modules_hook(model, x):
    seen = []
    model.norms[1].register_full_backward_hook(lambda _, *grads: seen.append(grads))
    loss_of(model(x)[-1]).backward()
    return seen


def by_hooks_that_backward_adds(model, x):
    y = model.norms[0](x.sin(), x)
    branch = y.sin()

    def add_hooks(_):
        y.register_hook(lambda grad: 2 * grad)
        y.retain_grad()

    branch.register_hook(add_hooks)
    loss_of(model.norms[1](branch, y)).backward()
    return y.grad, x.grad


def by_a_hook_that_replaces_a_nodes_gradients(model, x):
    first, _, last = model(x)
    first.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    return gradients_of(last, x)


def by_grad_and_a_hook(model, x):
    first, _, last = model(x)
    first.register_hook(lambda grad: 2 * grad)
    return gradients_of(last, first)


@pytest.mark.parametrize(
    "look",
    [
        by_a_hook,
        by_retain_grad,
        by_grad,
        by_backwards_inputs,
        by_a_nodes_hooks,
        by_a_modules_hook,
        by_hooks_that_backward_adds,
        by_a_hook_that_replaces_a_nodes_gradients,
        by_grad_and_a_hook,
    ],
)
def test_whoever_looks_sees_the_whole_gradient(device, look):
    assert_as_torch(look, device)


def as_a_residual_alone(model, x):
    first, second, _ = model.norms
    return torch.autograd.grad(loss_of(second(x.cos(), first(x.sin(), x))), x)


def as_two_residuals(model, x):
    first, second, third = model.norms
    y = first(x.sin(), x)
    return torch.autograd.grad(loss_of(second(y.sin(), y) * third(y.cos(), y) + y), x)


def without_the_later_block(model, x):
    first, _, last = model(x)
    return torch.autograd.grad(loss_of(first), x, retain_graph=True), gradients_of(last, x)


def gradients_of(output, x, **options):
    return torch.autograd.grad(loss_of(output), x, **options)[0]


def twice_differentiated(model, x):
    return gradients_of(gradients_of(model(x)[-1], x, create_graph=True).square(), x)


def batched(model, x):
    output = model(x)[-1]
    return torch.autograd.grad(output, x, torch.stack([x, x.cos()]), is_grads_batched=True)


def checkpointed(model, x):
    output = x
    for norm in model.norms:
        output = checkpoint(lambda y, norm: norm(y.sin(), y), output, norm, use_reentrant=False)
    return gradients_of(output, x)


def with_compiled_autograd(model, x):
    torch.compiler.reset()
    loss = loss_of(model(x)[-1])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    return x.grad


@pytest.mark.parametrize(
    "run",
    [
        as_a_residual_alone,
        as_two_residuals,
        without_the_later_block,
        twice_differentiated,
        batched,
        checkpointed,
        with_compiled_autograd,
    ],
)
def test_other_graphs_and_ways_to_differentiate(device, run):
    assert_as_torch(run, device)


class DropsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return None


def test_a_norm_that_gets_neither_gradient_takes_zeros(device):
    model, x = Blocks(syncnorm.SyncBatchNorm).to(device), example(device, torch.float32)
    DropsGradient.apply(model(x)[0]).sum().backward()
    assert_close(model.norms[0].weight.grad, torch.zeros(CHANNELS, device=device))


def train_with_a_hook_on_one_rank(rank):
    x = example(rank.device, torch.float32).detach()[rank.index, None].requires_grad_()
    outputs = Blocks(syncnorm.SyncBatchNorm).to(rank.device)(x)
    if rank.index == 1:
        outputs[0].retain_grad()
    outputs[-1].square().sum().backward()
    return x.grad.cpu()


def test_ranks_need_not_choose_alike(ranks):
    x = example("cpu")
    Blocks(TorchNorm).double()(x)[-1].square().sum().backward()
    assert_close(
        torch.cat(ranks.run(train_with_a_hook_on_one_rank)), x.grad.float(), rtol=1e-4, atol=1e-4
    )
