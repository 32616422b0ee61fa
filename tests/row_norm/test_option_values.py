"""The gate, the groups, the modulation, the scaled add and the variance floor, against float64."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from syncnorm import functional as F
from tests.row_norm.cases import (
    BROADCAST,
    RowCase,
    call,
    check,
    make_operands,
    torch_call,
    with_gradients,
)
from tests.row_norm.conditioning import row_norm_errors
from tests.support.strides import Strides

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
MOST_ELEMENTS_ON_CPU = 30_000  # larger cases are there for the kernels' paths

MODULATION = {"scale": "b1d", "shift": "b1d"}
ALL_THREE = dict.fromkeys(BROADCAST, "b1d")
SMALL = (3, 10, 48)
LONG = (2, 40, 264)

GATE_LAST = RowCase(SMALL, "rms", "gated", dtype=BF16)
GATE_FIRST = replace(GATE_LAST, options={"gate_first": True})
MODULATED = RowCase(SMALL, dtype=BF16, broadcast=MODULATION)
ADAPTIVE = replace(MODULATED, without=("weight", "bias"))  # it has a kernel of its own
SCALED_ADD = RowCase(SMALL, "rms", "pre", dtype=BF16, broadcast={"input_scale": "d"})
DIT_BLOCK = RowCase(SMALL, "layer", "pre", dtype=BF16, broadcast=ALL_THREE)
POST_NORM = replace(DIT_BLOCK, norm="rms", form="post")
BIASED = RowCase(SMALL, "rms", dtype=BF16, rms_bias=True)
GATED = [GATE_LAST, GATE_FIRST]
SCALED = [MODULATED, SCALED_ADD, DIT_BLOCK, POST_NORM]
FORMS = [*GATED, *SCALED, BIASED]
GROUPABLE = [*GATED, BIASED, replace(BIASED, rms_bias=False), RowCase(SMALL, dtype=BF16)]


def given(case, **options):
    return replace(case, options=case.options | options)


def beside(case, value):
    """That dtype or layout for the gate and for each operand that broadcasts."""
    values = dict.fromkeys({*BROADCAST, "gate"}.intersection(case.operands), value)
    field = "dtypes" if isinstance(value, torch.dtype) else "layouts"
    return replace(case, **{field: dict(sorted(values.items()))})


def each_of(cases):
    def on_devices(index, case):
        if math.prod(case.shape) <= MOST_ELEMENTS_ON_CPU:
            yield pytest.param("cpu", case, id=f"cpu-{index}")
        yield pytest.param("cuda", case, id=f"cuda-{index}", marks=pytest.mark.gpu)

    runs = [run for index, case in enumerate(cases) for run in on_devices(index, case)]
    return pytest.mark.parametrize(("device", "case"), runs)


def widths():
    """Part of a warp, several warps, clusters and beyond, in chunks of 8, 4 and 1 elements."""
    halves = itertools.cycle([BF16, FP16, BF16])
    for width in 40, 1152, 5120, 16_384, 65_536, 131_080, 300_008:
        rows = (3, 11) if width < 9000 else (2, 2)
        for case in GATE_LAST, GATE_FIRST, MODULATED, DIT_BLOCK:
            yield replace(case, shape=(*rows, width), dtype=next(halves))
            yield beside(replace(case, shape=(*rows, width + 4), parameter_dtype=FP32), FP32)
            yield replace(case, shape=(*rows, width + 1), dtype=FP32)
        for case in SCALED_ADD, POST_NORM, BIASED, ADAPTIVE:
            yield replace(case, shape=(*rows, width))
        yield beside(replace(ADAPTIVE, shape=(*rows, width), norm="rms", dtype=FP16), FP32)


def dtypes():
    for case in (replace(each, shape=LONG) for each in FORMS):
        yield from (replace(case, dtype=dtype) for dtype in (torch.float64, FP32, FP16))
        yield replace(case, parameter_dtype=FP32)
        yield from (beside(case, dtype) for dtype in (FP32, FP16))
        yield given(case, out_dtype=FP32)
        yield given(beside(replace(case, dtype=FP32), BF16), out_dtype=BF16)
    yield replace(DIT_BLOCK, dtypes={"scale": FP32, "shift": FP16})
    yield replace(DIT_BLOCK, dtypes={"shift": FP32, "input_scale": FP16})
    for case in SCALED_ADD, DIT_BLOCK, POST_NORM:
        yield replace(case, stream_dtype=FP32)
        yield given(replace(case, stream_dtype=FP32), residual_dtype=BF16, alpha=0.5)
        yield given(case, residual_dtype=FP32, alpha=-1.5)


def broadcast_shapes():
    patterns = ["b1d", "1td", "td", "d", "11d", "btd", "b11", "bt1", "t1", "1", ""]
    for pattern, dtype in itertools.product(patterns, (BF16, FP32)):
        same = dict.fromkeys(BROADCAST, pattern)
        yield replace(DIT_BLOCK, shape=(9, 10, 48), dtype=dtype, broadcast=same)
        yield beside(replace(POST_NORM, shape=LONG, dtype=dtype, broadcast=same), FP32)
    for shift in 1, 2, 5:  # each operand has a shape of its own
        for start in range(len(patterns)):
            chosen = [patterns[(start + shift * index) % len(patterns)] for index in range(3)]
            broadcast = dict(zip(BROADCAST, chosen, strict=True))
            yield replace(DIT_BLOCK, shape=(9, 10, 48), broadcast=broadcast)
    for pattern in "b11d", "1h1d", "bh1d", "b1td", "11td", "1h11":
        yield replace(DIT_BLOCK, shape=(2, 3, 9, 64), broadcast=dict.fromkeys(BROADCAST, pattern))
    for pattern in "b1hd", "b11d", "b1h1", "hd", "d", "b111":  # a row has two dimensions
        broadcast = dict.fromkeys(BROADCAST, pattern)
        yield replace(DIT_BLOCK, shape=(2, 9, 3, 16), dims=2, broadcast=broadcast)
    yield replace(DIT_BLOCK, shape=(2, 2, 3, 2, 2, 16), broadcast={"scale": "a1b1cd"})
    yield replace(DIT_BLOCK, shape=(48,), broadcast=dict.fromkeys(BROADCAST, "d"))


def segments():
    """Backward's sets of rows that share their operands: few and many, long and short."""
    for samples, tokens, width in [
        (1, 3000, 256),
        (2, 1500, 1152),
        (7, 301, 520),
        (131, 9, 1024),
        (133, 9, 1024),
        (300, 8, 1024),  # just long enough for the kernel
        (300, 7, 1024),
        (300, 8, 1016),
        (700, 130, 64),
        (2100, 8, 1024),
        (3000, 1, 8),
        (3, 50, 16_384),
        (140, 2, 16_384),
    ]:
        case = replace(DIT_BLOCK, shape=(samples, tokens, width), parameter_dtype=FP32)
        yield beside(case, FP32)
        if samples < 700:
            tokens_first = dict.fromkeys(MODULATION, "1bd")
            yield replace(MODULATED, shape=(tokens, samples, width), broadcast=tokens_first)
    many = replace(DIT_BLOCK, shape=(20, 30, 48), dtype=FP32)
    for pattern in "btd", "bt1":  # a segment for each token, of one operand or of another
        for name in BROADCAST:
            yield replace(many, broadcast=ALL_THREE | {name: pattern})
        yield given(replace(many, broadcast=dict.fromkeys(BROADCAST, pattern)), alpha=-1.5)
        yield replace(POST_NORM, shape=many.shape, broadcast=dict.fromkeys(BROADCAST, pattern))
    for shape in (4, 12, 50, 64), (40, 12, 3, 16):
        yield replace(MODULATED, shape=shape, broadcast=dict.fromkeys(MODULATION, "1h1d"))
    yield replace(SCALED_ADD, shape=(64, 197, 192), broadcast={"input_scale": "b11"})
    for case in *GATED, SCALED_ADD, BIASED:  # many rows for each block
        for shape in (20_000, 128), (700, 4096), (70, 32_768):
            yield replace(case, shape=shape, parameter_dtype=FP32)


