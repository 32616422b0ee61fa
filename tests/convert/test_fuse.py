"""Which code convert(fuse=True) fuses, and that it computes the same whether it does or not."""

import contextlib
import importlib.util
import io
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import (
    Block,
    Parts,
    assert_same,
    counted,
    example,
    fused_calls,
    reason,
    stack,
)
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    statuses,
)

rebindable = F.relu


FORWARDS = []


def case(*calls, why=""):
    """The fused calls of one training step, and part of what the report says of `bn`."""

    def add(forward):
        FORWARDS.append(pytest.param(forward, list(calls), why, id=forward.__name__))
        return forward

    return add


@case("relu", why="with ReLU")
def nested(self, x):
    return self.relu(self.bn(x))


@case("relu", "leaky", "silu", "relu", "leaky")
def functions(self, x):
    x = F.relu(self.bn(x), inplace=True) + F.leaky_relu(self.bn(x), 0.3)
    x = torch.nn.functional.silu(self.bn(x))
    return torch.relu(self.bn(x)) + F.leaky_relu_(self.bn(x), negative_slope=0.1)


@case("add relu", "add relu", why="with the add and ReLU")
def sums_either_way(self, x):
    x = F.relu(self.bn(x) + x)
    return F.relu(self.down(x) + self.bn(x))


@case("add relu")
def two_norms_in_a_sum(self, x):
    return F.relu(self.other_bn(x) + self.bn(self.fc(x)))


@case("add relu", "add leaky")
def sum_then_activation(self, x):
    total = self.bn(self.fc(x)) + self.down(x)
    x = self.fc(self.relu(total))
    out = self.bn(x)
    total = x + out
    return self.leaky_(total)


@case("relu", "silu")
def one_statement_ends_a_site_and_starts_the_next(self, x):
    x = self.bn(x)
    x = self.other_bn(self.fc(self.relu(x)))
    return self.silu(x)


@case("add relu")
def shortcut_in_the_add(self, x):
    out = self.bn(self.fc(x))
    out += self.down(x)
    return F.relu(out)


@case("relu", "relu", "silu")
def branches_and_loops(self, x, *, rounds=2):
    for _ in range(rounds):
        y = self.bn(x)
        x = self.relu(y)
    if self.training:
        return self.silu(self.other_bn(x))
    return self.leaky(self.other_bn(x))


@case("add relu")
def inner_function(self, x):
    def inner(x):
        out = self.bn(self.fc(x))
        out += x
        return self.relu(out)

    return inner(x)


@case("add", why="with the add, but not SiLU")
def residual_overwritten_later(self, x):
    skip = self.fc(x)
    out = self.silu(self.bn(x) + skip)
    return out + skip.mul_(2)


@case("add", "leaky")
def output_overwritten_later(self, x):
    x = self.leaky(self.bn(x) + x).mul_(2)
    return self.leaky(self.other_bn(x)).mul_(2)


@case()
def residuals_that_the_kernels_do_not_take(self, x):
    x = F.relu(self.bn(x) + x[0])
    x = F.relu(1.5 + self.bn(x))
    out = self.bn(x)
    out += x.float()
    return F.relu(out)


@case()
def left_term_in_another_layout(self, x):
    return F.relu(x.t().contiguous().t() + self.bn(x)).t().view(-1)


@case(why="second consumer")
def read_afterwards(self, x):
    y = self.bn(x)
    z = self.leaky(y)
    return y + z


@case(why="second consumer")
def read_in_between(self, x):
    y = self.bn(x)
    kept = y * 2
    y = self.leaky(y)
    return y + kept


@case(why="second consumer")
def read_in_the_same_statement(self, x):
    y = self.bn(x)
    return torch.add(self.leaky(y), y)


@case(why="second consumer")
def added_to_itself(self, x):
    y = self.bn(x)
    y += y
    return self.relu(y)


@case(why="second consumer")
def read_after_the_add(self, x):
    y = self.bn(x)
    total = y + x
    total = self.relu(total)
    return total * y


@case(why="second consumer")
def read_in_the_next_round(self, x):
    y = x
    for _ in range(2):
        x = x + y
        y = self.bn(x)
        x = self.leaky(y)
    return x


@case(why="second consumer")
def read_after_a_break(self, x):
    for _ in range(2):
        y = self.bn(x)
        x = self.leaky(y)
        if self.training:
            break
        y = x
    return x + y


@case(why="second consumer")
def read_by_a_closure(self, x):
    def peek():
        return y

    y = self.bn(x)
    z = self.leaky(y)
    return z + peek()


@case()
def read_by_a_handler(self, x):
    try:
        y = self.bn(x)
        z = self.leaky(y)
        return z.view(5, 5)
    except RuntimeError:
        return y


