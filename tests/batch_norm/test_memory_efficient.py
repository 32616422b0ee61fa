"""Batch norm's backward from the output."""

import copy
import itertools
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import functional as F
from tests.batch_norm import loops
from tests.batch_norm.cases import lay_out
from tests.batch_norm.paths import by_each_path
from tests.support.cuda_runs import shape_beyond_the_chip
from tests.support.tolerances import error_floor

SHAPES = [(4, 16, 8, 8), (6, 8, 7, 7), (3, 5, 3, 11), (8, 48, 40, 40)]
LAYOUTS = ["contiguous", "channels_last", "misaligned channels_last"]


def new_layer(channels, slope, device, dtype=torch.float32, **options):
    activation = nn.LeakyReLU(slope) if slope else None
    layer = syncnorm.SyncBatchNorm(
        channels,
        device=device,
        dtype=dtype,
        activation=activation,
        memory_efficient=True,
        **options,
    )
    with torch.no_grad():
        if layer.weight is not None:
            layer.weight.uniform_(0.5, 2)[::2].neg_()
        if layer.bias is not None:
            layer.bias.normal_()
    return layer


def gradients(layer, x, residual, grad):
    leaves = [each.detach().requires_grad_() for each in (x, residual) if each is not None]
    output = layer(*leaves)
    return output, torch.autograd.grad(output, [*leaves, *layer.parameters()], grad)


def exact_from(output, layer, slope, x, residual, grad):
    """The gradients in float64, with the normalised value taken from the rounded output."""
    output, x, grad = output.double(), x.double(), grad.double()
    weight, bias = (each.double().view(-1, 1, 1) for each in layer.parameters())
    gate = torch.where(output > 0, 1.0, output.new_tensor(slope or 1.0))
    normalised = (output / gate - bias - (0 if residual is None else residual.double())) / weight
    grad, dims = grad * gate, (0, 2, 3)
    projected, variance = grad, layer.running_var.double().view(-1, 1, 1)
    if layer.training:
        along = normalised * (grad * normalised).mean(dims, keepdim=True)
        projected = grad - grad.mean(dims, keepdim=True) - along
        variance = x.var(dims, correction=0, keepdim=True)
    grad_input = projected * weight * (variance + layer.eps).rsqrt()
    of_residual = [] if residual is None else [grad]
    return [grad_input, *of_residual, (grad * normalised).sum(dims), grad.sum(dims)]


