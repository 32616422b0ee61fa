"""The row norms' inference forms: in place, and into the caller's buffers."""

from dataclasses import replace

import pytest
import torch

from syncnorm import functional as F
from tests.row_norm.cases import BROADCAST, EPS, RowCase, call, hold, lay_out, make_operands

BF16 = torch.bfloat16
norms = pytest.mark.parametrize("norm", ["layer", "rms"])
forms = pytest.mark.parametrize("form", ["pre", "post"])


def hold_forward(case, results, operands):
    hold(case, {f"result {index}": x for index, x in enumerate(results)}, operands, {})


@norms
@forms
@pytest.mark.parametrize(
    "details",
    [
        {"shape": (9, 1032)},
        {"shape": (3, 40_000)},
        {"shape": (2, 300_000)},
        {"shape": (9, 64), "dtype": torch.float64},
        {"shape": (9, 64), "stream_dtype": torch.float32},
        {"shape": (9, 64), "options": {"alpha": 0.5, "zero_centered_weight": True}},
        {"shape": (2, 3, 5, 64), "layout": "heads"},
        {"shape": (9, 64), "layout": "every other"},
        {"shape": (9, 64), "layout": "misaligned", "parameter_layout": "every other"},
        {"shape": (0, 64)},
    ],
    ids=str,
)
def test_in_place(device, norm, form, details):
    case = RowCase(norm=norm, form=form, **{"dtype": BF16} | details)
    operands = make_operands(case, device)
    before = {name: tensor.clone() for name, tensor in operands.items()}
    function = getattr(F, f"add_{norm}_norm_")
    output, stream = function(**operands, eps=EPS, post_norm=form == "post", **case.options)
    assert output is operands["input"]
    assert stream is operands["residual"]
    hold_forward(case, (output, stream), before)


@norms
@pytest.mark.parametrize(
    ("form", "names"),
    [("single", ["out"])]
    + [
        (f, n)
        for f in ("pre", "post")
        for n in (["out"], ["residual_out"], ["out", "residual_out"])
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "sliced", "every other"])
def test_into_buffers(device, norm, form, names, layout):
    case = RowCase((3, 5, 72), norm, form, dtype=BF16)
    operands = make_operands(case, device)
    buffers = {name: lay_out(torch.zeros_like(operands["input"]), layout) for name in names}
    results = call(case, operands, **buffers)
    hold_forward(case, results, operands)
    for name, buffer in buffers.items():
        assert results[name == "residual_out"] is buffer
        if buffer._base is not None:
            assert buffer._base.isfinite().sum() == buffer.numel(), "a neighbour was written to"


