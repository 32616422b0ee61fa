"""Counting what a compiled graph saves for backward, on inputs of one small shape."""

import copy

import torch
from torch.testing import assert_close

import syncnorm

CHANNELS, LENGTH = 4, 6
PARTITION_ONLY = "aot_eager_decomp_partition"  # Inductor's partitioner, without its slow codegen


def compiled(model, backend=PARTITION_ONLY, dynamic=False):
    return torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)


def step(forward, model, x):
    """The gradients, and the bytes saved in tensors that have as many values as `x`."""
    x, saved = x.clone().requires_grad_(), {}

    def pack(tensor):
        if tensor.numel() == x.numel():
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = forward(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return torch.autograd.grad((output - 0.25).square().mean(), leaves), sum(saved.values())


def check_against_torch(model, device, *, backend=PARTITION_ONLY, batches=(5,), **options):
    model.to(device)
    ours = syncnorm.convert(copy.deepcopy(model), **options)
    dynamic = len(batches) > 1
    forward, theirs = compiled(ours, backend, dynamic), compiled(model, dynamic=dynamic)
    for batch in batches:
        x = torch.randn(batch, CHANNELS, LENGTH, device=device)
        gradients, saved = step(forward, ours, x)
        assert_close(gradients, step(model, model, x)[0])
        assert 0 < saved <= step(theirs, model, x)[1]
