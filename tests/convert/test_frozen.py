"""With fuse=True, a frozen batch norm is one call of the operator, and nothing else changes."""

import copy
import functools
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import syncnorm
from syncnorm._convert.recognise import frozen as reader
from tests.convert.fusing import reason, recorded_calls
from tests.support.twins import (
    assert_same_function,
    convert_quietly,
    converted_copy,
    output_and_gradients,
    scripted,
    statuses,
)

BUFFERS = ("weight", "bias", "running_mean", "running_var")
SHAPE = (2, 4, 3, 5)
LAYOUTS = (torch.contiguous_format, torch.channels_last)


class FrozenBatchNorm(nn.Module):
    def __init__(self, width=4, eps=0.01):
        super().__init__()
        self.eps = eps
        for name in BUFFERS:
            self.register_buffer(name, torch.rand(width) + 0.5)

    def factors(self, eps):
        scale = self.weight / torch.sqrt(self.running_var + eps)
        return scale[:, None, None], (self.bias - self.running_mean * scale).view(1, -1, 1, 1)

    def forward(self, x):
        scale, shift = self.factors(self.eps)
        return scale * x + shift


class LiteralFrozenBatchNorm(FrozenBatchNorm):
    def forward(self, x):
        scale, shift = self.factors(0.03)
        return torch.addcmul(shift, x, scale)


class BranchingFrozenBatchNorm(FrozenBatchNorm):
    """Keeps its input's dtype, as detectron2's does."""

    def forward(self, x):
        if not x.requires_grad:
            state = self.running_mean, self.running_var, self.weight, self.bias
            return F.batch_norm(x, *state, training=False, eps=self.eps)
        scale, shift = self.factors(self.eps)
        return x * scale.to(x.dtype) + shift.to(x.dtype)


class UnevenFrozenBatchNorm(BranchingFrozenBatchNorm):
    """Its output's dtype depends on the branch."""

    def forward(self, x):
        return FrozenBatchNorm.forward(self, x) if x.requires_grad else super().forward(x)


def torchvisions(width=4):
    from torchvision.ops import FrozenBatchNorm2d

    return with_statistics(FrozenBatchNorm2d(width))


def timms(**options):
    from timm.layers import FrozenBatchNormAct2d

    return with_statistics(FrozenBatchNormAct2d(4, **options))


def with_statistics(model):
    for name, buffer in model.named_buffers():
        if name.endswith(BUFFERS):
            buffer.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    return model


class Residual(nn.Module):
    def __init__(self, activation=None, norm=FrozenBatchNorm):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 1), norm()
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 1), norm()
        self.act = activation or nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.act(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x
        return self.act(out)


def pair(original):
    return converted_copy(original, fuse=True), original


@functools.cache
def kept_pair(make):
    return pair(make())


def fresh_pair(make, *to):
    """Copies, since they are much quicker to make than a conversion."""
    copies = copy.deepcopy(kept_pair(make))
    return [each.to(*to) for each in copies] if to else copies


def branching_block():
    return Residual(norm=BranchingFrozenBatchNorm)


def blocks_with(activation, *to):
    """Converted afresh, around norms that have been read already."""
    blocks = Residual(activation), Residual(activation)
    for block, parts in zip(blocks, fresh_pair(Residual, *to), strict=True):
        block.conv1, block.bn1, block.conv2, block.bn2, _ = parts.children()
    return convert_quietly(blocks[0], fuse=True), blocks[1]


def calls_in(model, *arguments):
    with recorded_calls() as calls:
        model(*arguments)
    return calls


def assert_agree(converted, original, x=None):
    x = torch.randn(SHAPE) if x is None else x
    assert_close(converted(x), original(x), check_stride=True)


def output_and_input_gradient(layer, x):
    output = layer(x)
    if not x.requires_grad:
        return (output,)
    direction = torch.linspace(-1, 1, x.numel(), device=x.device).view(x.shape).to(torch.bfloat16)
    return output, *torch.autograd.grad(output, x, direction.to(output.dtype))


def assert_as_accurate(found, eager, exact):
    """The project's rule: at most twice eager torch's error, and a few roundings."""
    errors = [(each.double() - exact).abs().max() for each in (found, eager)]
    assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(found.dtype).eps * exact.abs().max()


MAKERS = [
    torchvisions,
    timms,
    LiteralFrozenBatchNorm,
    BranchingFrozenBatchNorm,
    UnevenFrozenBatchNorm,
]
DTYPES = [(dtype, dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16)]
DTYPES += [(torch.bfloat16, torch.float32), (torch.float16, torch.float32)]


@pytest.mark.parametrize("make", MAKERS)
def test_values_dtypes_and_layouts(make, device):
    layers = fresh_pair(make, device)
    for (dtype, buffer_dtype), layout in ((each, layout) for each in DTYPES for layout in LAYOUTS):
        converted, original = (copy.deepcopy(each).to(buffer_dtype) for each in layers)
        for requires_grad in False, True:
            x = torch.randn(SHAPE, device=device).to(dtype, memory_format=layout)
            x.requires_grad_(requires_grad)
            with recorded_calls() as calls:
                found = output_and_input_gradient(converted, x)
            assert calls == ["relu" if make is timms else ""]
            eager = output_and_input_gradient(original, x)
            exact = output_and_input_gradient(copy.deepcopy(original).double(), x.double())
            assert (found[0].dtype, found[0].stride()) == (eager[0].dtype, eager[0].stride())
            for results in zip(found, eager, exact, strict=True):
                assert_as_accurate(*results)


def resnet():
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.resnet import BasicBlock, ResNet
    from torchvision.ops import FrozenBatchNorm2d

    body = ResNet(BasicBlock, [2, 1, 1, 1], norm_layer=FrozenBatchNorm2d)
    body.conv1.requires_grad_(False)
    model = BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 8)
    return model, lambda model, x: model(x)["0"]


