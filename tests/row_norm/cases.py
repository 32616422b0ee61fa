"""One description of a row norm's call, and the check of all its results against float64."""

import dataclasses
import math

import torch

from syncnorm import functional as F
from syncnorm._row_norm.op import operator
from tests.support.strides import Strides
from tests.support.tolerances import assert_within, error_floor

EPS = 1e-5
PARAMETERS = ("weight", "bias", "weight2", "bias2", "input_bias")
BROADCAST = ("scale", "shift", "input_scale")


@dataclasses.dataclass(frozen=True)
class RowCase:
    shape: tuple
    norm: str = "layer"  # or "rms"
    form: str = "single"  # or "pre", "post", "dual", and for RMSNorm "gated"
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
    rms_bias: bool = False
    # The shapes of BROADCAST's operands, by name. In "b1d", a letter stands for the input's size.
    broadcast: dict = dataclasses.field(default_factory=dict)
    # For those and the gate, by name. By default they have the input's dtype, and are contiguous.
    dtypes: dict = dataclasses.field(default_factory=dict)
    layouts: dict = dataclasses.field(default_factory=dict)
    row_sizes: tuple = ()  # the input's rows are multiplied by each of these in turn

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
        names = ["input", "weight"] + ["bias"] * (self.norm == "layer" or self.rms_bias)
        names += ["residual", "input_bias"] * self.adds + ["weight2", "bias2"] * (
            self.form == "dual"
        )
        names += ["gate"] * (self.form == "gated") + list(self.broadcast)
        return [name for name in names if name not in self.without]

    def shape_of(self, name):
        if name not in self.broadcast:
            return self.shape[-self.dims :] if name in PARAMETERS else self.shape
        letters = self.broadcast[name]
        sizes = self.shape[len(self.shape) - len(letters) :]
        return tuple(1 if each == "1" else size for each, size in zip(letters, sizes, strict=True))

    def terms_of(self, name):
        """How many terms add up to one element of that operand's gradient."""
        return math.prod(self.shape) // max(math.prod(self.shape_of(name)), 1)

    @property
    def width(self):
        return math.prod(self.shape[-self.dims :])

    @property
    def group_size(self):
        return self.options.get("group_size", self.width)

    @property
    def eps(self):
        return self.options.get("eps", EPS)

    @property
    def from_output(self):
        is_plain = not self.broadcast and self.form != "gated"
        return is_plain and self.options.get("memory_efficient", False)

    @property
    def is_public(self):
        """Whether a function takes all its arguments. Only `convert` uses the others."""
        private = {"sigmoid_gate", "round_before_gate", "variance_floor"}
        private |= {"group_size"} if self.norm == "layer" else set()
        return private.isdisjoint(self.options) and not (self.rms_bias and self.adds)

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
        second = {"pre": [self.sum_dtype], "post": [post], "dual": [output]}
        return [output, *second.get(self.form, [])]


def lay_out(tensor, layout):
    """The same values, in a buffer whose other elements are NaN."""
    if isinstance(layout, Strides):
        return layout.apply(tensor)

    def buffer(*shape):
        return tensor.new_full(shape, math.nan)

    if layout == "contiguous":
        return tensor.clone()
    *leading, width = tensor.shape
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
        shape = case.shape_of(name)
        if name in ("scale", "shift", "gate"):
            return torch.randn(shape) * (2 if name == "gate" else 0.5)
        if name == "input_scale":  # few enough digits that the sum below stays exact
            return torch.randint(8, 25, shape) / 16 * (torch.randint(2, shape) * 2 - 1)
        if name.startswith("weight"):
            gain = (torch.rand(shape) + 0.5) * (torch.randint(2, shape) * 2 - 1)
            return gain - int(case.options.get("zero_centered_weight", False))
        # On a grid, so that the add is exact in float32 and the reference rounds the same sum.
        drawn = (torch.randn(shape) * 2**12).round() / 2**12 + case.mean * (name == "input")
        if name == "input" and case.row_sizes:
            for index, size in enumerate(case.row_sizes):
                drawn.view(-1, case.group_size)[index :: len(case.row_sizes)] *= size
        return drawn

    dtypes = dict.fromkeys(PARAMETERS, case.parameter_dtype) | {"residual": case.stream_dtype}
    layouts = dict.fromkeys(PARAMETERS, case.parameter_layout) | {"residual": case.residual_layout}
    dtypes |= case.dtypes
    layouts |= dict.fromkeys([*BROADCAST, "gate"], "contiguous") | case.layouts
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
    if not case.is_public:
        return call_operator(case, operands)
    options = case.options | buffers | {"eps": case.eps}
    options |= {name: operands[name] for name in case.broadcast}
    options |= {"bias": bias} if case.rms_bias else {}
    if case.form == "gated":
        return (F.gated_rms_norm(x, operands["gate"], weight, **options),)
    if case.form == "dual":
        second = operands.get("weight2"), operands.get("bias2")
        return F.dual_layer_norm(x, weight, bias, *second, **options)
    affine = (weight, bias) if case.norm == "layer" else (weight,)
    if case.form == "single":
        return (getattr(F, f"{case.norm}_norm")(x, case.shape[-case.dims :], *affine, **options),)
    options |= {"input_bias": operands.get("input_bias"), "post_norm": case.form == "post"}
    return getattr(F, f"add_{case.norm}_norm")(x, operands.get("residual"), *affine, **options)