@case()
def read_after_a_suppressed_error(self, x):
    with contextlib.suppress(RuntimeError):
        y = self.bn(x)
        z = self.leaky(y)
        y = z.view(5, 5)
    return y


@case("relu")
def inside_a_context_of_torchs(self, x):
    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        x = self.bn(x)
        x = self.relu(x)
    return x


@case(why="can read its variables by name")
def read_by_name(self, x):
    y = self.bn(x)
    z = self.leaky(y)
    return z + locals()["y"]


@case(why="could overwrite its input")
def input_overwritten_in_between(self, x):
    with torch.no_grad():
        y = self.bn(x)
        skip = self.relu(x)
        y += skip
        y = self.relu(y)
    return self.fc(y)


@case(why="could overwrite its input")
def input_overwritten_by_its_other_name(self, x):
    with torch.no_grad():
        hidden = self.fc(x)
        y = self.bn(hidden)
        y = F.relu(y + self.relu(hidden))
    return self.fc(y)


@case("add", why="with the add")
def residual_overwritten_in_between(self, x):
    skip = self.fc(x)
    y = self.bn(x)
    y += skip
    skip.zero_()
    return self.relu(y)


@case(why="can't be moved")
def norm_used_in_between(self, x):
    y = self.bn(self.fc(x))
    skip = x * self.bn.running_var
    y += skip
    return self.relu(y)


@case()
def residual_takes_the_sum(self, x):
    skip = self.fc(x)
    kept = skip
    skip += self.bn(x)
    return F.relu(skip) + kept


@case(why="present runs between")
def optional_layer_is_present(self, x):
    y = self.bn(self.fc(x))
    y = self.nothing(y)
    if self.present is not None:
        y = self.present(y)
    return F.relu(y + self.fc(x))


@case(why="the kernels lack the activation Mish")
def other_activation(self, x):
    return self.mish(self.bn(x))


@case(why="aren't written as constants")
def slope_in_an_attribute(self, x):
    return F.leaky_relu(self.bn(x), self.slope)


@case()
def function_name_is_local(self, x, rebindable=torch.tanh):
    return rebindable(self.bn(x))


@case("relu")
@torch.enable_grad()
def decorated(self, x):
    return self.relu(self.bn(x))


@case(why="wrapped by a decorator")
@counted
def decorated_with_state(self, x):
    return self.relu(self.bn(x))


@pytest.mark.parametrize(("forward", "calls", "why"), FORWARDS)
def test_a_forward(device, forward, calls, why):
    original = type("Model", (Parts,), {"forward": forward})().to(device)
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example(device)) == calls
    assert why in reason(fused, "bn")
    assert_same(fused, original, device)


def test_an_add_in_place_keeps_the_norms_dtype(device):
    class Model(Parts):
        def forward(self, x, skip):
            out = self.bn(x)
            out += skip
            return self.relu(out)

    fused = convert_quietly(Model().to(device, torch.float32), fuse=True)
    assert fused(example(device).float(), example(device)).dtype == torch.float32


def test_super_closures_and_private_names():
    scale = 2.0

    class Base(Parts):
        def forward(self, x):
            return self.__tail(self.relu(self.bn(x)))

        def __tail(self, x):
            return self.leaky(self.other_bn(x)) * scale

    class Middle(Base):
        def forward(self, x):
            return super(Middle, self).forward(self.silu(self.bn(x)))  # noqa: UP008

    class Model(Middle):
        def forward(self, x):
            return super().forward(x) + 1

    original = Model()
    fused = converted_copy(original, fuse=True)
    scale = 3.0
    assert fused_calls(fused, example()) == ["silu", "relu", "leaky"]
    assert_same(fused, original)


def test_a_norm_that_the_shortcut_shares_is_not_moved():
    original = Block()
    original.down[1] = original.bn
    fused = converted_copy(original, fuse=True)
    assert "can't be moved" in reason(fused, "bn")
    assert_same(fused, original)


def doubled(layer):
    forward = layer.forward
    layer.forward = lambda x: 2 * forward(x)


def doubled_gradient(layer, gradients, *_):
    return (2 * gradients[0],)


