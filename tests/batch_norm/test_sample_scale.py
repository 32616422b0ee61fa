"""The scale for each sample that goes between the norm and its residual, as drop-path's does."""

import copy
import functools

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.batch_norm.cases import ACTIVATIONS, Case, check_alone
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.batch_norm.direct_calls import frozen_call, operands

DTYPES = FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
LAYOUTS = ["contiguous", "channels_last", "misaligned contiguous", "strided"]
SCALE = (1.25, 0.0, 2.0, -0.5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, activation, training):
    options = {"activation": activation, "residual": True, "training": training}
    for dtype, shape in zip(DTYPES, [(5, 4, 7, 9), (6, 16, 8, 8), (5, 13, 7, 7)], strict=True):
        for layout in LAYOUTS[:2]:
            check_alone(Case([shape], dtype, layout=layout, sample_scale=dtype, **options), device)


@pytest.mark.parametrize(
    "shape",
    [
        (300, 16),  # a sample is one row
        (9, 5),  # and is less than a vector
        (3000, 72),  # a cluster shares the columns
        (7, 3, 4, 6),  # samples of whole vectors in folded rows
        (40, 8, 7, 7),  # and in ragged planes
        (5, 5, 3, 11),  # a vector would straddle two samples
        (6, 2, 96, 96),  # blocks share a channel
    ],
    ids=str,
)
def test_each_traversal_and_dtype_of_scale(device, shape):
    for layout, dtype in zip(LAYOUTS, [FP32, FP16, torch.float64, BF16], strict=True):
        options = {"activation": "relu", "residual": True, "sample_scale": dtype}
        check_alone(Case([shape], BF16, layout=layout, **options), device)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_elements_than_32_bits_can_index(layout):
    """Copies of one small batch have that batch's statistics, and so its output and gradient."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    layer = syncnorm.SyncBatchNorm(8, device="cuda")
    small = torch.randn(3, 8, 33, 33, device="cuda").to(BF16)
    scale = torch.tensor(SCALE[:3], device="cuda")

    def extremes(copies):
        shape = (3 * copies, *small.shape[1:])
        x = torch.empty(shape, device="cuda", dtype=BF16, memory_format=layout)
        x.unflatten(0, (copies, 3)).copy_(small)
        output = layer._normalise(x.requires_grad_(), x.detach(), None, scale.repeat(copies))
        (grad,) = torch.autograd.grad(output, x, x.detach())
        return [
            tuple(each.detach().unflatten(0, (copies, 3)).aminmax(dim=0)) for each in (output, grad)
        ]

    # One rounding, and the error of long sums in float32.
    assert_close(extremes(2**31 // small.numel() + 100), extremes(1), rtol=2**-7, atol=1e-3)


class Block(nn.Module):
    """Fused with our norm, and in separate calls with torch's."""

    def __init__(self, norm, activation):
        super().__init__()
        self.norm, self.activation = norm, ACTIVATIONS[activation]
        self.fused = self.activation if activation else None

    def forward(self, x, scale):
        if isinstance(self.norm, syncnorm.SyncBatchNorm):
            return self.norm._normalise(x, x.cos(), self.fused, scale)
        return self.activation(self.norm(x) * scale[:, None, None] + x.cos())


def blocks(device, activation, *, training=True, tracks=True, **options):
    settings = {"device": device, "track_running_stats": tracks}
    theirs = nn.BatchNorm1d(3, **settings)
    nn.init.uniform_(theirs.weight, 0.5, 1.5)
    nn.init.uniform_(theirs.bias, -1, 1)
    ours = syncnorm.SyncBatchNorm(3, **settings, **options)
    ours.load_state_dict(theirs.state_dict())
    return [Block(norm, activation).train(training) for norm in (ours, theirs)]


def first_derivatives(block, x, scale, forward=None):
    x = x.clone().requires_grad_()
    output = (block if forward is None else forward)(x, scale)
    return output, torch.autograd.grad(output.sin().sum(), [x, *block.parameters()])


def second_derivatives(block, x, scale):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(block(x, scale).sin().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.sin().sum(), [x, *block.parameters()])


def in_a_checkpoint(block, x, scale):
    forward = functools.partial(checkpoint, block, use_reentrant=False)
    return first_derivatives(block, x, scale, forward)