def call_operator(case, operands):
    keywords = {"weight": None, "bias": None, "eps": case.eps} | case.options | operands
    keywords["normalized_shape"] = case.shape[-case.dims :]
    x = keywords.pop("input")
    if case.form == "gated":
        return (operator("gated_row_norm")(x, **keywords),)
    keywords["centred"] = case.norm == "layer"
    if case.form == "single":
        return (operator("row_norm")(x, **keywords),)
    keywords = {"residual": None, "input_bias": None, "post_norm": case.form == "post"} | keywords
    return operator("add_row_norm")(x, **keywords)


def torch_normalise(case, x):
    norm = getattr(torch.nn.functional, f"{case.norm}_norm")
    if {"group_size", "variance_floor"}.isdisjoint(case.options):
        return norm(x, case.shape[-case.dims :], eps=case.eps)
    groups = x.flatten(-case.dims).unflatten(-1, (case.width // case.group_size, case.group_size))
    if "variance_floor" not in case.options:
        return norm(groups, (case.group_size,), eps=case.eps).reshape(x.shape)
    groups = groups - groups.mean(-1, keepdim=True) * (case.norm == "layer")
    variance = groups.square().mean(-1, keepdim=True).clamp(min=case.options["variance_floor"])
    return (groups / (variance + case.eps).sqrt()).reshape(x.shape)


def torch_call(case, operands):
    """The formula on torch's own norms, in the operands' dtype, with the promised roundings."""

    def rounded(x, dtype):
        return x + (x.to(dtype).to(x.dtype) - x).detach()

    total = (operands["input"] + operands.get("input_bias", 0)) * operands.get("input_scale", 1)
    total = total + case.options.get("alpha", 1) * operands.get("residual", 0)
    total = rounded(total, case.sum_dtype)
    gate, gate_first = operands.get("gate"), case.options.get("gate_first")
    if gate is not None:
        gate = gate.sigmoid() if "sigmoid_gate" in case.options else torch.nn.functional.silu(gate)
    normalised = torch_normalise(case, total * gate if gate_first else total)
    if case.options.get("round_before_weight") and total.dtype != torch.float64:
        normalised = rounded(normalised, case.normalised_dtype)

    def affine(weight, bias):
        offset = case.options.get("zero_centered_weight", False) and weight in operands
        return normalised * (operands.get(weight, 1) + offset) + operands.get(bias, 0)

    output = affine("weight", "bias")
    if gate is not None and not gate_first:
        if case.options.get("round_before_gate") and total.dtype != torch.float64:
            output = rounded(output, case.dtype)
        output = output * gate
    if case.broadcast:
        output = output * (1 + operands.get("scale", 0)) + operands.get("shift", 0)
    second = {
        "pre": [total],
        "post": [output + 0],
        "dual": [affine("weight2", "bias2")],
    }
    return output, *second.get(case.form, [])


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
        if (operand := name.removeprefix("grad of ")) in PARAMETERS + BROADCAST:
            scale = max(scale, math.sqrt(case.terms_of(operand)))  # a sum's terms can cancel
        if name.startswith("grad") and case.from_output:
            # The output's rounding, magnified by |bias / weight|, which reaches 6 here.
            floor += 6 * error_floor(case.result_dtypes[0])
        error, peer_error = ((x - expected).abs().max() for x in (ours, peer[name].to(ours.dtype)))
        allowed = 2 * peer_error + floor * scale
        if conditioning and error > allowed:
            allowed = conditioning(case, operands, grads, name, ours.dtype).maximum(allowed)
        assert_within(name, ours, expected, allowed, peer_error)


def check(case, device, conditioning=None, operands=None):
    operands = operands or make_operands(case, device)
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