def groups():
    for case in GROUPABLE:
        for shape, size in [
            (SMALL, 48),
            (SMALL, 12),
            ((30, 35), 7),
            ((300, 4096), 512),
            ((70, 200 * 128), 128),
            ((3, 400 * 16), 16),
            ((3, 2 * 20_000), 20_000),
        ]:
            yield given(replace(case, shape=shape), group_size=size)
        grouped = given(case, group_size=16)
        yield replace(grouped, dtype=FP32, layout="sliced", parameter_layout="every other")
        yield replace(grouped, layout="odd pitch", parameter_dtype=FP32)
        yield replace(grouped, shape=(2, 3, 5, 64), layout="heads")
        yield replace(grouped, shape=(9, 6, 8), dims=2)
        yield replace(grouped, without=("weight",))
        yield given(grouped, zero_centered_weight=True)
    for case in GATE_FIRST, BIASED:
        yield given(replace(case, shape=(2, 2 * 300_008)), group_size=300_008)
    for case, dtype in itertools.product(GROUPABLE[2:], (BF16, FP32)):
        from_output = given(replace(case, shape=LONG, dtype=dtype), memory_efficient=True)
        yield from (from_output, given(from_output, group_size=88))
    for pattern, shape in itertools.product(("b1d", "d", "bt1"), (SMALL, (40, 5, 128))):
        broadcast = dict.fromkeys(MODULATION, pattern)
        yield given(replace(BIASED, shape=shape, broadcast=broadcast), group_size=16)
    yield given(replace(MODULATED, shape=(4, 100, 1024)), group_size=128)