@pytest.mark.parametrize("form", ["single", "pre", "post"])
@pytest.mark.parametrize("shape", [(3, 5, 72), (2, 1, 40_000)], ids=str)
def test_scales_and_groups_in_place(device, form, shape):
    case = RowCase(shape, "rms", form, dtype=BF16, layout="sliced", broadcast={"scale": "b1d"})
    if case.adds:
        case = replace(case, broadcast={"scale": "b1d", "shift": "d", "input_scale": "b11"})
    else:
        case = replace(case, rms_bias=True, options={"group_size": shape[-1] // 2})
    operands = make_operands(case, device)
    before = {name: tensor.clone() for name, tensor in operands.items()}
    buffers = {"out": operands["input"]} | (
        {"residual_out": operands["residual"]} if case.adds else {}
    )
    call(case, operands, **buffers)
    hold_forward(case, buffers.values(), before)


def test_a_buffer_sets_its_results_dtype(device):
    options = {"out_dtype": torch.float16, "residual_dtype": torch.float32}
    operands = make_operands(RowCase((4, 16), form="pre", dtype=BF16), device)
    out, stream = (torch.empty(4, 16, device=device, dtype=dtype) for dtype in options.values())
    call(RowCase((4, 16), form="pre"), operands, out=out, residual_out=stream)
    hold_forward(RowCase((4, 16), form="pre", dtype=BF16, options=options), (out, stream), operands)
    with pytest.raises(RuntimeError, match="out has dtype Half, but out_dtype is Float"):
        F.rms_norm(operands["input"], 16, out=out, out_dtype=torch.float32)


def test_slices_of_one_tensor_interleave_but_do_not_overlap(device):
    projection = torch.randn(6, 3, 4, 8, device=device)
    query, key, value = projection.unbind(1)
    expected = (*F.add_rms_norm(query, key), value.clone())
    F.add_rms_norm_(query, key)
    assert torch.equal(projection, torch.stack(expected, dim=1))


def test_the_results_may_swap_places(device):
    x, residual = torch.randn(2, 5, 32, device=device)
    expected = F.add_layer_norm(x, residual)
    F.add_layer_norm(x, residual, out=residual, residual_out=x)
    assert all(map(torch.equal, (residual, x), expected))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda b: F.add_rms_norm_(b[:4], b[1:5]), "write to input: it overlaps residual"),
        (lambda b: F.add_rms_norm_(b[:4], b[:4]), "can't write both results"),
        (lambda b: F.add_rms_norm_(b[:, :4], b[:, 3:7]), "write to input: it overlaps residual"),
        (lambda b: F.rms_norm(b[:4], 8, out=b[2:6]), "write to out: it overlaps input"),
        (lambda b: F.rms_norm(b, 8, out=b.t()), "write to out: it overlaps input"),
        (lambda b: F.rms_norm(b[:4], 8, b[5], out=b[4:]), "it overlaps weight"),
        (lambda b: F.layer_norm(b[:4], 8, None, b[0], out=b[:4]), "it overlaps bias"),
        (lambda b: F.add_rms_norm_(b[:2], b[2:4], input_bias=b[3]), "it overlaps input_bias"),
        (lambda b: F.rms_norm(b[:4], 8, scale=b[5], out=b[4:]), "it overlaps scale"),
        (lambda b: F.rms_norm(b[:4], 8, shift=b[:4, :1], out=b[:4]), "it overlaps shift"),
        (
            lambda b: F.add_rms_norm(b[:2], b[2:4], input_scale=b[3], residual_out=b[2:4]),
            "it overlaps input_scale",
        ),
        (lambda b: F.rms_norm(b[:4], 8, out=b[7].expand(4, 8)), "elements share memory"),
        (lambda b: F.rms_norm(b[:3], 8, out=b[6:].flatten().unfold(0, 8, 4)), "share memory"),
        (lambda b: F.rms_norm(b[:4], 8, out=b[4:7]), r"out has shape \[3, 8\]"),
    ],
)
def test_bad_buffers_are_refused_and_nothing_is_written(device, attempt, message):
    buffer = torch.randn(8, 8, device=device)
    before, version = buffer.clone(), buffer._version
    with pytest.raises(RuntimeError, match=message):
        attempt(buffer)
    assert torch.equal(buffer, before)
    assert buffer._version == version


def test_the_in_place_forms_cannot_change_a_dtype():
    with pytest.raises(
        RuntimeError, match="residual has dtype BFloat16, but residual_dtype is Float"
    ):
        F.add_rms_norm_(*torch.ones(2, 2, dtype=BF16), residual_dtype=torch.float32)


def test_the_in_place_forms_need_a_residual():
    with pytest.raises(TypeError, match="residual is None"):
        F.add_layer_norm_(torch.ones(2, 2), None)


@pytest.mark.parametrize("name", ["input", "residual", "input_bias", "weight", "bias"])
def test_tensors_that_autograd_needs_are_refused(device, name):
    operands = make_operands(RowCase((4, 8), form="pre"), device)
    operands[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name}(: it)? requires a gradient"):
        F.add_layer_norm_(**operands)
    with pytest.raises(RuntimeError, match=f"{name} requires a gradient"):
        F.add_layer_norm(**operands, out=torch.empty(4, 8, device=device))


@pytest.mark.parametrize("name", BROADCAST)
def test_a_scale_that_autograd_needs_is_refused(device, name):
    x, scale = torch.randn(4, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=f"but {name} requires a gradient"):
        F.add_layer_norm(x, None, out=x, **{name: scale})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layers_weight_may_be_read_without_grad(device, mode):
    weight = torch.nn.Parameter(torch.randn(8, device=device))
    with mode():
        x, residual = torch.randn(2, 4, 8, device=device)
        expected = F.add_rms_norm(x, residual, weight)
        assert all(map(torch.equal, F.add_rms_norm_(x, residual, weight), expected))


def test_overwriting_what_a_graph_saved_is_noticed(device):
    x, residual = (torch.randn(4, 8, device=device) for _ in range(2))
    loss = (residual * torch.ones(8, device=device, requires_grad=True)).sum()
    F.add_rms_norm_(x, residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
