"""One description of a row norm's call, and the check of all its results against float64."""

import dataclasses
import math

import torch

from syncnorm import functional as F
from tests.support.strides import Strides
from tests.support.tolerances import assert_within, error_floor

EPS = 1e-5
PARAMETERS = ("weight", "bias", "weight2", "bias2", "input_bias")


@dataclasses.dataclass(frozen=True)
class RowCase:
    shape: tuple
    norm: str = "layer"  # or "rms"
    form: str = "single"  # or "pre", "post", "dual"
    dims: int = 1
    dtype: torch.dtype = torch.float32
    parameter_dtype: torch.dtype | None = None
    stream_dtype: torch.dtype | None = None  # of the incoming residual
    without: tuple = ()  # operands that are None
    frozen: tuple = ()  # operands that need no gradient
    used: tuple = (0, 1)  # results that get a gradient
    layout: str | Strides = "contiguous"
    residual_layout: str | Strides | None = None  # by default, the input's
    grad_layout: str | Strides | None = None  # likewise
    parameter_layout: str | Strides = "contiguous"
    mean: float = 0.0
    options: dict = dataclasses.field(default_factory=dict)
    seed: int | None = None  # by default, the generator goes on from where it is

    def __str__(self):
        changed = (
            f"{field.name}={value}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) not in (field.default, {})
        )
        return ",".join(changed).replace("torch.", "").replace(" ", "")

    @property
    def adds(self):
        return self.form in ("pre", "post")

    @property
    def operands(self):
        names = ["input", "weight"] + ["bias"] * (self.norm == "layer")
        names += ["residual", "input_bias"] * self.adds + ["weight2", "bias2"] * (
            self.form == "dual"
        )
        return [name for name in names if name not in self.without]

    @property
    def sum_dtype(self):
        promoted = torch.promote_types(self.dtype, self.stream_dtype or self.dtype)
        return self.options.get("residual_dtype", promoted)

    @property
    def normalised_dtype(self):
        """What the normalised value is rounded to before the weight scales it."""
        if not self.options.get("round_before_weight"):
            return torch.promote_types(self.dtype, torch.float32)
        return self.dtype if self.dtype.itemsize == 2 else self.result_dtypes[0]

    @property
    def result_dtypes(self):
        output = self.options.get("out_dtype", self.dtype)
        post = self.options.get("residual_dtype", torch.promote_types(self.sum_dtype, output))
        second = {"single": [], "pre": [self.sum_dtype], "post": [post], "dual": [output]}
        return [output, *second[self.form]]


def lay_out(tensor, layout):
    """The same values, in a buffer whose other elements are NaN."""
    if isinstance(layout, Strides):
        return layout.apply(tensor)

    def buffer(*shape):
        return tensor.new_full(shape, math.nan)

    *leading, width = tensor.shape
    if layout == "contiguous":
        return tensor.clone()
    if layout == "misaligned":
        view = buffer(tensor.numel() + 1)[1:].view(tensor.shape)
    elif layout == "every other":
        view = buffer(*leading, 2 * width)[..., ::2]
    elif layout == "sliced":
        view = buffer(*leading, 3 * width)[..., width : 2 * width]
    elif layout == "odd pitch":
        view = buffer(*leading, width + 1)[..., :width]
    elif layout == "heads":  # (batch, heads, tokens) of a (batch, tokens, 3, heads) projection
        view = buffer(leading[0], leading[2], 3, leading[1], width)[:, :, 1].transpose(1, 2)
    elif layout == "reversed":  # the leading dimensions
        order = [*reversed(range(len(leading))), len(leading)]
        view = buffer(*reversed(leading), width).permute(order)
    return view.copy_(tensor)


def make_operands(case, device):
    if case.seed is not None:
        torch.manual_seed(case.seed)

    def values(name):
        shape = case.shape[-case.dims :] if name in PARAMETERS else case.shape
        if name.startswith("weight"):
            gain = (torch.rand(shape) + 0.5) * (torch.randint(2, shape) * 2 - 1)
            return gain - int(case.options.get("zero_centered_weight", False))
        # On a grid, so that the add is exact in float32 and the reference rounds the same sum.
        return (torch.randn(shape) * 2**12).round() / 2**12 + case.mean * (name == "input")

    dtypes = dict.fromkeys(PARAMETERS, case.parameter_dtype) | {"residual": case.stream_dtype}
    layouts = dict.fromkeys(PARAMETERS, case.parameter_layout) | {"residual": case.residual_layout}
    return {
        name: lay_out(
            values(name).to(device, dtypes.get(name) or case.dtype),
            layouts.get(name) or case.layout,
        )
        for name in case.operands
    }