def check_gradients(run, layer, slope, x, residual, grad):
    output, ours = run(layer, x, residual, grad)
    exact = exact_from(output, layer, slope, x, residual, grad)
    for own, right in zip(ours, exact, strict=True):
        is_sum = right.dim() == 1  # whose terms can cancel
        scale = max(right.abs().max(), is_sum * (x.numel() / x.size(1)) ** 0.5)
        # With a residual, dz may be rounded before the second pass.
        allowed = (1 + (residual is not None)) * error_floor(own.dtype) * scale
        assert (own - right).abs().max() <= allowed, (x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("slope", [None, 0.01, 1.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_only_the_outputs_rounding_is_lost(device, dtype, slope, with_residual):
    for index, shape in enumerate(SHAPES):
        for layout, run in itertools.product(LAYOUTS, by_each_path(gradients, device)):
            layer = new_layer(shape[1], slope, device).train((index, layout) != (1, "contiguous"))
            x, residual, grad = (
                lay_out(torch.randn(shape, device=device).to(dtype), layout) for _ in range(3)
            )
            residual = residual if with_residual else None
            check_gradients(run, layer, slope, x, residual, grad)


@pytest.mark.gpu
def test_an_output_that_the_chip_has_no_room_for():
    shape = (*shape_beyond_the_chip(torch.bfloat16), 1, 1)
    x, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    layer = new_layer(shape[1], 0.01, "cuda")
    check_gradients(gradients, layer, 0.01, x, None, grad)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"affine": False}], ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("slope", [None, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equals_the_default_mode(device, dtype, slope, with_residual, options):
    layer = new_layer(8, slope, device, dtype, **options)
    default = copy.deepcopy(layer)
    default.memory_efficient = False
    x, residual, grad = (torch.randn(4, 8, 6, 6, device=device, dtype=dtype) for _ in range(3))
    arguments = (x, residual if with_residual else None, grad)
    assert_close(gradients(layer, *arguments), gradients(default, *arguments))


def test_the_input_is_freed(device):
    def is_kept(layer):
        x = torch.randn(4, 8, 6, 6, device=device, requires_grad=True) * 2
        storage = weakref.ref(x.untyped_storage())
        output = layer(x, torch.randn_like(x))
        del x
        return storage() is not None, output

    assert not is_kept(new_layer(8, 0.01, device))[0]
    assert is_kept(syncnorm.SyncBatchNorm(8, device=device, activation="leaky_relu"))[0]


@pytest.mark.parametrize(
    "activation",
    ["relu", "relu6", "hardswish", "gelu", nn.SiLU(), nn.LeakyReLU(0.0), nn.LeakyReLU(-0.5)],
)
def test_an_activation_with_no_inverse_is_refused_by_name(activation):
    options = {"activation": activation, "memory_efficient": True}
    for call in (
        lambda: syncnorm.SyncBatchNorm(3, **options),
        lambda: F.sync_batch_norm(torch.randn(4, 3), None, None, training=True, **options),
    ):
        with pytest.raises(ValueError, match="can't be inverted") as error:
            call()
        assert repr(activation) in str(error.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_zero_weight_is_named_once_and_spoils_nothing_else(device, layout):
    model = nn.Sequential(new_layer(8, 0.01, device))
    layer = syncnorm.convert(model)[0]
    with torch.no_grad():
        layer.weight[3] = 0
    default = copy.deepcopy(layer)
    default.memory_efficient = False
    x, grad = (lay_out(torch.randn(4, 8, 6, 6, device=device), layout) for _ in range(2))
    with pytest.warns(UserWarning, match=r"(?s)^0, a SyncBatchNorm.*1 of 8 weights are zero"):
        gradients(layer, x, None, grad)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _, ours = gradients(layer, x, None, grad)
    _, expected = gradients(default, x, None, grad)
    expected[1][3] = 0
    assert_close(ours, expected)


def test_conversion_and_loading_name_zero_weights():
    model = nn.Sequential(nn.BatchNorm1d(4))
    nn.init.zeros_(model[0].weight)
    with pytest.warns(UserWarning, match=r"^0, a .*4 of 4 weights"):
        syncnorm.convert(model, memory_efficient=True)
    with pytest.warns(UserWarning, match=r"^0.weight of .*4 of 4 weights"):
        model.load_state_dict(model.state_dict())


def test_what_needs_more_than_the_output_says_so(device):
    layer, x = new_layer(3, None, device), torch.randn(4, 3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="memory_efficient=True keeps its output"):
        layer(x).relu_().sum().backward()
    with pytest.raises(RuntimeError, match="create_graph=True needs the input"):
        torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)


def overwriting_models(norm, device):
    layers = nn.Linear(4, 4), norm(4), nn.ReLU(inplace=True), nn.Linear(4, 4)
    theirs = nn.Sequential(*layers).to(device)
    return syncnorm.convert(copy.deepcopy(theirs), memory_efficient=True), theirs


@pytest.mark.parametrize(
    ("norm", "words"), [(nn.BatchNorm1d, "backward of layer '1'"), (nn.LayerNorm, "inplace")]
)
def test_an_overwritten_output_is_refused_inside_a_checkpoint(device, norm, words):
    ours, _ = overwriting_models(norm, device)
    output = checkpoint(ours, torch.randn(6, 4, device=device), use_reentrant=False)
    with pytest.raises(RuntimeError, match=words):
        output.square().sum().backward()


def test_an_overwritten_residual_is_refused_inside_a_checkpoint(device):
    layer = new_layer(4, None, device)

    def block(x):
        residual = x * 2
        return layer(x, residual) * residual.add_(1)

    x = torch.randn(6, 4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"the residual .* inplace"):
        checkpoint(block, x, use_reentrant=False).sum().backward()


def unchanged(tensor):
    return tensor


def filled_copy(tensor):
    return torch.empty_like(tensor).copy_(tensor)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("pack", [torch.detach, lambda x: x.data], ids=["detach", "data"])
def test_hooks_that_keep_an_alias_do_not_hide_overwriting(device, norm, pack):
    ours, _ = overwriting_models(norm, device)
    with torch.autograd.graph.saved_tensors_hooks(pack, unchanged):
        output = ours(torch.randn(6, 4, device=device))
    with pytest.raises(RuntimeError, match="memory_efficient=True has been modified"):
        output.square().sum().backward()


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize(
    "hooks",
    [(torch.clone, torch.clone), (filled_copy, unchanged)],
    ids=["clone", "copy_"],
)
def test_hooks_that_copy_the_output_allow_overwriting_it(device, norm, hooks):
    models, x = overwriting_models(norm, device), torch.randn(6, 4, device=device)
    for model in models:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            model(x).square().sum().backward()
    assert_close(*(model[0].weight.grad for model in models))


def test_a_checkpoints_offloaded_input_may_be_the_residual(device):
    layer = new_layer(4, None, device)
    x = torch.randn(6, 4, device=device, requires_grad=True)

    def loss_of(x):
        return layer(x.sin(), x).square().sum()

    with torch.autograd.graph.saved_tensors_hooks(filled_copy, unchanged):
        loss = checkpoint(loss_of, x, use_reentrant=False)
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(loss_of(x), x))


def test_an_overwritten_output_is_refused_though_the_next_layer_keeps_it(device):
    first, second = (new_layer(4, None, device) for _ in range(2))
    x = torch.randn(6, 4, device=device, requires_grad=True)
    output = checkpoint(lambda x: second(x, first(x).relu_()), x, use_reentrant=False)
    with pytest.raises(RuntimeError, match=r"the output .* inplace"):
        output.square().sum().backward()


def test_hooks_that_copy_the_output_let_it_go(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unchanged):
        output = new_layer(4, None, device)(torch.randn(6, 4, device=device))
    storage, loss = weakref.ref(output.untyped_storage()), output.sum()
    del output
    assert storage() is None
    loss.backward()


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_compiled_autograd_after_an_eager_checkpoint(device, norm):
    theirs = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, 4)).to(device)
    ours = syncnorm.convert(copy.deepcopy(theirs), memory_efficient=True)
    x = torch.randn(6, 4, device=device)
    theirs(x).square().sum().backward()
    loss = checkpoint(ours, x, use_reentrant=False).square().sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close(ours[0].weight.grad, theirs[0].weight.grad)


