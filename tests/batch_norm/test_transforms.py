"""Training layers under torch.compile and in CUDA graphs, across ranks."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils import checkpoint

import syncnorm
from syncnorm import functional as F
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.batch_norm.loops import (
    CHANNELS,
    assert_follows,
    assert_near,
    batch,
    joined_batch,
    loss_of,
    on_cpu,
    our_model,
    outcome,
    torch_model,
)
from tests.support.collectives import collectives_during


def compiled(function, backend="inductor", **options):
    """The function, and a counter of its graphs."""
    forget_compiled_graphs()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


GROWING = [(3, 2), (5, 4), (2, 7)]  # by step, then by rank of a pair


def run_dynamic(rank):
    groups = [rank.group(members) for members in ((0, 1), (2, 3))]
    model = our_model(rank, groups[rank.index // 2], momentum=None)
    forward = compiled(model, dynamic=True)[0] if rank.index < 3 else model  # eager can join in
    for step, sizes in enumerate(GROWING):
        x = batch(rank.index % 2, step + rank.index // 2, sizes).to(rank.device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss_of(forward(x)).backward()
    return outcome(model)


def test_one_graph_serves_changing_uneven_batches_in_sub_groups(ranks):
    outcomes = ranks.run(run_dynamic)
    for pair in 0, 1:
        reference = torch_model(momentum=None).double()
        for step, sizes in enumerate(GROWING):
            loss_of(reference(joined_batch(step + pair, sizes))).backward()
        assert_follows(outcomes[2 * pair : 2 * pair + 2], reference)


class Branches(nn.Module):
    """Three layers of one width that no data orders."""

    def __init__(self, checkpointed=False, **options):
        super().__init__()
        self.checkpointed = checkpointed
        self.norms = nn.ModuleList(nn.BatchNorm1d(CHANNELS, **options) for _ in range(3))

    def forward(self, inputs):
        def branch(norm, x):
            return norm(x.repeat(1, 1, 8)).tanh().sum(2)

        if self.checkpointed:
            branch = functools.partial(checkpoint.checkpoint, branch, use_reentrant=False)
        return [branch(norm, x) for norm, x in zip(self.norms, inputs, strict=True)]


def branch_sizes(branch):
    """A different branch is the largest on each of three ranks; the fourth is empty."""
    return [(400, 20, 2)[(branch + index) % 3] for index in range(3)] + [0]


def step_through_branches(forward, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    sum(loss_of(output / 48) for output in forward(inputs)).backward()
    return [x.grad.cpu() for x in inputs]


def run_branches(rank, options):
    model = syncnorm.convert(Branches(**options)).to(rank.device)
    forward, counter = compiled(model, dynamic=False)
    for _ in range(2):
        inputs = [batch(rank.index, each, branch_sizes(each)).to(rank.device) for each in range(3)]
        collectives, grads = collectives_during(
            functools.partial(step_through_branches, forward, inputs)
        )
    assert counter.frame_count == 1
    assert collectives == ["c10d::allreduce_"] * 6
    return outcome(model), grads


@pytest.mark.parametrize("options", [{"affine": False}, {"checkpointed": True}], ids=str)
def test_independent_branches_exchange_in_the_programs_order(ranks, options):
    reference = Branches(**options | {"checkpointed": False}).double()
    for _ in range(2):
        inputs = [joined_batch(each, branch_sizes(each)) for each in range(3)]
        exact = step_through_branches(reference, inputs)
    outcomes, grads = zip(*ranks.run(run_branches, options), strict=True)
    assert_follows(outcomes, reference)
    ours = [torch.cat(parts) for parts in zip(*grads, strict=True)]
    assert_near(dict(enumerate(ours)), dict(enumerate(exact)))


def run_with_an_unused_output(rank):
    """Inductor drops an empty operand of cat, and no running statistic needs the message."""
    norm = syncnorm.SyncBatchNorm(CHANNELS, track_running_stats=False, device=rank.device)

    def forward(x, extra):
        with torch.no_grad():
            target = norm(x)  # backward has x, and so could repeat this exchange
        return torch.cat([norm(x), target + x.sin(), extra])

    x = batch(rank.index).to(rank.device).requires_grad_()
    extra = x.new_ones(1, *x.shape[1:]).requires_grad_()
    ours, _ = compiled(forward, dynamic=False)
    loss_of(ours(x, extra)).backward()
    in_forward, output = collectives_during(lambda: ours(x, extra))
    in_backward, _ = collectives_during(loss_of(output).backward)
    with torch.no_grad():
        in_inference, _ = collectives_during(lambda: ours(x, extra))
        assert_close(output, forward(x, extra))
    return len(in_forward), len(in_backward), len(in_inference)


def test_a_rank_that_uses_no_result_still_exchanges_once_each_way(ranks):
    assert ranks.run(run_with_an_unused_output) == [(2, 1, 2)] * 4


def run_under_ddp(rank, outside):
    model = our_model(rank)
    if outside:  # DDP then splits the graph at its buckets
        torch.compiler.reset()
        forward = torch.compile(DDP(model, bucket_cap_mb=1e-4), backend="aot_eager")
    else:
        forward = DDP(compiled(model)[0])
    with mock.patch("torch.distributed._DEFAULT_FIRST_BUCKET_BYTES", 1):
        for step in range(3):
            loss_of(forward(batch(rank.index, step).to(rank.device))).backward()
    return outcome(model)


@pytest.mark.parametrize("outside", [False, True], ids=["inside", "outside"])
def test_compiled_with_ddp(ranks, outside):
    reference = torch_model().double()
    for step in range(3):
        loss_of(reference(joined_batch(step))).backward()
    assert_follows(ranks.run(run_under_ddp, outside), reference, ddp=True)


def run_checkpoint_and_compile(rank, inside):
    model = our_model(rank)
    recomputed = functools.partial(checkpoint.checkpoint, use_reentrant=False)
    if inside:
        forward, _ = compiled(lambda x: recomputed(model, x), "aot_eager")
    else:
        forward = functools.partial(recomputed, compiled(model, "aot_eager")[0])
    losses = [loss_of(forward(batch(rank.index, step).to(rank.device))) for step in range(2)]
    sum(losses).backward()
    return outcome(model)


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_a_checkpoint_and_a_compiled_graph_track_each_batch_once(ranks, inside):
    reference = torch_model().double()
    sum(loss_of(reference(joined_batch(step))) for step in range(2)).backward()
    assert_follows(ranks.run(run_checkpoint_and_compile, inside), reference)


def run_regrouped(rank):
    groups = [rank.group(members) for members in ((0,), (1,), (2,), (3,), (0, 1), (2, 3))]
    model = our_model(rank)
    forward, _ = compiled(model, "aot_eager")
    x, results = batch(rank.index, sizes=(2,) * 4).to(rank.device), []
    for group in groups[rank.index], groups[4 + rank.index // 2], None:
        for _, norm, _ in model:
            norm.process_group = group
        with torch.no_grad():
            assert_close(forward(x), model(x))
            results.append(len(collectives_during(functools.partial(forward, x))[0]))
    return results


def test_a_compiled_model_follows_a_change_of_group(ranks):
    assert ranks.run(run_regrouped) == [[0, 2, 2]] * 4


def run_block_by_block(rank):
    blocks = syncnorm.convert(nn.Sequential(*torch_model(), *torch_model())).to(rank.device)
    run_block, counter = compiled(lambda block, x: block(x), "aot_eager")
    x = batch(rank.index).to(rank.device).requires_grad_()
    for block in blocks:
        x = run_block(block, x)
    loss_of(x).backward()
    assert counter.frame_count == 2  # the second takes the tag as an argument
    return outcome(blocks)


def test_equal_blocks_with_other_names_share_a_graph(ranks):
    reference = nn.Sequential(*torch_model(), *torch_model()).double()
    loss_of(reference(joined_batch())).backward()
    assert_follows(ranks.run(run_block_by_block), reference)


def backward_twice(forward, x):
    loss = loss_of(forward(x))
    loss.backward(retain_graph=True)
    loss.backward()


def run_backward_twice(rank):
    model = our_model(rank)
    backward_twice(compiled(model, "aot_eager")[0], batch(rank.index).to(rank.device))
    return outcome(model)


def test_a_compiled_graph_can_be_retained(ranks):
    reference = torch_model().double()
    backward_twice(reference, joined_batch())
    assert_follows(ranks.run(run_backward_twice), reference)


def run_beside_other_collectives(rank):
    group = rank.group((0, 1))
    if rank.index > 1:
        return None
    norm = syncnorm.SyncBatchNorm(CHANNELS, process_group=group, device=rank.device)

    def total(x):
        value = x.repeat(1, 1, 8).tanh().cumsum(2).sum().view(1)
        dist.all_reduce(value, group=group)
        return value

    def forward(first, second, third):
        return total(first), norm(second.repeat(1, 1, 8)).tanh().sum(2), total(third)

    sizes = [(400, 20), (20, 400), (400, 20)]
    inputs = [batch(rank.index, step, each).to(rank.device) for step, each in enumerate(sizes)]
    with torch.no_grad():
        ours, eager = compiled(forward, dynamic=False)[0](*inputs), forward(*inputs)
    return on_cpu(enumerate(ours)), on_cpu(enumerate(eager))


def test_exchanges_keep_their_place_among_the_programs_own_collectives(ranks):
    for ours, eager in ranks.run(run_beside_other_collectives)[:2]:
        for index, value in eager.items():
            assert_near({index: ours[index]}, {index: value})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_the_compiled_function_gives_eager_bits(device, training, activation):
    def function(x, residual, weight, mean, variance):
        return F.sync_batch_norm(
            x, mean, variance, weight, None, training, residual=residual, activation=activation
        )

    results = []
    for each in function, compiled(function, "aot_eager", dynamic=True)[0]:
        torch.manual_seed(0)
        x = torch.randn(3, 5, 6, 7, device=device, dtype=torch.bfloat16)
        leaves = [x.to(memory_format=torch.channels_last), x.flip(0), torch.randn(5, device=device)]
        running = [torch.zeros(5, device=device), torch.ones(5, device=device)]
        output = each(*(leaf.requires_grad_() for leaf in leaves), *running)
        results.append([output, *running, *torch.autograd.grad(output, leaves, x)])
    assert_close(*results, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("name", "more"), [("sync_batch_norm", (0, False)), ("batch_norm", ())])
def test_the_operator_agrees_with_its_schema_and_its_shapes(device, name, more):
    syncnorm.SyncBatchNorm(1)
    x, residual = (torch.randn(3, 5, 4, device=device, requires_grad=True) for _ in range(2))
    weight, bias = (torch.randn(5, device=device, requires_grad=True) for _ in range(2))
    running = torch.zeros(5, device=device), torch.ones(5, device=device)
    arguments = (x, residual, weight, bias, *running, torch.tensor(0, device=device))
    options = (True, None, 1e-5, 3, 0.0, None)
    outcomes = torch.library.opcheck(getattr(torch.ops.syncnorm, name), arguments + options + more)
    assert set(outcomes.values()) == {"SUCCESS"}


def step(model, x):
    output = model(x)
    return [output.detach(), *torch.autograd.grad(loss_of(output), list(model.parameters()))]


def run_captured(rank, momentum, exchange="auto"):
    model = syncnorm.convert(torch_model(momentum=momentum), exchange=exchange).to(rank.device)
    eager, x = copy.deepcopy(model), batch(rank.index).to(rank.device)
    step(copy.deepcopy(model), x)
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may still be polling the events of earlier collectives.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed = step(model, x)
    for index in range(3):
        x.copy_(batch(rank.index, index))
        graph.replay()
        torch.cuda.synchronize()
        assert_close(replayed, step(eager, x), rtol=0, atol=0)
    return outcome(model)


def run_reduced_overhead(rank, momentum):
    model = our_model(rank, momentum=momentum)
    torch.compiler.reset()
    counters.clear()
    forward = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for index in range(3):
        loss_of(forward(batch(rank.index, index).to(rank.device))).backward()
        model.zero_grad()
    torch.cuda.synchronize()
    assert counters["inductor"]["cudagraph_skips"] == 0
    torch.compiler.reset()
    return outcome(model)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("task", "momentum"),
    [
        (run_captured, 0.1),
        (run_captured, None),
        pytest.param(functools.partial(run_captured, exchange="peer"), None, id="peer"),
        (run_reduced_overhead, 0.1),
    ],
)
def test_cuda_graphs_with_an_empty_rank_advance_the_statistics(ranks, task, momentum):
    reference = torch_model(momentum=momentum).double()
    for index in range(3):
        reference(joined_batch(index))
    assert_follows(ranks.run(task, momentum), reference)


def run_released_stages(rank):
    """With the arguments that a compile cache from before `memory_efficient` has."""
    ops, group = torch.ops.syncnorm, dist.group.WORLD.group_name
    x, grad = torch.randn(2, 6, CHANNELS, device=rank.device)
    message = ops.batch_norm_joint_statistics(x, 0, group, True)
    _, moments = ops.batch_norm_output(x, None, message, *[None] * 5, 0.1, 1e-5, 0, 0.0, 0, False)
    saved = grad, x, None, None, moments, None, None, 0, 0.0, 1
    own = ops.batch_norm_parameter_gradients(*saved)[0]
    joint = ops.batch_norm_joint_gradients(*saved, group, True, after=message)[0]
    ours = ops.batch_norm_data_gradient(grad, x, joint, moments, None, None, 0, 0.0, 1)
    dist.all_reduce(own)
    assert_close(own, joint)
    output = F.sync_batch_norm(x.requires_grad_(), None, None, training=True)
    return ours.cpu(), torch.autograd.grad(output, x, grad)[0].cpu()


def test_graphs_from_an_earlier_release_can_still_call_the_stages(ranks):
    for ours, expected in ranks.run(run_released_stages):
        assert_close(ours, expected)
