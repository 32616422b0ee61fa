"""Which of our operators a compiled step's graphs hold, and what orders them."""

import copy
import itertools

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.batch_norm.compiling import forget_compiled_graphs


def operator_of(node):
    """Its short name if it is ours. One that changes buffers is a wrapper's first argument."""
    names = (str(each) for each in (node.target, *node.args[:1]))
    prefix = "syncnorm.batch_norm_"
    return next((name.split(".")[1][11:] for name in names if name.startswith(prefix)), None)


def our_nodes(function, model, x):
    """Those of forward and those of backward, once a step has given eager's results."""
    graphs, twin = [], copy.deepcopy(model)

    def note(module, inputs):
        graphs.append(list(filter(operator_of, module.graph.nodes)))
        return make_boxed_func(module)

    def step(function, model):
        leaves = [x.clone().requires_grad_(), *model.parameters()]
        output = function(model, leaves[0])
        grads = torch.autograd.grad(output, leaves, x.cos(), allow_unused=True)
        return output, grads, model.state_dict()

    forget_compiled_graphs()
    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    ours = step(torch.compile(function, backend=backend, fullgraph=True), model)
    assert_close(ours, step(function, twin))
    return graphs


def called(norm, x):
    return norm(x.sin()).sin()


def checkpointed(norm, x):
    return checkpoint(called, norm, x, use_reentrant=False)


def unused(norm, x):
    """Nothing is left of the call here, but the other ranks wait for it."""
    with torch.no_grad():
        before = [each.clone() for each in norm.buffers()]
        norm(x)
        for each, old in zip(norm.buffers(), before, strict=True):
            each.copy_(old)
    return x.sin() * norm.weight.sum() * norm.bias.sum()


class Repeated(torch.autograd.Function):
    """Calls the layer again in backward, as a reversible block does."""

    @staticmethod
    def forward(context, norm, x):
        context.norm = norm
        context.save_for_backward(x)
        return norm(x)

    @staticmethod
    def backward(context, grad):
        return None, grad * context.norm(*context.saved_tensors)


def repeated(norm, x):
    return Repeated.apply(norm, x).sin()


STEPS = {
    "collective": (called, {}, "forward", "backward"),
    "auto": (called, {"exchange": "auto"}, "forward", "backward"),
    "local": (called, {"exchange": "local", "affine": False}, "forward", "backward"),
    "unused": (unused, {}, "forward", ""),
    "no_weight": (called, {"affine": False}, "forward", "joint_gradients data_gradient"),
    "no_buffers": (called, {"track_running_stats": False}, "joint_statistics output", "backward"),
    "checkpoint": (checkpointed, {}, "joint_statistics output output", "output backward"),
    "repeated": (repeated, {}, "forward", "joint_statistics output"),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_layer_is_one_operator_each_way_where_that_is_safe(alone_on, name):
    function, options, *expected = STEPS[name]
    norm = syncnorm.SyncBatchNorm(3, device=alone_on, **{"exchange": "collective"} | options)
    graphs = our_nodes(function, norm, torch.randn(5, 3, 4, device=alone_on))
    assert [" ".join(map(operator_of, nodes)) for nodes in graphs] == expected


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("then", [torch.round, lambda x: nn.functional.layer_norm(x, [4])])
def test_an_empty_rank_s_backward_exchange_stays_in_backward(alone_on, then, affine):
    """The norm's gradient is a constant here, so forward has all that this exchange needs."""
    norm = syncnorm.SyncBatchNorm(3, affine=affine, device=alone_on, exchange="collective")
    x = torch.randn(0, 3, 4, device=alone_on)
    forward, backward = our_nodes(lambda norm, x: then(norm(x)), norm, x)
    assert list(map(operator_of, forward)) == ["forward"]
    assert operator_of(backward[0]) == ("backward" if affine else "joint_gradients")


def test_a_partitioner_that_may_repeat_anything_repeats_no_exchange(alone_on):
    norm = syncnorm.SyncBatchNorm(3, device=alone_on, exchange="collective")
    with torch._functorch.config.patch(aggressive_recomputation=True):
        _, backward = our_nodes(called, norm, torch.randn(5, 3, 40, device=alone_on))
    assert list(map(operator_of, backward)) == ["backward"]


def test_each_exchange_waits_for_a_small_result_of_the_one_before(alone_on):
    kinds = {}, {"track_running_stats": False}, {}, {"affine": False}, {"exchange": "local"}, {}
    norms = nn.ModuleList(
        syncnorm.SyncBatchNorm(3, device=alone_on, **{"exchange": "collective"} | options)
        for options in kinds
    )
    x = torch.randn(5, 3, 4, device=alone_on)
    for nodes in our_nodes(lambda norms, x: sum(norm(x) for norm in norms), norms, x):
        exchanges = [node for node in nodes if node.kwargs.get("after") is not None]
        assert len(exchanges) == (
            4 if "forward" in map(operator_of, nodes) else 5
        )  # the first has none
        for earlier, later in itertools.pairwise(exchanges):
            after = later.kwargs["after"]
            assert earlier in (after, *after.all_input_nodes)
            assert after.meta["val"].numel() < x.numel()