CHANGES = {
    "norm hook": lambda m: m.bn.register_forward_hook(lambda _, __, y: 2 * y),
    "norm pre-hook": lambda m: m.bn.register_forward_pre_hook(lambda _, x: x[0].square()),
    "activation hook": lambda m: m.relu.register_forward_hook(lambda _, __, y: 2 * y),
    "identity hook": lambda m: m.nothing.register_forward_hook(lambda _, __, y: 2 * y),
    "norm forward": lambda m: doubled(m.bn),
    "activation forward": lambda m: doubled(m.relu),
    "other activation": lambda m: setattr(m, "relu", nn.ELU()),
    "other identity": lambda m: setattr(m, "nothing", nn.Softplus()),
    "optional layer": lambda m: setattr(m, "gate", nn.Softplus()),
    "norm removed": lambda m: setattr(m, "bn", nn.Identity()),
    "torch's converter": nn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_followed(change):
    original = Block()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == ["add relu"]
    change(fused)
    change(original)
    assert "fused" not in statuses(fused).values()
    assert_same(fused, original)


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("name", ["bn", "leaky"])
def test_a_backward_hook_runs(name, kind):
    def forward(self, x):
        return self.leaky(self.bn(self.fc(x)))

    original = type("Model", (Parts,), {"forward": forward})()
    fused = converted_copy(original, fuse=True)
    for model in fused, original:
        getattr(getattr(model, name), f"register_{kind}")(doubled_gradient)
    assert_same(fused, original)


def test_fusion_resumes_when_a_hook_is_removed():
    model = Block()
    hook = model.bn.register_forward_hook(lambda *_: None)
    convert_quietly(model, fuse=True)
    assert (fused_calls(model, example()), reason(model, "bn")) == ([], "not fused: it has hooks")
    hook.remove()
    assert fused_calls(model, example()) == ["add relu"]


def test_a_global_hook_sees_every_layer():
    model, seen = convert_quietly(Block(), fuse=True), set()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.add(layer)):
        model(example())
        assert "global module hooks" in reason(model, "bn")
    assert {model.bn, model.nothing, model.relu} <= seen


def test_an_input_that_comes_to_be_shared_is_kept_from_the_shortcut():
    original = Block().requires_grad_(False)
    fused = converted_copy(original, fuse=True)
    for model in fused, original:
        model.fc, model.down = nn.Identity(), nn.ReLU(inplace=True)
    assert_same(fused, original)


def test_a_frozen_norm_gains_no_backward():
    model = convert_quietly(Block(), fuse=True)
    model.fc.requires_grad_(False)
    model.bn.requires_grad_(False)
    assert fused_calls(model, example()) == []


def test_later_patches_of_a_function_or_a_method_are_followed(monkeypatch):
    class Model(Parts):
        def forward(self, x, /, *more, scale=1, **options):
            return rebindable(self.bn(x)) * scale

    original = Model()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == ["relu"]
    monkeypatch.setitem(globals(), "rebindable", torch.tanh)
    assert_same(fused, original)
    Model.forward = lambda self, *arguments, **options: (arguments, options)
    assert fused(1, 2, scale=3, other=4) == ((1, 2), {"scale": 3, "other": 4})


@pytest.mark.parametrize("cls", [nn.ReLU, nn.Identity])
def test_a_patch_of_torchs_class_is_followed(monkeypatch, cls):
    original = Block()
    fused = converted_copy(original, fuse=True)
    monkeypatch.setattr(cls, "forward", lambda _, x: x.sin())
    assert "has a replaced forward" in reason(fused, "bn")
    assert_same(fused, original)


def test_a_method_that_was_bound_earlier_is_reported():
    class Model(Parts):
        def __init__(self):
            super().__init__()
            self.chosen = self.plain

        def plain(self, x):
            return self.relu(self.bn(x))

        def forward(self, x):
            return self.chosen(x)

    model = convert_quietly(Model(), fuse=True)
    assert reason(model, "bn").startswith("not fused: the attribute chosen holds a method")


SOURCE = """
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.relu = nn.BatchNorm1d(4).double(), nn.ReLU()
    def forward(self, x):
        return self.relu(self.bn(x)) + 1
"""


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (SOURCE, "with ReLU"),
        (SOURCE.replace("+ 1", "+ 20"), "not fused: Model.forward differs from its source"),
        ("def (", "not fused: Model.forward differs from its source"),
        ("", "not fused: Model.forward has no source"),
    ],
    ids=["same", "edited", "broken", "missing"],
)
def test_only_the_source_of_the_running_code_is_used(tmp_path, source, why):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    specification = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    path.write_text(source)
    linecache.checkcache(str(path))
    original = module.Model()
    fused = converted_copy(original, fuse=True)
    assert reason(fused, "bn") == why
    assert_same(fused, original)


def test_a_sequential_may_be_sliced_and_edited():
    original, x = stack(), example()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, x) == ["leaky", "add relu"]
    assert fused_calls(fused[:3], x) == []
    assert_same(fused[:3], original[:3])
    for model in fused, original:
        model.append(nn.SiLU()).insert(3, nn.Tanh())
    assert fused_calls(fused, x) == ["add relu", "silu"]
    assert [name for name, status in statuses(fused).items() if status == "fused"] == ["5.bn", "6"]
    assert_same(fused, original)


