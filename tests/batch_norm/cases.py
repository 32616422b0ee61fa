"""One batch norm call on one or more ranks, and the float64 answer over their joined batch.

The rule for every result: its error against float64 is at most twice that of eager torch in the
same dtypes, plus a floor of a few roundings. Drawn cases may be ill-conditioned, so an element of
theirs may instead be within what conditioning.py derives from the data.
"""

import dataclasses
import math

import torch
from torch import nn

import syncnorm
from tests.batch_norm.paths import by_each_path
from tests.support.strides import Strides
from tests.support.tolerances import assert_within, error_floor

ACTIVATIONS = {
    None: nn.Identity(),
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "sign_flipping_leaky_relu": nn.LeakyReLU(-0.5),
    "silu": nn.SiLU(),
    "relu6": nn.ReLU6(),
    "hardswish": nn.Hardswish(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
}
EXTENDED = ("relu6", "hardswish", "gelu", "gelu_tanh")
KINKS = {"relu6": (0, 6), "hardswish": (-3, 3)}  # by default, 0
EPS = 1e-5
MOMENTUM = 0.25


@dataclasses.dataclass(frozen=True)
class Case:
    shapes: list  # one a rank
    dtype: torch.dtype = torch.float32
    parameter_dtype: torch.dtype | None = None  # float32, or float64 with such an input
    layout: str | Strides | tuple = "contiguous"  # see `lay_out`; a tuple gives one a rank
    grad_layout: str | Strides | None = None  # and the residual's; by default, the input's
    mean: float = 0.5
    first_value: float | None = None  # replaces the first element of every channel
    affine: bool = True
    bias: bool = True
    training: bool = True
    activation: str | None = None
    residual: bool = False
    sample_scale: torch.dtype | None = None  # its dtype; it needs a residual
    valid: tuple | None = None  # a rank's mask has about this share of True; None is no mask
    cumulative: bool = False  # momentum=None, at the batch whose share is MOMENTUM
    seed: int = 0

    def __str__(self):
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        shapes = "+".join("x".join(map(str, shape)) for shape in self.shapes)
        return "-".join([shapes, *changed]).replace("torch.", "").replace(" ", "")

    @property
    def channels(self):
        return self.shapes[0][1]

    @property
    def layer_dtype(self):
        return self.parameter_dtype or torch.promote_types(self.dtype, torch.float32)

    def layout_of(self, name, rank):
        layout = self.layout[rank] if isinstance(self.layout, tuple) else self.layout
        if name == "input":
            return layout
        if isinstance(layout, Strides):
            layout = dataclasses.replace(layout, expanded=False)
        return self.grad_layout or layout


def channels_last(tensor):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


def lay_out(tensor, layout):
    """The same values: contiguous or channels_last, either "misaligned"; "strided"; or Strides."""
    if isinstance(layout, Strides):
        return layout.apply(tensor)
    if layout == "strided":
        return torch.stack([tensor, tensor], dim=-1)[..., 0]
    tensor = channels_last(tensor) if "channels_last" in layout else tensor.contiguous()
    if "misaligned" in layout:
        buffer = tensor.new_empty(tensor.numel() + 1)
        return buffer.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)
    return tensor


def join(tensors):
    """The ranks' tensors as one batch of shape (1, C, values)."""
    return torch.cat([tensor.transpose(0, 1).flatten(1) for tensor in tensors], dim=1)[None]