def layouts():
    for case in GATE_LAST, GATE_FIRST, DIT_BLOCK:
        for layout in "sliced", "misaligned", "odd pitch", "every other", "reversed":
            yield beside(case, layout)
            yield replace(case, layout=layout)
        yield beside(beside(case, "sliced"), FP32)
        yield beside(case, Strides((0, 1, 2), expanded=True))
        yield beside(case, Strides((2, 0, 1)))
        yield replace(case, grad_layout=Strides((0, 1, 2), expanded=True))
    yield replace(DIT_BLOCK, layouts={"scale": "sliced", "input_scale": "misaligned"})
    for case in GATED:
        yield beside(replace(case, shape=(2, 3, 5, 64)), "heads")
        yield beside(replace(case, shape=(2, 3, 2, 5, 16)), "reversed")
        yield beside(replace(case, shape=(9, 3, 16), dims=2), "sliced")


def absent_and_frozen():
    for shape, pattern in (SMALL, "b1d"), ((20, 30, 16), "btd"):  # both of backward's paths
        whole = replace(DIT_BLOCK, shape=shape, broadcast=dict.fromkeys(BROADCAST, pattern))
        for names in (*itertools.combinations(BROADCAST, 1), *itertools.combinations(BROADCAST, 2)):
            yield replace(whole, broadcast=dict.fromkeys(names, pattern))
            yield replace(whole, frozen=names)
        for case in whole, replace(whole, norm="rms", form="post"):
            yield replace(case, frozen=BROADCAST)
            yield from (replace(case, used=(index,)) for index in (0, 1))
            for without in ("residual",), ("input_bias", "bias"), ("weight",), ("weight", "bias"):
                yield replace(case, without=without)
            for name in case.operands:
                yield replace(case, frozen=tuple(each for each in case.operands if each != name))
    yield replace(MODULATED, without=("weight", "bias"))
    for case in (replace(each, rms_bias=True) for each in GATED):
        yield from (case, replace(case, without=("weight",)))
        yield replace(case, without=("weight", "bias"))
        for name in case.operands:
            yield replace(case, frozen=(name,))
            yield replace(case, frozen=tuple(each for each in case.operands if each != name))


def other_options():
    for case in FORMS:
        yield given(case, zero_centered_weight=True)
        yield given(replace(case, without=("weight",)), zero_centered_weight=True)
        yield from (replace(case, shape=shape) for shape in ((0, 3, 8), (2, 0, 8), (2, 3, 0)))
        if case.norm == "rms":
            yield given(replace(case, rms_bias=True), round_before_weight=True)
    for case, dtype in itertools.product(GATED, (BF16, FP32)):
        yield given(replace(case, dtype=dtype), sigmoid_gate=True)
        yield given(replace(case, dtype=dtype, rms_bias=True), sigmoid_gate=True, group_size=16)
    yield given(GATE_LAST, round_before_gate=True, round_before_weight=True)
    yield given(replace(GATE_LAST, rms_bias=True, parameter_dtype=FP32), round_before_gate=True)
    yield from (given(case, memory_efficient=True) for case in SCALED)
    yield from (given(replace(case, shape=(0, 32)), group_size=8) for case in GROUPABLE)


def variance_floors():
    for norm, dtype in itertools.product(("rms", "layer"), (BF16, FP32)):
        floored = RowCase((9, 64), norm, dtype=dtype, options={"variance_floor": 0.1})
        floored = replace(floored, row_sizes=(0, 1 / 8, 1))
        yield from (replace(floored, shape=(3, width)) for width in (1001, 32_768, 300_008))
        yield from (floored, given(floored, group_size=32), given(floored, memory_efficient=True))
        yield replace(floored, shape=SMALL, broadcast=MODULATION)
        for size in 0, 2**-50, 1:  # as F.normalize; apart, since their gradients' sizes differ
            yield given(replace(floored, row_sizes=(size,)), variance_floor=1e-24 / 64, eps=0.0)


@each_of(widths())
def test_any_width(device, case):
    check(case, device)


@each_of(dtypes())
def test_dtypes(device, case):
    check(case, device)


