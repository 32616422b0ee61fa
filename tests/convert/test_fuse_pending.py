"""Norms whose call stays pending across branches, loops and the ends of modules."""

import copy
import itertools
import pickle
import sys
import weakref
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm._batch_norm import op
from tests.convert.fusing import (
    Ending,
    Nested,
    Parts,
    assert_same,
    example,
    fused_calls,
    reason,
    recorded_calls,
)
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    perturb_vectors,
    statuses,
)


class Model(Parts):
    def __init__(self):
        super().__init__()
        self.inner, self.drop = Ending(), nn.Dropout()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Identity(), nn.SiLU()])
        self.linears = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(2))
        self.yes, self.no, self.order, self.norm_name = True, False, ("fc", "bn", "relu"), "bn"
        perturb_vectors(self).double()

    @property
    def norm(self):
        return getattr(self, self.norm_name)

    @property
    def has_run(self):
        return bool(self.bn.running_mean.any())

    @property
    def mean(self):
        return self.bn.running_mean.clone()


FORWARDS = []


def case(*calls):
    def add(forward):
        FORWARDS.append(pytest.param(forward, list(calls), id=forward.__name__))
        return forward

    return add


@case("add", "add", "add")
def adds_alone(self, x):
    x = x + self.down(x)
    x = self.nothing(self.bn(x)) + x
    y = self.inner(x)
    y += x
    return y


@case("add")
def only_the_first_of_two_adds(self, x):
    return self.relu(self.bn(x) + x + x)


@case("relu", "leaky")
def activations_after_inner_modules(self, x):
    return torch.cat([self.relu(self.down(x)), F.leaky_relu(self.inner(x), 0.3)])


@case("add relu")
def activation_after_branches(self, x):
    if self.gate is not None:  # noqa: SIM108
        x = self.gate(x) + self.down(x)
    else:
        x = x + self.down(x)
    return self.relu(x)


@case("add")
def conditional_expression(self, x):
    y = self.inner(x)
    return x + y if self.yes else y


@case("add")
def activation_that_would_keep_the_sum(self, x):
    return self.silu(self.inner(x) + x).mul_(2)


@case("add relu")
def the_later_norm_takes_the_add(self, x):
    y = self.inner(x)
    skip = self.down(x)
    y += skip
    return self.relu(y)


@case("relu")
def layers_by_their_order(self, x, activate=True):
    index = 0
    while index < len(self.order):
        name = self.order[index]
        if name == "fc":
            x = self.fc(x)
        elif name == "bn":
            x = self.norm(x)
        elif name == "relu" and activate:
            x = self.relu(x)
        index += 1
    return x


@case()
def layers_in_an_order_that_parts_them(self, x):
    for name in "bn", "fc", "relu":
        if name == "bn":
            x = self.bn(x)
        elif name == "relu":
            x = self.relu(x)
        else:
            x = self.fc(x)
    return x


@case("silu")
def a_list_of_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@case("relu", "relu")
def lists_side_by_side(self, x):
    for _, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
        x = norm(linear(x))
        x = self.relu(x)
    return x


@case("add", "add")
def lists_by_index(self, x):
    for index in range(len(self.norms)):
        x = x + self.norms[index](self.linears[index](x))
    return x


@case("add relu")
def an_inner_function(self, x):
    def branch(x):
        out = self.norm(self.fc(x))
        out += x
        return out

    out = checkpoint(branch, x, use_reentrant=False) if self.no else branch(x)
    return self.relu(out)


@case()
def the_left_term_has_another_name(self, x):
    y = self.inner(x)
    kept = y
    y += self.down(x)
    return y * kept


@case()
def the_input_is_overwritten(self, x):
    with torch.no_grad():
        hidden = self.fc(x)
    y = self.down[1](hidden.clone()).detach()
    z = self.other_bn(y)
    if self.yes:
        y.data.zero_()
    return (z + x).detach() + self.fc(x)


@case()
def the_statistics_decide_a_branch(self, x):
    self.bn.running_mean.data.zero_()
    y = self.bn(x)
    if self.has_run:
        y = self.leaky(y)
    return y


@case("add")
def the_statistics_are_read_to_find_a_function(self, x):
    y = self.bn(x)
    if self.no:
        return y + x
    y = self.mean.mul(y)
    return y + self.inner(x)


