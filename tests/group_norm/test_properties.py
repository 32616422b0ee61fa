"""Drawn GroupNorm and InstanceNorm cases against float64."""

import math

import pytest
import torch
from hypothesis import strategies as st

from tests.batch_norm.cases import ACTIVATIONS
from tests.group_norm import cases
from tests.group_norm.cases import OPERANDS, RUNNING, GroupCase, check
from tests.group_norm.conditioning import group_norm_errors
from tests.support import draws
from tests.support.draws import check_drawn, one_in, sizes

# The least and most elements of one sample's channel.
PLANES = {"one": (1, 1), "tiny": (2, 15), "small": (16, 300), "large": (301, 70_000)}
MOST_ELEMENTS = {"cpu": [10_000], "cuda": [20_000, 300_000, 300_000, 4_000_000]}
GROUP_CHANNELS = [1, 1, 2, 3, 4, 5, 8, 10, 16, 20, 30, 40, 64, 80, 129, 1000]


@st.composite
def shapes_and_groups(draw, device, region, is_instance):
    room = draw(st.sampled_from(MOST_ELEMENTS[device]))
    least, most = PLANES[region]
    plane = draw(sizes(least, min(most, room // 4)))
    if plane >= 16 and draw(st.booleans()):
        plane -= plane % 8  # whole vectors

    def one_of(counts, most):
        return draw(st.sampled_from([count for count in counts if count <= most]))

    width = 1 if is_instance else one_of(GROUP_CHANNELS, room // plane)
    groups = one_of([1, 2, 3, 4, 8, 8, 24, 32, 32, 67, 320], room // (plane * width))
    # torch refuses a lone value.
    samples = draw(sizes(1 + (plane * width == 1), min(room // (plane * width * groups), 300)))
    dims = draw(st.sampled_from([2, 2, 1, 3, 4] + [0, 0] * (plane == 1)))
    return (samples, groups * width, *(draw(draws.factors(plane, dims)) if dims else ())), groups


@st.composite
def layouts(draw, dims):
    if not draw(one_in(4)):
        return draw(st.sampled_from(["contiguous", "channels_last"]))
    return draw(draws.strides(dims, [range(dims), cases.channels_last_order(dims)]))


@st.composite
def drawn_cases(draw, device, region):
    is_instance = region != "one" and draw(one_in(4))
    shape, groups = draw(shapes_and_groups(device, region, is_instance))
    dtype = draw(draws.dtypes)
    others = [dtype] if dtype == torch.float64 else draws.KERNEL_DTYPES
    is_long = math.prod(shape) // shape[1] > draws.MOST_TERMS_IN_FLOAT16
    summable = [each for each in others if each != torch.float16 or not is_long]
    dtypes = {name: draw(st.sampled_from(summable)) for name in (*OPERANDS[1:], *RUNNING)}
    layout = draw(layouts(len(shape)))
    return GroupCase(
        shape,
        None if is_instance else groups,
        dtype,
        out_dtype=draw(st.sampled_from(others)) if draw(one_in(3)) else None,
        dtypes=dtypes if draw(one_in(3)) else {},
        activation=draw(st.sampled_from([None, "silu", *ACTIVATIONS])),
        without=tuple(name for name in OPERANDS[1:] if draw(one_in(3))),
        frozen=tuple(name for name in OPERANDS if draw(one_in(8))),
        layout=layout,
        grad_layout=draw(layouts(len(shape))) if draw(one_in(3)) else layout,
        strided=draw(one_in(3)),
        shared=draw(one_in(6)),
        training=not (is_instance and draw(one_in(4))),
        mean=draw(draws.means),
        seed=draw(draws.seeds),
    )


@pytest.mark.parametrize(("seed", "region"), list(enumerate(PLANES)), ids=list(PLANES))
def test_forward_and_backward(device, seed, region):
    gpu_count = 250 if region in ("small", "large") else 80
    check_drawn(
        drawn_cases(device, region),
        lambda case: check(case, device, group_norm_errors),
        seed=seed,
        count=gpu_count if device == "cuda" else 60,
        shrink=device == "cpu",
    )


@pytest.mark.parametrize("name", ["output", *(f"grad of {name}" for name in OPERANDS)])
def test_the_conditioning_does_not_excuse_a_wrong_result(name):
    case = GroupCase((4, 20, 30), 2, activation="silu")
    operands = cases.make_operands(case, "cpu")
    grad = cases.make_gradient(case, operands)
    results = cases.with_gradients(cases.call, case, operands, grad)
    results[name] *= 1 + 5e-5
    with pytest.raises(AssertionError, match=name):
        cases.hold(case, results, operands, grad, group_norm_errors)
