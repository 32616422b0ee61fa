"""Calls that torch.compile gets in torch's operators: their results, and the graphs they give."""

import dataclasses
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F
from syncnorm._common import operators, torch_compat
from syncnorm._row_norm import compile as row_norm_compile
from syncnorm._row_norm.op import operator
from syncnorm._row_norm.rerouting import Rerouting
from tests.support.saved_bytes import PARTITION_ONLY, step

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
SHAPE = (3, 5, 24)
SIZES = {"residual": SHAPE, "gate": SHAPE, "input_scale": (3, 1, 1)}
SIZES |= {"scale": (3, 1, 24), "shift": (5, 24)}
REQUIRED = {
    "row_norm": {"normalized_shape": (24,), "weight": None, "bias": None, "eps": None},
    "add_row_norm": {"residual": None, "input_bias": None},
    "gated_row_norm": {},
    "dual_layer_norm": dict.fromkeys(["weight1", "bias1", "weight2", "bias2", "out_dtype"])
    | {"eps": 1e-3, "zero_centered_weight": False},
}
REQUIRED["row_norm"]["centred"] = False
LAYER = {"centred": True, "eps": 0.1}

# An operator, the tensors that it gets beside its input, and its other arguments.
CALLS = [
    ("row_norm", "", {}),
    ("row_norm", "weight bias", LAYER),
    ("row_norm", "weight bias", LAYER | {"normalized_shape": (5, 24), "to_autocast": True}),
    ("row_norm", "weight bias", {"zero_centered_weight": True, "out_dtype": F32}),
    ("row_norm", "weight", {"round_before_weight": True, "out_dtype": BF16}),
    ("row_norm", "weight", {"round_before_weight": True, "out_dtype": F32}),
    ("row_norm", "scale shift", LAYER | {"memory_efficient": True}),
    ("row_norm", "weight bias scale", LAYER | {"group_size": 8, "zero_centered_weight": True}),
    ("row_norm", "weight shift", {"group_size": 40, "normalized_shape": (5, 24)}),
    ("row_norm", "weight", {"variance_floor": 0.9, "eps": 0.0}),
    ("row_norm", "weight", LAYER | {"variance_floor": 0.9}),
    ("add_row_norm", "", {}),
    ("add_row_norm", "residual weight", {"round_before_weight": True, "to_autocast": True}),
    ("add_row_norm", "residual weight", {"residual_dtype": F32, "normalized_shape": (5, 24)}),
    ("add_row_norm", "residual input_bias weight bias", LAYER | {"alpha": 0.5}),
    ("add_row_norm", "residual input_bias input_scale scale shift", LAYER),
    ("add_row_norm", "input_scale", {"residual_dtype": BF16, "zero_centered_weight": True}),
    ("add_row_norm", "residual weight bias", LAYER | {"post_norm": True}),
    ("add_row_norm", "residual scale", {"post_norm": True, "out_dtype": BF16}),
    ("gated_row_norm", "gate", {}),
    ("gated_row_norm", "gate weight bias", {"sigmoid_gate": True, "to_autocast": True}),
    ("gated_row_norm", "gate weight", {"gate_first": True, "group_size": 6, "eps": 0.1}),
    ("gated_row_norm", "gate weight", {"round_before_gate": True, "out_dtype": F32}),
    ("gated_row_norm", "gate weight", {"round_before_weight": True, "zero_centered_weight": True}),
    ("dual_layer_norm", "", {}),
    ("dual_layer_norm", "weight1 bias1 weight2 bias2", {"to_autocast": True}),
    ("dual_layer_norm", "bias1 weight2", {"zero_centered_weight": True, "out_dtype": F32}),
]


def new_call(name, tensors, options, dtype, device):
    """The input is transposed. Its values are on a grid, so that sums round alike."""

    def new(*shape):
        return ((torch.randn(shape) * 16).round() / 16).to(device, dtype)

    row = options.get("normalized_shape", SHAPE[-1:])
    tensors = {key: new(*SIZES.get(key, row)).requires_grad_() for key in tensors.split()}
    return new(5, 3, 24).transpose(0, 1).requires_grad_(), REQUIRED[name] | options | tensors


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def check_same(ours, expected, input, arguments):
    """Our results may differ by their own rounding, and our gradients by the narrowest one."""
    leaves = [input, *(each for each in arguments.values() if isinstance(each, torch.Tensor))]
    if any(key.startswith("round_") for key in arguments):  # a value may round the other way
        assert_close(ours, expected, rtol=2**-6, atol=1e-5, check_stride=True)
        assert (~ours[0].isclose(expected[0], atol=1e-6)).sum() <= 2
    else:
        assert_close(ours, expected, check_stride=True)
    ours_shared, expected_shared = (
        len({each.untyped_storage().data_ptr() for each in (*results, *leaves)})
        for results in (ours, expected)
    )
    assert ours_shared == expected_shared
    dtypes = [each.dtype for each in (input, *expected)] + [arguments.get("residual_dtype") or F64]
    grads = [torch.randn_like(each) for each in expected]
    gradients = (torch.autograd.grad(results, leaves, grads) for results in (ours, expected))
    for got, wanted in zip(*gradients, strict=True):
        terms = input.numel() / wanted.numel()  # of a sum, in which they can cancel
        scale = max(wanted.abs().max().item(), 2 * terms**0.5)
        roundings = 2 if BF16 in dtypes else 32
        error = roundings * max(torch.finfo(dtype).eps for dtype in dtypes) * scale
        assert_close(got, wanted, rtol=0, atol=error)