def call(case, operands, **buffers):
    """Always a tuple of results."""
    x, weight, bias = (operands.get(name) for name in ("input", "weight", "bias"))
    options = case.options | buffers | {"eps": EPS}
    if case.form == "dual":
        second = operands.get("weight2"), operands.get("bias2")
        return F.dual_layer_norm(x, weight, bias, *second, **options)
    affine = (weight, bias) if case.norm == "layer" else (weight,)
    if case.form == "single":
        return (getattr(F, f"{case.norm}_norm")(x, case.shape[-case.dims :], *affine, **options),)
    options |= {"input_bias": operands.get("input_bias"), "post_norm": case.form == "post"}
    return getattr(F, f"add_{case.norm}_norm")(x, operands.get("residual"), *affine, **options)


def torch_call(case, operands):
    """The formula on torch's own norms, in the operands' dtype, with the promised roundings."""

    def rounded(x, dtype):
        return x + (x.to(dtype).to(x.dtype) - x).detach()

    total = operands["input"] + case.options.get("alpha", 1) * operands.get("residual", 0)
    total = rounded(total + operands.get("input_bias", 0), case.sum_dtype)
    norm = getattr(torch.nn.functional, f"{case.norm}_norm")
    normalised = norm(total, case.shape[-case.dims :], eps=EPS)
    if case.options.get("round_before_weight") and total.dtype != torch.float64:
        normalised = rounded(normalised, case.normalised_dtype)

    def affine(weight, bias):
        offset = case.options.get("zero_centered_weight", False) and weight in operands
        return normalised * (operands.get(weight, 1) + offset) + operands.get(bias, 0)

    output = affine("weight", "bias")
    second = {
        "single": [],
        "pre": [total],
        "post": [output + 0],
        "dual": [affine("weight2", "bias2")],
    }
    return output, *second[case.form]


def with_gradients(function, case, operands, grads):
    leaves = {n: x.detach().requires_grad_(n not in case.frozen) for n, x in operands.items()}
    outputs = function(case, leaves)
    results = {f"result {index}": output.detach() for index, output in enumerate(outputs)}
    used = [index for index in grads if outputs[index].requires_grad]
    if used:
        incoming = [grads[index].to(outputs[index].dtype) for index in used]
        torch.autograd.backward([outputs[index] for index in used], incoming)
    return results | {f"grad of {n}": x.grad for n, x in leaves.items() if x.grad is not None}


def hold(case, results, operands, grads, conditioning=None):
    """Our error against float64 may be twice that of torch's norm in float32, plus a floor.

    With `conditioning`, an element may instead be within what that derives from the data.
    """
    widest = torch.promote_types(case.dtype, torch.float32)
    exact, peer = (
        with_gradients(torch_call, case, {n: x.to(dtype) for n, x in operands.items()}, grads)
        for dtype in (torch.float64, widest)
    )
    assert set(results) == set(exact)
    dtypes = {f"result {index}": dtype for index, dtype in enumerate(case.result_dtypes)}
    dtypes |= {f"grad of {name}": x.dtype for name, x in operands.items()}
    for name, expected in exact.items():
        ours = results[name]
        assert (ours.shape, ours.dtype) == (expected.shape, dtypes[name]), name
        if ours.numel() == 0:
            continue
        scale, floor = expected.abs().max().item(), error_floor(ours.dtype)
        if name.removeprefix("grad of ") in PARAMETERS:  # a sum's terms can cancel
            scale = max(scale, math.sqrt(math.prod(case.shape[: -case.dims])))
        if name.startswith("grad") and case.options.get("memory_efficient"):
            # The output's rounding, magnified by |bias / weight|, which reaches 6 here.
            floor += 6 * error_floor(case.result_dtypes[0])
        error, peer_error = ((x - expected).abs().max() for x in (ours, peer[name].to(ours.dtype)))
        allowed = 2 * peer_error + floor * scale
        if conditioning and error > allowed:
            allowed = conditioning(case, operands, grads, name, ours.dtype).maximum(allowed)
        assert_within(name, ours, expected, allowed, peer_error)


def check(case, device, conditioning=None):
    operands = make_operands(case, device)
    grads = {
        index: lay_out(torch.randn(case.shape).to(device, dtype), case.grad_layout or case.layout)
        for index, dtype in enumerate(case.result_dtypes)
        if index in case.used
    }
    read_only = [*operands.values(), *grads.values()]
    before = [tensor.clone() for tensor in read_only]
    results = with_gradients(call, case, operands, grads)
    assert all(map(torch.equal, read_only, before)), "an operand or a gradient was written to"
    hold(case, results, operands, grads, conditioning)
    with torch.no_grad():
        for index, result in enumerate(call(case, operands)):
            assert torch.equal(result, results[f"result {index}"]), "inference differs"
