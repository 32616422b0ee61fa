"""Drawn LayerNorm and RMSNorm cases against float64."""

import dataclasses
import math

import pytest
import torch
from hypothesis import strategies as st

from syncnorm import functional as F
from tests.row_norm.cases import BROADCAST, EPS, RowCase, call, check, hold, lay_out, make_operands
from tests.row_norm.conditioning import row_norm_errors
from tests.support import draws
from tests.support.draws import check_drawn, one_in, sizes

# A row's least and most chunks of 8, 4 or 1 elements, named for what then holds it in forward.
REGIONS = {
    "thread": (1, 4),
    "warp": (5, 128),
    "block": (129, 2048),
    "cluster": (1025, 32_768),
    "read_twice": (32_769, 80_000),
}
# Several rows for each block of backward take millions, and only the kernels care.
MOST_ELEMENTS = {"cpu": [20_000], "cuda": [20_000, 200_000, 200_000, 3_000_000]}
KINDS = [(norm, form) for form in ("single", "pre", "post") for norm in ("layer", "rms")]
DUAL = ("layer", "dual")


@st.composite
def shapes_and_dims(draw, device, regions, several_dims):
    lanes = draw(st.sampled_from([8, 8, 8, 4, 1, 1]))
    width = lanes * draw(sizes(*REGIONS[draw(st.sampled_from(regions))]))
    most = max(draw(st.sampled_from(MOST_ELEMENTS[device])) // width, 2)
    rows = draw(sizes(draw(st.sampled_from([1, most // 2])), most))
    leading = draw(st.sampled_from([1, 2, 3, 4] if rows > 1 else [0, 1, 2]))
    dims = draw(st.sampled_from([1, 1, 1, 2, 3])) if several_dims else 1
    rows_shape = draw(draws.factors(rows, leading)) if leading else ()
    return (*rows_shape, *draw(draws.factors(width, dims))), dims


@st.composite
def layouts(draw, shape, dims, may_expand=False):
    if not draw(one_in(3)):
        return "contiguous"
    leading = len(shape) - dims
    dense_rows = (*draw(st.permutations(range(leading))), *range(leading, len(shape)))
    return draw(draws.strides(len(shape), [dense_rows], may_expand and leading > 0))


def subsets(names, rarity):
    flags = st.tuples(*[one_in(rarity)] * len(names))
    return flags.map(lambda chosen: tuple(n for n, flag in zip(names, chosen, strict=True) if flag))


@st.composite
def options(draw, case, others):
    """`others` are the dtypes that may stand beside the input's."""
    choices = {"zero_centered_weight": [True], "out_dtype": others}
    if case.form != "dual":
        choices["memory_efficient"] = [True]
    if case.norm == "rms":
        choices["round_before_weight"] = [True]
    if case.adds:
        choices |= {"alpha": [0.5, -1.5], "residual_dtype": others}
    return {name: draw(st.sampled_from(choices[name])) for name in draw(subsets(list(choices), 4))}


@st.composite
def cases(draw, device, kinds, regions=tuple(REGIONS), writes_operands=False):
    (norm, form), dtype = draw(st.sampled_from(kinds)), draw(draws.dtypes)
    others = [dtype] if dtype == torch.float64 else draws.KERNEL_DTYPES
    case = RowCase((), norm, form, dtype=dtype, mean=draw(draws.means), seed=draw(draws.seeds))
    required = ("input", "residual") if writes_operands else ("input",)
    without = draw(subsets([name for name in case.operands if name not in required], 5))
    case = dataclasses.replace(case, without=without, options=draw(options(case, others)))
    if "residual" in case.operands and draw(one_in(4)):
        case = dataclasses.replace(case, stream_dtype=draw(st.sampled_from(others)))
    if writes_operands:
        own_dtypes = {"out_dtype": dtype, "residual_dtype": case.stream_dtype or dtype}
        case = dataclasses.replace(case, options=case.options | own_dtypes)

    # Where there is no normalized_shape, only a weight or a bias can give a row more dimensions.
    has_affine = any(name.startswith(("weight", "bias")) for name in case.operands)
    shape, dims = draw(shapes_and_dims(device, regions, form == "single" or has_affine))
    widest = torch.promote_types(dtype, torch.float32)
    parameter_dtype = draw(st.sampled_from([dtype, widest, case.result_dtypes[0]]))
    if parameter_dtype == torch.float16 and math.prod(shape[:-dims]) > draws.MOST_TERMS_IN_FLOAT16:
        parameter_dtype = widest
    # Rows that repeat together with their gradients would have dependent roundings.
    grad_may_expand = draw(st.booleans())
    operand_layouts = layouts(shape, dims, not grad_may_expand and not writes_operands)
    return dataclasses.replace(
        case,
        shape=shape,
        dims=dims,
        parameter_dtype=parameter_dtype,
        frozen=draw(subsets(case.operands, 8)),
        used=draw(st.sampled_from([(0, 1)] * 4 + [(0,), (1,)])) if form != "single" else (0,),
        layout=draw(operand_layouts),
        residual_layout=draw(operand_layouts),
        grad_layout=draw(layouts(shape, dims, grad_may_expand)),
        parameter_layout=draw(layouts(shape[-dims:], dims)),
    )


@pytest.mark.parametrize(("seed", "region"), list(enumerate(REGIONS)), ids=list(REGIONS))
def test_forward_and_backward(device, seed, region):
    cpu_count = 12 if region in ("cluster", "read_twice") else 70
    check_drawn(
        cases(device, [*KINDS, DUAL], [region]),
        lambda case: check(case, device, row_norm_errors),
        seed=seed,
        count=300 if device == "cuda" else cpu_count,
        shrink=device == "cpu",
    )


@st.composite
def cases_with_options(draw, device, kinds, regions=tuple(REGIONS), public=False):
    """With a gate, groups, RMSNorm's bias, and operands that broadcast."""
    case = draw(cases(device, kinds, regions))
    chosen, broadcast, rank = dict(case.options), {}, len(case.shape)
    is_rms, is_single = case.norm == "rms", case.form == "single"
    # A gated norm takes its row's shape from the weight.
    may_gate = is_rms and is_single and (case.dims == 1 or "weight" in case.operands)
    is_gated = may_gate and not public and not draw(one_in(3))
    if is_gated:
        chosen.pop("memory_efficient", None)
        flags = [*draw(st.sampled_from([(), ("gate_first",)] * 2 + [("round_before_gate",)]))]
        chosen |= dict.fromkeys(flags + ["sigmoid_gate"] * draw(one_in(4)), True)
    else:
        patterns = st.lists(st.sampled_from("1n"), min_size=rank, max_size=rank).map("".join)
        usual = draw(patterns)[: -case.dims] + "n" * case.dims
        for name in BROADCAST[: 2 + case.adds]:
            if not draw(one_in(3)):
                pattern = draw(patterns) if draw(one_in(3)) else usual
                broadcast[name] = pattern.lstrip("1") if draw(one_in(3)) else pattern
    if is_single and (is_rms or not public) and draw(one_in(3)):
        chosen["group_size"] = draw(draws.factors(case.width, 2))[1]
    case = dataclasses.replace(
        case,
        form="gated" if is_gated else case.form,
        rms_bias=is_rms and (is_single or not public) and draw(one_in(3)),
        options=chosen,
        broadcast=broadcast,
    )

    names = [*broadcast, *["gate"] * is_gated]
    dtypes, operand_layouts = {}, {}
    for name in names:
        shape, dtype = case.shape_of(name), case.dtype
        if dtype != torch.float64 and draw(one_in(3)):
            dtype = draw(st.sampled_from(draws.KERNEL_DTYPES))
        # A narrow row's inverse deviation, times its values, may be beyond float16 too.
        is_large = case.terms_of(name) > draws.MOST_TERMS_IN_FLOAT16 // 8 or case.group_size < 8
        dtypes[name] = torch.float32 if dtype == torch.float16 and is_large else dtype
        if shape:
            operand_layouts[name] = draw(layouts(shape, min(case.dims, len(shape))))
    frozen = case.frozen + draw(subsets(names, 6))
    return dataclasses.replace(case, dtypes=dtypes, layouts=operand_layouts, frozen=frozen)


@pytest.mark.parametrize(("seed", "region"), list(enumerate(REGIONS)), ids=list(REGIONS))
def test_gates_groups_and_scales(device, seed, region):
    cpu_count = 4 if region in ("cluster", "read_twice") else 40
    check_drawn(
        cases_with_options(device, KINDS + [("rms", "single")] * 3, [region]),
        lambda case: check(case, device, row_norm_errors),
        seed=seed,
        count=80 if device == "cuda" else cpu_count,
        shrink=device == "cpu",
    )


def hold_written(case, results, operands, buffers):
    named = {f"result {index}": result for index, result in enumerate(results)}
    hold(case, named, operands, {}, row_norm_errors)
    for index, buffer in buffers.items():
        assert results[index] is buffer
        if buffer._base is not None:
            assert buffer._base.isfinite().sum() == buffer.numel(), "a neighbour was written to"


def test_in_place(device):
    def run_and_check(case):
        operands = make_operands(case, device)
        before = {name: tensor.clone() for name, tensor in operands.items()}
        function = getattr(F, f"add_{case.norm}_norm_")
        results = function(**operands, eps=EPS, post_norm=case.form == "post", **case.options)
        hold_written(case, results, before, {0: operands["input"], 1: operands["residual"]})

    strategy = cases(device, KINDS[2:], writes_operands=True)
    count = 150 if device == "cuda" else 40
    check_drawn(strategy, run_and_check, seed=0, count=count, shrink=device == "cpu")


@st.composite
def cases_with_buffers(draw, device, with_options):
    """A case, and the layout of each result that gets a buffer."""
    source = (
        cases_with_options(device, KINDS, public=True) if with_options else cases(device, KINDS)
    )
    case = draw(source)
    indices = draw(st.sampled_from([(0, 1), (0,), (1,)])) if case.adds else (0,)
    if 1 in indices:  # that buffer sets the sum's dtype too
        case = dataclasses.replace(case, options=case.options | {"residual_dtype": case.sum_dtype})
    return case, {index: draw(layouts(case.shape, case.dims)) for index in indices}


@pytest.mark.parametrize("with_options", [False, True])
def test_into_buffers(device, with_options):
    def run_and_check(drawn):
        case, buffer_layouts = drawn
        operands = make_operands(case, device)
        zeros = [torch.zeros(case.shape, dtype=each, device=device) for each in case.result_dtypes]
        buffers = {index: lay_out(zeros[index], each) for index, each in buffer_layouts.items()}
        keywords = {("out", "residual_out")[index]: buffer for index, buffer in buffers.items()}
        hold_written(case, call(case, operands, **keywords), operands, buffers)

    strategy = cases_with_buffers(device, with_options)
    count = (150 if device == "cuda" else 40) // (1 + with_options)
    check_drawn(strategy, run_and_check, seed=0, count=count, shrink=device == "cpu")


@pytest.mark.parametrize(
    "case",
    [
        RowCase((40, 2)),
        RowCase((300, 500)),
        RowCase((9, 64), "rms", "gated"),
        RowCase((9, 64), "rms", "gated", options={"gate_first": True, "group_size": 16}),
        RowCase((3, 9, 64), broadcast={"scale": "b1d", "shift": "d"}),
    ],
    ids=str,
)
def test_the_conditioning_does_not_excuse_a_wrong_result(case):
    operands = make_operands(case, "cpu")
    results = {"result 0": call(case, operands)[0] * (1 + 2e-5)}
    with pytest.raises(AssertionError, match="result 0"):
        hold(case, results, operands, {}, row_norm_errors)
