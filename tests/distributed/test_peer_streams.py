"""The peer exchange with ranks that run at the same time, as streams of this process."""

import re
import sys
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from stream_ranks import stream_ranks
from tests.support import jobs
from tests.support.cuda_runs import in_one_launch_each_way, on_a_large_gpu

pytestmark = pytest.mark.gpu

LAST = torch.channels_last


class Member:
    """A rank with a named layer and its data."""

    def __init__(self, rank, shape, layout=torch.contiguous_format, name="norm", **options):
        self.rank = rank
        self.model = nn.Sequential()
        self.model.add_module(name, nn.BatchNorm2d(shape[1], device="cuda", **options))
        syncnorm.convert(self.model, rank.group, exchange="peer")
        self.x, self.grad = (
            (torch.randn(shape, device="cuda") + rank.group.rank()).contiguous(memory_format=layout)
            for _ in range(2)
        )
        rank.warm_up(self.model, self.step_of)

    def step_of(self, model):
        x = self.x.detach().requires_grad_()
        output = model(x)
        return [output.detach(), *torch.autograd.grad(output, [x], self.grad)]

    def step(self):
        with torch.cuda.stream(self.rank.stream):
            return self.step_of(self.model)

    def forward(self):
        with torch.cuda.stream(self.rank.stream), torch.no_grad():
            return self.model(self.x)


def members_with(shapes, layouts, timeout=5, **options):
    ranks = stream_ranks(len(shapes), timeout)
    return [Member(*each, **options) for each in zip(ranks, shapes, layouts, strict=True)]


def assert_joint(members, results, reference):
    """Advances `reference`, a float64 layer, by the members' joined batch."""
    torch.cuda.synchronize()
    x = torch.cat([member.x for member in members]).double().requires_grad_()
    output = reference(x)
    (grad,) = torch.autograd.grad(
        output, x, torch.cat([member.grad for member in members]).double()
    )
    for ours, exact in zip(zip(*results, strict=True), (output, grad), strict=True):
        assert_close(torch.cat(ours), exact.float())
    states = [member.model[0].state_dict() for member in members]
    assert_close(states[0], reference.state_dict(), check_dtype=False)
    for state in states:
        assert_close(state, states[0], rtol=0, atol=0)


def reference_for(members, **options):
    return nn.BatchNorm2d(members[0].x.size(1), device="cuda", dtype=torch.float64, **options)


@pytest.mark.parametrize("channels", [5, 64, 8200])
def test_ranks_on_different_paths_agree(channels):
    batches, layouts = (4, 0, 3, 8), (LAST, LAST, torch.contiguous_format, torch.contiguous_format)
    members = members_with([(batch, channels, 3, 3) for batch in batches], layouts, momentum=None)
    reference = reference_for(members, momentum=None)
    for _ in range(3):
        assert_joint(members, [member.step() for member in members], reference)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
def test_a_grid_that_fills_the_gpu_makes_room_for_the_rank_that_it_waits_for(layout):
    """The second rank stands for a collective, without which the first's peer would never come."""
    members = members_with([(16, 64, 96, 96)] * 2, [layout] * 2)
    assert_joint(members, [member.step() for member in members], reference_for(members))


@on_a_large_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
def test_a_launch_with_part_of_the_gpu_gives_the_same_bits(layout):
    holder, partner = members_with([(8, 64, 56, 56)] * 2, [LAST] * 2)
    shape = (96, 32, 32, 32) if layout == LAST else (2048, 8, 32, 32)
    layer = syncnorm.SyncBatchNorm(shape[1], device="cuda")
    x = torch.randn(shape, device="cuda").contiguous(memory_format=layout).requires_grad_()

    def step():
        output = layer(x)
        return [output, *torch.autograd.grad(output, [x, layer.weight], x.detach())]

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = in_one_launch_each_way(step)
        step()  # leaves memory in the allocator
        torch.cuda.synchronize()
        holder.forward()
        crowded = step()
        side.synchronize()
    partner.forward()
    torch.cuda.synchronize()
    assert_close(crowded, expected, rtol=0, atol=0)


def test_a_rank_may_run_far_ahead():
    members = members_with([(4, 16, 8, 8), (2, 16, 8, 8)], [LAST] * 2)
    ahead = [members[0].step() for _ in range(20)]
    time.sleep(0.3)  # its workers leave meanwhile
    behind = [members[1].step() for _ in range(20)]
    reference = reference_for(members)
    for _ in range(19):
        reference(torch.cat([member.x for member in members]).double())
    assert_joint(members, [ahead[-1], behind[-1]], reference)
    assert_close([ahead[0], behind[0]], [ahead[-1], behind[-1]], rtol=0, atol=0)


