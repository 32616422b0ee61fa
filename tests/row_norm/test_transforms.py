"""The row norms under torch.compile, opcheck, torch.func and higher derivatives."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import syncnorm
from syncnorm import _native
from syncnorm import functional as F
from syncnorm._row_norm import compile as row_norm_compile
from tests.row_norm.cases import RowCase, call, make_operands, torch_call

BF16 = torch.bfloat16
FORMS = ["single", "pre", "post", "dual"]
forms = pytest.mark.parametrize("form", FORMS)


def as_function(implementation, case):
    return lambda *values: implementation(case, dict(zip(case.operands, values, strict=True)))


def leaves(case, device):
    return tuple(x.requires_grad_() for x in make_operands(case, device).values())


VARIANTS = [("layer", "dual", {})] + [
    (norm, form, options)
    for norm in ("layer", "rms")
    for form in FORMS[:3]
    for options in ({}, {"memory_efficient": True, "zero_centered_weight": True})
]


@pytest.mark.parametrize(("norm", "form", "options"), VARIANTS, ids=str)
def test_first_and_second_derivatives_against_finite_differences(norm, form, options):
    options = options | ({"alpha": 0.7} if form in ("pre", "post") else {})
    case = RowCase((2, 2, 3), norm, form, dims=2, dtype=torch.float64, options=options)
    function, inputs = as_function(call, case), leaves(case, "cpu")
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_batched_grad=True)


@pytest.mark.parametrize(("norm", "form", "options"), VARIANTS, ids=str)
def test_a_gradient_penalty(device, norm, form, options):
    case = RowCase((6, 24), norm, form, options=options)
    inputs = leaves(case, device)

    def penalty_gradients(implementation):
        loss = sum(y.sin().sum() for y in as_function(implementation, case)(*inputs))
        (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    assert_close(penalty_gradients(call), penalty_gradients(torch_call), rtol=1e-4, atol=1e-4)


@forms
@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("transform", ["vmap", "per-sample gradients", "jacfwd", "jacrev"])
def test_torch_func(device, form, transform):
    case = RowCase((3, 8), form=form)
    x, *rest = make_operands(case, device).values()
    batch = torch.stack([x, 2 * x + 1, -x])

    def transformed(implementation):
        function = as_function(implementation, case)
        dims = (0, *[None] * len(rest))
        if transform == "vmap":
            return torch.vmap(function, dims)(batch, *rest)
        if transform.startswith("jac"):
            return getattr(torch.func, transform)(function, argnums=(0, 1))(x, *rest)
        gradient = torch.func.grad(lambda *xs: sum(y.sin().sum() for y in function(*xs)), (0, 1))
        return torch.vmap(gradient, dims)(batch, *rest)

    assert_close(transformed(call), transformed(torch_call))


def test_forward_mode_keeps_the_tangent_or_refuses(device):
    x, tangent = torch.randn(2, 3, 8, device=device)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        ours, theirs = F.layer_norm(dual, 8), nn.functional.layer_norm(dual, (8,))
        assert_close(forward_ad.unpack_dual(ours).tangent, forward_ad.unpack_dual(theirs).tangent)
        with pytest.raises(RuntimeError, match="input requires a gradient"):
            F.layer_norm(dual, 8, out=torch.empty_like(x))


def test_a_batch_of_incoming_gradients(device):
    x, grads = (
        torch.randn(3, 8, device=device, requires_grad=True),
        torch.randn(5, 3, 8, device=device),
    )
    output = F.layer_norm(x, 8)

    def backward(grad):
        return torch.autograd.grad(output, x, grad, retain_graph=True)[0]

    assert_close(torch.vmap(backward)(grads), torch.stack([backward(grad) for grad in grads]))


def test_opcheck(device):
    _native.load()
    operators = torch.ops.syncnorm
    x, r, y, s = (torch.randn(5, 16, device=device) for _ in range(4))
    w, b, c = (torch.randn(16, device=device) for _ in range(3))
    dx, dr, dw, db, dc = (tensor.clone().requires_grad_() for tensor in (x, r, w, b, c))
    f32, flags = torch.float32, (False, False, False)
    forward = (x, r, c, w, b, w, b, 1, True, 1e-5, 2.0, False, None, f32, BF16, f32, True, True)
    statistics = operators.row_norm_forward(*forward)[-1]
    backward = (y, None, s, None, x, statistics, w, None, None, 1, True, 2.0, *flags)
    add = (None, dw, db, 1e-5, True, 2.0)
    for operator, arguments in [
        (operators.row_norm, (dx, [16], dw, None, None, False, None, *flags)),
        (operators.add_row_norm, (dx, dr, dc, *add, False, None, None, *flags)),
        (operators.add_row_norm, (dx, dr, dc, *add, True, f32, BF16, *flags)),
        (operators.dual_layer_norm, (dx, dw, db, dc, None, 1e-5, None, False)),
        (operators.row_norm_forward, forward),
        (operators.row_norm_backward, (*backward, [6, 15, 6, 6, 6, -1, -1])),
        (
            operators.row_norm_write,
            (x, r, c, w, b, 1, True, 1e-5, 2.0, False, None, f32, False, y, s),
        ),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


class EveryForm(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = syncnorm.RMSNorm(24, memory_efficient=True)
        self.pre = syncnorm.AddRMSNorm(24, residual_dtype=torch.float32)
        self.post = syncnorm.AddLayerNorm(24, post_norm=True, alpha=1.5)
        self.last = syncnorm.LayerNorm(24)

    def forward(self, x):
        y, stream = self.pre(self.plain(x).sin(), x, input_bias=self.last.bias)
        y, stream = self.post(y.cos(), stream)
        first, second = F.dual_layer_norm(y, self.last.weight, None, None, self.last.bias)
        return self.last(first.sin() * second + stream)


@pytest.fixture(params=["kernels", "written out"])
def each_way(request, monkeypatch):
    keeps = request.param == "kernels"
    monkeypatch.setattr(row_norm_compile, "keeps_kernels", lambda *call: keeps)


@pytest.fixture
def on_kernels(monkeypatch):
    monkeypatch.setattr(row_norm_compile, "keeps_kernels", lambda *call: True)


@pytest.fixture
def compile_once():
    """torch.compile into one graph, which must then serve every shape."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, fullgraph=True, dynamic=True)