@pytest.fixture
def written_out(monkeypatch):
    monkeypatch.setattr(row_norm_compile, "keeps_kernels", lambda *call: False)


@pytest.mark.usefixtures("written_out")
@pytest.mark.parametrize(("name", "tensors", "options"), CALLS, ids=str)
def test_a_written_out_call_gives_what_the_operator_gives(device, name, tensors, options):
    for dtype, autocast in (F32, False), (F32, True), (BF16, False), (BF16, True), (F64, False):
        if dtype == F64 and options.keys() & {"out_dtype", "residual_dtype"}:
            continue
        input, arguments = new_call(name, tensors, options, dtype, device)
        with torch.autocast(device, BF16, autocast):
            expected = operator(name)(input, **arguments)
            ours = row_norm_compile.choose(name, expected, input, arguments)
        assert ours is not expected
        check_same(as_tuple(ours), as_tuple(expected), input, arguments)


def test_every_argument_of_the_operators_is_known_and_tried():
    operators.load()
    defaults = dataclasses.asdict(row_norm_compile.Arguments(None))
    defaults |= {"weight1": None, "bias1": None}
    tried = {key for _, tensors, options in CALLS for key in (*tensors.split(), *options)}
    assert tried == defaults.keys() - {"input"}
    for name, required in REQUIRED.items():
        for key, default in torch_compat.arguments_of(operators.overload(name)).items():
            assert key in required or defaults[key] == default


@pytest.fixture
def compiled():
    """Compiles a function, and gathers the names of our operators in its graphs."""
    torch.compiler.reset()

    def note(graph, inputs):
        targets = (str(node.target) for node in graph.graph.nodes)
        compile.ours += [each.split(".")[1] for each in targets if each.startswith("syncnorm.")]
        compile.graphs += 1
        return make_boxed_func(graph)

    def compile(function, **options):
        return torch.compile(
            function, backend=aot_autograd(fw_compiler=note), fullgraph=True, **options
        )

    compile.ours, compile.graphs = [], 0
    return compile


@pytest.mark.usefixtures("written_out")
def test_one_graph_without_our_operators_holds_every_form(device, compiled):
    chosen = [CALLS[index] for index in (2, 8, 11, 15, 17, 21, 24)]

    def function(calls):
        with torch.autocast(device, BF16):
            return [
                as_tuple(operator(name)(x, **arguments))
                for (name, *_), (x, arguments) in zip(chosen, calls, strict=True)
            ]

    calls = [new_call(*each, F32, device) for each in chosen]
    results = compiled(function)(calls)
    assert_close(results, function(calls), check_stride=True)
    assert compiled.ours == []


def test_the_rule_sees_each_call_and_a_dynamic_width(compiled, monkeypatch):
    def function(x, weight):
        y, total = F.add_layer_norm(x, x.sin(), weight)
        return F.add_rms_norm(y, total, weight)[0]

    monkeypatch.setattr(row_norm_compile, "WIDE", 16)
    forward = compiled(function, dynamic=True)
    stages = ["row_norm_forward"] * 2 + ["row_norm_backward"] * 2
    for shape, graphs, ours in ((3, 8), 2, []), ((5, 16), 2, []), ((5, 17), 4, stages):
        x, weight = torch.randn(shape, requires_grad=True), torch.randn(shape[1])
        got, expected = (
            (y := each(x, weight), torch.autograd.grad(y.sum(), x)) for each in (forward, function)
        )
        assert_close(got, expected)
        assert (compiled.graphs, compiled.ours) == (graphs, ours)