def split(joined, shapes):
    parts = joined[0].split([math.prod(shape) // shape[1] for shape in shapes], dim=1)
    return [
        part.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def owners_of(case):
    """The rank of each element of the joined batch."""
    return join([torch.full(shape, rank) for rank, shape in enumerate(case.shapes)])


def sample_scales(case):
    """Each rank's. Samples differ, so that mixing them up shows, and about a third are dropped."""
    generator = torch.Generator().manual_seed(case.seed + 1)
    draws = [torch.rand(shape[0], generator=generator) for shape in case.shapes]
    return [torch.where(each < 0.3, 0, 2 * each).to(case.sample_scale) for each in draws]


def joined_sample_scale(case):
    """The scale of each element of the joined batch."""
    pairs = zip(sample_scales(case), case.shapes, strict=True)
    return join([each.view(-1, *[1] * (len(shape) - 1)).expand(shape) for each, shape in pairs])


def masks(case):
    """Each rank's, with True at scattered positions or, for odd seeds, at each sample's first."""
    generator, found = torch.Generator().manual_seed(case.seed + 2), []
    for (samples, _, *extents), share in zip(case.shapes, case.valid, strict=True):
        plane = math.prod(extents)
        draws = torch.rand(samples, plane, generator=generator)
        if case.seed % 2:
            draws = draws.sort().values
        found.append((draws < (1 if share is None else share)).view(samples, *extents))
    return found


def unpadded(case):
    """The case whose ranks hold just the valid positions of this one."""
    if case.valid is None:
        return case
    shapes = [(int(mask.sum()), case.channels) for mask in masks(case)]
    plain = {"layout": "contiguous", "grad_layout": None, "valid": None}
    return dataclasses.replace(case, shapes=shapes, **plain)


def padded(rows, mask):
    """A row of channels at each valid position, and NaN elsewhere."""
    tensor = rows.new_full((*mask.shape, rows.size(1)), math.nan)
    tensor[mask] = rows
    return tensor.movedim(-1, 1)


def valid_rows(tensor, mask):
    tensor = tensor.movedim(1, -1)
    assert (tensor[~mask] == 0).all(), "the padding isn't zero"
    return tensor[mask]


def make_data(case):
    """The layer's state dict, and each rank's input, residual and incoming gradient."""
    generator = torch.Generator().manual_seed(case.seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    state = {"running_mean": normal(case.channels) + case.mean}
    state["running_var"] = normal(case.channels).abs() + 0.5
    if case.affine:
        # Wide enough to pass every kink.
        state["weight"] = normal(case.channels) * (3 if case.activation in KINKS else 1)
        if case.bias:
            state["bias"] = normal(case.channels)
    state = {name: value.to(case.layer_dtype) for name, value in state.items()}

    # Channels and ranks differ in their means, so that mixing up either shows.
    means = case.mean + normal(1, case.channels, 1)
    inputs = join([normal(*shape) + rank / 2 for rank, shape in enumerate(case.shapes)]) + means
    if case.first_value is not None:
        inputs[..., 0] = case.first_value
    data = {"input": inputs, "residual": normal(*inputs.shape), "grad": normal(*inputs.shape) + 0.1}
    data = {name: _storable(case, name, value.to(case.dtype)) for name, value in data.items()}
    if case.activation:
        # Rounding may put a value on either side of a kink, so no gradient arrives near one.
        linear = dataclasses.replace(case, activation=None)
        before = _torch_results(linear, state, data, torch.float64, torch.float64)["output"]
        for kink in KINKS.get(case.activation, (0,)):
            data["grad"][(before - kink).abs() < 0.1] = 0
    return state, data


def _storable(case, name, joined):
    """The values that each rank's layout can hold."""
    parts = split(joined, case.shapes)
    for rank, part in enumerate(parts):
        if isinstance(layout := case.layout_of(name, rank), Strides):
            parts[rank] = layout.values_of(part)
    return join(parts)


def _torch_results(case, state, data, dtype, layer_dtype, device="cpu"):
    state = {name: value.to(device, layer_dtype, copy=True) for name, value in state.items()}
    leaves = {"input": data["input"].to(device, dtype, copy=True)}
    if case.residual:
        leaves["residual"] = data["residual"].to(device, dtype, copy=True)
    leaves |= {name: state[name] for name in ("weight", "bias") if name in state}
    for leaf in leaves.values():
        leaf.requires_grad_()

    output = nn.functional.batch_norm(
        leaves["input"], **state, training=case.training, momentum=MOMENTUM, eps=EPS
    )
    if case.sample_scale:
        output = (output * joined_sample_scale(case).to(device)).to(dtype)
    output = ACTIVATIONS[case.activation](output + leaves["residual"] if case.residual else output)
    # Each rank's share of the parameter gradients comes from its part of the incoming gradient.
    grad = data["grad"].to(device, dtype)
    results = {"output": output, **{name: state[name] for name in ("running_mean", "running_var")}}
    owners = owners_of(case).to(device)
    for name, leaf in leaves.items():
        whole = name in ("input", "residual")
        parts = [grad] if whole else [grad * (owners == rank) for rank in range(len(case.shapes))]
        shares = [torch.autograd.grad(output, leaf, part, retain_graph=True)[0] for part in parts]
        results[f"grad_{name}"] = shares[0] if whole else torch.stack(shares)
    return {name: value.detach().cpu() for name, value in results.items()}


def run_rank(case, index, device, group=None, exchange="auto"):
    """Run rank `index`'s part of the case through our layer, and return its results on the CPU.

    Of a masked case, they are those of the unpadded one.
    """
    state, data = make_data(unpadded(case))
    layer = syncnorm.SyncBatchNorm(
        case.channels,
        EPS,
        None if case.cumulative else MOMENTUM,
        case.affine,
        process_group=group,
        device=device,
        dtype=case.layer_dtype,
        bias=case.bias,
        activation=ACTIVATIONS[case.activation] if case.activation else None,
        exchange=exchange,
    ).train(case.training)
    batches = round(1 / MOMENTUM) - 1 if case.cumulative else 0
    layer.load_state_dict(state | {"num_batches_tracked": torch.tensor(batches)})

    layout, grad_layout = case.layout_of("input", index), case.layout_of("grad", index)
    own = {name: split(value, unpadded(case).shapes)[index] for name, value in data.items()}
    if case.valid:
        mask = masks(case)[index]
        own = {name: padded(rows, mask) for name, rows in own.items()}
    own = {name: value.to(device) for name, value in own.items()}
    leaves = {"input": lay_out(own["input"], layout).requires_grad_()}
    if case.residual:
        leaves["residual"] = lay_out(own["residual"], grad_layout).requires_grad_()
    grad = lay_out(own["grad"], grad_layout)
    grad_before = grad.clone()

    if case.sample_scale:
        scale = lay_out(
            sample_scales(case)[index].to(device),
            "strided" if layout == "strided" else "contiguous",
        )
        output = layer._normalise(**leaves, activation=layer.activation, sample_scale=scale)
    elif case.valid and case.valid[index] is not None:
        mask_layout = "strided" if layout == "strided" else "misaligned" * (case.seed % 3 == 2)
        output = layer(**leaves, mask=lay_out(mask.to(device), mask_layout))
    else:
        output = layer(**leaves)
    leaves |= dict(layer.named_parameters())
    grads = torch.autograd.grad(output, list(leaves.values()), grad)

    assert grad.allclose(grad_before, 0, 0, equal_nan=True), "the incoming gradient was written to"
    assert layer.num_batches_tracked == batches + case.training
    if isinstance(layout, str) and layout != "strided" and output.numel():
        for result in output, grads[0]:
            assert lay_out(result, layout.replace("misaligned", "")) is result, "the layout changed"
    results = {f"grad_{name}": value for name, value in zip(leaves, grads, strict=True)}
    results |= {"output": output, "running_mean": layer.running_mean}
    results |= {"running_var": layer.running_var}
    results = {name: value.detach().cpu() for name, value in results.items()}
    for name in results.keys() & {"output", "grad_input", "grad_residual"} if case.valid else ():
        results[name] = valid_rows(results[name], mask)
    return results


def check(case, rank_results, device, conditioning=None):
    """Hold every rank's results against float64 batch norm over the joined batch."""
    case = unpadded(case)
    state, data = make_data(case)
    exact = _torch_results(case, state, data, torch.float64, torch.float64)
    eager = _torch_results(case, state, data, case.dtype, case.layer_dtype, device)
    assert set(rank_results[0]) == set(exact)
    for name, expected in exact.items():
        parts = [results[name] for results in rank_results]
        scale = expected.abs().max().item()
        if name.startswith("running"):
            assert all(torch.equal(part, parts[0]) for part in parts), f"{name} differs by rank"
            ours = parts[0]
        elif name in ("grad_weight", "grad_bias"):
            ours = torch.stack(parts)
            scale = max(scale, math.sqrt(data["input"].size(2)))  # a sum's terms can cancel
        else:
            assert [part.shape for part in parts] == [torch.Size(shape) for shape in case.shapes]
            ours = join(parts)
        assert ours.dtype == eager[name].dtype, name
        error, eager_error = ((value - expected).abs().max() for value in (ours, eager[name]))
        allowed = 2 * eager_error + error_floor(ours.dtype) * scale
        if conditioning and error > allowed:
            allowed = conditioning(case, state, data, name, ours.dtype).maximum(allowed)
        assert_within(name, ours, expected, allowed, eager_error)


def check_alone(case, device, conditioning=None):
    for run in by_each_path(run_rank, device):
        check(case, [run(case, 0, device)], device, conditioning)
