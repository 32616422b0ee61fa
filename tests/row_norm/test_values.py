"""The row norms' outputs and gradients, against float64 and against worked examples."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from syncnorm import functional as F
from tests.row_norm.cases import RowCase, call, check, hold, make_operands

HALVES = [torch.bfloat16, torch.float16]
BF16 = torch.bfloat16
KINDS = [("layer", "single"), ("layer", "dual"), ("rms", "single")]
KINDS += itertools.product(("layer", "rms"), ("pre", "post"))

norms = pytest.mark.parametrize("norm", ["layer", "rms"])
kinds = pytest.mark.parametrize(("norm", "form"), KINDS)
adds = pytest.mark.parametrize(("norm", "form"), KINDS[3:])
half_and_single = pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)


def test_layer_norm_of_one_two_three(device):
    output = F.layer_norm(torch.tensor([1.0, 2.0, 3.0], device=device), (3,))
    assert output.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_rms_norm_is_exact_at_a_zero_weight(device):
    x, weight = (
        torch.tensor(v, device=device, requires_grad=True) for v in ([3.0, 4.0], [0.0, 1.0])
    )
    F.rms_norm(x, (2,), weight, eps=0).backward(torch.ones_like(x))
    assert weight.grad.tolist() == pytest.approx([0.8485, 1.1314], abs=1e-4)
    assert x.grad.tolist() == pytest.approx([-0.1358, 0.1018], abs=1e-4)


# Part of a warp, several warps, clusters and beyond; with whole 16 bytes, 8 bytes and neither.
WIDTHS = [1, 3, 8, 12, 40, 128, 250, 768, 1001, 2052, 5120, 8200, 16384, 20001, 32772, 65536, 70008]


@norms
@half_and_single
@pytest.mark.parametrize("width", [*WIDTHS, 262_144, 262_152, 600_001])
def test_any_width(device, norm, dtype, width):
    check(RowCase((3 if width > 9000 else 37, width), norm, dtype=dtype), device)


@kinds
@pytest.mark.parametrize("width", [24, 1001, 4096, 24_576, 200_000, 300_000])
def test_every_form_at_any_width(device, norm, form, width):
    check(RowCase((2 if width > 9000 else 19, width), norm, form, dtype=BF16), device)


@kinds
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
def test_dtypes(device, norm, form, dtype):
    check(RowCase((5, 7, 264), norm, form, dtype=dtype), device)
    if dtype in HALVES:
        check(RowCase((35, 264), norm, form, dtype=dtype, parameter_dtype=torch.float32), device)


@kinds
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BF16, torch.float32), (torch.float32, BF16), HALVES], ids=str
)
def test_out_dtype(device, norm, form, dtype, out_dtype):
    check(RowCase((9, 520), norm, form, dtype=dtype, options={"out_dtype": out_dtype}), device)


@norms
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((65536, 32), torch.float32),
        ((32768, 128), BF16),
        ((70_001, 5), torch.float16),
        ((1200, 4096), BF16),
        ((150, 32768), BF16),
        ((40, 70_008), BF16),
    ],
    ids=str,
)
def test_many_rows_for_each_block(device, norm, shape, dtype):
    check(RowCase(shape, norm, dtype=dtype), device)


@pytest.mark.parametrize("form", ["pre", "post", "dual"])
def test_many_rows_in_the_fused_forms(device, form):
    check(RowCase((2500, 1024), "layer", form, dtype=BF16), device)


@kinds
@pytest.mark.parametrize(
    ("shape", "dims"), [((4, 3, 6, 8), 2), ((4, 3, 5), 3), ((16,), 1)], ids=str
)
def test_several_dimensions_and_a_single_row(device, norm, form, shape, dims):
    check(RowCase(shape, norm, form, dims), device)
    check(RowCase(shape, norm, form, dims, layout="sliced", parameter_layout="sliced"), device)


@kinds
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_empty_input(device, norm, form, shape):
    check(RowCase(shape, norm, form), device)


@kinds
@half_and_single
@pytest.mark.parametrize(
    "layout", ["misaligned", "every other", "sliced", "odd pitch", "heads", "reversed"]
)
def test_strided_rows_and_gradients(device, norm, form, dtype, layout):
    shape = (2, 3, 2, 5, 64) if layout == "reversed" else (2, 3, 5, 64)
    parameters = layout if layout in ("misaligned", "every other") else "contiguous"
    check(
        RowCase(shape, norm, form, dtype=dtype, layout=layout, parameter_layout=parameters), device
    )


@pytest.mark.parametrize(
    ("norm", "form", "without"),
    [
        ("layer", "single", ("weight",)),
        ("layer", "single", ("bias",)),
        ("layer", "single", ("weight", "bias")),
        ("rms", "single", ("weight",)),
        ("layer", "pre", ("residual",)),
        ("layer", "post", ("residual",)),
        ("rms", "pre", ("input_bias",)),
        ("rms", "post", ("input_bias", "weight")),
        ("layer", "pre", ("residual", "input_bias", "weight", "bias")),
        ("layer", "dual", ("bias", "weight2")),
        ("layer", "dual", ("weight", "bias", "weight2", "bias2")),
    ],
    ids=str,
)
@pytest.mark.parametrize("zero_centered", [False, True])
def test_absent_operands(device, norm, form, without, zero_centered):
    options = {"zero_centered_weight": zero_centered}
    check(RowCase((11, 72), norm, form, dtype=BF16, without=without, options=options), device)


@pytest.mark.parametrize("form", ["pre", "post", "dual"])
def test_any_subset_may_need_a_gradient(device, form):
    names = RowCase((), form=form).operands
    for count in range(1, len(names)):
        for frozen in itertools.combinations(names, count):
            check(RowCase((5, 16), form=form, frozen=frozen), device)


@pytest.mark.parametrize(("norm", "form"), [KINDS[1], *KINDS[3:]])
@pytest.mark.parametrize("used", [(0,), (1,)], ids=str)
def test_one_of_two_results_may_go_unused(device, norm, form, used):
    check(RowCase((9, 40), norm, form, dtype=BF16, used=used), device)


@adds
@pytest.mark.parametrize("alpha", [1.0, -1.5])
@pytest.mark.parametrize(
    ("stream_dtype", "options"),
    [
        (BF16, {}),
        (BF16, {"residual_dtype": torch.float32}),
        (torch.float32, {}),
        (torch.float32, {"residual_dtype": BF16}),
        (torch.float16, {}),
    ],
    ids=str,
)
def test_the_residual_stream(device, norm, form, alpha, stream_dtype, options):
    options = options | {"alpha": alpha}
    check(
        RowCase((9, 776), norm, form, dtype=BF16, stream_dtype=stream_dtype, options=options),
        device,
    )


@pytest.mark.parametrize(("norm", "form"), [kind for kind in KINDS if kind[1] != "dual"])
@half_and_single
@pytest.mark.parametrize("zero_centered", [False, True])
def test_backward_from_the_output(device, norm, form, dtype, zero_centered):
    options = {"memory_efficient": True, "zero_centered_weight": zero_centered}
    check(RowCase((33, 520), norm, form, dtype=dtype, options=options), device)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_backward_from_the_output_is_finite_at_zero_and_tiny_weights(device, dtype):
    weight = torch.tensor([0, 1e-40, 1e-30, -1e-7, 1, 1, 2, 3], device=device, requires_grad=True)
    bias = torch.full((8,), 3.3, device=device)
    x = torch.randn(50, 8, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn_like(x)
    (dx, dw), (_, exact_dw) = (
        torch.autograd.grad(
            F.layer_norm(x, 8, weight, bias, memory_efficient=flag), (x, weight), grad
        )
        for flag in (True, False)
    )
    assert dx.isfinite().all()
    assert dw.isfinite().all()
    assert dw[0] == 0
    assert_close(dw[4:], exact_dw[4:], rtol=0, atol=100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("form", ["single", "pre", "post"])
def test_rounding_before_the_weight(device, form):
    check(RowCase((9, 264), "rms", form, dtype=BF16, options={"round_before_weight": True}), device)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_roundings_of_llama_t5_and_gemma(device, dtype):
    x, weight = (
        torch.randn(64, 512, device=device).to(dtype),
        torch.randn(512, device=device).to(dtype),
    )
    normalised = F.rms_norm(x, 512, out_dtype=torch.float32)
    llama, gemma = weight * normalised.to(dtype), (normalised * (1 + weight.float())).to(dtype)

    def share_equal(ours, theirs):  # the sums' order may move a rare value across a rounding
        return (ours == theirs).float().mean()

    assert share_equal(F.rms_norm(x, 512, weight, round_before_weight=True), llama) > 0.999
    t5 = F.rms_norm(x.float(), 512, weight, out_dtype=dtype, round_before_weight=True)
    assert share_equal(t5, llama) > 0.999
    assert share_equal(F.rms_norm(x, 512, weight, zero_centered_weight=True), gemma) > 0.999
    assert share_equal(F.rms_norm(x, 512, weight), llama) < 0.9


@pytest.mark.parametrize("width", [100, 4096, 50_000, 400_000])
def test_a_large_mean(device, width):
    check(RowCase((4, width), mean=1e4), device)


@pytest.mark.parametrize("width", [512, 8192, 131_072])
@pytest.mark.parametrize("outliers", [1, 256])
def test_a_row_that_starts_far_from_its_mean(device, width, outliers):
    case = RowCase((4, width))
    operands = make_operands(case, device)
    operands["input"][:, :outliers] += 1000
    hold(case, {"result 0": call(case, operands)[0]}, operands, {})


@pytest.mark.parametrize("width", [7, 1000, 12_345])
def test_a_constant_row_gives_the_bias(device, width):
    x = torch.tensor([[0.0], [1234.567], [-0.1]], device=device).repeat(1, width)
    assert F.layer_norm(x, width).abs().max() < 1e-7


@norms
def test_half_values_whose_squares_overflow(device, norm):
    check(RowCase((4, 512), norm, dtype=torch.float16, mean=3000.0), device)


@norms
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(device, norm, value):
    x = torch.randn(9, 24, device=device)
    x[4, 5] = value
    output = getattr(F, f"{norm}_norm")(x.requires_grad_(), 24)
    output.backward(torch.randn_like(x))
    for result in output, x.grad:
        assert result.isfinite().all(dim=1).tolist() == [row != 4 for row in range(9)]


def test_a_weight_and_a_bias_of_different_dtypes(device):
    x, weight, bias = (torch.randn(shape, device=device).to(BF16) for shape in ((5, 64), 64, 64))
    assert torch.equal(F.layer_norm(x, 64, weight, bias.float()), F.layer_norm(x, 64, weight, bias))