@pytest.mark.parametrize(
    ("index", "width", "form"),
    [(2, 120, "plain"), (7, 8, "modulated"), (14, 24, "add"), (21, 6, "gated"), (24, 24, "dual")],
)
def test_what_the_rule_is_told(monkeypatch, index, width, form):
    told, name = [], CALLS[index][0]
    monkeypatch.setattr(row_norm_compile, "keeps_kernels", lambda *call: not told.append(call))
    input, arguments = new_call(*CALLS[index], F32, "cpu")
    for needs_gradients in True, False:
        with torch.set_grad_enabled(needs_gradients):
            results = operator(name)(input, **arguments)
            assert row_norm_compile.choose(name, results, input, arguments) is results
    assert told == [(width, form, True, F32), (width, form, False, F32)]


@pytest.mark.parametrize(
    ("scale_shape", "needs_gradients", "keeps"),
    [((2, 1, 8), True, True), ((8,), True, True), ((2, 3, 8), True, False), ((8,), False, False)],
)
def test_a_modulation_keeps_the_kernels_in_training_if_rows_share_it(
    compiled, scale_shape, needs_gradients, keeps
):
    x, scale = torch.randn(2, 3, 8, requires_grad=needs_gradients), torch.randn(scale_shape)
    compiled(lambda x, scale: F.layer_norm(x, 8, scale=scale))(x, scale)
    assert bool(compiled.ours) == keeps


@pytest.mark.parametrize(
    ("needs_gradients", "out_dtype", "keeps"),
    [(True, None, True), (True, F32, False), (False, None, False)],
)
def test_only_the_operator_runs_backward_from_the_output(
    compiled, needs_gradients, out_dtype, keeps
):
    x = torch.randn(3, 8, dtype=BF16, requires_grad=needs_gradients)
    compiled(lambda x: F.rms_norm(x, 8, out_dtype=out_dtype, memory_efficient=True))(x)
    assert bool(compiled.ours) == keeps


def test_bad_input_gets_the_operator_s_error(compiled):
    function = compiled(lambda x: F.add_rms_norm(x, x[:1]))  # torch's add would broadcast it
    with pytest.raises(RuntimeError, match="add_rms_norm: residual has shape"):
        function(torch.randn(3, 8))


def test_a_width_that_depends_on_data(compiled):
    x, mask = torch.randn(3, 8), torch.arange(8) < 5
    assert_close(
        compiled(lambda: F.add_rms_norm(x[:, mask], None))(), F.add_rms_norm(x[:, :5], None)
    )


def test_an_outer_layer_s_options_stay_out_of_it(compiled):
    layer, x = syncnorm.LayerNorm(8), torch.randn(3, 8)

    def function(x):
        with Rerouting(layer, {"zero_centered_weight": True}):
            return layer(x)

    assert_close(compiled(function)(x), layer(x))


def test_a_strict_export_keeps_the_operator():
    program = torch.export.export(syncnorm.RMSNorm(8), (torch.randn(3, 8),), strict=True)
    called = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert called == ["syncnorm.row_norm.default"]


class Blocks(nn.Module):
    """Two residual blocks of a family of models: in its own words, or with a fused add."""

    def __init__(self, family):
        super().__init__()
        self.family, self.linears = family, nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.vectors = nn.Parameter(torch.randn(3, 8))

    def forward(self, x, *, ours):
        for linear in self.linears:
            y, x = getattr(self, self.family)(linear(x.sin()), x, *self.vectors, ours=ours)
            x = x + linear(y)
        return x

    def vit(self, branch, x, weight, bias, _, *, ours):
        if ours:
            return F.add_layer_norm(branch, x, weight, bias)
        return nn.functional.layer_norm(x := x + branch, (8,), weight, bias), x

    def bert(self, branch, x, weight, bias, _, *, ours):
        if ours:
            return F.add_layer_norm(branch, x, weight, bias, post_norm=True)
        return (nn.functional.layer_norm(branch + x, (8,), weight, bias),) * 2

    def llama(self, branch, x, weight, *_, ours):
        if ours:
            return F.add_rms_norm(branch, x, weight, 1e-5, round_before_weight=True)
        wide = (x := x + branch).float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).to(x.dtype), x

    def dit(self, branch, x, gate, scale, shift, *, ours):
        if ours:
            return F.add_layer_norm(branch, x, input_scale=gate, scale=scale, shift=shift)
        return nn.functional.layer_norm(x := gate * branch + x, (8,)) * (1 + scale) + shift, x


@pytest.mark.usefixtures("written_out")
@pytest.mark.parametrize("family", ["vit", "bert", "llama", "dit"])
def test_backward_keeps_no_more_than_the_model_s_own_code_does(device, family):
    torch.compiler.reset()
    model = Blocks(family).to(device, BF16)
    x = torch.randn(3, 5, 8, device=device, dtype=BF16)
    forward = torch.compile(model, backend=PARTITION_ONLY, fullgraph=True)
    ours, theirs = (step(partial(forward, ours=each), model, x)[1] for each in (True, False))
    assert 0 < ours <= theirs
