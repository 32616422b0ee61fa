import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    perturb_vectors,
    scripted,
    statuses,
)
from training.model import residual_cnn


def test_a_converted_model_computes_the_same(device):
    original = residual_cnn(8, 10).to(device, torch.float64)
    converted = syncnorm.convert(copy.deepcopy(original))
    assert sum(isinstance(each, syncnorm.SyncBatchNorm) for each in converted.modules()) == 6
    x = torch.randn(4, 1, 8, 8, device=device, dtype=torch.float64)
    for training in True, False:
        results = []
        for model in converted, original:
            output = model.train(training)(x)
            results.append([output, torch.autograd.grad(output.square().sum(), model.parameters())])
        assert_close(*results)
    assert_close(converted.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_a_lone_layer_keeps_its_settings(kind):
    layer = syncnorm.convert(kind(3, 1e-3, None, False, False), exchange="collective")
    assert isinstance(layer, syncnorm.SyncBatchNorm)
    assert (layer.eps, layer.momentum, layer.exchange) == (1e-3, None, "collective")
    assert layer.state_dict() == {}


def test_parameters_hooks_modes_and_sharing_survive():
    shared = nn.BatchNorm1d(3).eval()
    shared.bias.requires_grad_(False)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append("hook"))
    model = nn.Sequential(shared, shared)
    weight = shared.weight

    assert syncnorm.convert(syncnorm.convert(model)) is model
    model(torch.randn(2, 3))
    assert isinstance(model[0], syncnorm.SyncBatchNorm)
    assert model[0] is model[1]
    assert model[0].weight is weight
    assert not model[0].training
    assert not model[0].bias.requires_grad
    assert calls == ["hook", "hook"]


def test_layers_that_may_compute_something_else_are_named_and_left():
    class NormThenTanh(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    patched = nn.BatchNorm1d(3)
    patched.forward = torch.tanh
    model = nn.Sequential(NormThenTanh(3), patched, nn.BatchNorm1d(3))
    with pytest.warns(UserWarning, match=r"0 \(NormThenTanh\), 1 \(BatchNorm1d\)"):
        syncnorm.convert(model)
    assert list(map(type, model[:2])) == [NormThenTanh, nn.BatchNorm1d]
    assert isinstance(model[2], syncnorm.SyncBatchNorm)


def test_a_warning_names_a_few_layers_and_counts_the_rest():
    model = nn.Sequential(*(nn.LayerNorm(3) for _ in range(300)))
    for layer in model:
        layer.forward = torch.tanh
    with pytest.warns(UserWarning, match=r": 0 \(.*, 4 \(LayerNorm\) and 295 more\. Why: [^;]*$"):
        syncnorm.convert(model)


def groups_after_conversion(rank):
    own, given = rank.group([0, 1]), rank.group([0, 1, 2])
    kept = syncnorm.convert(nn.SyncBatchNorm(3, process_group=own))
    replaced = syncnorm.convert(nn.SyncBatchNorm(3, process_group=own), given)
    return kept.process_group is own and replaced.process_group is given


def test_a_sync_layer_keeps_its_group_unless_given_another(ranks):
    assert all(ranks.run(groups_after_conversion))


def one_of_each():
    head = nn.Sequential(nn.RMSNorm(4), nn.LayerNorm(4, bias=False))
    return perturb_vectors(nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4, 1e-3), head))


