"""Fused models across ranks, against one device that holds all the data."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import Block, Nested, recorded_calls
from tests.support.ranks import WORLD_SIZE
from tests.support.twins import statuses


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(Block(), nn.BatchNorm1d(4), nn.SiLU(), Block()).double()
    for block in model[0], model[3]:
        for name in "other_bn", "present":
            delattr(block, name)
    return model, torch.randn(WORLD_SIZE, 3, 4, dtype=torch.float64)


def nested_model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(Nested(has_shortcut=True), Nested(), Nested(has_shortcut=True))
    return model, torch.randn(WORLD_SIZE, 3, 4, dtype=torch.float64)


def step(rank, wrapper):
    model, batches = model_and_batches()
    if rank.index == 0:
        model[0].bn.register_forward_hook(lambda *_: None)
    syncnorm.convert(model.to(rank.device), fuse=True)
    if rank.index == 1:
        model[3].nothing.register_forward_hook(lambda *_: None)
    parameters, wrapped = dict(model.named_parameters()), model
    if wrapper == "ddp":
        model[3] = checkpoint_wrapper(model[3])
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(rank.device.type, (WORLD_SIZE,))
        for module in model[0], model[3], model:
            fully_shard(module, mesh=mesh)
        parameters = dict(model.named_parameters())
    with recorded_calls() as calls:
        output = wrapped(batches[rank.index].to(rank.device))
    output.square().sum().backward()
    gradients = [each.grad for each in parameters.values()]
    if wrapper == "fsdp":
        gradients = [each.full_tensor() for each in gradients]
    tensors = [output.detach(), *gradients, *model.buffers()]
    reported = list(statuses(model).values()).count("fused")
    return sum(map(bool, calls)), reported, [each.cpu() for each in tensors]


def test_sharding_keeps_a_plain_and_a_fused_model_of_one_class_apart(alone):
    """As with a reference beside the model that trains. FSDP2 caches the classes it makes."""
    mesh = init_device_mesh("cpu", (1,))
    plain, fused = (nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()) for _ in range(2))
    syncnorm.convert(fused, fuse=True)
    classes = type(plain), type(fused)
    fully_shard(plain, mesh=mesh), fully_shard(fused, mesh=mesh)
    assert type(plain).__bases__[-1] is classes[0]
    assert type(fused).__bases__[-1] is classes[1]
    assert statuses(fused) == {"0": "fused"}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ranks_with_hooks_stay_in_step_with_those_that_fuse(ranks, wrapper):
    model, batches = model_and_batches()
    outputs = model(batches.flatten(0, 1)).view_as(batches)
    (outputs.square().sum() / WORLD_SIZE).backward()
    state = [*(each.grad for each in model.parameters()), *model.buffers()]
    results = ranks.run(step, wrapper)
    assert [result[:2] for result in results] == [(2, 2), (2, 2), (3, 3), (3, 3)]
    for (*_, tensors), output in zip(results, outputs.detach(), strict=True):
        assert_close(tensors, [output, *state])


def nested_step(rank, wrapper):
    model, batches = nested_model_and_batches()
    syncnorm.convert(model.to(rank.device), fuse=True)
    for name in [["0.main", "1.shortcut"], ["0.shortcut.bn"], ["1.main.1.nothing"], []][rank.index]:
        model.get_submodule(name).register_forward_hook(lambda *_: None)
    wrapped = model
    if wrapper == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(rank.device.type, (WORLD_SIZE,))
        for module in model[0], model[2].shortcut, model:
            fully_shard(module, mesh=mesh)
    with recorded_calls() as calls:
        output = wrapped(batches[rank.index].to(rank.device))
    output.square().sum().backward()
    gradients = [each.grad for each in model.parameters()]
    if wrapper == "fsdp":
        gradients = [each.full_tensor() for each in gradients]
    tensors = [output.detach(), *gradients, *model.buffers()]
    return calls.count("add relu"), [each.cpu() for each in tensors]


@pytest.mark.parametrize(("wrapper", "counts"), [("ddp", [1, 2, 2, 3]), ("fsdp", [0, 1, 1, 2])])
def test_ranks_with_hooks_on_inner_modules_stay_in_step(ranks, wrapper, counts):
    model, batches = nested_model_and_batches()
    outputs = model(batches.flatten(0, 1)).view_as(batches)
    (outputs.square().sum() / WORLD_SIZE).backward()
    state = [*(each.grad for each in model.parameters()), *model.buffers()]
    results = ranks.run(nested_step, wrapper)
    assert [count for count, _ in results] == counts
    for (_, tensors), output in zip(results, outputs.detach(), strict=True):
        assert_close(tensors, [output, *state])
