"""FSDP2 and DTensor on four ranks, against one process that holds everything."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from tests.support.twins import converted_copy, perturb_vectors

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@functools.cache
def mesh_of(device_type, *shape):
    return init_device_mesh(device_type, shape)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        self.batch, self.layer, self.rms = (
            nn.BatchNorm1d(16),
            nn.LayerNorm(16),
            nn.RMSNorm(16, 1e-6),
        )
        self.add = syncnorm.AddRMSNorm(16, 1e-6)

    def forward(self, x):
        x = self.batch(self.first(x)).tanh()
        return sum(self.add(self.rms(self.second(self.layer(x))), x))


def step_under_fsdp(rank, dtype):
    torch.manual_seed(0)
    block, (x, direction) = perturb_vectors(Block()), torch.randn(2, 4, 8, 16)
    x = x + torch.arange(4.0).view(4, 1, 1)  # so that a rank's own statistics would be far off
    sharded = converted_copy(block).to(rank.device)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for part in sharded.add, sharded.batch, sharded:
        fully_shard(part, mesh=mesh_of(rank.device.type, 4), mp_policy=policy)
    output = sharded(x[rank.index].to(rank.device))
    (output * direction[rank.index].to(rank.device)).sum().backward()

    def alone(dtype):
        model = copy.deepcopy(block).to(dtype)
        (model(x.flatten(0, 1).to(dtype)) * direction.flatten(0, 1)).sum().div(4).backward()
        return model

    models = sharded, alone(dtype), alone(torch.float64)
    gradients = [torch.cat([whole(p.grad).flatten() for p in m.parameters()]) for m in models]
    return output.dtype, gradients, [whole(model.batch.running_var) for model in models]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fsdp2_with_mixed_precision(ranks, dtype):
    for output_dtype, *compared in ranks.run(step_under_fsdp, dtype):
        assert output_dtype == dtype
        for ours, one_process, exact in compared:
            errors = [(each - exact).norm() / exact.norm() for each in (ours, one_process)]
            assert errors[0] <= 2 * errors[1] + torch.finfo(dtype).eps


def group_norms_under_fsdp(rank, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(
        syncnorm.GroupNorm(2, 6, activation="silu"), syncnorm.InstanceNorm1d(6, affine=True)
    )
    model, (x, direction) = perturb_vectors(model).to(rank.device), torch.randn(2, 4, 2, 6, 16)
    x, direction, sharded = x.to(rank.device), direction.to(rank.device), copy.deepcopy(model)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for part in sharded[0], sharded:  # six channels leave the last rank an empty shard
        fully_shard(part, mesh=mesh_of(rank.device.type, 4), mp_policy=policy)
    (sharded(x[rank.index]) * direction[rank.index]).sum().backward()

    parameters = list(model.to(dtype).parameters())
    losses = [(model(each.to(dtype)) * way).sum() for each, way in zip(x, direction, strict=True)]
    shares = [torch.cat(torch.autograd.grad(loss, parameters)).float() for loss in losses]
    return torch.cat([whole(each.grad) for each in sharded.parameters()]), whole(sum(shares) / 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fsdp2_averages_group_norms_gradients(ranks, dtype):
    for ours, expected in ranks.run(group_norms_under_fsdp, dtype):
        assert_close(ours, expected)


def sequence_parallel(rank, kind, compiled):
    torch.manual_seed(0)
    original, (x, direction) = perturb_vectors(kind(8)), torch.randn(2, 3, 12, 8)
    mesh = mesh_of(rank.device.type, 4)
    layer = parallelize_module(converted_copy(original).to(rank.device), mesh, SequenceParallel())
    own = x.chunk(4, dim=1)[rank.index].to(rank.device)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    output = forward(own)
    assert output.placements == (Shard(1),)
    output.full_tensor().backward(direction.to(rank.device))
    original(x).backward(direction)
    assert layer.weight.grad.placements == (Partial(),)
    return (
        [whole(output), *(whole(each.grad) for each in layer.parameters())],
        [whole(original(x)), *(each.grad for each in original.parameters())],
    )


@pytest.mark.parametrize(("kind", "compiled"), [(nn.LayerNorm, False), (nn.RMSNorm, True)])
def test_sequence_parallel_gives_one_processs_gradients(ranks, kind, compiled):
    for ours, expected in ranks.run(sequence_parallel, kind, compiled):
        assert_close(ours, expected, **CLOSE)


FORMS = {
    "two dimensions": lambda x, r, w, b: [F.rms_norm(x, x.shape[1:], w.expand(x.shape[1:]))],
    "add": lambda x, r, w, b: F.add_layer_norm(x, r, w, b, input_bias=b),
    "dual": lambda x, r, w, b: F.dual_layer_norm(x, w, b, None, w),
}
# The mesh's shape; then the placements of the input, the residual, the parameters and the results.
LAYOUTS = {
    "uneven, and a rank empty": ((4,), [Shard(0)], [Shard(1)], None, [Shard(0)]),
    "sharded rows": ((4,), [Shard(2)], [Replicate()], [Shard(0)], [Replicate()]),
    "partial": ((4,), [Partial()], [Shard(0)], [Replicate()], [Replicate()]),
    "two meshes": ((2, 2), [Shard(0), Shard(2)], [Shard(1)] * 2, None, [Shard(0), Replicate()]),
}


def form_in_layout(rank, form, layout):
    shape, *placements, result_placements = LAYOUTS[layout]
    mesh = mesh_of(rank.device.type, *shape)
    torch.manual_seed(0)
    operands = [torch.randn(size) for size in [(3, 6, 8), (3, 6, 8), 8, 8]]
    directions = torch.randn(2, 3, 6, 8)

    def placed(tensor, placement):
        tensor = tensor.to(rank.device, copy=True)
        if placement == [Partial()]:
            return DTensor.from_local(tensor / 4, mesh, placement)
        return distribute_tensor(tensor, mesh, placement) if placement else tensor

    found = []
    for leaves in list(map(placed, operands, [*placements, placements[-1]])), operands:
        results = FORMS[form](*(leaf.requires_grad_() for leaf in leaves))
        if leaves is not operands:
            assert all(list(each.placements) == result_placements for each in results)
            results = [each.full_tensor() for each in results]
        pairs = zip(results, directions, strict=False)
        sum((each * direction.to(each)).sum() for each, direction in pairs).backward()
        found.append([whole(t) for t in (*results, *(x.grad for x in leaves)) if t is not None])
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_any_placement_gives_one_processs_answer(ranks, form, layout):
    for ours, expected in ranks.run(form_in_layout, form, layout):
        assert_close(ours, expected, **CLOSE)


def modulated_add(x, other, scale, shift):
    return F.add_layer_norm(x, other, input_scale=scale, scale=scale, shift=shift)[0]


def gated(x, other, scale, shift):
    return F.gated_rms_norm(x, other, shift, gate_first=True, group_size=4)


# The function and the mesh's shape; the placements of the input and of its residual or gate; then
# the scale's shape and placements.
OPTIONS = {
    "a replicated scale": (modulated_add, (4,), [Shard(0)], [Shard(0)], (3, 1, 8), [Replicate()]),
    "a sharded scale": (modulated_add, (4,), [Shard(0)], [Shard(0)], (3, 1, 8), [Shard(0)]),
    "along the sequence": (modulated_add, (4,), [Shard(1)], [Shard(1)], (3, 1, 8), [Replicate()]),
    "sharded apart": (modulated_add, (4,), [Shard(1)], [Shard(0)], (3, 1, 8), [Shard(0)]),
    "for each position": (modulated_add, (4,), [Shard(1)], [Shard(1)], (6, 1), None),
    "two meshes": (modulated_add, (2, 2), *[[Shard(0), Shard(1)]] * 2, (3, 1, 8), None),
    "two meshes, sharded": (
        *(modulated_add, (2, 2), *[[Shard(0), Shard(1)]] * 2),
        *((3, 1, 8), [Shard(0), Replicate()]),
    ),
    "a sharded gate": (gated, (4,), [Shard(1)], [Shard(1)], (), None),
    "a gate sharded within rows": (gated, (4,), [Shard(0)], [Shard(2)], (), None),
}


def options_in_layout(rank, name):
    function, mesh_shape, of_input, of_other, scale_shape, of_scale = OPTIONS[name]
    mesh = mesh_of(rank.device.type, *mesh_shape)
    torch.manual_seed(0)
    *operands, direction = (
        torch.randn(size) for size in [*[(3, 6, 8)] * 2, scale_shape, 8, (3, 6, 8)]
    )
    moved = [each.to(rank.device, copy=True) for each in operands]
    placed = [
        distribute_tensor(each, mesh, placement) if placement else each
        for each, placement in zip(moved, [of_input, of_other, of_scale, None], strict=True)
    ]
    found = []
    for leaves in placed, operands:
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        if leaves is placed:
            assert list(output.placements) == of_input
            output = output.full_tensor()
        output.backward(direction.to(output))
        found.append([whole(t) for t in (output, *(x.grad for x in leaves)) if t is not None])
    return found


@pytest.mark.parametrize("name", OPTIONS)
def test_scales_and_gates_give_one_processs_answer(ranks, name):
    for ours, expected in ranks.run(options_in_layout, name):
        assert_close(ours, expected, **CLOSE)


def refusals(rank):
    plain = torch.ones(4, 8, device=rank.device)
    x = distribute_tensor(plain, mesh_of(rank.device.type, 4), [Shard(0)])
    weight = distribute_tensor(plain[0], mesh_of(rank.device.type, 2, 2))
    with pytest.raises(TypeError, match="the input and the residual must be too"):
        F.add_rms_norm(x, plain)
    with pytest.raises(TypeError, match="the input must be too"):
        F.rms_norm(plain, 8, weight)
    with pytest.raises(TypeError, match="the input and the gate must be too"):
        F.gated_rms_norm(x, plain)
    twice = distribute_tensor(plain.repeat(2, 1), x.device_mesh, [Shard(0)])
    with pytest.raises(RuntimeError, match=r"scale has shape .* doesn't broadcast"):
        F.rms_norm(twice, 8, scale=x)  # though each rank's part of it would
    with pytest.raises(RuntimeError, match="gate has shape"):
        F.gated_rms_norm(twice, x)
    with pytest.raises(ValueError, match="but the input is on DeviceMesh"):
        F.rms_norm(x, 8, weight)
    with pytest.raises(NotImplementedError, match="don't take DTensors"):
        F.add_rms_norm_(x, x.clone())
    with pytest.raises(NotImplementedError, match="sync_batch_norm takes no DTensor"):
        syncnorm.SyncBatchNorm(8, device=rank.device)(x)
    with pytest.raises(NotImplementedError, match="group_norm takes no DTensor, but weight is one"):
        F.group_norm(plain, 2, weight)
    return True


def test_what_dtensors_cannot_do_is_refused(ranks):
    assert all(ranks.run(refusals))