def detr_encoder():
    from transformers import DetrConfig, TimmBackboneConfig
    from transformers.models.detr.modeling_detr import DetrConvEncoder

    backbone = TimmBackboneConfig(backbone="resnet10t", out_indices=[2])
    model = DetrConvEncoder(DetrConfig(backbone_config=backbone))
    return model, lambda model, x: model(x, torch.ones_like(x[:, 0]))[-1][0]


def frozen_by_timm(name):
    import timm
    from timm.layers import freeze_batch_norm_2d

    model = freeze_batch_norm_2d(timm.create_model(name))
    return model, lambda model, x: model.forward_features(x)


BACKBONES = {
    "torchvision": (resnet, {"relu": 3, "add relu": 3}),
    "DETR": (detr_encoder, {"relu": 4, "add relu": 2}),
    "timm's ResNet": (functools.partial(frozen_by_timm, "test_resnet"), {"relu": 1, "add relu": 4}),
    "timm's EfficientNet": (functools.partial(frozen_by_timm, "test_efficientnet"), {"silu": 1}),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_real_backbones(name, device):
    make, least = BACKBONES[name]
    model, run = make()
    converted, original = pair(with_statistics(model).to(device, torch.float64))
    x = torch.randn(2, 3, 64, 64, device=device, dtype=torch.float64)
    frozen = [each for each in converted.modules() if "Frozen" in type(each).__name__]
    with torch.no_grad(), recorded_calls() as calls:
        run(converted, x)
    assert len(calls) == len(frozen)
    assert all(calls.count(fused) >= count for fused, count in least.items())
    assert_same_function(converted, original, lambda model: run(model, x))

    def with_autocast(model):
        with torch.autocast(device, torch.bfloat16):
            return run(model, x.float().contiguous(memory_format=torch.channels_last))

    exact = output_and_gradients(original, lambda model: run(model, x))
    with recorded_calls() as calls:
        found = output_and_gradients(converted.float(), with_autocast)
    eager = output_and_gradients(original.float(), with_autocast)
    assert len(calls) == len(frozen)
    assert found["output"].dtype == eager["output"].dtype
    assert found["output"].stride() == eager["output"].stride()
    assert_as_accurate(found["output"], eager["output"], exact["output"])
    names = [name for name in exact if name != "output" and exact[name] is not None]
    joined = (torch.cat([each[name].flatten() for name in names]) for each in (found, eager, exact))
    assert_as_accurate(*joined)


def test_a_float32_residual_is_fused_under_autocast(device):
    converted, original = fresh_pair(Residual, device)
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert converted(x).dtype == original(x).dtype == torch.float32
        assert calls_in(converted, x) == ["relu", "add relu"]


def test_half_precision_buffers_under_autocast_run_its_own_forward(device):
    converted, original = fresh_pair(FrozenBatchNorm, device, torch.bfloat16)
    x = torch.randn(SHAPE, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert calls_in(converted, x) == []
        assert_agree(converted, original, x)


class NarrowingFrozenBatchNorm(FrozenBatchNorm):
    def forward(self, x):
        state = self.weight, self.bias, self.running_mean, self.running_var
        weight, bias, mean, variance = (each.to(x.dtype).view(-1, 1, 1) for each in state)
        return (x - mean) * (variance + self.eps).rsqrt() * weight + bias


def test_a_root_that_cudas_autocast_would_widen_runs_its_own_forward(device):
    converted, original = fresh_pair(NarrowingFrozenBatchNorm, device)
    x = torch.randn(SHAPE, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert (calls_in(converted, x), calls_in(converted, x.bfloat16())) == ([""], [])
        assert_agree(converted, original, x.bfloat16())


@pytest.mark.parametrize(
    "options", [{}, {"fuse": True, "kinds": "layer"}, {"fuse": True, "exclude": "bn*"}]
)
def test_it_is_left_unless_fuse_selects_it(options):
    model = converted_copy(Residual(), **options)
    assert (type(model), type(model.bn1)) == (Residual, FrozenBatchNorm)
    assert "it is frozen, and no call of convert with fuse=True" in reason(model, "bn1")


def test_it_stays_frozen_and_needs_no_group():
    original = Residual()
    model = converted_copy(original, fuse=True, exchange="collective", memory_efficient=True)
    assert statuses(model) == {"bn1": "fused", "bn2": "fused"}
    assert reason(model, "bn2") == "with the add and ReLU"
    versions = [each._version for each in model.buffers()]
    assert_same_function(model, original, lambda model: model(torch.randn(SHAPE)))
    assert [each._version for each in model.buffers()] == versions
    assert isinstance(model.bn1, FrozenBatchNorm)
    assert not isinstance(model.bn1, nn.modules.batchnorm._BatchNorm | syncnorm.SyncBatchNorm)
    layer = model.bn1
    assert nn.SyncBatchNorm.convert_sync_batchnorm(model).bn1 is layer
    assert convert_quietly(model, fuse=True, exchange="peer").bn1 is layer
    assert calls_in(model, torch.randn(SHAPE)) == ["relu", "add relu"]
    with pytest.warns(UserWarning, match="would ignore activation"):
        layer.activation = "relu"


EDITS = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.running_var.data.add_(1),
    "new data": lambda layer: setattr(layer.bias, "data", torch.arange(4.0)),
    "a new, strided tensor": lambda layer: setattr(layer, "running_mean", torch.arange(8.0)[::2]),
    "eps": lambda layer: setattr(layer, "eps", 2),
    "a batch norm's state": lambda layer: layer.load_state_dict(nn.BatchNorm2d(4).state_dict()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_later_edits_are_used(edit, device):
    layers = fresh_pair(torchvisions)
    assert_agree(*layers)
    for layer in layers:
        edit(layer)
        layer.to(device)
    x = torch.randn(SHAPE, device=device)
    assert_agree(*layers, x)
    assert calls_in(layers[0], x) == [""]


def test_backward_uses_the_buffers_of_its_forward(device):
    def run(model):
        output = model(torch.randn(SHAPE, device=device, dtype=torch.float64))
        for buffer in model.buffers():
            buffer.neg_()
        return output

    models = fresh_pair(Residual, device, torch.float64)
    assert_close(*(output_and_gradients(model, run) for model in models))


def test_two_forwards_then_one_backward_under_ddp(alone):
    models, x = fresh_pair(Residual), torch.randn(SHAPE)
    for model in map(DistributedDataParallel, models):
        (model(x) + model(2 * x)).sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in models))


class Subclass(torch.Tensor):
    pass


UNUSUAL_INPUTS = {
    "no batch": lambda: torch.randn(4, 4, 5),
    "five dimensions": lambda: torch.randn(2, 4, 4, 3, 5),
    "two dimensions": lambda: torch.randn(4, 4),
    "one channel": lambda: torch.randn(2, 1, 3, 5),
    "one pixel": lambda: torch.randn(2, 1, 1, 4).permute(0, 3, 1, 2),
    "transposed": lambda: torch.randn(SHAPE).transpose(2, 3),
    "sliced": lambda: torch.randn(SHAPE)[..., ::2],
    "float64": lambda: torch.randn(SHAPE, dtype=torch.float64),
    "integers": lambda: torch.randint(9, SHAPE),
    "a subclass": lambda: torch.randn(SHAPE).as_subclass(Subclass),
}
UNUSUAL_STATES = {
    "a buffer that learns": lambda layer: layer.running_mean.requires_grad_(),
    "a parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight)),
    "mixed dtypes": lambda layer: setattr(layer, "bias", layer.bias.double()),
    "narrow buffers": lambda layer: layer.bfloat16(),
    "one value for all": lambda layer: setattr(layer, "bias", torch.ones(1)),
    "a subclass": lambda layer: setattr(layer, "bias", layer.bias.as_subclass(Subclass)),
    "a negative eps": lambda layer: setattr(layer, "eps", -0.1),
    "a tensor for eps": lambda layer: setattr(layer, "eps", torch.ones(4)),
}


@pytest.fixture(scope="module")
def models():
    """A layer alone, one that holds its activation, and one in a fused call."""
    fused = nn.Sequential(FrozenBatchNorm(), nn.LeakyReLU(0.2, inplace=True))
    return pair(nn.ModuleList([FrozenBatchNorm(), timms(), fused]))


@pytest.mark.parametrize("make", UNUSUAL_INPUTS.values(), ids=UNUSUAL_INPUTS)
def test_unusual_inputs_run_its_own_forward(models, make):
    for converted, original in zip(*models, strict=True):
        assert_agree(converted, original, make())
        assert calls_in(converted, make()) == []


@pytest.mark.parametrize("edit", UNUSUAL_STATES.values(), ids=UNUSUAL_STATES)
def test_unusual_states_run_its_own_forward(edit):
    converted, original = fresh_pair(Residual)
    for model in converted, original:
        edit(model.bn2)
    assert_agree(converted, original)
    assert calls_in(converted, torch.randn(SHAPE)) == ["relu"]


def test_an_empty_batch_and_a_keyword(models, device):
    converted, original = (copy.deepcopy(each[0]).to(device) for each in models)
    x = torch.randn(0, 4, 7, 7, device=device, requires_grad=True)
    assert_close(*(output_and_input_gradient(each, x) for each in (converted, original)))
    x = torch.randn(SHAPE, device=device)
    assert_close(converted(x=x), original(x))


def saved_activations(model, x):
    saved = set()

    def pack(tensor):
        if tensor.shape == x.shape:
            saved.add(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return len({each.data_ptr() for each in saved})


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(0.2, True)])
def test_other_activations_fuse_only_where_there_is_no_backward(activation, device):
    converted, original = blocks_with(activation, device, torch.float64)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    assert_same_function(converted, original, lambda model: model(x))
    assert calls_in(converted, x) == ["", "add"]
    with torch.no_grad():
        assert calls_in(converted, x)[0] in ("silu", "leaky")
        assert_agree(converted, original, x)


@pytest.mark.parametrize("activation", [nn.ReLU(True), nn.SiLU(), nn.LeakyReLU(0.2, True)])
def test_backward_keeps_no_more_than_it_did(activation):
    x = torch.randn(SHAPE, requires_grad=True)
    converted, original = blocks_with(activation)
    assert saved_activations(converted, x) <= saved_activations(original, x)


def test_second_derivatives_and_torch_func():
    converted, original = fresh_pair(Residual, torch.float64)
    x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)

    def results(model):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        stacked = {name: torch.stack([each, 2 * each]) for name, each in model.named_buffers()}
        ensemble = torch.vmap(lambda buffers: torch.func.functional_call(model, buffers, x))
        return torch.autograd.grad(grad.square().sum(), [*model.parameters()]), ensemble(stacked)

    assert_close(results(converted), results(original))