def test_copies_and_pickles_stay_fused_and_revert_without_a_trace():
    original, saved = stack(), io.BytesIO()
    torch.save(converted_copy(original, fuse=True), saved)
    saved.seek(0)
    loaded = torch.load(saved, weights_only=False)
    assert isinstance(loaded[4], Block)
    assert fused_calls(loaded, example()) == ["leaky", "add relu"]
    assert_same(loaded, original)
    for ours, theirs in zip(syncnorm.revert(loaded).modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_each_call_of_convert_fuses_what_it_selects():
    model, x = convert_quietly(stack()), example()
    assert fused_calls(convert_quietly(model, fuse=True, kinds="layer"), x) == []
    assert fused_calls(convert_quietly(model, fuse=True, exclude="2"), x) == ["add relu"]
    assert fused_calls(convert_quietly(model, fuse=True, include="2"), x) == ["leaky", "add relu"]
    before = list(map(type, model.modules()))
    convert_quietly(convert_quietly(model, fuse=True))
    assert list(map(type, model.modules())) == before
    assert type(syncnorm.revert(model)[4]) is Block


def test_native_lazy_and_derived_norms():
    class Derived(nn.BatchNorm1d):
        pass

    @syncnorm.register
    class Negated(nn.BatchNorm1d):
        def forward(self, x):
            return -super().forward(x)

    with_silu = syncnorm.SyncBatchNorm(4, activation="silu")
    norms = [syncnorm.SyncBatchNorm(4), nn.LazyBatchNorm1d(), Derived(4), Negated(4), with_silu]
    model = nn.Sequential(*(layer for norm in norms for layer in (norm, nn.ReLU())))
    convert_quietly(model, fuse=True)(torch.randn(6, 4))
    assert fused_calls(model, torch.randn(6, 4)) == ["relu", "relu", "relu", "silu"]
    assert "a forward of its own" in reason(model, "6")


def test_a_class_that_refuses_subclasses_is_not_asked():
    class Final(Block):
        def __init_subclass__(cls):
            raise RuntimeError("final")

    original = Final()
    fused = converted_copy(original, fuse=True)
    assert fused_calls(fused, example()) == ["add relu"]
    assert_same(fused, original)


def test_an_error_leaves_the_model_as_it_was():
    model = stack()
    model[1].forward = torch.tanh
    before = [(type(layer), set(vars(layer))) for layer in model.modules()]
    with pytest.raises(UserWarning, match="its forward has been replaced"):
        convert_quietly(model, fuse=True)
    assert [(type(layer), set(vars(layer))) for layer in model.modules()] == before


def test_fx_traces_the_original_layers():
    original = stack()
    traced = torch.fx.symbolic_trace(converted_copy(original, fuse=True))
    graphs = traced.graph, torch.fx.symbolic_trace(original).graph
    assert len({frozenset(node.name for node in graph.nodes) for graph in graphs}) == 1
    x = example()
    assert_close(traced(x), original(x))


class WithFunctions(Parts):
    forward = sum_then_activation
    tail = functions


def test_it_compiles_as_one_graph_and_stays_fused(device):
    class Model(WithFunctions):
        def forward(self, x):
            return self.tail(super().forward(x))

    original, x = stack().append(Model()).to(device), example(device)
    fused, activations = converted_copy(original, fuse=True), []
    expected = len(fused_calls(fused, x))

    def backend(graph, inputs):
        calls = [node for node in graph.graph.nodes if "sync_batch_norm" in str(node.target)]
        activations.extend(node.kwargs["activation"] for node in calls)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    assert_same_function(
        fused,
        original,
        lambda m: (torch.compile(m, fullgraph=True, backend=backend) if m is fused else m)(x),
    )
    assert sum(map(bool, activations)) == expected == 9


@pytest.mark.parametrize("strict", [False, True])
def test_export_in_eval(strict):
    original, x = stack().eval(), example()
    program = torch.export.export(converted_copy(original, fuse=True), (x,), strict=strict)
    assert_close(program.module()(x), original(x))


def test_in_float32_and_under_autocast(device):
    original = nn.Sequential(nn.Linear(4, 4), Block(), nn.BatchNorm1d(4), nn.SiLU())
    fused = converted_copy(original.to(device, torch.float32), fuse=True)
    x = example(device).float()
    assert_same_function(fused, original, lambda model: model(x), atol=1e-3, rtol=1e-3)
    with torch.autocast(device, torch.bfloat16):
        assert fused_calls(fused.train(), x) == ["add relu", "silu"]
        assert_close(fused(x), original.train()(x), atol=0.05, rtol=0.05)
