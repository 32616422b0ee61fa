"""Each option of group norm and instance norm against float64, and what a call refuses."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from syncnorm import functional as F
from tests.batch_norm.cases import ACTIVATIONS
from tests.group_norm.cases import OPERANDS, PLAIN, RUNNING, GroupCase, call, check, make_operands
from tests.group_norm.conditioning import group_norm_errors
from tests.support.draws import KERNEL_DTYPES

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHAPE = (3, 40, 6, 8)

layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@layouts
def test_dtypes(device, layout):
    check(GroupCase(SHAPE, 4, torch.float64, layout=layout, activation="silu"), device)
    for dtype, out_dtype, other in itertools.product(KERNEL_DTYPES, repeat=3):
        dtypes = dict.fromkeys(("weight", "shift", *RUNNING), other)
        case = GroupCase(SHAPE, 4, dtype, out_dtype, dtypes, "silu", layout=layout)
        check(case, device)
        for training in True, False:
            check(dataclasses.replace(case, groups=None, training=training), device)


@layouts
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, layout, activation):
    for options in {"groups": 4}, {"groups": 8, "without": PLAIN}, {}, {"training": False}:
        check(GroupCase(SHAPE, activation=activation, layout=layout, **options), device)


@layouts
@pytest.mark.parametrize("shape", [(5, 40), (2, 40, 33), (2, 40, 3, 4, 6), (2, 40, 2, 3, 2, 3)])
def test_any_number_of_dimensions_and_groups(device, layout, shape):
    for groups in 1, 2, 4:
        check(GroupCase(shape, groups, layout=layout, activation="silu"), device)


@layouts
def test_any_operand_may_be_absent_frozen_or_strided(device, layout):
    case = GroupCase(SHAPE, 4, layout=layout, activation="silu")
    for name in OPERANDS:
        others = tuple(each for each in OPERANDS if each != name)
        check(dataclasses.replace(case, frozen=others), device)
        check(dataclasses.replace(case, frozen=(name,), strided=True), device)
        check(dataclasses.replace(case, without=tuple({*others} - {"input"}), shared=True), device)


@layouts
@pytest.mark.parametrize("shape", [(2, 20, 7, 7), (2, 16, 64, 64)])
def test_a_large_mean_keeps_the_variance(device, layout, shape):
    for groups in 2, None:
        check(GroupCase(shape, groups, layout=layout, mean=1e4), device, group_norm_errors)


@layouts
def test_a_value_that_is_not_finite_spoils_only_its_group(device, layout):
    case = GroupCase(SHAPE, 4, layout=layout)
    operands = make_operands(case, device)
    expected = call(case, operands)
    operands["input"][0, 9, 0, 0], operands["input"][2, 10, 5, 7] = math.nan, math.inf
    expected[0, :10] = expected[2, 10:20] = math.nan
    output = call(case, operands)
    assert_close(output.where(output.isfinite(), math.nan), expected, equal_nan=True)


@layouts
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4), (2, 0, 4, 4)], ids=str)
@pytest.mark.parametrize("options", [{"groups": 2}, {}, {"training": False}], ids=str)
def test_an_empty_input(device, layout, shape, options):
    case = GroupCase(shape, activation="silu", layout=layout, **options)
    operands = make_operands(case, device)
    leaves = [x.requires_grad_() for name, x in operands.items() if name not in RUNNING]
    output = call(case, operands)
    assert output.shape == shape
    assert_close(torch.autograd.grad(output.sum(), leaves), [torch.zeros_like(x) for x in leaves])
    assert_close(operands, make_operands(case, device))


def test_scale_and_shift_may_be_chunks_of_one_projection(device):
    x, projection = torch.randn(SHAPE, device=device), torch.randn(3, 80, 1, 1, device=device)
    scale, shift = projection.requires_grad_().chunk(2, dim=1)
    ours = F.group_norm(x, 4, activation="silu", scale=scale, shift=shift)
    theirs = torch.nn.functional.silu(torch.group_norm(x, 4) * (1 + scale) + shift)
    assert_close(*((y, torch.autograd.grad(y.mean(), projection)) for y in (ours, theirs)))


def test_backward_keeps_only_the_input_and_small_tensors(device):
    case = GroupCase(SHAPE, 4, BF16, FP32, activation="relu", layout="channels_last")
    operands = {name: x.requires_grad_() for name, x in make_operands(case, device).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = call(case, operands)
    assert [x.data_ptr() for x in saved if x.numel() > 3 * 40] == [operands["input"].data_ptr()]
    output.add_(1).sum().backward()


def reversed_in_memory(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


@layouts
def test_checkpoints_and_hooks_that_change_the_layout(device, layout):
    case = GroupCase(SHAPE, 4, layout=layout, activation="silu")
    operands = {name: x.requires_grad_() for name, x in make_operands(case, device).items()}
    outputs = [call(case, operands), checkpoint(call, case, operands, use_reentrant=False)]
    with torch.autograd.graph.saved_tensors_hooks(reversed_in_memory, lambda x: x):
        outputs.append(call(case, operands))
    grad = torch.randn(SHAPE, device=device)
    expected, *others = (torch.autograd.grad(y, list(operands.values()), grad) for y in outputs)
    assert_close(others, [expected] * 2, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"input": torch.ones(8)}, RuntimeError, "input needs at least 2 dimensions"),
        ({"input": torch.ones(2, 8).long()}, NotImplementedError, "input has dtype Long"),
        ({"input": torch.ones(1, 2)}, ValueError, "more than 1 value per channel"),
        ({"num_groups": 3}, RuntimeError, "num_groups is 3, which doesn't divide the 8"),
        ({"num_groups": 0}, RuntimeError, "num_groups must be positive"),
        ({"weight": torch.ones(4)}, RuntimeError, r"weight has shape \[4\]"),
        ({"bias": torch.ones(1, 8)}, RuntimeError, r"bias has shape \[1, 8\]"),
        ({"bias": torch.ones(8).double()}, RuntimeError, "bias is Double"),
        ({"scale": torch.ones(8)}, RuntimeError, r"scale has shape \[8\]"),
        ({"scale": torch.ones(3, 8)}, RuntimeError, r"scale has shape \[3, 8\]"),
        ({"shift": torch.ones(2, 8, 5)}, RuntimeError, r"shift has shape \[2, 8, 5\]"),
        ({"shift": torch.ones(2, 1)}, RuntimeError, r"shift has shape \[2, 1\]"),
        ({"shift": torch.ones(2, 8).int()}, RuntimeError, "shift is Int"),
        ({"scale": torch.ones(2, 8, device="meta")}, RuntimeError, "scale is on meta"),
        ({"out_dtype": torch.float64}, RuntimeError, "out_dtype is Double"),
        ({"out_dtype": "half"}, ValueError, "out_dtype must be"),
        ({"activation": "tanh"}, ValueError, "activation must be"),
    ],
)
def test_group_norm_names_a_wrong_argument(wrong, error, message):
    with pytest.raises(error, match=message):
        F.group_norm(**{"input": torch.ones(2, 8, 5), "num_groups": 2} | wrong)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"input": torch.ones(2, 8, 1)}, ValueError, "more than 1 spatial element"),
        ({"running_var": None}, ValueError, "both be None"),
        ({"running_var": None, "use_input_stats": False}, RuntimeError, "to be defined"),
        ({"running_var": torch.ones(4)}, RuntimeError, r"running_var has shape \[4\]"),
        ({"running_var": torch.ones(8).requires_grad_()}, RuntimeError, "not differentiable"),
        ({"weight": torch.ones(4)}, RuntimeError, r"instance_norm: weight has shape \[4\]"),
    ],
)
def test_instance_norm_names_a_wrong_argument_and_updates_nothing(wrong, error, message):
    mean = torch.zeros(8)
    arguments = {"input": torch.ones(2, 8, 5), "running_mean": mean, "running_var": torch.ones(8)}
    with pytest.raises(error, match=message):
        F.instance_norm(**arguments | wrong)
    assert not mean.any()