@case("relu", "add")
def annotated_variables(self, x):
    y: torch.Tensor = self.bn(x)
    y = self.relu(y)
    total: torch.Tensor = x + self.inner(y)
    return total


@case("add")
def pythons_debug_flag(self, x):
    checks = __debug__
    return x + self.inner(x) if checks else x


@case()
def a_loop_is_left_early(self, x):
    for _ in range(2):
        x = self.bn(x)
        if self.yes:
            break
        x = self.relu(x)
    return x


@case()
def an_output_is_dropped(self, x):
    y = self.inner(x)
    if self.no:
        return self.relu(y)
    return self.fc(x)


@case()
def a_variable_is_set_in_one_branch(self, x):
    if self.no:
        y = self.inner(x)
    if self.no:
        x = self.relu(y)
    return self.fc(x)


@case("add")
def dropout_draws_the_same_numbers(self, x):
    y = self.inner(x)
    y = self.drop(y) + x
    return self.drop(x) + self.down(y)


@pytest.mark.parametrize(("forward", "calls"), FORWARDS)
def test_a_forward(device, forward, calls):
    original = type("Case", (Model,), {"forward": forward})().to(device)
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example(device)) == calls
    assert list(statuses(fused).values()).count("fused") == len(calls)
    assert_same(fused, original, device)


def test_residuals_that_the_kernels_do_not_take():
    def forward(self, x):
        x = self.inner(x) + x[0]
        x = 1.5 + self.inner(x)
        y = self.inner(x)
        narrow = x.float()
        y += narrow
        return (y.t().contiguous().t() + self.inner(x)).t().view(-1)

    original = type("Case", (Model,), {"forward": forward})()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == []
    assert_same(fused, original)


def test_settings_and_flags_are_read_in_each_call():
    original, x = type("Case", (Model,), {"forward": layers_by_their_order})(), example()
    fused = converted_copy(original, fuse=True)
    assert_close(fused(x, activate=False), original(x, activate=False))
    for model in fused, original:
        model.order, model.norm_name = ("fc", "relu", "bn"), "other_bn"
    assert "fused" not in statuses(fused).values()
    assert_same(fused, original)


@pytest.mark.parametrize("base", [Parts, Model], ids=["new", "overriding"])
def test_a_property_that_does_more_than_look_up_is_not_run_by_convert(base):
    class Counting(base):
        reads = 0

        @property
        def norm(self):
            self.reads += 1
            return self.bn

        def forward(self, x):
            return self.relu(self.norm(x))

    model = convert_quietly(Counting(), fuse=True)
    assert (statuses(model)["bn"], model.reads) == ("converted", 0)


def test_a_property_that_raises_does_not_stop_convert():
    scope = {}  # pytest would rewrite the assert
    exec("def head(self):\n    assert self.no\n    return self.fc", scope)
    cls = type("Case", (Model,), {"forward": adds_alone, "head": property(scope["head"])})
    assert reason(convert_quietly(cls(), fuse=True), "bn") == "with the add"


def test_a_sequential_fuses_through_identities_and_nesting():
    inner = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4)))
    original = nn.Sequential(
        *(inner, nn.Identity(), nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), Ending(), nn.SiLU())
    )
    fused = converted_copy(perturb_vectors(original).double(), fuse=True)
    assert fused_calls(fused, example()) == ["relu", "silu"]
    assert (reason(fused, "0.1.0"), reason(fused, "3.bn")) == ("with ReLU", "with SiLU")
    assert_same(fused, original)


def test_a_module_keeps_its_class_unless_its_caller_fuses_its_norm():
    model = convert_quietly(nn.Sequential(Ending(), nn.Tanh(), Nested()).double(), fuse=True)
    assert [type(model), type(model[0]), type(model[2].main)] == [
        nn.Sequential,
        Ending,
        nn.Sequential,
    ]
    convert_quietly(model[2].main, fuse=True)
    assert fused_calls(model, example()) == ["add relu"]


