"""Holding a converted model against the model that it was."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.reporting import rows_of


def convert_quietly(model, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return syncnorm.convert(model, *arguments, **options)


def converted_copy(model, **options):
    return convert_quietly(copy.deepcopy(model), **options)


def statuses(model):
    """Of the report's layers, by name."""
    return {row.layer: row.status for row in rows_of(model)}


def output_and_gradients(model, run):
    """`run(model)` returns a tensor. Dropout draws the same numbers in every call."""
    torch.manual_seed(1)
    output = run(model)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    leaves = {name: each for name, each in model.named_parameters() if each.requires_grad}
    loss = (output * direction.to(output)).sum()
    gradients = torch.autograd.grad(loss, leaves.values(), allow_unused=True) if leaves else ()
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_same_function(converted, original, run, **tolerances):
    for training in True, False:
        results = [output_and_gradients(m.train(training), run) for m in (converted, original)]
        assert_close(*results, **tolerances)
    assert_close(converted.state_dict(), original.state_dict(), **tolerances)


def perturb_vectors(model):
    """Fresh norms have weights of 1 and biases of 0, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        return torch.jit.script(model)