def test_compilers_and_tracers_see_the_original_operators():
    models = pair(nn.Sequential(Residual(), timms(), BranchingFrozenBatchNorm(), nn.ReLU()))
    x = torch.randn(SHAPE)

    def compiled(model):
        graphs = []
        torch.compiler.reset()
        torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(x)
        return graphs[0].graph

    def exported(model):
        return torch.export.export(model, (x,)).graph

    def traced(model):
        return torch.fx.symbolic_trace(model[:2]).graph

    for graph_of in compiled, exported, traced:
        graphs = map(graph_of, models)
        ours, theirs = (sorted(str(n.target) for n in g.nodes if "call" in n.op) for g in graphs)
        assert ours == theirs


@pytest.mark.parametrize(
    ("owner", "name"), [(BranchingFrozenBatchNorm, "forward"), (FrozenBatchNorm, "factors")]
)
def test_later_patches_are_followed(monkeypatch, owner, name):
    converted, original = fresh_pair(branching_block)
    old = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, x: old(self, 2 * x))
    for model in converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_agree(model, original)
    assert statuses(converted) == {"bn1": "replaced", "bn2": "replaced"}
    monkeypatch.undo()
    assert calls_in(converted, torch.randn(SHAPE)) == ["relu", "add relu"]


def test_a_patch_of_torchs_function_is_followed(monkeypatch):
    (converted, original), old = fresh_pair(BranchingFrozenBatchNorm), F.batch_norm
    monkeypatch.setattr(F, "batch_norm", lambda *given, **named: old(*given, **named) + 1)
    for layer in converted, converted_copy(original, fuse=True):
        assert_agree(layer, original)