@pytest.mark.parametrize("has_shortcut", [False, True])
def test_hooks_see_what_they_saw(has_shortcut):
    block, x = Nested(has_shortcut), example()
    for name, _ in block.named_modules():
        results = []
        for model in converted_copy(block, fuse=True), copy.deepcopy(block):
            seen, layer = [], model.get_submodule(name)
            layer.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x))
            layer.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y))
            results.append((model(x.clone()), seen))  # `+=` may since have changed what they saw
        assert_close(*results)


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


def with_own_call(layer):
    layer.__class__ = type("Own", (type(layer),), {"__call__": doubled(nn.Module.__call__)})


def doubling_backend(graph, inputs):
    return lambda *inputs: [2 * each for each in graph(*inputs)]


CHANGES = {
    "hook": (lambda m, _: m.register_forward_hook(lambda _, __, y: 2 * y), "inner has hooks"),
    "backward hook": (
        lambda m, _: m.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
        "inner has hooks",
    ),
    "forward": (lambda m, _: setattr(m, "forward", doubled(m.forward)), "a replaced forward"),
    "subclass": (lambda m, _: with_own_call(m), "inner has its own __call__"),
    "class's forward": (
        lambda _, patch: patch.setattr(Ending, "forward", lambda self, x: self.bn(x).sin()),
        "not fused",
    ),
    "class's code": (
        lambda _, patch: patch.setattr(Ending.forward, "__code__", (lambda m, x: m.fc(x)).__code__),
        "not fused",
    ),
    "class's call": (
        lambda _, patch: patch.setattr(Ending, "__call__", doubled(nn.Module.__call__)),
        "its own __call__",
    ),
    "identity": (lambda m, _: setattr(m, "nothing", nn.Softplus()), "not fused"),
    "revert": (lambda m, _: syncnorm.revert(m), "no call of convert selected it"),
}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(("change", "why"), CHANGES.values(), ids=CHANGES)
def test_a_change_of_an_inner_module_is_followed(monkeypatch, change, why):
    original = nn.Sequential(OrderedDict(inner=Ending(), relu=nn.ReLU())).double()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == ["relu"]
    for model in fused, original:
        change(model.inner, monkeypatch)
    assert why in reason(fused, "inner.bn")
    assert_same(fused, original)


def test_an_inner_module_that_is_compiled_or_checkpointed_is_called():
    original, x = Nested().eval(), example()
    compiled, wrapped = converted_copy(original, fuse=True), converted_copy(original, fuse=True)
    torch._dynamo.reset()
    compiled.main[1].compile(backend=doubling_backend)
    assert reason(compiled, "main.1.bn") == "not fused: main.1 is compiled by itself"
    assert_close(compiled(x), F.relu(2 * original.main(x) + x))
    wrapped.main = checkpoint_wrapper(wrapped.main)
    assert fused_calls(wrapped, x) == []
    assert_close(wrapped(x), original(x))


def test_a_global_hook_sees_every_module():
    model, seen = convert_quietly(Nested(has_shortcut=True), fuse=True), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        model(example())
    assert set(seen) == set(model.modules())


def test_an_error_of_the_norm_is_raised():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        convert_quietly(Nested(), fuse=True)(example()[:1])


def blocks():
    forwards = layers_by_their_order, an_inner_function, a_list_of_layers, adds_alone
    cases = (type("Case", (Model,), {"forward": each})() for each in forwards)
    return nn.Sequential(Nested(), Nested(has_shortcut=True), *cases)