def test_inference_under_saved_tensor_hooks(device):
    layer, (x, residual) = new_layer(3, None, device), torch.randn(2, 4, 3, device=device)
    expected = layer(x, residual)
    with torch.inference_mode(), torch.autograd.graph.save_on_cpu():
        assert_close(layer(x, residual), expected)


def step_across_ranks(rank, compiled):
    model = syncnorm.convert(loops.torch_model(), memory_efficient=True).to(rank.device)
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    loops.loss_of(forward(loops.batch(rank.index).to(rank.device))).backward()
    return loops.outcome(model)


def leaky_block_loss(model, x, fused):
    hidden = model[0](x)
    linear, norm, _ = model[1]
    if not fused:
        return loops.loss_of(nn.LeakyReLU(0.2)(norm(linear(hidden)) + hidden))
    norm.activation = nn.LeakyReLU(0.2)
    return loops.loss_of(norm(linear(hidden), hidden))


def leaky_block_across_ranks(rank, exchange):
    model = syncnorm.convert(loops.torch_model(), memory_efficient=True, exchange=exchange)
    assert model[1][1].memory_efficient
    leaky_block_loss(
        model.to(rank.device), loops.batch(rank.index).to(rank.device), True
    ).backward()
    return loops.outcome(model)


def test_an_activation_and_a_residual_across_ranks(ranks):
    reference = loops.torch_model().double()
    leaky_block_loss(reference, loops.joined_batch(), False).backward()
    for exchange in ("auto", "peer") if ranks.device == "cuda" else ("auto",):
        loops.assert_follows(ranks.run(leaky_block_across_ranks, exchange), reference)


@pytest.mark.parametrize("compiled", [False, True])
def test_across_ranks(ranks, compiled):
    reference = loops.torch_model().double()
    loops.loss_of(reference(loops.joined_batch())).backward()
    loops.assert_follows(ranks.run(step_across_ranks, compiled), reference)