@each_of(broadcast_shapes())
def test_any_shape_that_broadcasts(device, case):
    check(case, device)


@each_of(segments())
def test_segments_of_any_number_and_length(device, case):
    check(case, device)


@each_of(groups())
def test_groups(device, case):
    check(case, device)


@each_of(layouts())
def test_strided_operands(device, case):
    check(case, device)


@each_of(absent_and_frozen())
def test_absent_and_frozen_operands_and_unused_results(device, case):
    check(case, device)


@each_of(other_options())
def test_with_the_other_options(device, case):
    check(case, device)


@each_of(variance_floors())
def test_the_variance_floor(device, case):
    check(case, device)


@each_of(
    given(replace(case, dtype=dtype), **options)
    for case in GATED
    for dtype in (FP32, FP16, BF16)
    for options in ({}, {"sigmoid_gate": True})
)
def test_gates_whose_exponentials_overflow(device, case):
    operands = make_operands(case, device)
    operands["gate"][..., :6] = torch.tensor([100, -100, 88.5, -88.5, 1000, -1000])
    check(case, device, operands=operands)


@each_of(replace(SCALED_ADD, broadcast={"input_scale": each}) for each in ("b11", "b1d", "d"))
def test_an_input_scale_keeps_its_digits_and_has_a_gradient_at_zero(device, case):
    case = beside(replace(case, stream_dtype=FP32), FP32)
    operands = make_operands(case, device)
    operands["input_scale"].uniform_(0.5, 1.5)[0] = 0
    check(case, device, operands=operands)


@each_of([*GATED, given(GATE_FIRST, group_size=16), DIT_BLOCK])
def test_a_nan_spoils_only_what_depends_on_it(device, case):
    grads = {0: torch.randn(case.shape, device=device)}
    for name in {*BROADCAST, "gate"}.intersection(case.operands):
        operands = make_operands(case, device)
        operands[name][1, 0, 5] = math.nan
        ours = with_gradients(call, case, operands, grads)
        exact = with_gradients(
            torch_call, case, {n: x.double() for n, x in operands.items()}, grads
        )
        for key, expected in exact.items():
            assert torch.equal(ours[key].isnan(), expected.isnan()), (name, key)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_roundings_of_mamba2_and_qwen3_next(device, dtype):
    case = replace(GATE_LAST, shape=(64, 256), dtype=dtype)
    operands = make_operands(case, device)
    x, weight, gate = (operands[name] for name in ("input", "weight", "gate"))
    gate = torch.nn.functional.silu(gate.float())

    def normalise(rows):
        return torch.nn.functional.rms_norm(rows, (256,), eps=case.eps)

    formulas = {
        (): normalise(x.float()) * weight * gate,
        ("gate_first",): normalise(x * gate) * weight,
        ("gate_first", "round_before_weight"): normalise(x * gate).to(dtype) * weight,
        ("round_before_weight",): normalise(x.float()).to(dtype).float() * weight * gate,
        ("round_before_gate",): (normalise(x.float()) * weight).to(dtype) * gate,
        ("round_before_weight", "round_before_gate"): normalise(x.float()).to(dtype)
        * weight
        * gate,
    }
    for options, expected in formulas.items():
        (ours,) = call(given(case, **dict.fromkeys(options, True)), operands)
        # The sums' order may move a rare value across a rounding. A missing rounding moves a fifth.
        assert (ours == expected.to(dtype)).float().mean() > 0.99, options


def test_a_large_mean_under_a_modulation(device):
    check(replace(MODULATED, shape=(2, 3, 4096), dtype=FP32, mean=1e4), device, row_norm_errors)


def test_worked_examples(device):
    x, gate = torch.tensor([[3.0, 4.0, 0.0, 2.0], [0.0, 1.0, -1.0, 30.0]], device=device)
    for ours, expected in [
        (F.rms_norm(x, 4, group_size=2, bias=gate), [0.8485, 2.1314, -1, 31.4142]),
        (F.rms_norm(x, 4, group_size=2, scale=gate, shift=x), [3.8485, 6.2627, 0, 45.8406]),
        (F.gated_rms_norm(x, gate, group_size=2), [0, 0.8271, 0, 42.4264]),
        (F.gated_rms_norm(x, gate, group_size=2, gate_first=True), [0, 1.4142, 0, 1.4142]),
        (F.add_rms_norm(x, x, input_bias=x, input_scale=gate, alpha=2.0)[1], [6, 16, 0, 124]),
    ]:
        assert_close(ours.cpu(), torch.tensor(expected).float(), rtol=0, atol=1e-4)
