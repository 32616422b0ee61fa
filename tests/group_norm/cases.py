"""One description of a group norm's call, and the check of all its results against float64.

The rule is that of the other families: an error may be twice that of torch's norm in float32, plus
a floor. An element of a drawn case may instead be within what conditioning.py derives.
"""

import dataclasses
import math

import torch

from syncnorm import functional as F
from tests.batch_norm.cases import ACTIVATIONS, EPS, KINKS, MOMENTUM
from tests.support.strides import Strides
from tests.support.tolerances import assert_within, error_floor

OPERANDS = ("input", "weight", "bias", "scale", "shift")
PLAIN = ("scale", "shift")  # as `without`, for the call that torch has
RUNNING = ("running_mean", "running_var")


@dataclasses.dataclass(frozen=True)
class GroupCase:
    shape: tuple
    groups: int | None = None  # None is instance norm, with running statistics
    dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype | None = None
    dtypes: dict = dataclasses.field(default_factory=dict)  # by default, at least float32
    activation: str | None = None
    without: tuple = ()  # operands that are None
    frozen: tuple = ()  # operands that need no gradient
    layout: str | Strides = "contiguous"
    grad_layout: str | Strides | None = None  # by default, the input's
    strided: bool = False  # the other operands
    shared: bool = False  # one row of scale and shift for all samples
    training: bool = True  # for instance norm
    mean: float = 0.5
    seed: int = 0

    def __str__(self):
        changed = (
            f"{field.name}={value}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) not in (field.default, {})
        )
        return ",".join(changed).replace("torch.", "").replace(" ", "")

    @property
    def operands(self):
        names = OPERANDS if self.groups else OPERANDS[:3] + RUNNING
        return [name for name in names if name not in self.without]

    @property
    def output_dtype(self):
        return self.out_dtype or self.dtype


def channels_last_order(dims):
    return (0, *range(2, dims), 1)


def lay_out(tensor, layout):
    """A name is "contiguous" or "channels_last", and may begin with "misaligned"."""
    if isinstance(layout, str):
        order = channels_last_order(tensor.dim()) if "last" in layout else range(tensor.dim())
        layout = Strides(tuple(order), offset=int("misaligned" in layout))
    return layout.apply(tensor)


def make_operands(case, device):
    torch.manual_seed(case.seed)
    samples, channels, *plane = case.shape
    wide = torch.promote_types(case.dtype, torch.float32)

    def values(name):
        rows = [1 if case.shared else samples] if name in PLAIN else []
        normal = torch.randn(*rows, channels, device=device)
        # The weight is wide enough to pass every kink.
        found = {"weight": normal * 3, "scale": normal / 2, "running_var": normal.abs() + 0.5}
        tensor = found.get(name, normal).to(case.dtypes.get(name, wide))
        order = tuple(range(tensor.dim()))
        return Strides(order, offset=1, step=2, gaps=(3,)).apply(tensor) if case.strided else tensor

    # Channels and samples differ in their means, so that mixing up either shows.
    means = case.mean + torch.randn(samples, channels, *[1] * len(plane), device=device)
    input = lay_out((torch.randn(case.shape, device=device) + means).to(case.dtype), case.layout)
    return {"input": input} | {name: values(name) for name in case.operands[1:]}


def call(case, operands):
    options = {"eps": EPS, "out_dtype": case.out_dtype}
    options["activation"] = ACTIVATIONS[case.activation] if case.activation else None
    if case.groups:
        return F.group_norm(num_groups=case.groups, **operands, **options)
    return F.instance_norm(use_input_stats=case.training, momentum=MOMENTUM, **operands, **options)


def torch_call(case, operands):
    """The formula on torch's own norms, in the operands' dtype."""
    x = operands["input"].contiguous()

    def spread(name, default):
        ones = [1] * (x.dim() - 2)
        return operands[name].reshape(*operands[name].shape, *ones) if name in operands else default

    if case.groups:
        normalised = torch.group_norm(x, case.groups, eps=EPS)
    else:
        running = map(operands.get, RUNNING)
        normalised = torch.instance_norm(
            x, None, None, *running, case.training, MOMENTUM, EPS, cudnn_enabled=False
        )
    affine = normalised * spread("weight", 1) + spread("bias", 0)
    return ACTIVATIONS[case.activation](affine * (1 + spread("scale", 0)) + spread("shift", 0))


def with_gradients(function, case, operands, grad):
    leaves = {
        name: x.clone() if name in RUNNING else x.detach().requires_grad_(name not in case.frozen)
        for name, x in operands.items()
    }
    output = function(case, leaves)
    results = {"output": output.detach()} | {n: x for n, x in leaves.items() if n in RUNNING}
    wanted = {f"grad of {name}": x for name, x in leaves.items() if x.requires_grad}
    if not wanted:
        return results
    gradients = torch.autograd.grad(output, list(wanted.values()), grad.to(output.dtype))
    return results | dict(zip(wanted, gradients, strict=True))


def in_dtype(operands, dtype):
    return {name: x.to(dtype, copy=True) for name, x in operands.items()}


def make_gradient(case, operands):
    grad = torch.randn(case.shape, device=operands["input"].device)
    if case.activation:
        # Rounding may put a value on either side of a kink, so no gradient arrives near one.
        linear = dataclasses.replace(case, activation=None)
        before = torch_call(linear, in_dtype(operands, torch.float64)).detach()
        for kink in KINKS.get(case.activation, (0,)):
            grad.masked_fill_((before - kink).abs() < 0.1, 0)
    return lay_out(grad.to(case.output_dtype), case.grad_layout or case.layout)


def hold(case, results, operands, grad, conditioning=None):
    # On the CPU, torch's instance norm misreads a channels_last gradient of one sample.
    grad = grad.clone(memory_format=torch.contiguous_format)
    exact, peer = (
        with_gradients(torch_call, case, in_dtype(operands, dtype), grad)
        for dtype in (torch.float64, torch.promote_types(case.dtype, torch.float32))
    )
    assert set(results) == set(exact)
    for name, expected in exact.items():
        ours, operand = results[name], name.removeprefix("grad of ")
        dtype = operands[operand].dtype if operand in operands else case.output_dtype
        assert (ours.shape, ours.dtype) == (expected.shape, dtype), name
        scale = expected.abs().max().item()
        if operand in OPERANDS[1:]:  # a sum's terms can cancel
            scale = max(scale, math.sqrt(grad.numel() / ours.numel()))
        error, peer_error = ((x - expected).abs().max() for x in (ours, peer[name].to(dtype)))
        allowed = 2 * peer_error + error_floor(dtype) * scale
        if conditioning and error > allowed:
            allowed = conditioning(case, operands, grad, name, dtype).maximum(allowed)
        assert_within(name, ours, expected, allowed, peer_error)


def check(case, device, conditioning=None):
    operands = make_operands(case, device)
    grad = make_gradient(case, operands)
    read_only = [*operands.values(), grad]
    before = [tensor.clone() for tensor in read_only]
    results = with_gradients(call, case, operands, grad)
    assert all(map(torch.equal, read_only, before)), "an operand or the gradient was written to"
    hold(case, results, operands, grad, conditioning)
    if isinstance(case.layout, str):
        order = channels_last_order(grad.dim()) if "last" in case.layout else range(grad.dim())
        assert results["output"].permute(*order).is_contiguous()
    with torch.no_grad():
        assert torch.equal(call(case, operands), results["output"]), "inference differs"
