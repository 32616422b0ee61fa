"""exchange="local": each rank's own statistics, in a distributed job too."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from tests.batch_norm.loops import (
    assert_follows,
    batch,
    joined_batch,
    loss_of,
    outcome,
    torch_model,
)
from tests.support.collectives import collectives_during

SIZES = (3, 2, 4, 2)


def train_own_blocks(rank, fuse):
    """Each rank skips other layers, as under LayerDrop."""
    model = syncnorm.convert(torch_model(), exchange="local", fuse=fuse).to(rank.device)
    x = batch(rank.index, sizes=SIZES).to(rank.device)
    collectives, _ = collectives_during(lambda: loss_of(model[rank.index % 2](x)).backward())
    assert collectives == []
    return outcome(model)


@pytest.mark.parametrize("fuse", [False, True])
def test_each_rank_follows_torch_on_its_own_batch(ranks, fuse):
    for index, own in enumerate(ranks.run(train_own_blocks, fuse)):
        reference = torch_model().double()
        loss_of(reference[index % 2](batch(index, sizes=SIZES).double())).backward()
        assert_follows([own], reference)


def switch_between_steps(rank, compiled):
    model = syncnorm.convert(torch_model(momentum=1.0)).to(rank.device)
    torch.compiler.reset()
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    outcomes = []
    for exchange in "auto", "local", "auto":
        loss = loss_of(forward(batch(rank.index, sizes=SIZES).to(rank.device)))
        for _, norm, _ in model:
            norm.exchange = exchange  # the backward that is due still matches its forward
        model.zero_grad()
        loss.backward()
        outcomes.append(outcome(model))
        model[0][1].num_batches_tracked.zero_()
        model[1][1].num_batches_tracked.zero_()
    return outcomes


@pytest.mark.parametrize("compiled", [False, True])
def test_a_live_model_can_be_switched(ranks, compiled):
    *together, apart = zip(*ranks.run(switch_between_steps, compiled), strict=True)
    reference = torch_model(momentum=1.0).double()
    loss_of(reference(joined_batch(sizes=SIZES))).backward()
    for outcomes in together:
        assert_follows(outcomes, reference)
    for index, own in enumerate(apart):
        reference = torch_model(momentum=1.0).double()
        loss_of(reference(batch(index, sizes=SIZES).double())).backward()
        assert_follows([own], reference)


def run_without_a_usable_group(rank):
    layer = syncnorm.SyncBatchNorm(2, process_group=rank.group([0, 1]), exchange="local")
    x = torch.randn(5, 2, device=rank.device)
    expected = torch.nn.functional.batch_norm(x, None, None, training=True)
    assert_close(layer.to(rank.device)(x), expected)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    assert_close(F.sync_batch_norm(x, None, None, training=True, exchange="local"), expected)
    return repr(layer)


def test_the_group_plays_no_part(ranks):
    assert all("exchange='local'" in text for text in ranks.run(run_without_a_usable_group))
