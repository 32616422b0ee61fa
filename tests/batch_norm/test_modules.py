"""SyncBatchNorm as a stand-in for torch's layers, and its errors."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F


def test_known_answer(device):
    layer = syncnorm.SyncBatchNorm(1, eps=1e-12, device=device)
    output = layer(torch.tensor([[1.0], [2.0], [3.0]], device=device))
    assert output.flatten().tolist() == pytest.approx([-1.224745, 0, 1.224745], abs=1e-6)
    assert layer.running_mean.item() == pytest.approx(0.2)
    assert layer.running_var.item() == pytest.approx(1.0)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_state_dicts_load_in_both_directions(options):
    ours, theirs = syncnorm.SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options)
    theirs(torch.randn(5, 3))
    ours.load_state_dict(theirs.state_dict())
    ours(torch.randn(5, 3))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(4, 3)
    assert_close(ours.eval()(x), theirs.eval()(x))


def test_without_a_bias():
    layer = syncnorm.SyncBatchNorm(3, bias=False)
    nn.init.zeros_(layer.weight)
    layer.reset_parameters()
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    assert layer.weight.tolist() == [1, 1, 1]
    assert "bias=False" in repr(layer)


def test_pickling_and_copying():
    layer = syncnorm.SyncBatchNorm(3, activation="relu")
    x = torch.randn(4, 3)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in torch.load(file, weights_only=False), copy.deepcopy(layer):
        assert torch.equal(twin(x), layer(x))


def test_a_layer_pickled_with_its_group_as_a_plain_attribute_keeps_it():
    state = vars(syncnorm.SyncBatchNorm(3)).copy()
    del state["_sync_group"]
    layer = object.__new__(syncnorm.SyncBatchNorm)
    layer.__setstate__(state | {"process_group": torch.distributed.GroupMember.NON_GROUP_MEMBER})
    with pytest.raises(ValueError, match="not a member"):
        layer(torch.randn(4, 3))
    layer.process_group = None
    assert syncnorm.revert(layer).process_group is None


def test_tracking_switched_off_later_freezes_the_buffers(device):
    layer = syncnorm.SyncBatchNorm(3, device=device)
    layer.track_running_stats = False
    before = copy.deepcopy(layer.state_dict())
    x = torch.randn(6, 3, device=device) + 4
    assert_close(layer(x), nn.functional.batch_norm(x, None, None, training=True))
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert_close(layer.eval()(x), x / (1 + layer.eps) ** 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("first", [nn.Identity(), nn.Linear(6, 6)], ids=["float input", "cast"])
def test_autocast_gives_the_dtypes_that_torch_gives(device, dtype, first):
    x = torch.randn(32, 6, device=device)
    results = []
    for layer in syncnorm.SyncBatchNorm(6), nn.BatchNorm1d(6):
        with torch.autocast(device, dtype):
            output = nn.Sequential(first, layer).to(device)(x)
        output.backward(x.to(output.dtype))
        results.append([output, layer.weight.grad, layer.running_var])
    assert_close(*results)


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "float16")], ids=str)
def test_a_residual_of_another_dtype_is_promoted(device, dtypes):
    leaves = [torch.randn(8, 3, device=device, dtype=getattr(torch, name)) for name in dtypes]
    x, residual = (leaf.requires_grad_() for leaf in leaves)
    ours = syncnorm.SyncBatchNorm(3, activation="relu", device=device)(x, residual)
    theirs = (nn.BatchNorm1d(3, device=device)(x.float()) + residual).relu()
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(output.sum(), leaves) for output in (ours, theirs)))


def test_an_fx_graph_follows_the_layers_mode():
    traced = torch.fx.symbolic_trace(nn.Sequential(syncnorm.SyncBatchNorm(3)))
    reference = nn.BatchNorm1d(3)
    x = torch.randn(8, 3) + 5
    for training in False, True, False:
        assert_close(traced.train(training)(x), reference.train(training)(x))


@pytest.mark.parametrize("root", ["layer", "function"])
def test_fx_is_refused_where_it_would_freeze_the_group(root):
    def function(x):
        return F.sync_batch_norm(x, None, None, training=True)

    with pytest.raises(torch.fx.proxy.TraceError, match=r"torch\.fx can"):
        torch.fx.symbolic_trace(syncnorm.SyncBatchNorm(3) if root == "layer" else function)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(device, mode):
    ours, theirs = syncnorm.SyncBatchNorm(3, device=device), nn.BatchNorm1d(3, device=device)
    with mode():
        x = torch.randn(6, 3, device=device)
        assert_close(ours(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", ["input", "residual", "weight", "bias"])
@pytest.mark.parametrize("absent", [None, "residual", "weight"])
def test_any_one_gradient_alone(device, training, wanted, absent):
    options = {"device": device, "dtype": torch.float64}
    tensors = {name: torch.randn(4, 3, 2, **options) for name in ("input", "residual")}
    tensors |= {name: torch.randn(3, **options) for name in ("weight", "bias")}
    if absent != wanted:
        tensors.pop(absent, None)
    running = {"running_mean": torch.zeros(3, **options), "running_var": torch.ones(3, **options)}

    def function(value):
        arguments = tensors | copy.deepcopy(running) | {wanted: value}
        return F.sync_batch_norm(**arguments, training=training, activation="silu")

    assert torch.autograd.gradcheck(function, tensors[wanted].requires_grad_())


def test_strided_parameters_and_running_statistics(device):
    x = torch.randn(5, 4, 6, device=device)
    columns = torch.rand(4, 4, device=device) + 0.5
    dense = [column.clone() for column in columns.T]
    expected = nn.functional.batch_norm(x, *dense, training=True)
    assert_close(F.sync_batch_norm(x, *columns.T, training=True), expected)
    assert_close(columns.T, torch.stack(dense))


def test_frozen_backward_uses_the_statistics_of_its_forward(device):
    layer = syncnorm.SyncBatchNorm(2, eps=0.0, device=device).eval()
    x = torch.ones(3, 2, device=device, requires_grad=True)
    output = layer(x)
    layer.running_var.fill_(100)
    output.sum().backward()
    assert_close(x.grad, torch.ones_like(x))


def test_saved_tensors_may_come_back_in_another_layout(device):
    layer = syncnorm.SyncBatchNorm(8, activation="relu", device=device)
    x = torch.randn(2, 8, 6, 6, device=device).to(memory_format=torch.channels_last)
    grad, residual = torch.randn_like(x.requires_grad_()), torch.randn_like(x)
    expected = torch.autograd.grad(layer(x, residual), x, grad)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        output = layer(x, residual)
    assert_close(torch.autograd.grad(output, x, grad), expected)


def test_a_constant_channel_gives_the_bias(device):
    layer = syncnorm.SyncBatchNorm(2, momentum=1.0, device=device)
    output = layer(torch.full((7, 2, 301), 1234.567, device=device))
    assert not output.any()
    assert ((layer.running_var >= 0) & (layer.running_var < 1e-8)).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_its_own_channel_only(device, layout, poison):
    x = torch.randn(4, 5, 7, 7, device=device).contiguous(memory_format=layout)
    x[1, 2, 0, 0] = x[2, 2, 6, 6] = poison
    output = F.sync_batch_norm(x, None, None, training=True, activation="relu")
    assert output[:, 2].isnan().all()
    assert output[:, [0, 1, 3, 4]].isfinite().all()


@pytest.mark.parametrize("training", [True, False])
def test_empty_input(device, training):
    layer = syncnorm.SyncBatchNorm(3, device=device).train(training)
    x = torch.empty(0, 3, 4, 4, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0, 0]
    assert layer.running_var.tolist() == [1, 1, 1]


def test_meta_tensors_give_the_shape():
    output = syncnorm.SyncBatchNorm(3, device="meta")(torch.empty(2, 3, 4, device="meta"))
    assert output.is_meta
    assert output.shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([torch.ones(3)], ValueError, "at least 2D input"),
        ([torch.ones(1, 3, 1)], ValueError, "more than 1 value per channel"),
        ([torch.ones(2, 0)], ValueError, "no channels"),
        ([torch.ones(2, 4)], RuntimeError, r"weight has shape \[3\].* has 4 channels"),
        ([torch.ones(2, 3).long()], RuntimeError, "input has dtype Long"),
        ([torch.ones(2, 3).double()], RuntimeError, "weight has dtype Float.*Double"),
        ([torch.ones(2, 3), torch.ones(1, 3)], RuntimeError, "residual has shape"),
        ([torch.ones(2, 3), torch.ones(2, 3).long()], RuntimeError, "residual has dtype Long"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, arguments, error, message):
    layer = syncnorm.SyncBatchNorm(3, device=device)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer(*(tensor.to(device) for tensor in arguments))
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_layer_on_another_device_is_named():
    with pytest.raises(RuntimeError, match="weight is on cpu, but the input is on cuda"):
        syncnorm.SyncBatchNorm(3)(torch.ones(2, 3, device="cuda"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"running_var": None}, ValueError, "both be None"),
        (
            {"running_mean": None, "running_var": None, "training": False},
            RuntimeError,
            "evaluation",
        ),
        ({"running_var": torch.ones(3, requires_grad=True)}, RuntimeError, "not differentiable"),
        ({"momentum": None}, ValueError, "needs num_batches_tracked"),
        ({"num_batches_tracked": torch.zeros(2).long()}, RuntimeError, "one number"),
        ({"num_batches_tracked": torch.tensor(False)}, RuntimeError, "one number"),
        ({"eps": 0.0}, ValueError, "eps must be positive"),
        ({"exchange": "collective"}, RuntimeError, "init_process_group"),
        ({"process_group": [0, 1]}, TypeError, "must be a ProcessGroup"),
    ],
)
def test_bad_function_arguments(changes, error, message):
    arguments = {"running_mean": torch.zeros(3), "running_var": torch.ones(3), "training": True}
    with pytest.raises(error, match=message):
        F.sync_batch_norm(torch.randn(4, 3), **arguments | changes)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "mish"}, ValueError, "activation must be"),
        ({"activation": "gelu_tanh"}, ValueError, "activation must be"),
        ({"activation": nn.Hardtanh()}, ValueError, "activation must be"),
        ({"activation": nn.GELU("sigmoid")}, ValueError, "activation must be.*'sigmoid'"),
        ({"exchange": "ring"}, ValueError, "exchange must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        syncnorm.SyncBatchNorm(3, **options)
    with pytest.raises(error, match=message):
        F.sync_batch_norm(torch.randn(4, 3), None, None, training=True, **options)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "silu", "relu6", "hardswish", "gelu"])
def test_activations_by_name(device, name):
    x = torch.randn(8, 3, device=device)
    plain = nn.functional.batch_norm(x, None, None, training=True)
    layer = syncnorm.SyncBatchNorm(3, activation=name, device=device)
    nn.init.constant_(layer.weight, 8)
    assert_close(layer(x), getattr(nn.functional, name)(8 * plain))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_second_derivatives(device, training, activation):
    options = {"device": device, "dtype": torch.float64}
    leaves = [torch.randn(shape, **options) for shape in ((3, 2, 2), (3, 2, 2), (2,), (2,))]

    def function(x, residual, weight, bias):
        running = torch.zeros(2, **options), torch.ones(2, **options)
        return F.sync_batch_norm(
            x, *running, weight, bias, training, residual=residual, activation=activation
        )

    assert torch.autograd.gradgradcheck(function, [leaf.requires_grad_() for leaf in leaves])


def test_a_weight_that_is_a_property_is_used(device):
    layer, x = syncnorm.SyncBatchNorm(3, device=device), torch.randn(8, 3, device=device)
    expected = 2 * layer(x)
    doubled = property(lambda self: 2 * self._parameters["weight"])
    layer.__class__ = type("Doubled", (syncnorm.SyncBatchNorm,), {"weight": doubled})
    assert_close(layer(x), expected)


def cast_whole(dtype):
    return lambda layer: layer.type(dtype)


def load_average(layer):
    """Of two checkpoints, so that the count is 3.5."""
    state = layer.state_dict()
    average = {name: (value + (value + 7)) / 2 for name, value in state.items()}
    layer.load_state_dict(average, assign=True)


def count_in_int32(layer):
    layer.num_batches_tracked = layer.num_batches_tracked.int()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "change", [cast_whole(torch.float32), cast_whole(torch.float64), load_average, count_in_int32]
)
def test_a_counter_of_any_dtype_counts_as_torchs_does(device, change, momentum, compiled):
    ours = syncnorm.SyncBatchNorm(3, momentum=momentum, device=device)
    twin = nn.BatchNorm1d(3, momentum=momentum, device=device)
    change(ours)
    change(twin)
    torch.compiler.reset()
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    for _ in range(3):
        x = torch.randn(8, 3, device=device, dtype=twin.weight.dtype, requires_grad=True)
        results = [
            (y := each(x), *torch.autograd.grad(y.sin().sum(), x)) for each in (forward, twin)
        ]
        assert_close(*results)
        forward(torch.full_like(x, torch.nan, requires_grad=True))  # which leaves no trace
    assert_close(ours.state_dict(), twin.state_dict())