def test_torchs_row_norms(device):
    original = one_of_each().to(device)
    converted = converted_copy(original)
    assert list(map(type, converted[2])) == [syncnorm.RMSNorm, syncnorm.LayerNorm]
    x = torch.randn(6, 4, device=device)
    assert_same_function(converted, original, lambda model: model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_converted_rms_norm_takes_the_weights_that_torchs_does(device, dtype):
    original = perturb_vectors(nn.RMSNorm(8, 1e-6, device=device, dtype=dtype))
    x = torch.randn(3, 8, device=device)
    assert_close(converted_copy(original)(x), original(x))


def test_an_earlier_optimiser_and_extra_attributes_survive():
    model = one_of_each()
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    model[0].activation, model[1].note = "mine", "kept"
    before = model[1].weight.clone()
    convert_quietly(model)(torch.randn(6, 4)).square().sum().backward()
    optimiser.step()
    assert not torch.equal(model[1].weight, before)
    assert (model[0].activation, model[1].note) == ("mine", "kept")
    assert isinstance(model[0], syncnorm.SyncBatchNorm)
    assert model[0](torch.randn(6, 4)).min() < 0


def test_an_attribute_that_an_option_would_take_is_named():
    layer = nn.LayerNorm(4)
    layer.out_dtype = torch.float16
    with pytest.warns(UserWarning, match="the model .*an attribute 'out_dtype'"):
        assert type(syncnorm.convert(layer)) is nn.LayerNorm


def test_converting_twice_changes_nothing():
    model = convert_quietly(one_of_each())
    before = [(type(layer), dict(vars(layer))) for layer in model.modules()]
    convert_quietly(model)
    with pytest.warns(UserWarning, match=r": 0 \(BatchNorm1d\), .* keeps its memory_efficient"):
        syncnorm.convert(model, exchange="collective", memory_efficient=True)
    assert [(type(layer), vars(layer)) for layer in model.modules()] == before


def test_converting_again_switches_the_exchange():
    class Subclass(nn.BatchNorm1d):
        pass

    layers = [nn.BatchNorm1d(4), Subclass(4), syncnorm.SyncBatchNorm(4), nn.BatchNorm1d(4)]
    model = convert_quietly(nn.Sequential(*layers, nn.LayerNorm(4)))
    convert_quietly(model, exchange="peer", kinds="layer")
    convert_quietly(model, exchange="collective", exclude="3")
    convert_quietly(model)
    assert [layer.exchange for layer in layers] == [*["collective"] * 3, "auto"]
    assert not hasattr(model[4], "exchange")
    for layer in layers[:3]:
        with pytest.raises(RuntimeError, match="'collective' needs a process group"):
            layer(torch.randn(6, 4))


def test_a_local_layer_synchronises_again_only_if_asked():
    model = syncnorm.convert(nn.Sequential(nn.BatchNorm1d(3)), exchange="local")
    assert convert_quietly(model)[0].exchange == "local"
    assert convert_quietly(model, exchange="auto")[0].exchange == "auto"


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"kinds": "batch"}, {"0"}),
        ({"kinds": ["layer", "rms"]}, {"1", "2.0", "2.1"}),
        ({"include": "2"}, {"2.0", "2.1"}),
        ({"include": ["*1", "0"], "exclude": "2"}, {"0", "1"}),
        ({"kinds": "layer", "exclude": ["1"]}, {"2.1"}),
    ],
)
def test_limits_by_kind_and_name(limits, expected):
    model = convert_quietly(one_of_each(), **limits)
    assert {name for name, status in statuses(model).items() if status == "converted"} == expected


def test_a_shared_layer_is_excluded_by_any_of_its_names():
    shared = nn.LayerNorm(4)
    assert type(convert_quietly(nn.Sequential(shared, shared), exclude="1")[0]) is nn.LayerNorm


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kinds": "local"}, ValueError, "but got 'local'"),
        ({"exclude": "haed"}, ValueError, "exclude='haed' matches no name"),
        ({"include": [nn.ReLU()]}, TypeError, "takes layers' names"),
        ({"process_group": "node"}, TypeError, "process_group must be"),
        ({"exchange": "pear"}, ValueError, "'pear'"),
    ],
)
def test_a_bad_argument_converts_nothing(options, error, message):
    model = one_of_each()
    with pytest.raises(error, match=message):
        syncnorm.convert(model, **options)
    assert set(statuses(model).values()) == {"skipped"}


def test_memory_efficient_reaches_the_row_norms_and_names_a_zero_weight():
    model = one_of_each()
    nn.init.zeros_(model[2][0].weight)
    with pytest.warns(UserWarning, match=r"2\.0, a RMSNorm.*4 of 4 weights are zero"):
        syncnorm.convert(model, kinds=["layer", "rms"], memory_efficient=True)
    assert model[1].memory_efficient


def test_a_model_on_the_meta_device(device):
    original = one_of_each().to(device)
    with torch.device("meta"):
        model = convert_quietly(one_of_each())
    assert model(torch.empty(6, 4, device="meta")).shape == (6, 4)
    model.to_empty(device=device).load_state_dict(original.state_dict())
    x = torch.randn(6, 4, device=device)
    assert_close(model(x), original(x))


def first_step_of_a_lazy_layer(rank):
    layer = syncnorm.convert(nn.LazyBatchNorm1d(device=rank.device, momentum=1.0))
    layer(torch.full((2, 3), float(rank.index), device=rank.device))
    return (
        isinstance(layer, syncnorm.SyncBatchNorm),
        layer.running_mean.cpu(),
        type(syncnorm.revert(layer)),
    )


def test_a_lazy_layer_synchronises_from_its_first_step(ranks):
    for is_ours, mean, reverted in ranks.run(first_step_of_a_lazy_layer):
        assert (is_ours, reverted) == (True, nn.BatchNorm1d)
        assert_close(mean, torch.full((3,), 1.5))