def test_a_patch_of_its_new_class_and_hooks_are_followed(monkeypatch):
    converted, original = fresh_pair(Residual)
    outputs = []
    for model in converted, original:
        monkeypatch.setattr(type(model.bn1), "forward", lambda self, x: x.sin())
        outputs.append(model(torch.ones(SHAPE)))
        monkeypatch.undo()
    assert_close(*outputs)
    for model in converted, original:
        model.bn2.register_forward_hook(lambda layer, inputs, output: 2 * output)
    assert_agree(converted, original)


def test_the_layers_that_it_holds_can_change():
    layers = pair(timms(drop_layer=nn.Tanh))
    assert_agree(*layers)
    assert reason(layers[0], "(the model)").startswith("not fused: drop runs between")
    for layer in layers:
        layer.drop, layer.act = nn.Identity(), nn.Mish()
    assert_agree(*layers)
    assert calls_in(layers[0], torch.randn(SHAPE)) == [""]


def test_copies_pickles_and_revert():
    converted, original = pair(nn.Sequential(Residual(), timms()))
    for model in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_agree(model, original)
        assert calls_in(model, torch.randn(SHAPE)) == ["relu", "add relu", "relu"]
    syncnorm.revert(converted)
    for ours, theirs in zip(converted.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_torchscript_takes_it_without_a_revert():
    converted, original = fresh_pair(functools.partial(Residual, norm=torchvisions))
    layer = converted.bn1
    assert_agree(scripted(converted), original)
    assert converted.bn1 is layer
    assert_agree(converted, original)
    assert calls_in(convert_quietly(converted, fuse=True), torch.randn(SHAPE)) == [
        "relu",
        "add relu",
    ]


class SettingsFrozenBatchNorm(FrozenBatchNorm):
    def __init__(self, width, eps=0.01, gain=1):
        super().__init__(width, eps)
        self.width, self.gain = width, gain

    def forward(self, x):
        return FrozenBatchNorm.forward(self, x) * self.gain


def test_layers_share_a_reading_unless_they_differ_in_what_it_rests_on():
    settings = [(4, 0.01, 1), (6, 0.5, 1), (6, 0.5, 2), (8, 0.01, 1)]
    layers = nn.ModuleList(SettingsFrozenBatchNorm(*each) for each in settings)
    with mock.patch.object(reader, "read_frozen", wraps=reader.read_frozen) as read:
        models = pair(layers)
    assert read.call_count == 2
    for converted, original in zip(*models, strict=True):
        x = torch.randn(2, original.width, 3, 5)
        assert_agree(converted, original, x)
        assert calls_in(converted, x) == [""] * (original.gain == 1)


@pytest.mark.parametrize("name", ["silu", "leaky_relu"])
def test_an_activation_that_stays_apart_ignores_a_patch_that_it_never_ran(monkeypatch, name):
    class Own(nn.Module):
        def forward(self, x):
            return x.mul_(x.sigmoid()) if name == "silu" else F.leaky_relu_(x, 0.2)

    converted, original = blocks_with(Own())
    monkeypatch.setattr(F, name, lambda x, *_, **__: x.sin())
    assert_agree(converted, original)


def test_a_layer_that_its_new_class_made():
    made = type(converted_copy(FrozenBatchNorm(), fuse=True))()
    model, original = nn.Sequential(made, nn.ReLU()), nn.Sequential(FrozenBatchNorm(), nn.ReLU())
    original.load_state_dict(model.state_dict())
    assert_agree(model, original)
    assert_agree(convert_quietly(model, fuse=True), original)
    assert calls_in(model, torch.randn(SHAPE)) == ["relu"]


def plain(self, x):
    return FrozenBatchNorm.forward(self, x)


def updating(self, x):
    self.running_mean.mul_(0.9)
    return plain(self, x)


def replacing(self, x):
    self.bias = self.bias.clone()
    return plain(self, x)


def across_the_width(self, x):
    scale, shift = self.factors(self.eps)
    return x * scale.flatten() + shift


UNREADABLE = {
    "a clamp": lambda self, x: plain(self, x).clamp(max=1e4),
    "another formula": lambda self, x: plain(self, x) + self.bias.view(-1, 1, 1),
    "no gradient": lambda self, x: plain(self, x.detach()),
    "no_grad": torch.no_grad()(plain),
    "a rounding": lambda self, x: plain(self, x.half()).to(x.dtype).half().double(),
    "a layout": lambda self, x: plain(self, x).contiguous(),
    "the mode": lambda self, x: plain(self, x) * (2 if self.training else 1),
    "grad mode": lambda self, x: plain(self, x) * (1 if torch.is_grad_enabled() else 2),
    "the shape": lambda self, x: plain(self, x) if x.shape[0] < 9 else x,
    "its input": lambda self, x: x.mul_(self.factors(0.1)[0]).add_(self.factors(0.1)[1]),
    "batch statistics": lambda self, x: F.batch_norm(
        x, self.running_mean, self.running_var, self.weight, self.bias, self.training
    ),
    "a second argument": lambda self, x, y=None: plain(self, x),
    "an update": updating,
    "a new buffer": replacing,
    "another dimension": across_the_width,
}


@pytest.mark.parametrize("forward", UNREADABLE.values(), ids=UNREADABLE)
def test_one_that_computes_anything_else_is_left_without_a_warning(forward):
    cls = type("OtherFrozenBatchNorm", (FrozenBatchNorm,), {"forward": forward})
    original = nn.Sequential(cls(5), nn.ReLU())
    model = converted_copy(original, fuse=True)
    assert (type(model), type(model[0])) == (nn.Sequential, cls)
    assert reason(model, "0").startswith("it is frozen, and it")
    assert_close(model.state_dict(), original.state_dict())


CALLS = 0
SEEN = {}


def count_globally(self, x):
    global CALLS
    CALLS += 1


def count_in_class(self, x):
    type(self).calls += 1


EFFECTS = {
    "a global": count_globally,
    "a class attribute": count_in_class,
    "a dict": lambda self, x: SEEN.update(input=x),
    "print": lambda self, x: print("called"),
    "a warning": lambda self, x: warnings.warn("called", stacklevel=1),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_one_with_a_side_effect_is_neither_run_nor_converted(effect, capsys):
    def forward(self, x):
        effect(self, x)
        return plain(self, x)

    cls = type("OtherFrozenBatchNorm", (FrozenBatchNorm,), {"forward": forward, "calls": 0})
    layer = convert_quietly(cls(), fuse=True)
    assert type(layer) is cls
    assert reason(layer, "(the model)") == "it is frozen, and its forward may have side effects"
    assert (CALLS, cls.calls, SEEN, capsys.readouterr().out) == (0, 0, {}, "")


def test_a_branch_that_differs_runs_its_own_forward():
    def forward(self, x):
        return plain(self, x) * (1 if x.requires_grad else 2)

    layers = pair(type("OtherFrozenBatchNorm", (FrozenBatchNorm,), {"forward": forward})())
    for requires_grad in False, True:
        x = torch.randn(SHAPE, requires_grad=requires_grad)
        assert_agree(*layers, x)
        assert calls_in(layers[0], x) == [""] * requires_grad
