"""Group norm and instance norm under torch.compile, export, torch.func and higher derivatives."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm import _native
from syncnorm import functional as F
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.group_norm.cases import RUNNING, GroupCase, call, lay_out, make_operands, torch_call
from tests.support.twins import perturb_vectors

BF16 = torch.bfloat16
VARIANTS = {
    "groups": {"groups": 2, "activation": "silu"},
    "channels last": {"groups": 2, "activation": "gelu", "layout": "channels_last", "shared": True},
    "instances": {"without": RUNNING},
    "running statistics": {"training": False, "activation": "leaky_relu"},
}
variants = pytest.mark.parametrize("variant", VARIANTS)


def as_functions(case, device):
    """Ours and torch's, of the operands that take a gradient; and those operands."""
    operands = make_operands(case, device)
    names = [name for name in operands if name not in RUNNING]

    def function(implementation, *values):
        return implementation(case, operands | dict(zip(names, values, strict=True)))

    functions = (functools.partial(function, each) for each in (call, torch_call))
    return *functions, tuple(operands[name].requires_grad_() for name in names)


@variants
def test_first_and_second_derivatives_against_finite_differences(variant):
    case = GroupCase((2, 4, 2, 2), dtype=torch.float64, **VARIANTS[variant])
    ours, _, inputs = as_functions(case, "cpu")
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ours, inputs, **options)


@variants
def test_a_gradient_penalty(device, variant):
    *functions, inputs = as_functions(GroupCase((2, 4, 4, 6), **VARIANTS[variant]), device)

    def penalty_gradients(function):
        (slope,) = torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().mean(), inputs)

    assert_close(*map(penalty_gradients, functions), rtol=1e-4, atol=1e-4)


@variants
@pytest.mark.parametrize("transform", ["vmap", "ensemble", "per-sample gradients", "jacfwd"])
def test_torch_func(device, variant, transform):
    *functions, (x, weight, *rest) = as_functions(
        GroupCase((2, 4, 2, 3), **VARIANTS[variant]), device
    )

    def transformed(function):
        if transform == "jacfwd":
            return torch.func.jacfwd(function, argnums=(0, 1))(x, weight, *rest)
        if transform == "ensemble":
            return torch.vmap(lambda w: function(x, w, *rest))(torch.stack([weight, -weight]))
        if transform != "vmap":
            function = torch.func.grad(lambda *xs, f=function: f(*xs).sin().sum(), (0, 1))
        batch = lay_out(torch.cat([x, 2 * x + 1]).detach(), "channels_last").unflatten(0, (2, 2))
        return torch.vmap(lambda each: function(each, weight, *rest))(batch)

    assert_close(*map(transformed, functions), rtol=1e-4, atol=1e-4)


def test_functionalize_updates_the_running_statistics():
    x, ours, theirs = torch.randn(2, 4, 5), torch.ones(2, 4), torch.ones(2, 4)
    output = torch.func.functionalize(lambda x, running: F.instance_norm(x, *running))(x, ours)
    assert_close((output, ours), (nn.functional.instance_norm(x, *theirs), theirs))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_opcheck(device, layout):
    _native.load()
    operators = torch.ops.syncnorm
    case = GroupCase((2, 8, 4, 6), 2, layout=layout)
    x, *others = operands = tuple(make_operands(case, device).values())
    options = (2, 1e-5, 3, 0.0, layout == "channels_last")
    output, moments = operators.group_norm_forward(*operands, *options, BF16)
    for operator, arguments in [
        (operators.group_norm_forward, (x.contiguous(), *others, *options, BF16)),
        (operators.group_norm_backward, (output, moments, *operands, *options, 0b11011)),
    ]:
        checks = "test_schema", "test_faketensor"
        results = torch.library.opcheck(operator.default, arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.groups = syncnorm.GroupNorm(2, 8, activation="silu", out_dtype="autocast")
        self.instances = syncnorm.InstanceNorm2d(8, affine=True, track_running_stats=True)
        perturb_vectors(self)

    def forward(self, x, embedding):
        scale, shift = embedding.chunk(2, dim=1)
        return self.instances(self.groups(x, scale=scale, shift=shift))


def inputs_of(shape, device="cpu", layout="channels_last"):
    x = lay_out(torch.randn(shape, device=device), layout).clone().requires_grad_()
    return x, torch.randn(shape[0], 16, device=device, requires_grad=True)


def step(function, model, inputs, grad):
    output = function(*inputs)
    gradients = torch.autograd.grad(output, [*inputs, *model.parameters()], grad.to(output.dtype))
    return output, output.stride(), gradients, model.state_dict()


@pytest.fixture
def compile_once():
    """torch.compile into one graph, which must then serve every shape."""
    forget_compiled_graphs()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, fullgraph=True, dynamic=True)