def convert_with_another_group(rank):
    group = rank.group([0, 1, 2])
    layer = syncnorm.convert(nn.BatchNorm1d(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        syncnorm.convert(layer, group)
    return layer.process_group, str(caught[0].message)


def test_a_second_group_is_not_dropped_in_silence(ranks):
    for group, warning in ranks.run(convert_with_another_group):
        assert group is None
        assert "converted already, and keeps its process_group" in warning


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [(nn.utils.parametrizations.weight_norm, "it is parametrized"), (scripted, "by TorchScript")],
)
def test_a_layer_whose_class_is_not_ours_to_change_is_named(wrap, reason):
    model = nn.Sequential(wrap(nn.BatchNorm1d(4)))
    with pytest.warns(UserWarning, match=reason):
        syncnorm.convert(model)
    assert statuses(model) == {"0": "skipped"}


def test_the_report():
    patched = nn.LayerNorm(4)
    patched.forward = torch.tanh
    layers = [nn.BatchNorm1d(4), syncnorm.SyncBatchNorm(4, activation="relu"), patched]
    model = nn.Sequential(*layers, nn.Linear(4, 4), nn.RMSNorm(4), syncnorm.LayerNorm(4))
    assert syncnorm.report(convert_quietly(model, kinds="batch")).splitlines() == [
        "layer  class          status     why",
        "0      BatchNorm1d    converted  torch's own",
        "1      SyncBatchNorm  fused      with relu",
        "2      LayerNorm      skipped    its forward has been replaced",
        "4      RMSNorm        skipped    convertible, but no call of convert selected it",
        "5      LayerNorm      native     made as a syncnorm layer",
        "1 converted, 1 fused, 2 skipped, 1 native",
    ]
    assert "has no batch norm" in syncnorm.report(nn.ReLU())


def test_reverting_leaves_no_trace_even_after_pickling():
    original, model = (
        nn.Sequential(one_of_each(), nn.SyncBatchNorm(4), nn.LazyBatchNorm1d()) for _ in range(2)
    )
    saved = io.BytesIO()
    torch.save(convert_quietly(model), saved)
    saved.seek(0)
    reverted = syncnorm.revert(torch.load(saved, weights_only=False))
    for ours, theirs in zip(reverted.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_reverting_layers_that_were_made_as_ours():
    fused = syncnorm.SyncBatchNorm(4, activation="relu")
    beyond_torch = [fused, syncnorm.RMSNorm(4, zero_centered_weight=True), syncnorm.AddRMSNorm(4)]
    model = nn.Sequential(syncnorm.SyncBatchNorm(4), syncnorm.LayerNorm(4), *beyond_torch)
    x = torch.randn(6, 4)
    expected = model.eval()[:4](x)
    with pytest.warns(UserWarning, match=r"2 \(Sync.*3 \(RMS.*4 \(Add.*has no activation"):
        syncnorm.revert(model)
    assert list(map(type, model[:3])) == [nn.SyncBatchNorm, nn.LayerNorm, syncnorm.SyncBatchNorm]
    assert_close(model[:4](x), expected)


@pytest.mark.parametrize("cls", [syncnorm.SyncBatchNorm, syncnorm.LayerNorm, syncnorm.RMSNorm])
def test_a_layer_that_was_made_as_ours_converts_after_revert(cls):
    layer = syncnorm.revert(cls(4, memory_efficient=True))
    assert vars(layer).keys() == vars(type(layer)(4)).keys()
    assert isinstance(convert_quietly(layer), cls)
    assert not layer.memory_efficient


def test_a_layer_whose_class_changed_after_conversion_is_not_reverted():
    layer = nn.utils.parametrizations.weight_norm(convert_quietly(nn.LayerNorm(4)))
    with pytest.warns(UserWarning, match="its class has changed since"):
        assert isinstance(syncnorm.revert(layer), syncnorm.LayerNorm)


@pytest.mark.parametrize("strict", [False, True])
def test_export_in_eval_with_any_batch(device, strict):
    model = nn.Sequential(one_of_each(), syncnorm.SyncBatchNorm(4, activation="silu")).to(device)
    convert_quietly(model)(torch.randn(9, 4, device=device))
    batch = [{0: torch.export.Dim("batch")}]
    example, x = torch.randn(6, 4, device=device), torch.randn(11, 4, device=device)
    program = torch.export.export(model.eval(), (example,), dynamic_shapes=batch, strict=strict)
    assert_close(program.module()(x), model(x))


def test_eval_compiles_as_one_graph(device):
    layer = perturb_vectors(syncnorm.SyncBatchNorm(4, activation="leaky_relu", device=device))
    x, residual = torch.randn(2, 6, 4, device=device)
    layer(x)
    compiled = torch.compile(layer.eval(), fullgraph=True, backend="aot_eager")
    for dtype in torch.float32, torch.bfloat16:
        layer.to(dtype)
        assert_close(compiled(x.bfloat16(), residual), layer(x.bfloat16(), residual))


def test_fx_sees_the_same_nodes_and_runs_hooks_once():
    original, x = one_of_each().append(syncnorm.SyncBatchNorm(4)), torch.randn(6, 4)
    for layer in original[0], original[1], original[3]:
        layer.register_forward_hook(lambda layer, inputs, output: output.tanh())
    traced = torch.fx.symbolic_trace(converted_copy(original))
    assert_close(traced(x), original(x))
    assert traced.code == torch.fx.symbolic_trace(original).code
    assert [node.op for node in traced.graph.nodes].count("call_module") == 5


def test_a_tracer_that_enters_a_hooked_batch_norm_is_stopped():
    class EntersAll(torch.fx.Tracer):
        def is_leaf_module(self, *_):
            return False

    model = nn.Sequential(syncnorm.SyncBatchNorm(4))
    assert [node.op for node in EntersAll().trace(model).nodes].count("call_module") == 1
    model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(torch.fx.proxy.TraceError, match="0 has hooks"):
        EntersAll().trace(model)
