"""The gate, the groups and the scales in modules, under torch's transforms, and with bad input."""

import copy
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from tests.row_norm.cases import BROADCAST, RowCase, call, make_operands, torch_call
from tests.support.twins import perturb_vectors

FP32, BF16 = torch.float32, torch.bfloat16
EXACT = {"rtol": 0, "atol": 0}

SHAPE = (2, 3, 6)
GATED = RowCase(SHAPE, "rms", "gated", rms_bias=True)
SCALES = {"scale": "b1d", "shift": "t1", "input_scale": "b11"}
CASES = {
    "gate last": GATED,
    "gate first, in groups": replace(GATED, options={"gate_first": True, "group_size": 3}),
    "sigmoid gate": replace(GATED, options={"gate_first": True, "sigmoid_gate": True}),
    "modulated groups": RowCase(SHAPE, broadcast={"scale": "b1d"}, options={"group_size": 3}),
    "scaled add": RowCase(SHAPE, form="pre", broadcast=SCALES, options={"alpha": 0.5}),
    "scaled post-norm": RowCase(SHAPE, "rms", "post", broadcast=SCALES),
    "groups from the output": RowCase(
        SHAPE, "rms", rms_bias=True, options={"group_size": 3, "memory_efficient": True}
    ),
    "floor": RowCase(SHAPE, "rms", row_sizes=(1 / 16, 1), options={"variance_floor": 0.05}),
    "floor from the output": RowCase(
        SHAPE, row_sizes=(1 / 16, 1), options={"variance_floor": 0.05, "memory_efficient": True}
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def as_function(implementation, case):
    return lambda *values: implementation(case, dict(zip(case.operands, values, strict=True)))


@each_case
def test_derivatives_against_finite_differences(case):
    case = replace(case, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in make_operands(case, "cpu").values()]
    function, checks = as_function(call, case), {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, **checks)


@each_case
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_a_gradient_penalty_and_torch_func(device, case):
    inputs = tuple(make_operands(case, device).values())
    every = tuple(range(len(inputs)))

    def derivatives(implementation, dtype):
        function, values = as_function(implementation, case), tuple(x.to(dtype) for x in inputs)

        def loss(*values):
            return sum(y.sin().sum() for y in function(*values))

        leaves = [x.detach().requires_grad_() for x in values]
        slopes = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
        penalty = torch.autograd.grad(sum(each.square().sum() for each in slopes), leaves)
        # Only the gate or the last scale has a batch, as when one input meets several conditions.
        batch, dims = torch.stack([values[-1], values[-1] / 2]), (*[None] * every[-1], 0)
        per_sample = torch.vmap(torch.func.grad(loss, every), dims)(*values[:-1], batch)
        return *penalty, *per_sample, *torch.func.jvp(function, values, values)[1]

    exact = derivatives(torch_call, torch.float64)
    for ours, expected in zip(derivatives(call, FP32), exact, strict=True):
        assert_close(
            ours.double(), expected, rtol=0, atol=1e-4 * max(expected.abs().max().item(), 1)
        )


class EveryOption(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.projection = nn.Linear(8, 24)
        self.modulated = syncnorm.LayerNorm(8, **options)
        self.add = syncnorm.AddRMSNorm(8, 1e-5, **options)
        self.gated = syncnorm.GatedRMSNorm(8, 1e-5, gate_first=True, group_size=4, **options)

    def forward(self, x):
        scale, shift, input_scale = self.projection(x[:, :1]).chunk(3, dim=-1)
        y = self.modulated(x, scale=scale, shift=shift)
        z, stream = self.add(y, x, input_scale=input_scale, scale=shift, shift=scale)
        return y, z, self.gated(stream, z), stream

    def in_torch(self, x):
        scale, shift, input_scale = self.projection(x[:, :1]).chunk(3, dim=-1)
        y = nn.LayerNorm.forward(self.modulated, x) * (1 + scale) + shift
        stream = x + input_scale * y
        z = nn.RMSNorm.forward(self.add, stream) * (1 + shift) + scale
        groups = (stream * nn.functional.silu(z)).unflatten(-1, (2, 4))
        gated = nn.functional.rms_norm(groups, (4,), eps=1e-5).flatten(-2) * self.gated.weight
        return y, z, gated, stream


def test_the_modules_take_chunks_of_one_projection(device):
    model = perturb_vectors(EveryOption()).to(device)
    x, *grads = torch.randn(5, 3, 4, 8, device=device)
    ours, theirs = (
        (results := forward(x), torch.autograd.grad(results, list(model.parameters()), grads))
        for forward in (model, model.in_torch)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_gated_module_passes_on_its_options(device):
    options = {
        "gate_first": True,
        "group_size": 4,
        "out_dtype": FP32,
        "zero_centered_weight": True,
        "round_before_weight": True,
    }
    layer = syncnorm.GatedRMSNorm(8, 0.1, device=device, **options)
    assert not layer.weight.any()
    layer.load_state_dict(perturb_vectors(nn.RMSNorm(8)).state_dict())
    x, gate = torch.randn(2, 4, 8, device=device, dtype=BF16)
    expected = F.gated_rms_norm(x, gate, layer.weight, 0.1, **options)
    for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(each(x, gate), expected, **EXACT)
    assert all(f"{name}={value}" in repr(layer) for name, value in options.items())


def test_fx_export_and_the_meta_device():
    model, x = perturb_vectors(EveryOption(out_dtype="autocast")), torch.randn(3, 4, 8)
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(model, (x,), dynamic_shapes=sizes).module()
    for traced in exported, torch.fx.symbolic_trace(model):
        other = torch.randn(5, 2, 8)
        assert_close(traced(other), model(other))
    with torch.autocast("cpu", BF16):
        assert_close(exported(x), model(x))
    sum(model.to("meta")(x.to("meta"))).sum().backward()
    assert all(each.grad.shape == each.shape for each in model.parameters())


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_out_dtype_follows_autocast(device, dtype):
    model, x = EveryOption(out_dtype="autocast").to(device), torch.randn(3, 4, 8, device=device)
    fixed = EveryOption(out_dtype=dtype).to(device)
    fixed.load_state_dict(model.state_dict())
    option = {"out_dtype": "autocast"}
    functions = [
        lambda x: F.layer_norm(x, 8, **option),
        lambda x: F.rms_norm(x, 8, **option),
        lambda x: F.gated_rms_norm(x, x, **option),
        lambda x: F.add_layer_norm(x, x, **option)[0],
        lambda x: F.add_rms_norm(x, x, post_norm=True, **option)[0],
        lambda x: F.dual_layer_norm(x, *[None] * 4, **option)[1],
        lambda x: syncnorm.RMSNorm(8, elementwise_affine=False)(x, **option),
    ]
    outside = [function(x) for function in functions]
    assert {each.dtype for each in (*model(x), *outside)} == {FP32}
    with torch.autocast(device, dtype):
        assert [each.dtype for each in model(x)] == [dtype] * 3 + [FP32]
        assert_close(model(x), fixed(x), **EXACT)
        for function, wide in zip(functions, outside, strict=True):
            assert_close(function(x), wide.to(dtype))
            assert function(x.double()).dtype == torch.float64
        assert F.rms_norm(x, 8, out=torch.empty_like(x), **option).dtype == FP32


def test_a_scale_or_a_gate_leaves_autocasts_usual_dtype(device):
    wide = torch.randn(4, 8, device=device)
    x = wide.to(BF16)
    with torch.autocast(device, BF16):
        layer, rms = (getattr(nn.functional, f"{n}_norm")(x, (8,)).dtype for n in ("layer", "rms"))
        assert F.layer_norm(x, 8, scale=wide, shift=x).dtype == layer
        assert F.gated_rms_norm(x, wide).dtype == rms
        assert [each.dtype for each in F.add_rms_norm(x, x, input_scale=wide)] == [rms, BF16]


def test_memory_efficient_has_no_effect_with_a_scale(device):
    x, grad = torch.randn(2, 4, 8, device=device)
    for name in BROADCAST:
        gradients = []
        for flag in False, True:
            layer = syncnorm.AddLayerNorm(8, device=device, memory_efficient=flag)
            nn.init.zeros_(layer.weight)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*zero or tiny")
                output, _ = layer(x, None, **{name: x[0]})
            gradients.append(torch.autograd.grad(output.add_(1), layer.weight, grad))
        assert_close(*gradients, **EXACT)


@pytest.mark.parametrize(("trains_scale", "kept"), [(False, 1), (True, 2)])
def test_the_input_is_kept_only_for_its_scales_gradient(device, trains_scale, kept):
    x, saved = torch.randn(4, 8, device=device, requires_grad=True), []
    scale = torch.ones(8, device=device, requires_grad=trains_scale)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        F.add_rms_norm(x, x, input_scale=scale)
    assert sum(each.shape == x.shape for each in saved) == kept


@pytest.mark.parametrize("name", ["scale", "input_scale", "gate"])
def test_changing_a_saved_operand_is_noticed(device, name):
    case = GATED if name == "gate" else CASES["scaled add"]
    operands = make_operands(case, device)
    operands["input"].requires_grad_()
    loss = call(case, operands)[0].sum()
    operands[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_inputs(device, layout):
    parts = [torch.randn(rows, 2, 8, device=device) for rows in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    scale = torch.randn(2, 8, device=device, requires_grad=True)
    options = {"scale": scale, "shift": scale[0], "bias": scale[1], "group_size": 4}
    ours, expected = (
        (
            joined := torch.cat(rows),
            torch.autograd.grad(joined.sin().sum(), scale, retain_graph=True),
        )
        for rows in (
            F.rms_norm(x, 8, **options).unbind(),
            [F.rms_norm(p, 8, **options) for p in parts],
        )
    )
    assert_close(ours, expected)
    with pytest.raises(RuntimeError, match="scale has shape"):
        F.rms_norm(x, 8, scale=scale.view(2, 1, 1, 8))
    for attempt in lambda: F.rms_norm(x, 8, scale=x), lambda: F.gated_rms_norm(x, x):
        with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)nested"):
            attempt()


def test_convert_and_revert_leave_a_gated_layer_as_it_is():
    model = nn.ModuleDict({"gated": syncnorm.GatedRMSNorm(8, group_size=4), "plain": nn.RMSNorm(8)})
    x, gate = torch.randn(2, 4, 8)
    expected = model.gated(x, gate)
    syncnorm.convert(model, fuse=True)
    assert type(model.gated) is syncnorm.GatedRMSNorm
    assert_close(model.gated(x, gate), expected, **EXACT)
    assert "with the gate" in str(syncnorm.report(model))
    with pytest.warns(UserWarning, match=r"gated \(GatedRMSNorm\).*torch has no such layer"):
        syncnorm.revert(model)
    assert type(model.plain) is nn.RMSNorm
    assert_close(model.gated(x, gate), expected, **EXACT)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: F.layer_norm(x, 8, scale=x[:2]), RuntimeError, r"scale has shape \[2, 8\]"),
        (lambda x: F.rms_norm(x, 8, shift=x[None]), RuntimeError, "shift .* doesn't broadcast"),
        (lambda x: F.rms_norm(x[:1], 8, scale=x), RuntimeError, "scale .* doesn't broadcast"),
        (lambda x: F.rms_norm(x, 8, scale=x.long()), RuntimeError, "scale is Long"),
        (lambda x: F.rms_norm(x, 8, shift=x.double()), RuntimeError, "shift is Double"),
        (lambda x: F.rms_norm(x.double(), 8, scale=x), RuntimeError, "scale is Float"),
        (lambda x: F.rms_norm(x, 8, scale=x.to("meta")), RuntimeError, "scale is on meta"),
        (lambda x: F.rms_norm(x, 8, scale=x.to_sparse()), RuntimeError, "(?i)sparse"),
        (lambda x: F.rms_norm(x, 8, scale=0.5), RuntimeError, "argument 'scale'"),
        (lambda x: F.add_rms_norm(x, x, input_scale=x[:, 0]), RuntimeError, "input_scale has"),
        (lambda x: F.rms_norm(x, 8, bias=x), RuntimeError, "rms_norm: bias has shape"),
        (lambda x: F.rms_norm(x, 8, group_size=3), ValueError, "divisor .* 8, but got 3"),
        (lambda x: F.rms_norm(x, 8, group_size=0), ValueError, "group_size must be a positive"),
        (lambda x: F.gated_rms_norm(x, x, group_size=-4), ValueError, "group_size must be"),
        (lambda x: F.gated_rms_norm(x, x[:1]), RuntimeError, "gated_rms_norm: gate has shape"),
        (lambda x: F.gated_rms_norm(x, x > 0), RuntimeError, "gate is Bool"),
        (lambda x: F.gated_rms_norm(x, x.to("meta")), RuntimeError, "gate is on meta"),
        (lambda x: F.gated_rms_norm(x, None), TypeError, "gate is None"),
        (lambda x: syncnorm.GatedRMSNorm(8)(x, None), TypeError, "gate is None"),
        (lambda x: F.rms_norm(x, 8, out_dtype="half"), ValueError, "a dtype or 'autocast'"),
        (lambda x: syncnorm.GatedRMSNorm(8, out_dtype="half"), ValueError, "a dtype or 'autocast'"),
    ],
)
def test_a_bad_argument_is_named(device, attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(torch.randn(4, 8, device=device))