@pytest.mark.parametrize(
    ("backend", "layout", "training"),
    [
        ("inductor", "channels_last", True),
        ("aot_eager", "contiguous", True),
        ("aot_eager", "channels_last", False),
    ],
)
def test_one_compiled_graph_serves_every_shape(device, compile_once, backend, layout, training):
    model = Block().to(device).train(training)
    eager, compiled = copy.deepcopy(model), compile_once(model, backend=backend)
    for shape in (3, 8, 5, 7), (2, 8, 12, 4):
        inputs, grad = inputs_of(shape, device, layout), torch.randn(shape, device=device)
        results = step(compiled, model, inputs, grad), step(eager, eager, inputs, grad)
        assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_compiled_layer_follows_autocast_and_keeps_only_its_input(device, compile_once):
    layer = syncnorm.GroupNorm(2, 8, activation="silu", out_dtype="autocast", device=device)
    compiled, saved = compile_once(layer, backend="aot_eager", dynamic=False), []
    x, _ = inputs_of((3, 8, 4, 6), device)
    with torch.autocast(device, BF16):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = compiled(x)
        assert_close(output, layer(x))
    assert output.dtype == BF16
    assert [each.data_ptr() for each in saved if each.numel() >= x.numel()] == [x.data_ptr()]


def test_a_compiled_layer_can_give_torch_s_layout(device, compile_once):
    class AsTorch(syncnorm.GroupNorm):
        def _keeps_layout(self, input):
            return False

    x = lay_out(torch.randn(2, 8, 3, 4, 5, device=device), "channels_last")
    output = compile_once(AsTorch(2, 8, device=device), backend="aot_eager")(x)
    assert output.stride() == torch.group_norm(x, 2).stride()


def test_sizes_that_depend_on_data(compile_once):
    def function(x, chosen):
        return F.instance_norm(F.group_norm(x[chosen], 2, scale=x[chosen][..., 0]))

    arguments = torch.randn(4, 8, 5), torch.arange(4) < 2
    assert_close(compile_once(function, backend="aot_eager")(*arguments), function(*arguments))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tracer", ["fx", "export"])
def test_a_traced_model_follows_autocast(tracer, training):
    model, inputs = Block().train(training), inputs_of((3, 8, 4, 6))
    eager, grad = copy.deepcopy(model), torch.randn(3, 8, 4, 6)
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(model)
    else:
        traced = torch.export.export(model, inputs).module()
    for enabled in False, True:
        with torch.autocast("cpu", BF16, enabled=enabled):
            assert_close(step(traced, traced, inputs, grad), step(eager, eager, inputs, grad))


def test_a_decomposed_export_takes_any_layout_and_refuses_backward(device):
    layer, (x, _) = syncnorm.GroupNorm(2, 8, device=device), inputs_of((3, 8, 4, 6), device)
    exported = torch.export.export(layer, (x,)).run_decompositions().module()
    assert_close(exported(x.contiguous()), layer(x))
    with pytest.raises(RuntimeError, match="derivative for syncnorm::group_norm_forward"):
        exported(x).sum().backward()


def test_onnx_is_refused():
    pytest.importorskip("onnxscript")
    with pytest.raises(RuntimeError, match="revert"):
        torch.onnx.export(syncnorm.GroupNorm(2, 8).eval(), (torch.randn(2, 8, 4),), verbose=False)
