"""What real training loops do to a layer, on four ranks of which one is empty."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.parametrize import register_parametrization
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils import checkpoint

import syncnorm
from tests.batch_norm.loops import (
    SIZES,
    assert_follows,
    assert_near,
    batch,
    joined_batch,
    loss_of,
    on_cpu,
    our_model,
    outcome,
    penalised_loss,
    torch_model,
)
from tests.support.collectives import collectives_during


def checkpointed(block, x, mode):
    if mode == "nested":
        inner = functools.partial(checkpoint.checkpoint, block, use_reentrant=False)
        return checkpoint.checkpoint(inner, x, use_reentrant=True)
    if mode == "selective":
        saved = [torch.ops.aten.addmm.default]
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
        return checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=contexts)
    return checkpoint.checkpoint(block, x, use_reentrant=mode == "reentrant")


def run_checkpointed(rank, mode, momentum, dtype):
    model = our_model(rank, momentum=momentum).to(dtype)
    for step in range(2):
        x = batch(rank.index, step).to(rank.device, dtype).requires_grad_()
        for block in model:
            x = checkpointed(block, x, mode)
        loss_of(x).backward()
    return outcome(model)


@pytest.mark.parametrize(
    ("mode", "momentum", "dtype"),
    [
        ("reentrant", 0.1, torch.float32),
        ("not reentrant", 0.1, torch.float32),
        ("not reentrant", None, torch.float32),
        ("reentrant", None, torch.float64),
        ("nested", 0.1, torch.float32),
        ("selective", 0.1, torch.float32),
    ],
    ids=str,
)
def test_a_checkpointed_layer_tracks_each_batch_once(ranks, mode, momentum, dtype):
    reference = torch_model(momentum=momentum).double()
    for step in range(2):
        loss_of(reference(joined_batch(step))).backward()
    assert_follows(ranks.run(run_checkpointed, mode, momentum, dtype), reference)


@pytest.mark.parametrize(("name", "off"), [("track_running_stats", False), ("momentum", 0.0)])
def test_the_second_pass_tracks_if_a_wrapper_stopped_the_first(device, name, off):
    ours, theirs = syncnorm.SyncBatchNorm(3, device=device), nn.BatchNorm1d(3, device=device)

    def wrapped(x):
        with mock.patch.object(ours, name, getattr(ours, name) if torch.is_grad_enabled() else off):
            return ours(x)

    for forward in wrapped, wrapped, ours:
        x = torch.randn(5, 3, device=device, requires_grad=True)
        checkpointed(forward, x, "reentrant").sum().backward()
        theirs(x)
        assert_close(ours.running_mean, theirs.running_mean)


def run_overflow(rank, momentum):
    model = our_model(rank, momentum=momentum)
    parallel, optimiser = DDP(model), torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(rank.device.type, init_scale=4.0)
    finite = []
    for step in range(3):
        x = batch(rank.index, step).to(rank.device)
        if step == 0 and rank.index == 2:
            x[0, 3, 0] = torch.inf
        output = parallel(x)
        optimiser.zero_grad()
        scaler.scale(loss_of(output) * len(SIZES)).backward()
        scaler.step(optimiser)
        scaler.update()
        finite.append(output.isfinite().all().item())
    return finite, on_cpu(model.state_dict().items())


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_overflow_on_one_rank_is_a_step_that_never_was(ranks, momentum):
    reference = torch_model(momentum=momentum).double()
    optimiser = torch.optim.SGD(reference.parameters(), lr=0.01)
    for step in 1, 2:
        optimiser.zero_grad()
        loss_of(reference(joined_batch(step))).backward()
        optimiser.step()
    for size, (finite, state) in zip(SIZES, ranks.run(run_overflow, momentum), strict=True):
        assert finite == [size == 0, True, True]
        assert_near(state, dict(reference.state_dict()))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 40), (3, 1100), (3, 40_001)], ids=str)
def test_one_spoilt_channel_keeps_every_channel_from_tracking(device, shape, dtype, momentum):
    layer = syncnorm.SyncBatchNorm(shape[1], momentum=momentum, device=device, dtype=dtype)
    reference = nn.BatchNorm1d(shape[1], momentum=momentum, device=device, dtype=torch.float64)
    x = torch.randn(shape, device=device, dtype=dtype)
    for channel, poison in (0, torch.nan), (shape[1] // 2, -torch.inf), (-1, torch.inf):
        spoilt = x.clone()
        spoilt[1, channel] = poison
        assert layer(spoilt)[:, channel].isnan().all()
    assert_close(layer(x), reference(x.double()).to(dtype))
    assert_close(layer.state_dict(), reference.to(dtype).state_dict())


def test_a_variance_beyond_the_buffers_range_saturates(device):
    layer = syncnorm.SyncBatchNorm(1, device=device, dtype=torch.float16)
    output = layer(torch.tensor([[6e4], [-6e4]], device=device, dtype=torch.float16))
    assert output.flatten().tolist() == [1, -1]
    assert layer.running_var.item() == torch.finfo(torch.float16).max


def run_too_few_values(rank, sizes, create_graph):
    layer = syncnorm.SyncBatchNorm(3, activation="silu", device=rank.device)
    x = torch.full((sizes[rank.index], 3), 7.0, device=rank.device, requires_grad=True)
    leaves = [x, layer.weight]
    grads = torch.autograd.grad(layer(x).sum(), leaves, create_graph=create_graph)
    if create_graph:
        grads += torch.autograd.grad(grads[0].square().sum(), leaves)
    return [grad.detach().cpu() for grad in grads], on_cpu(layer.named_buffers())


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (0, 0, 1, 0)], ids=str)
def test_too_few_values_give_zero_gradients(ranks, sizes, create_graph):
    results = ranks.run(run_too_few_values, sizes, create_graph)
    for size, (grads, buffers) in zip(sizes, results, strict=True):
        expected = [torch.zeros(size, 3), torch.zeros(3)] * (1 + create_graph)
        assert_close(grads, expected, rtol=0, atol=0)
        assert_close(buffers, dict(nn.BatchNorm1d(3).named_buffers()), rtol=0, atol=0)


def run_penalty(rank, activation, with_residual, training, dtype):
    model = our_model(rank).train(training).to(dtype)
    x = batch(rank.index).to(rank.device, dtype)
    penalised_loss(model, x, activation, with_residual, fused=True).backward()
    return outcome(model), x.grad.cpu()


@pytest.mark.parametrize(
    ("activation", "with_residual", "training", "dtype"),
    [
        (None, False, True, torch.float32),
        (None, True, True, torch.float64),
        ("relu", False, True, torch.float32),
        ("leaky_relu", True, True, torch.float32),
        ("silu", False, True, torch.float64),
        ("silu", True, True, torch.float32),
        ("silu", True, False, torch.float32),
    ],
    ids=str,
)
def test_a_gradient_penalty_has_the_float64_gradients(
    ranks, activation, with_residual, training, dtype
):
    reference, x = torch_model().double().train(training), joined_batch()
    penalised_loss(reference, x, activation, with_residual, fused=False).backward()
    results = ranks.run(run_penalty, activation, with_residual, training, dtype)
    outcomes, input_grads = zip(*results, strict=True)
    assert_follows(outcomes, reference)
    assert_near({"input": torch.cat(input_grads)}, {"input": x.grad})


def two_forwards(model, forward, first, second):
    model[0][1].eval().requires_grad_(False)
    forward = forward(model)
    (loss_of(forward(first)) + loss_of(forward(second))).backward()


def run_two_forwards(rank, compiled):
    torch.compiler.reset()
    model = our_model(rank)

    def wrap(model):
        return torch.compile(DDP(model), backend="aot_eager") if compiled else DDP(model)

    two_forwards(model, wrap, *(batch(rank.index, step).to(rank.device) for step in range(2)))
    return outcome(model)


@pytest.mark.parametrize("compiled", [False, True])
def test_two_forwards_then_one_backward_under_ddp_with_a_frozen_layer(ranks, compiled):
    reference = torch_model().double()
    two_forwards(reference, lambda model: model, joined_batch(0), joined_batch(1))
    assert_follows(ranks.run(run_two_forwards, compiled), reference, ddp=True)


def pair_of(rank):
    groups = [rank.group(members) for members in ((0, 1), (2, 3))]
    return groups[rank.index // 2]


def with_group(kind, group):
    """A model whose layers have `group` in each way that one can get there."""
    model = torch_model()
    if kind == "torch's":
        return syncnorm.convert(nn.SyncBatchNorm.convert_sync_batchnorm(model, group))
    if kind == "subclass":
        for _, norm, _ in model:
            norm.__class__ = Subclass
    return syncnorm.convert(model, group)


class Subclass(nn.BatchNorm1d):
    def __setstate__(self, state):
        vars(self).update(state)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def run_copies(rank, kind):
    group, x = pair_of(rank), batch(rank.index, sizes=(2, 1, 3, 2)).to(rank.device)
    model = with_group(kind, group).to(rank.device)
    if rank.index == 0:
        copy.deepcopy(model)  # one rank's EMA copy must not make its layers differ
    copied, loaded = copy.deepcopy(model), saved_and_loaded(model)
    assert copied[0][1].process_group is copy.copy(model[0][1]).process_group is group
    parametrized = register_parametrization(copy.deepcopy(model[0][1]), "weight", nn.Tanh())
    assert copy.deepcopy(parametrized).process_group is group
    assert copied[0][1].weight is not model[0][1].weight
    assert torch.equal(loaded.eval()(x), model.eval()(x))

    with pytest.raises(RuntimeError, match="saved with a process group of 2 ranks"):
        syncnorm.convert(saved_and_loaded(loaded)).train()(x)
    syncnorm.convert(loaded, group)
    expected = model.train()(x)
    # The ranks of a pair run different copies at once.
    for each in (copied, loaded) if rank.index % 2 else (loaded, copied):
        assert torch.equal(each.train()(x), expected)
    if kind == "torch's":
        assert all(syncnorm.revert(each)[0][1].process_group is group for each in (copied, loaded))
    return expected.detach().cpu()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["converted", "torch's", "subclass"])
def test_copies_share_the_group_and_loaded_layers_ask_for_it(ranks, kind):
    outputs = ranks.run(run_copies, kind)
    for pair in (0, 1), (2, 3):
        x = torch.cat([batch(index, sizes=(2, 1, 3, 2)) for index in pair])
        assert_close(torch.cat([outputs[index] for index in pair]), torch_model()(x))


def run_loaded_with_default_group(rank):
    model = saved_and_loaded(our_model(rank, dist.group.WORLD))
    loss_of(model(batch(rank.index).to(rank.device))).backward()
    return outcome(model)


def test_the_default_group_survives_saving(ranks):
    reference = torch_model().double()
    loss_of(reference(joined_batch())).backward()
    assert_follows(ranks.run(run_loaded_with_default_group), reference)


def run_validation_on_one_rank(rank, mode):
    model = our_model(rank)
    collectives = []
    for step in range(2):
        x = batch(rank.index, step).to(rank.device)
        with mode():
            model.train()(x)
            if rank.index == 0:
                collectives += collectives_during(functools.partial(model.eval(), x))[0]
        loss_of(model.train()(x)).backward()
    assert collectives == []
    return outcome(model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forwards_without_autograd_and_validation_on_one_rank(ranks, mode):
    reference = torch_model().double()
    for step in range(2):
        reference(joined_batch(step))
        loss_of(reference(joined_batch(step))).backward()
    assert_follows(ranks.run(run_validation_on_one_rank, mode), reference)


def run_update_bn(rank):
    averaged = swa_utils.AveragedModel(our_model(rank, rank.group((3, 2, 1, 0))))
    swa_utils.update_bn([batch(rank.index, step) for step in range(3)], averaged, rank.device)
    return outcome(averaged)


def test_update_bn_averages_over_every_ranks_batches(ranks):
    reference = swa_utils.AveragedModel(torch_model().double())
    swa_utils.update_bn([joined_batch(step) for step in range(3)], reference)
    assert_follows(ranks.run(run_update_bn), reference)


def run_bad_input_on_one_rank(rank):
    model = our_model(rank)
    x = batch(rank.index).to(rank.device)
    bad_inputs = {
        "has 3 channels": x[:, :3],
        "at least 2D": x.flatten(),
        "dtype Long": x.long(),
        "dtype Double": x.double(),
        "input is on meta": x.to("meta"),
    }
    for message, bad in bad_inputs.items() if rank.index == 3 else ():
        with pytest.raises((RuntimeError, ValueError), match=message):
            model[0][1](bad)
    loss_of(model(x)).backward()
    return outcome(model)


def test_bad_input_on_one_rank_sends_nothing_and_changes_nothing(ranks):
    reference = torch_model().double()
    loss_of(reference(joined_batch())).backward()
    assert_follows(ranks.run(run_bad_input_on_one_rank), reference)


BATCH_COUNTS = (3, 2, 4, 2)


def own_batches(rank):
    count = BATCH_COUNTS[rank.index]
    return [batch(rank.index, step, (2,) * 4).to(rank.device) for step in range(count)]


def run_join(rank):
    model = DDP(our_model(rank))
    with (
        pytest.raises(RuntimeError, match=r"exhausted (all )?inputs"),
        Join([model], throw_on_early_termination=True),
    ):
        train_on(model, own_batches(rank))
    return outcome(model.module)


def train_on(model, batches):
    for x in batches:
        loss_of(model(x)).backward()


def test_join_stops_every_rank_at_the_shortest_ranks_end(ranks):
    reference = torch_model().double()
    train_on(reference, [joined_batch(step, (2,) * 4) for step in range(min(BATCH_COUNTS))])
    assert_follows(ranks.run(run_join), reference, ddp=True)


def run_padded(rank):
    model, batches = DDP(our_model(rank)), own_batches(rank)
    steps = torch.tensor(len(batches), device=rank.device)
    dist.all_reduce(steps, dist.ReduceOp.MAX)
    train_on(model, batches + [batches[0][:0]] * (steps.item() - len(batches)))
    return outcome(model.module)


def test_ranks_that_run_out_of_data_go_on_with_empty_batches(ranks):
    reference = torch_model().double()
    for step in range(max(BATCH_COUNTS)):
        train_on(reference, [joined_batch(step, [2 * (step < count) for count in BATCH_COUNTS])])
    assert_follows(ranks.run(run_padded), reference, ddp=True)
