"""What the property tests share: the seeded run, and the draws of sizes and strides."""

import math
import os

import hypothesis
import torch
from hypothesis import strategies as st

from tests.support.strides import Strides

SCALE = float(os.environ.get("SYNCNORM_TEST_SCALE", "1"))  # multiplies the number of cases

HALVES = [torch.bfloat16, torch.float16]
KERNEL_DTYPES = [torch.float32, *HALVES]
MOST_TERMS_IN_FLOAT16 = 4096  # a longer sum, such as a parameter's gradient, may overflow it

dtypes = st.sampled_from([*KERNEL_DTYPES * 4, torch.float64])
means = st.sampled_from([0.5, 0.0, 0.5, -3.0, 30.0])
seeds = st.integers(0, 2**16)


def check_drawn(strategy, check, *, seed, count, shrink):
    """Call `check` on the same `count` cases in every run, and stop at the first that fails."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=math.ceil(count * SCALE),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrink,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def run(case):
        check(case)

    run()


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def sizes(draw, least, most):
    """About as many in each octave."""
    octaves = range(least.bit_length() - 1, max(least, most).bit_length())
    start = 2 ** draw(st.sampled_from(octaves))
    return draw(st.sampled_from(range(max(least, start), max(least, min(most, 2 * start - 1)) + 1)))


@st.composite
def factors(draw, product, count):
    """`count` sizes with exactly this product."""
    found = []
    for _ in range(count - 1):
        divisors = [size for size in range(1, min(product, 64) + 1) if product % size == 0]
        found.append(draw(st.sampled_from(divisors)))
        product //= found[-1]
    return (*found, product)


@st.composite
def strides(draw, dims, usual_orders, may_expand=False):
    """Mostly one of the orders that the kernels take as it is, and else any."""
    anyhow = draw(one_in(4))
    order = draw(st.permutations(range(dims)) if anyhow else st.sampled_from(usual_orders))
    gaps = st.lists(st.sampled_from([0, 8, 24, 4, 1]), min_size=dims, max_size=dims)
    return Strides(
        tuple(order),
        offset=draw(st.sampled_from([0, 0, 1, 2, 3, 4, 8])),
        step=2 if draw(one_in(8)) else 1,
        gaps=tuple(draw(gaps)) if draw(one_in(3)) else (),
        expanded=may_expand and draw(one_in(4)),
    )