def test_a_pickle_stays_fused_and_reverts_without_a_trace():
    original = nn.Sequential(Nested(), Nested(has_shortcut=True))
    loaded = pickle.loads(pickle.dumps(converted_copy(original, fuse=True)))
    assert fused_calls(loaded, example()) == ["add relu", "add relu"]
    assert_same(loaded, original)
    for ours, theirs in zip(syncnorm.revert(loaded).modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_it_compiles_as_one_graph_and_stays_fused():
    original, x = blocks(), example()
    fused, nodes = converted_copy(original, fuse=True), []

    def backend(graph, inputs):
        nodes.extend(node for node in graph.graph.nodes if "sync_batch_norm" in str(node.target))
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    assert_same_function(fused, original, lambda m: (compiled if m is fused else m)(x))
    assert sum(node.kwargs["residual"] is not None for node in nodes) == 6
    assert sum(bool(node.kwargs["activation"]) for node in nodes) == 5


def test_it_compiles_around_a_graph_break_and_follows_a_patch(monkeypatch):
    class Breaking(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + 1

    original, x = Nested(has_shortcut=True), example()
    original.shortcut.fc = Breaking()
    torch._dynamo.reset()
    compiled = torch.compile(converted_copy(original, fuse=True), backend="eager")
    assert_close(compiled(x), original(x))
    monkeypatch.setattr(Ending, "forward", lambda self, x: self.bn(x).sin())
    assert_close(compiled(x), original(x))


def test_fx_traces_the_original_layers():
    original = nn.Sequential(Nested(), Nested(has_shortcut=True))
    traces = map(torch.fx.symbolic_trace, (converted_copy(original, fuse=True), original))
    assert len({trace.code for trace in traces}) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_inner_modules(strict):
    original, x = Nested(has_shortcut=True).eval(), example()
    program = torch.export.export(converted_copy(original, fuse=True), (x,), strict=strict)
    assert_close(program.module()(x), original(x))
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    assert {"main", "main.1", "shortcut"} <= {path for each in stacks for path, _ in each.values()}


def torchvisions_blocks():
    from torchvision.models import mobilenetv2, regnet, video

    norm, relu = nn.BatchNorm2d, nn.ReLU
    return nn.Sequential(
        mobilenetv2.InvertedResidual(8, 8, 1, 2),
        regnet.ResBottleneckBlock(8, 8, 1, norm, relu, 8),
        regnet.ResBottleneckBlock(8, 16, 2, norm, relu, 8),
        nn.Unflatten(2, (1, 3)),
        video.resnet.BasicBlock(16, 16, video.resnet.Conv3DSimple),
    )


def timms_blocks():
    from timm.models import _efficientnet_blocks, byobnet, regnet, res2net

    return nn.Sequential(
        _efficientnet_blocks.InvertedResidual(8, 8),
        regnet.Bottleneck(8, 8, se_ratio=0),
        regnet.Bottleneck(8, 16, se_ratio=0),
        byobnet.BottleneckBlock(16, 16),
        res2net.Bottle2neck(16, 4, base_width=64, scale=3, norm_layer=nn.BatchNorm2d),
    )


def hugging_faces_blocks():
    from transformers.models.resnet import modeling_resnet as resnet

    return nn.Sequential(resnet.ResNetBasicLayer(8, 8), resnet.ResNetBottleNeckLayer(8, 16))


def mmcvs_blocks():
    cnn = pytest.importorskip("mmcv.cnn")
    orders = ("conv", "norm", "act"), ("norm", "act", "conv"), ("conv", "act", "norm")
    modules = (cnn.ConvModule(8, 8, 1, norm_cfg={"type": "BN"}, order=each) for each in orders)
    return nn.Sequential(*modules, cnn.resnet.Bottleneck(8, 2))


@pytest.mark.parametrize(
    ("make", "adds", "unfused"),
    [
        (torchvisions_blocks, ["add", *["add relu"] * 3], ["2.proj.1"]),
        (timms_blocks, ["add", *["add relu"] * 4], ["2.conv3.bn"]),
        (hugging_faces_blocks, ["add relu"] * 2, ["1.layer.2.normalization"]),
        (mmcvs_blocks, ["add relu"], ["2.bn"]),
    ],
)
def test_a_librarys_blocks(device, make, adds, unfused):
    original = make()
    for module in list(original.modules()):
        for name, layer in module.named_children():
            if isinstance(layer, nn.ReLU6):
                setattr(module, name, nn.ReLU())
    perturb_vectors(original).to(device, torch.float64)
    fused = converted_copy(original, fuse=True)
    x = torch.randn(3, 8, 5, 5, device=device, dtype=torch.float64)
    with recorded_calls() as calls:
        copy.deepcopy(fused)(x)
    assert [call for call in calls if call.startswith("add")] == adds
    assert [name for name, status in statuses(fused).items() if status != "fused"] == unfused
    assert calls.count("") == len(unfused)
    assert_same_function(fused, original, lambda model: model(x))


class Sum(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.bn, self.activation = norm, activation

    def forward(self, x, residual):
        return self.activation(residual + self.bn(x))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()], ids=["alone", "relu"])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5), (4, 3, 2, 5), (4, 3, 2, 2, 2)], ids=str)
