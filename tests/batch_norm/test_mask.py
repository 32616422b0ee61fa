"""`mask=`: padding stays out of the statistics, and gets zeros."""

import copy
import functools

import pytest
import torch
from torch import func, fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import functional as F
from tests.batch_norm.cases import ACTIVATIONS, Case, check_alone, padded
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.batch_norm.loops import assert_near
from tests.support.collectives import collectives_during
from tests.support.cpu_graphs import graphs_on

CHANNELS, LENGTH = 3, 7
LENGTHS = (7, 0, 2, 5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, activation, training):
    options = {"valid": (0.6,), "activation": activation, "training": training}
    for case in (
        Case([(5, 4, 37)], seed=1, **options),
        Case([(3, 16, 8, 8)], torch.bfloat16, layout="channels_last", residual=True, **options),
        Case([(4, 3, 64)], torch.float16, residual=True, seed=2, **options),
        Case([(21, 5)], torch.float64, layout="strided", residual=True, **options),
    ):
        check_alone(case, device)


class Blocks(nn.Module):
    """Two layers, the second with the first's output as its residual."""

    def __init__(self, activation="leaky_relu", **options):
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.ModuleList(
            syncnorm.SyncBatchNorm(CHANNELS, activation=activation, **options) for _ in range(2)
        )
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x, mask):
        hidden = self.norms[0](x, x.flip(1), mask=mask)
        return self.norms[1](hidden.sin(), hidden, mask=mask)


def on_valid_positions(model, x, mask):
    """What `model(x, mask)` must give, from torch's batch norm on the valid positions alone."""

    def block(norm, input, residual):
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        if norm.training and norm.track_running_stats:
            norm.num_batches_tracked += 1
        z = nn.functional.batch_norm(input, *state, norm.training or state[0] is None) + residual
        return getattr(nn.functional, norm.activation)(z) if norm.activation else z

    rows = x.transpose(1, 2)[mask]
    hidden = block(model.norms[0], rows, rows.flip(1))
    output = block(model.norms[1], hidden.sin(), hidden)
    return x.new_zeros(*mask.shape, CHANNELS).index_put((mask,), output).transpose(1, 2)


def batch(lengths=LENGTHS, device="cpu"):
    """An input with NaN in its padding, and its mask."""
    mask = torch.arange(LENGTH) < torch.tensor(lengths, dtype=torch.int64)[:, None]
    generator = torch.Generator().manual_seed(sum(lengths))
    x = padded(torch.randn(sum(lengths), CHANNELS, generator=generator) + 1, mask)
    return x.contiguous().to(device), mask.to(device)


def first_derivatives(forward, model, x, mask):
    x = x.clone().requires_grad_()
    output = forward(x, mask)
    return output, *torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])


def second_derivatives(forward, model, x, mask):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(forward(x, mask).sin().sum(), x, create_graph=True)
    return slope, *torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def assert_follows_float64(model, x, mask, forward=None, derivatives=first_derivatives):
    twin = copy.deepcopy(model).cpu().double()
    exact_forward = functools.partial(on_valid_positions, twin)
    exact = [*derivatives(exact_forward, twin, x.cpu().double(), mask.cpu()), *twin.buffers()]
    ours = [*derivatives(model if forward is None else forward, model, x, mask), *model.buffers()]
    assert_all_near(ours, exact)
    assert not any(each.transpose(1, 2)[~mask].any() for each in ours[:2])


def assert_all_near(ours, exact):
    assert_near(*({index: each.cpu() for index, each in enumerate(both)} for both in (ours, exact)))


def compiled(function, backend="aot_eager_decomp_partition", **options):
    forget_compiled_graphs()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def checkpointed(model):
    return lambda x, mask: checkpoint(model, x, mask, use_reentrant=False)


@pytest.mark.parametrize("derivatives", [first_derivatives, second_derivatives])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_chain_of_residuals(device, activation, training, derivatives):
    model = Blocks(activation).to(device).train(training)
    assert_follows_float64(model, *batch(device=device), derivatives=derivatives)


@pytest.mark.parametrize("activation", [None, nn.LeakyReLU(0.5)], ids=str)
def test_backward_from_the_output(device, activation):
    models = [Blocks(activation, memory_efficient=each).to(device) for each in (True, False)]
    assert_all_near(*(first_derivatives(each, each, *batch(device=device)) for each in models))