def test_one_compiled_graph_serves_every_shape(device, compile_once, each_way):
    model = EveryForm().to(device)
    compiled = compile_once(model)
    for shape in (3, 5, 24), (7, 9, 24), (2, 300, 24):
        x, grad = (
            torch.randn(shape, device=device, requires_grad=True),
            torch.randn(shape, device=device),
        )
        ours, eager = (
            (y := function(x), torch.autograd.grad(y, [x, *model.parameters()], grad))
            for function in (compiled, model)
        )
        assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_a_compiled_function_of_any_width_under_autocast(device, compile_once, on_kernels):
    def function(x, weight):
        with torch.autocast(device, BF16):
            return F.layer_norm(x, x.shape[-1:], weight), *F.add_rms_norm(
                x, x, weight, post_norm=True
            )

    compiled = compile_once(function)
    for width in 24, 1000:
        x = torch.randn(5, width, device=device, dtype=BF16, requires_grad=True)
        weight = torch.randn(width, device=device)
        ours, eager = (
            (ys := f(x, weight), torch.autograd.grad(ys, x, [y.detach() for y in ys]))
            for f in (compiled, function)
        )
        assert_close(ours, eager)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_in_place_forms_compile(device, compile_once, mode):
    def function(x, residual, weight):
        F.add_rms_norm_(x, residual, weight)
        return F.add_layer_norm(x.sin(), residual, residual_out=residual)[0]

    compiled = compile_once(function)
    with mode():
        for rows in 5, 9:
            eager = [torch.randn(shape, device=device) for shape in ((rows, 16), (rows, 16), 16)]
            ours = [tensor.clone() for tensor in eager]
            assert_close((compiled(*ours), ours), (function(*eager), eager))


def test_a_strided_buffer_compiles(device, compile_once):
    def function(x, residual, weight):
        F.add_rms_norm_(x[:, :8], residual, weight)
        return F.rms_norm(x[:, 8:], 8, weight, out=x[:, 8:])

    eager = [torch.randn(shape, device=device) for shape in ((5, 16), (5, 8), 8)]
    ours = [tensor.clone() for tensor in eager]
    assert_close((compile_once(function)(*ours), ours), (function(*eager), eager))


def test_a_layer_that_only_runs_compiled_warns_of_zero_weights(compile_once):
    layer = syncnorm.RMSNorm(8, memory_efficient=True)
    nn.init.zeros_(layer.weight)
    compiled = compile_once(layer, backend="aot_eager")
    with pytest.warns(UserWarning, match="8 of 8 weights are zero"):
        compiled(torch.randn(3, 8))
    compiled(torch.randn(5, 8))


def test_sizes_that_depend_on_data(compile_once, each_way):
    def function(x, first, second):
        return F.add_rms_norm(x[first], x[second])

    arguments = torch.randn(4, 8), torch.arange(4) < 2, torch.arange(4) >= 2
    assert_close(compile_once(function, backend="aot_eager")(*arguments), function(*arguments))


def test_fx_and_export():
    model, x = EveryForm().eval(), torch.randn(3, 24)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_decomposed_export_refuses_backward():
    x = torch.randn(3, 8)
    exported = torch.export.export(syncnorm.LayerNorm(8), (x,)).run_decompositions().module()
    with pytest.raises(RuntimeError, match="derivative for syncnorm::row_norm_forward"):
        exported(x).sum().backward()
