"""When ranks communicate, how often, and what a batch too small for statistics leaves behind."""

import pytest
import torch
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from tests.support.collectives import collectives_during


def count_collectives(rank, members, training, input_needs_grad, options):
    group = rank.group(members)
    if rank.index not in members:
        return None
    layer = syncnorm.SyncBatchNorm(4, process_group=group, device=rank.device, **options)
    layer.train(training)
    x = torch.randn(3, 4, 5, device=rank.device, requires_grad=input_needs_grad[rank.index])
    forward, output = collectives_during(lambda: layer(x))
    backward, _ = collectives_during(output.sum().backward)
    return forward, backward


@pytest.mark.parametrize(
    ("members", "training", "input_needs_grad", "options", "each_way"),
    [
        (range(4), True, [True] * 4, {}, 1),
        (range(4), True, [True, False, False, True], {}, 1),
        (range(4), True, [True] * 4, {"momentum": None}, 1),
        (range(4), True, [True] * 4, {"track_running_stats": False}, 1),
        (range(4), False, [True] * 4, {"exchange": "collective"}, 0),
        (range(4), False, [True] * 4, {"track_running_stats": False}, 0),
        (range(1), True, [True], {}, 0),
        (range(1), True, [True], {"exchange": "collective"}, 1),
    ],
)
def test_collectives_each_way(ranks, members, training, input_needs_grad, options, each_way):
    results = ranks.run(count_collectives, members, training, input_needs_grad, options)
    expected = ["c10d::allreduce_"] * each_way
    assert results[: len(members)] == [(expected, expected)] * len(members)


def batches_for(index):
    generator = torch.Generator().manual_seed(index)
    return [torch.randn(index + step, 3, 5, generator=generator) + step for step in range(3)]


def run_steps(rank, options):
    layer = syncnorm.SyncBatchNorm(3, device=rank.device, **options)
    outputs = [layer(batch.to(rank.device)).detach().cpu() for batch in batches_for(rank.index)]
    return outputs, layer.cpu().state_dict()


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"momentum": 1.0}, {"track_running_stats": False}], ids=str
)
def test_several_steps_follow_torch_on_the_joined_batches(ranks, options):
    outputs, states = zip(*ranks.run(run_steps, options), strict=True)
    reference = torch.nn.BatchNorm1d(3, dtype=torch.float64, **options)
    for step, parts in enumerate(zip(*map(batches_for, range(4)), strict=True)):
        expected = reference(torch.cat(parts).double()).float()
        assert_close(torch.cat([own[step] for own in outputs]), expected)
    for state in states:
        assert_close(state, reference.float().state_dict())
        assert_close(state, states[0], rtol=0, atol=0)


def run_tiny_batch(rank, sizes, momentum):
    layer = syncnorm.SyncBatchNorm(3, momentum=momentum, device=rank.device)
    torch.nn.init.constant_(layer.bias, 0.5)
    x = torch.full((sizes[rank.index], 3), 7.0, device=rank.device, requires_grad=True)
    output = layer(x)
    output.sum().backward()
    return output.detach().cpu(), x.grad.cpu(), layer.cpu()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (0, 1, 0, 0)], ids=str)
def test_one_value_or_none_in_all_leaves_the_running_statistics(ranks, sizes, momentum):
    results = ranks.run(run_tiny_batch, sizes, momentum)
    for size, (output, grad, layer) in zip(sizes, results, strict=True):
        assert torch.equal(output, torch.full((size, 3), 0.5))
        assert torch.equal(grad, torch.zeros(size, 3))
        assert layer.running_mean.tolist() == [0, 0, 0]
        assert layer.running_var.tolist() == [1, 1, 1]
        assert layer.num_batches_tracked == 0


def run_function(rank):
    x = torch.full((1, 2), float(rank.index), device=rank.device)
    return F.sync_batch_norm(x, None, None, training=True).cpu()


def test_the_function_synchronises_over_the_default_group(ranks):
    expected = torch.tensor([-3.0, -1.0, 1.0, 3.0])[:, None].expand(4, 2) / (5 + 4e-5) ** 0.5
    assert_close(torch.cat(ranks.run(run_function)), expected)


def run_compiled(rank):
    model = torch.nn.Sequential(torch.nn.Tanh(), syncnorm.SyncBatchNorm(3), torch.nn.Tanh())
    model.to(rank.device)
    x = batches_for(rank.index)[1].to(rank.device).requires_grad_()
    results = []
    for forward in model, torch.compile(model, backend="aot_eager"):
        output = forward(x)
        results.append([output.detach().cpu(), torch.autograd.grad(output.sum(), x)[0].cpu()])
    return results


def test_a_compiled_model_gives_eager_results(ranks):
    for eager, compiled in ranks.run(run_compiled):
        assert_close(compiled, eager)


def run_outside_own_group(rank):
    layer = syncnorm.SyncBatchNorm(2, process_group=rank.group([0]), device=rank.device)
    try:
        layer(torch.randn(3, 2, device=rank.device))
    except ValueError as error:
        return str(error)
    return None


def test_a_rank_outside_the_group_is_told_so(ranks):
    message = "this rank is not a member of the layer's process_group"
    assert ranks.run(run_outside_own_group) == [None, message, message, message]


def run_without_waiting(rank):
    layer = syncnorm.SyncBatchNorm(8, momentum=None, device=rank.device)
    x = torch.randn(rank.index, 8, 9, 9, device=rank.device, requires_grad=True)
    layer(x).sum().backward()  # the first exchange sets NCCL up
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return layer.num_batches_tracked.item()


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
def test_the_host_never_waits_for_the_device(ranks):
    assert ranks.run(run_without_waiting) == [2] * 4