WAYS = {
    "checkpoint": (checkpointed, True, {}),
    "compiled_checkpoint": (lambda model: compiled(checkpointed(model)), True, {}),
    "compiled_eval": (compiled, False, {"activation": "silu"}),
    "compiled_eval_on_the_batch": (compiled, False, {"track_running_stats": False}),
    "inductor": (functools.partial(compiled, backend="inductor"), True, {"activation": None}),
    "fx": (fx.symbolic_trace, True, {}),
}


@pytest.mark.parametrize("name", WAYS)
def test_ways_to_run(device, name):
    wrap, training, options = WAYS[name]
    model = Blocks(**options).to(device).train(training)
    assert_follows_float64(model, *batch(device=device), wrap(model))


def test_one_compiled_graph_serves_any_mask_and_batch(device):
    model = Blocks().to(device)
    forward = compiled(model, dynamic=True)
    for step, lengths in enumerate([LENGTHS, (1, 6, 6, 3, 7), (4, 4)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_follows_float64(model, *batch(lengths, device), forward)


def test_an_exported_model_needs_none_of_our_operators():
    model, inputs = Blocks().eval(), batch()
    program = torch.export.export(model, inputs)
    assert "syncnorm" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(*inputs), on_valid_positions(model, *inputs))


def test_the_function(device):
    x, mask = batch(device=device)
    running = torch.zeros(CHANNELS, device=device), torch.ones(CHANNELS, device=device)
    output = F.sync_batch_norm(x, *running, training=True, momentum=1.0, mask=mask)
    rows = x.transpose(1, 2)[mask]
    assert_close(running, (rows.mean(0), rows.var(0)))
    assert_close(
        output.transpose(1, 2)[mask], nn.functional.batch_norm(rows, None, None, None, None, True)
    )


@pytest.mark.parametrize("training", [True, False])
def test_torch_func(device, training):
    model = Blocks("silu", track_running_stats=not training).to(device).train(training)
    x, mask = batch(device=device)
    output, grad, *_ = first_derivatives(
        functools.partial(on_valid_positions, model), model, x, mask
    )
    direction = x.cos()

    def loss(x):
        return model(x, mask).sin().sum()

    ours = [func.grad(loss)(x), func.jvp(loss, (x,), (direction,))[1]]
    ours += func.vmap(model)(torch.stack([x, x.flip(2)]), torch.stack([mask, mask.flip(1)]))
    assert_all_near(ours, [grad, (grad * direction).nansum(), output, output.flip(2)])


def test_forward_mode_tracks_the_valid_positions(device):
    model, (x, mask) = Blocks().to(device), batch(device=device)
    twin = copy.deepcopy(model)
    on_valid_positions(twin, x, mask)
    with torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x), mask)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("lengths", [(0, 0), (0, 1)], ids=["none", "one"])
def test_too_few_valid_positions_leave_no_trace(device, lengths):
    norm = syncnorm.SyncBatchNorm(CHANNELS, device=device)
    nn.init.constant_(norm.bias, 0.5)
    before, (x, mask) = copy.deepcopy(norm.state_dict()), batch(lengths, device)
    output, *grads = first_derivatives(lambda x, mask: norm(x, mask=mask), norm, x, mask)
    assert_close(norm.state_dict(), before, rtol=0, atol=0)
    # A lone value's inverse deviation is eps ** -0.5, which magnifies its rounding.
    assert_close(output, 0.5 * mask.unsqueeze(1).expand_as(x), rtol=0, atol=1e-4)
    assert not grads[0].any()
    assert all(each.isfinite().all() for each in grads)


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_a_mask_that_changes_before_backward_is_an_error(device, wrap):
    x, mask = batch(device=device)
    loss = wrap(Blocks().to(device))(x.requires_grad_(), mask).sum()
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


MASK = torch.ones(4, LENGTH, dtype=torch.bool)


@pytest.mark.parametrize("is_compiled_eval", [False, True])
@pytest.mark.parametrize(
    ("mask", "error"),
    [
        (MASK.float(), "mask has dtype Float"),
        (MASK[:1], r"mask has shape \[1, 7\].*needs \[4, 7\]"),
        (MASK[:, None], r"mask has shape \[4, 1, 7\]"),
        (MASK.to("meta"), "mask is on meta"),
        (MASK.tolist(), "argument 'mask' but instead found type '.*list'"),
    ],
)
def test_a_wrong_mask_is_refused(mask, error, is_compiled_eval):
    norm = syncnorm.SyncBatchNorm(CHANNELS).train(not is_compiled_eval)
    with pytest.raises(RuntimeError, match=error):
        (compiled(norm) if is_compiled_eval else norm)(batch()[0], mask=mask)
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("shape", [(4, 1, LENGTH), (4, CHANNELS, LENGTH)])
def test_compiled_eval_refuses_a_mask_in_the_residual_s_place(shape):
    with pytest.raises(RuntimeError, match=r"residual has (shape|dtype Bool)"):
        compiled(syncnorm.SyncBatchNorm(CHANNELS).eval())(batch()[0], MASK[:, None].expand(shape))