def assert_as_torch(run, pair, device):
    x, scale = torch.randn(4, 3, 8, device=device), torch.tensor(SCALE, device=device)
    assert_close(run(pair[0], x, scale), run(pair[1], x, scale), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("run", [second_derivatives, in_a_checkpoint])
def test_autograd_s_other_ways(device, run, activation, training):
    assert_as_torch(run, blocks(device, activation, training=training), device)


@pytest.mark.parametrize("activation", [None, "leaky_relu"])
def test_a_memory_efficient_layer_keeps_its_input_for_this_call(device, activation):
    assert_as_torch(first_derivatives, blocks(device, activation, memory_efficient=True), device)


def test_torch_func(device):
    def run(block, x, scale):
        gradient = func.grad(lambda x, scale: block(x, scale).sin().sum())
        scales = torch.stack([scale, scale.flip(0)])
        tangent = func.jvp(lambda x: block(x, scale), (x,), (x.sin(),))
        return func.vmap(gradient, (None, 0))(x, scales), tangent

    assert_as_torch(run, blocks(device, "silu", tracks=False), device)


def compiled(function, **options):
    forget_compiled_graphs()
    return torch.compile(function, fullgraph=True, **options)


@pytest.mark.parametrize("way", ["training", "eval", "checkpoint"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_compiled_for_any_batch(device, activation, way):
    ours, theirs = blocks(device, activation, training=way != "eval")
    recomputed = functools.partial(checkpoint, ours, use_reentrant=False)
    whole = recomputed if way == "checkpoint" else ours
    forward = compiled(lambda x, scale: whole(x, scale), backend="aot_eager", dynamic=True)
    for samples in 4, 6:
        x, scale = torch.randn(samples, 3, 8, device=device), torch.rand(samples, device=device)
        expected = first_derivatives(theirs, x, scale)
        with torch.compiler.set_stance("fail_on_recompile" if samples > 4 else "default"):
            results = first_derivatives(ours, x, scale, forward)
        assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert_close(ours.state_dict(), theirs.state_dict())


def run_across_ranks(rank, block, inputs, scales):
    block = syncnorm.convert(copy.deepcopy(block)).to(rank.device)
    assert isinstance(block.norm, syncnorm.SyncBatchNorm)
    x, scale = inputs[rank.index].to(rank.device), scales[rank.index].to(rank.device)
    output, (grad, *_) = first_derivatives(block, x, scale, compiled(block, dynamic=False))
    _, (second, *_) = second_derivatives(block, x, scale)
    return [each.detach().cpu() for each in (output, grad, second)]


def test_inductor_and_second_derivatives_across_ranks_of_which_one_is_empty(ranks):
    _, block = blocks("cpu", "silu")
    x, scale, sizes = torch.randn(8, 3, 8), torch.tensor(SCALE * 2), [3, 0, 3, 2]
    parts = ranks.run(run_across_ranks, block, x.split(sizes), scale.split(sizes))
    output, (grad, *_) = first_derivatives(block, x, scale)
    _, (second, *_) = second_derivatives(block, x, scale)
    ours = [torch.cat(each) for each in zip(*parts, strict=True)]
    assert_close(ours, [output, grad, second], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_frozen_call(device, activation):
    x, residual, state = operands(device)
    scale = torch.tensor(SCALE, device=device)
    ours = frozen_call(x, residual, state, activation, sample_scale=scale)
    scaled = nn.functional.batch_norm(x, **state) * scale.view(-1, 1, 1, 1)
    results = [
        (output, torch.autograd.grad(output.sin().sum(), [x, residual]))
        for output in (ours, ACTIVATIONS[activation](scaled + residual))
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"residual": None}, "needs a residual"),
        ({"sample_scale": torch.ones(1)}, "has 4 samples"),
        ({"sample_scale": torch.ones(4, 1, 1, 1)}, "has 4 samples"),
        ({"sample_scale": torch.ones(4, dtype=torch.bool)}, "has dtype Bool"),
        ({"sample_scale": torch.ones(4, device="meta")}, "is on meta"),
        ({"sample_scale": torch.ones(4, requires_grad=True)}, "not differentiable"),
        ({"memory_efficient": True}, "from_output"),
        ({"activation": "relu6"}, "activation of kind 4"),
    ],
)
def test_what_the_operator_refuses(changes, error):
    x, residual, state = operands("cpu")
    with pytest.raises((RuntimeError, ValueError), match=error):
        frozen_call(
            x, state=state, **{"residual": residual, "sample_scale": torch.ones(4)} | changes
        )