def test_a_sum_has_the_layout_of_its_left_term(device, activation, shape):
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[max(len(shape) - 3, 0)](3)
    original = Sum(norm, activation).to(device)
    fused, dimensions = converted_copy(original, fuse=True), tuple(range(len(shape)))
    channels_last = (0, *dimensions[2:], 1) if len(shape) > 3 else None
    for order in itertools.permutations(dimensions):
        x = torch.empty_permuted(shape, order, device=device).normal_()
        with recorded_calls() as calls:
            assert_close(fused(x, x), original(x, x), check_stride=True)
        assert calls[0].startswith("add") == (order in (dimensions, channels_last))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_residual_is_added_by_torch(layout):
    def forward(self, x, residual):
        return self.bn(x) + residual

    residual, x = example().to_sparse(layout=layout).requires_grad_(), example()
    original = type("Case", (Model,), {"forward": forward})()
    assert_close(converted_copy(original, fuse=True)(x, residual), original(x, residual))


def test_a_norm_in_the_place_of_an_identity_keeps_its_turn():
    def forward(self, x):
        y = self.bn(x)
        if self.no:
            return y + x
        x = self.fc(x)
        y = self.nothing(y)
        x = self.down(x)
        return self.relu(y) + x + self.inner(x)

    def order_of_norms(model):
        with mock.patch.object(op, "operator", return_value=mock.Mock(return_value=x)) as operator:
            model(x)
        return [id(call.kwargs["weight"]) for call in operator.return_value.call_args_list]

    model, x = convert_quietly(type("Case", (Model,), {"forward": forward})(), fuse=True), example()
    model.nothing = model.other_bn
    norms = model.bn, model.other_bn, model.down[1], model.inner.bn
    assert order_of_norms(model) == [id(each.weight) for each in norms]


def test_convert_does_not_run_a_long_loop_to_its_end():
    def forward(self, x):
        for _ in range(self.most_rounds):
            for _ in range(self.most_rounds):
                x = x + self.bn(x)
                if x.isfinite().all():
                    break
            if x.isfinite().all():
                break
        return x

    original = type("Case", (Model,), {"forward": forward, "most_rounds": sys.maxsize})()
    fused = converted_copy(original, fuse=True)
    assert (reason(fused, "bn"), fused_calls(fused, example())) == ("with the add", ["add"])


def test_the_report_sees_a_patch_of_torchs_relu(monkeypatch):
    def forward(self, x):
        return F.relu(self.inner(x))

    model = convert_quietly(type("Case", (Model,), {"forward": forward})(), fuse=True)
    monkeypatch.setattr(torch, "relu", torch.sin)
    assert reason(model, "inner.bn").startswith("not fused")
    assert fused_calls(model, example()) == []


def test_a_norms_input_is_freed_before_the_next_layer_runs():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()
    model, seen = convert_quietly(nn.Sequential(*layers).double(), fuse=True), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output)))
    model[2].register_forward_hook(lambda *_: seen.append(seen.pop()()))
    with torch.no_grad():
        model(example())
    assert seen == [None]


class OneBlock(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.bn, self.nothing, self.activation = layers

    def forward(self, x):
        x = self.bn(x)
        x = self.nothing(x)
        return self.activation(x)


@pytest.mark.parametrize("holder", [OneBlock, nn.Sequential])
@pytest.mark.parametrize("patched", ["norm", "frozen norm", "identity", "activation"])
def test_a_call_method_of_a_layers_class_is_run(monkeypatch, holder, patched):
    from torchvision.ops import FrozenBatchNorm2d

    norm = FrozenBatchNorm2d if patched == "frozen norm" else nn.BatchNorm2d
    cls = {"identity": nn.Identity, "activation": nn.ReLU}.get(patched, norm)
    original, x = holder(norm(3), nn.Identity(), nn.ReLU()), torch.randn(4, 3, 2, 2)
    earlier = converted_copy(original, fuse=True)
    assert fused_calls(earlier, x) == ["relu"]
    monkeypatch.setattr(cls, "__call__", doubled(nn.Module.__call__))
    for fused in earlier, converted_copy(original, fuse=True):
        assert "fused" not in statuses(fused).values()
        assert_close(fused(x), original(x))
