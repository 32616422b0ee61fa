"""Drawn batch norm cases against float64, on one rank and across several."""

import dataclasses
import math

import pytest
import torch
from hypothesis import strategies as st

from tests.batch_norm.across_ranks import run_in_groups
from tests.batch_norm.cases import ACTIVATIONS, Case, check, check_alone, run_rank, unpadded
from tests.batch_norm.conditioning import batch_norm_errors
from tests.support import draws
from tests.support.draws import check_drawn, one_in, sizes

# The channels, the plane and the values a channel, each from least to most.
REGIONS = {
    "few_values": ((1, 70), (1, 3), (2, 8)),
    "columns": ((1, 300), (1, 31), (8, 4000)),
    "many_channels": ((300, 5000), (1, 40), (2, 40)),
    "planes": ((1, 140), (32, 1200), (32, 4000)),
    "shared_planes": ((1, 8), (32, 20_000), (8200, 40_000)),
}
GPU_FILLING_ELEMENTS = 1_100_000  # from here on, a map over planes takes its larger batch


@st.composite
def shapes(draw, region, elements):
    channel_range, plane_range, (least, most) = REGIONS[region]
    channels, plane = draw(sizes(*channel_range)), draw(sizes(*plane_range))
    # Whole vectors in a row or a plane select other kernels, and chance seldom gives them.
    channels += -channels % draw(st.sampled_from([1, 1, 8]))
    plane += -plane % draw(st.sampled_from([1, 1, 8]))
    values = draw(sizes(least, min(most, elements // channels)))
    spatial = draw(st.sampled_from([2, 1, 2, 3] if plane > 1 else [0, 0, 1, 2]))
    extents = draw(draws.factors(plane, spatial)) if spatial else ()
    return [(math.ceil(values / plane), channels, *extents)]


@st.composite
def gpu_filling_shapes(draw):
    channels, height, width = draw(sizes(2, 300)), draw(sizes(6, 60)), draw(sizes(6, 60))
    return [(GPU_FILLING_ELEMENTS // (channels * height * width) + 1, channels, height, width)]


@st.composite
def shapes_across_ranks(draw):
    """Uneven in every dimension but the channels. Ranks may have one value, or none."""
    (first,) = draw(shapes(draw(st.sampled_from(list(REGIONS))), 20_000))
    channels, spatial = first[1], len(first) - 2
    lone = (1, channels, *[1] * spatial)
    uneven = st.tuples(sizes(1, 6), st.just(channels), *[sizes(1, 5)] * spatial)
    special = [lone, first, (0, *first[1:])] + [(*first[:-1], 0)] * (spatial > 0)
    others = [draw(uneven | st.sampled_from(special)) for _ in range(draw(st.integers(1, 3)))]
    return draw(st.permutations([lone if lone in others and draw(one_in(2)) else first, *others]))


def layouts(dims, may_expand):
    usual_orders = [range(dims), (0, *range(2, dims), 1)]
    named = st.sampled_from(["contiguous", "channels_last"])
    return one_in(2).flatmap(
        lambda strided: draws.strides(dims, usual_orders, may_expand) if strided else named
    )


@st.composite
def cases(draw, shapes_of_ranks, may_expand=True):
    shapes, dtype = draw(shapes_of_ranks), draw(draws.dtypes)
    dims, values = len(shapes[0]), sum(map(math.prod, shapes)) // shapes[0][1]
    overflows = dtype == torch.float16 and values > draws.MOST_TERMS_IN_FLOAT16
    activation = draw(st.sampled_from([None, None, *ACTIVATIONS]))
    layout = tuple(draw(layouts(dims, may_expand)) for _ in shapes)
    # A gradient is zeroed near a kink, and one repeated with the input has dependent roundings.
    grad_may_expand = not activation and not any(getattr(x, "expanded", False) for x in layout)
    residual = draw(one_in(3))
    return Case(
        shapes,
        dtype,
        parameter_dtype=dtype if not overflows and draw(one_in(3)) else None,
        layout=layout,
        grad_layout=draw(layouts(dims, may_expand and grad_may_expand))
        if draw(one_in(3))
        else None,
        mean=draw(draws.means),
        affine=not draw(one_in(5)),
        bias=not draw(one_in(5)),
        training=not draw(one_in(5)),
        activation=activation,
        residual=residual,
        sample_scale=draw(draws.dtypes) if residual and draw(one_in(2)) else None,
        cumulative=draw(one_in(4)),
        seed=draw(draws.seeds),
    )


@st.composite
def masked_cases(draw, shapes_of_ranks):
    case = draw(cases(shapes_of_ranks, may_expand=False))  # the padding holds NaN
    shares = [0.5, 0.05, 0.95, 1] + [0, None] * (len(case.shapes) > 1)
    valid = tuple(draw(st.sampled_from(shares)) for _ in case.shapes)
    case = dataclasses.replace(case, valid=valid, sample_scale=None)
    has_variance = sum(rows for rows, _ in unpadded(case).shapes) > 1
    return case if has_variance else dataclasses.replace(case, valid=(1,) * len(valid))


def check_one_rank(strategy, device, seed, count):
    def run_and_check(case):
        check_alone(case, device, batch_norm_errors)

    check_drawn(strategy, run_and_check, seed=seed, count=count, shrink=device == "cpu")


@pytest.mark.parametrize(("seed", "region"), list(enumerate(REGIONS)), ids=list(REGIONS))
def test_one_rank(device, seed, region):
    check_one_rank(cases(shapes(region, 100_000)), device, seed, 350 if device == "cuda" else 50)


@pytest.mark.parametrize(("seed", "region"), list(enumerate(REGIONS)), ids=list(REGIONS))
def test_one_rank_with_a_mask(device, seed, region):
    strategy = masked_cases(shapes(region, 100_000))
    check_one_rank(strategy, device, seed, 70 if device == "cuda" else 15)


def test_inputs_that_fill_a_gpu(device):
    check_one_rank(cases(gpu_filling_shapes()), device, 0, 24 if device == "cuda" else 1)


def test_masked_inputs_that_fill_a_gpu(device):
    check_one_rank(masked_cases(gpu_filling_shapes()), device, 0, 8 if device == "cuda" else 1)


@pytest.mark.parametrize("has_masks", [False, True], ids=["unmasked", "masked"])
def test_across_ranks(ranks, has_masks):
    def run_and_check(case):
        members = tuple(range(len(case.shapes)))
        results = ranks.run(run_in_groups, {members: case})[: len(members)]
        check(case, results, ranks.device, batch_norm_errors)

    count = (120 if ranks.device == "cuda" else 50) // (3 if has_masks else 1)
    strategy = (masked_cases if has_masks else cases)(shapes_across_ranks())
    check_drawn(strategy, run_and_check, seed=0, count=count, shrink=False)


@pytest.mark.parametrize("shape", [(2, 16), (8, 4, 30, 30)], ids=str)
@pytest.mark.parametrize("name", ["output", "grad_input", "grad_weight", "running_var"])
def test_the_conditioning_does_not_excuse_a_wrong_result(shape, name):
    case = Case([shape])
    results = run_rank(case, 0, "cpu")
    # With two values the input's gradient is what is left of terms 1e5 times its size.
    results[name] *= 1.1 if (shape[0], name) == (2, "grad_input") else 1 + 2e-5
    with pytest.raises(AssertionError, match=name):
        check(case, [results], "cpu", batch_norm_errors)