def test_a_mask_goes_with_no_sample_scale():
    x, mask = batch()
    with pytest.raises(ValueError, match="mask can't go with sample_scale"):
        syncnorm.SyncBatchNorm(CHANNELS)._normalise(x, x, None, torch.ones(4), mask)


class Activated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = syncnorm.SyncBatchNorm(CHANNELS), nn.ReLU()

    def forward(self, x, mask):
        return self.activation(self.norm(x, mask=mask))


def test_fusing_keeps_the_mask():
    assert_close(syncnorm.convert(Activated(), fuse=True)(*batch()), Activated()(*batch()))


class Subclass(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(CHANNELS)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(CHANNELS), nn.LazyBatchNorm1d, Subclass])
def test_a_converted_layer_takes_one_unless_torch_is_patched(make, monkeypatch):
    norm, (x, mask) = syncnorm.convert(make()), batch()
    assert_close(norm(x, mask=mask), syncnorm.SyncBatchNorm(CHANNELS)(x, mask=mask))
    monkeypatch.setattr(nn.BatchNorm1d, "forward", lambda self, input: input)
    with pytest.raises(RuntimeError, match="the patch would ignore the mask"):
        norm(x, mask=mask)


def test_a_graphed_model_follows_each_batch_s_mask(device):
    model = Blocks().to(device)
    twin, (x, mask) = copy.deepcopy(model), batch(device=device)
    with graphs_on(device) as replays:
        syncnorm.graphed(model, x.requires_grad_(), mask)
        for lengths in (1, 7, 7, 3), (0, 0, 0, 0), LENGTHS:
            inputs = batch(lengths, device)
            assert_close(*(first_derivatives(each, each, *inputs) for each in (model, twin)))
    assert replays == [0, 1] * 3
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_mask_at_each_replay():
    """A capture also shows that the host never waits for the count."""
    model, inputs = Blocks().cuda(), batch(device="cuda")
    twin, spare, graph = copy.deepcopy(model), copy.deepcopy(model), torch.cuda.CUDAGraph()
    first_derivatives(spare, spare, *inputs)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed = first_derivatives(model, model, *inputs)
    for lengths in (1, 7, 7, 3), (0, 0, 0, 0), LENGTHS:
        for static, new in zip(inputs, batch(lengths), strict=True):
            static.copy_(new)
        graph.replay()
        assert_close(replayed, first_derivatives(twin, twin, *inputs), rtol=0, atol=0)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


# The second rank is all padding, the third passes no mask, and the fourth is empty.
BY_RANK = [LENGTHS, (0, 0), (7,), ()]


def run_across_ranks(rank, derivatives, is_compiled):
    model = syncnorm.convert(Blocks("silu")).to(rank.device)
    x, mask = batch(BY_RANK[rank.index], rank.device)
    forward = compiled(model) if is_compiled and rank.index < 3 else model
    step = functools.partial(derivatives, forward, model, x, None if rank.index == 2 else mask)
    step()
    collectives, results = collectives_during(step)
    return len(collectives), [each.detach().cpu() for each in (*results, *model.buffers())]


@pytest.mark.parametrize(
    ("derivatives", "is_compiled"),
    [(first_derivatives, False), (first_derivatives, True), (second_derivatives, False)],
)
def test_ranks_act_as_one_device_with_all_valid_positions(ranks, derivatives, is_compiled):
    counts, results = zip(*ranks.run(run_across_ranks, derivatives, is_compiled), strict=True)
    twin = Blocks("silu").double()
    x, mask = (torch.cat(parts) for parts in zip(*map(batch, BY_RANK), strict=True))
    for _ in range(2):
        exact = derivatives(functools.partial(on_valid_positions, twin), twin, x.double(), mask)
    parts = list(zip(*results, strict=True))
    ours = [*map(torch.cat, parts[:2]), *map(sum, parts[2 : len(exact)])]
    for own in results:
        assert_all_near([*ours, *own[len(exact) :]], [*exact, *twin.buffers()])
    if derivatives is first_derivatives:
        assert counts == (4,) * 4  # one for each layer and direction, as without a mask