def test_replays_follow_new_data_and_mix_with_eager_calls():
    members = members_with([(4, 32, 8, 8), (0, 32, 8, 8), (1, 32, 8, 8)], [LAST] * 3)
    graphs, replayed = [torch.cuda.CUDAGraph() for _ in members], []
    for member, graph in zip(members, graphs, strict=True):
        with torch.cuda.graph(graph, stream=member.rank.stream):
            replayed.append(member.step())
    for member in members:  # capturing has emptied the allocator's cache
        member.rank.warm_up(member.model, member.step_of)
    reference = reference_for(members)
    for eager in (None, 0, 1, None):
        for member in members:
            member.x.normal_()
        torch.cuda.synchronize()
        results = list(replayed)
        for index, (member, graph) in enumerate(zip(members, graphs, strict=True)):
            with torch.cuda.stream(member.rank.stream):
                if index == eager:
                    results[index] = member.step()
                else:
                    graph.replay()
        assert_joint(members, results, reference)


def test_one_groups_calls_on_two_streams_keep_their_order():
    first, second = members_with([(4, 16, 8, 8)] * 2, [LAST] * 2)
    streams, results = [first.rank.stream, torch.cuda.Stream()], []
    first.rank.stream = streams[1]
    first.rank.warm_up(first.model, first.step_of)
    for stream in streams:
        first.rank.stream = stream
        results.append(first.forward())
    for _ in range(2):
        second.forward()
    torch.cuda.synchronize()
    assert_close(results[0], results[1], rtol=0, atol=0)
    assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert first.model[0].num_batches_tracked == 2


@pytest.mark.parametrize("batch", [4, 0])
def test_a_rank_that_never_comes_is_named(batch):
    members = members_with([(batch, 16, 8, 8)] + [(4, 16, 8, 8)] * 2, [LAST] * 3, timeout=0.3)
    before = {name: value.clone() for name, value in members[0].model.state_dict().items()}
    outputs = [members[index].forward() for index in (0, 2)]
    torch.cuda.synchronize()
    assert all(output.isnan().all() for output in outputs)
    for index in 0, 2, 0:
        assert_close(members[index].model.state_dict(), before, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match=r"forward of layer 'norm'.*rank 1 did not come"):
            members[index].forward()


def fail_in_a_replay():
    """Returns the member, which keeps its group alive."""
    member, _ = members_with([(4, 16, 8, 8)] * 2, [LAST] * 2, timeout=0.3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=member.rank.stream):
        output = member.forward()
    graph.replay()
    assert output.isnan().all()
    return member


def test_a_failure_in_a_replay_is_printed_since_no_call_could_raise_it(capfd):
    _member = fail_in_a_replay()
    printed, deadline = "", time.monotonic() + 20
    while "rank 1 did not come" not in printed and time.monotonic() < deadline:
        time.sleep(0.1)
        printed += capfd.readouterr().err
    assert re.search(r"forward of layer 'norm'.*rank 1 did not come", printed)


def test_a_failure_in_a_replay_is_printed_though_the_program_ends_at_once():
    imports = f"import sys; sys.path[:0] = {sys.path}; from {__name__} import fail_in_a_replay"
    program = f"{imports}; member = fail_in_a_replay()"
    status, output = jobs.run([sys.executable, "-c", program], "cuda")
    assert status == 0, output
    assert len(re.findall(r"forward of layer 'norm'.*rank 1 did not come", output)) == 1


def test_another_width_is_named():
    members = members_with([(4, 16, 8, 8), (4, 24, 8, 8)], [LAST] * 2)
    outputs = [member.forward() for member in members]
    torch.cuda.synchronize()
    for member, output, other in zip(members, outputs, ("1 .* 24", "0 .* 16"), strict=True):
        assert output.isnan().all()
        with pytest.raises(RuntimeError, match=f"rank {other} channels"):
            member.forward()


def test_another_layer_is_named_and_not_tracked():
    ranks = stream_ranks(2, 5)
    members = [
        Member(rank, (4, 16, 8, 8), name=name) for rank, name in zip(ranks, "ab", strict=True)
    ]
    members[0].forward()
    members[1].forward()
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match=r"mixed the statistics.*layer '[ab]'.*layer '[ab]'"):
        members[0].forward()
    assert [member.model[0].num_batches_tracked for member in members] == [0, 0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=str)
def test_one_infinity_leaves_no_trace_on_any_rank(layout):
    members = members_with([(2, 160, 8, 8)] * 2, [layout] * 2)
    members[1].x[1, 159, 3, 3] = torch.inf
    torch.cuda.synchronize()
    outputs = [member.forward() for member in members]
    torch.cuda.synchronize()
    for member, output in zip(members, outputs, strict=True):
        assert output[:, 159].isnan().all()
        assert output[:, :159].isfinite().all()
        assert_close(member.model[0].state_dict(), reference_for(members).float().state_dict())
