"""A converted layer is still what it was: to isinstance, by name, and to its subclasses."""

import abc
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import syncnorm
from tests.compat import models
from tests.convert.libraries import torchvision_model
from tests.support.twins import convert_quietly, converted_copy, perturb_vectors, scripted, statuses

# With the shape of an input.
BATCH_NORMS = {
    nn.BatchNorm1d: (6, 4),
    nn.BatchNorm2d: (6, 4, 2, 2),
    nn.BatchNorm3d: (6, 4, 2, 2, 2),
    nn.SyncBatchNorm: (6, 4),
    nn.LazyBatchNorm1d: (6, 4),
    nn.LazyBatchNorm2d: (6, 4, 2, 2),
    nn.LazyBatchNorm3d: (6, 4, 2, 2, 2),
}
SUBCLASSES = [models.PlainBatchNorm, models.PlainSyncBatchNorm, models.PlainRMSNorm]
SUBCLASSES += [models.ChannelsFirstLayerNorm, models.OffsetRMSNorm, models.FunctionalRMSNorm]


def make(cls):
    return cls() if cls.__name__.startswith("Lazy") else cls(4)


def assert_is_still(layer, original):
    assert all(isinstance(layer, cls) for cls in type(original).__mro__)
    assert type(layer).__name__ == type(original).__name__
    for cls in BATCH_NORMS:
        assert isinstance(layer, cls) == isinstance(original, cls)


@pytest.mark.parametrize("cls", [*BATCH_NORMS, nn.LayerNorm, nn.RMSNorm, *SUBCLASSES])
def test_isinstance_and_the_name(cls):
    original, layer = make(cls), convert_quietly(make(cls))
    loaded = pickle.loads(pickle.dumps(layer))
    x = torch.randn(BATCH_NORMS.get(cls, (4, 4, 4, 4)))
    for each in layer, loaded:
        assert_is_still(each, original)
    expected = original(x)
    for each in layer, loaded:
        assert_close(each(x), expected)
        assert_is_still(each, original)
        assert isinstance(each, syncnorm.SyncBatchNorm) == hasattr(original, "running_mean")
    assert type(copy.deepcopy(layer)) is type(loaded) is type(layer)
    assert type(syncnorm.revert(layer)) is type(original)
    assert vars(layer).keys() == vars(original).keys()


@pytest.mark.parametrize("cls", BATCH_NORMS)
def test_a_batch_norm_has_all_that_ours_has(cls):
    layer, ours = convert_quietly(make(cls)), syncnorm.SyncBatchNorm(4, activation="silu")
    layer.activation = "silu"
    x, residual = torch.randn(2, *BATCH_NORMS[cls])
    assert_close(layer(x, residual=residual), ours(x, residual))
    assert repr(layer) == repr(ours)
    assert list(statuses(layer).values()) == ["fused"]
    with pytest.warns(UserWarning, match="has no activation"):
        syncnorm.revert(layer)

    another = type(layer)(4, device="meta", dtype=torch.float64, activation="relu")
    assert (another.weight.device.type, another.weight.dtype) == ("meta", torch.float64)


def test_a_batch_norm_with_a_call_of_its_own_is_not_fused():
    class Shifted(nn.BatchNorm1d):
        def __call__(self, x):
            return super().__call__(x) + 1

    original, x = nn.Sequential(Shifted(4), nn.ReLU()), torch.randn(6, 4)
    assert_close(converted_copy(original, fuse=True)(x), original(x))


def test_optimiser_groups():
    def without_decay(model):
        layers = model.named_modules()
        return [name for name, layer in layers if isinstance(layer, nn.BatchNorm2d)]

    model = torchvision_model("resnet18")
    assert len(without_decay(model)) == 20
    assert without_decay(converted_copy(model, fuse=True)) == without_decay(model)


class KeepsStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self


def freeze_with_timm(model):
    from timm.utils import freeze

    freeze(model)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("cls", "freeze"), [(KeepsStatistics, KeepsStatistics.train), (nn.Sequential, freeze_with_timm)]
)
def test_frozen_statistics_stay(cls, freeze, fuse):
    original = perturb_vectors(cls(nn.BatchNorm2d(4), nn.ReLU()))
    converted, x = converted_copy(original, fuse=fuse), torch.randn(6, 4, 2, 2) + 3
    for model in original, converted:
        freeze(model)
    assert_close(converted.train()(x), original.train()(x))
    assert not converted[0].running_mean.any()


def sync_layers():
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    with_activation = convert_sync_batchnorm(BatchNormAct2d(4))
    return nn.Sequential(nn.SyncBatchNorm(4), models.PlainSyncBatchNorm(4), with_activation)


def test_ddp_on_the_cpu_takes_converted_sync_layers_and_still_refuses_torchs(alone):
    original, x = perturb_vectors(sync_layers()), torch.randn(6, 4, 2, 2)
    model, unwrapped = converted_copy(original), converted_copy(original)
    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in model)
    assert_close(DistributedDataParallel(model)(x), unwrapped(x))
    with pytest.raises(ValueError, match="only work with GPU modules"):
        DistributedDataParallel(model.append(nn.SyncBatchNorm(4)))


def test_torchs_converter_takes_a_converted_model():
    original = perturb_vectors(nn.Sequential(nn.BatchNorm1d(4), nn.SyncBatchNorm(4)))
    model, x = nn.SyncBatchNorm.convert_sync_batchnorm(converted_copy(original)), torch.randn(6, 4)
    assert list(map(type, model)) == [nn.SyncBatchNorm] * 2
    assert_close(model(x), original(x))


class Renamed(nn.Module):
    def forward(self, hidden, *, eps=0.1):
        return nn.functional.rms_norm(hidden, (4,), eps=eps)


def run_renamed(layer, x, *, eps=0.1):
    return syncnorm.functional.rms_norm(x, 4, eps=eps)


syncnorm.register(Renamed, run_renamed, kind="rms")


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: nn.RMSNorm(4), ["x", "input"]),
        (lambda: models.PlainRMSNorm(4), ["x", "input"]),
        (lambda: nn.LayerNorm(4), ["input"]),
        (lambda: nn.BatchNorm2d(4), ["input"]),
        (nn.LazyBatchNorm2d, ["input"]),
        (lambda: models.PlainBatchNorm(4), ["input"]),
        (lambda: sync_layers()[2], ["x"]),
        (lambda: models.DoubledLayerNorm(4), ["x"]),
        (lambda: models.ChannelsFirstLayerNorm(4), ["x"]),
        (lambda: models.SquashedLayerNorm(4), ["x"]),
        (lambda: models.OffsetRMSNorm(4), ["x"]),
        (Renamed, ["hidden", "x"]),
    ],
)
def test_the_input_by_keyword(make, keywords):
    layer, x = convert_quietly(make()), torch.randn(4, 4, 4, 4)
    expected = make()(**{keywords[0]: x})
    for keyword in keywords:
        assert_close(layer(**{keyword: x}), expected)


@pytest.mark.parametrize("keywords", [[], ["x", "input"]])
def test_an_rms_norm_takes_one_input(keywords):
    with pytest.raises(TypeError, match="takes one input"):
        syncnorm.RMSNorm(4)(**dict.fromkeys(keywords, torch.ones(4)))


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, nn.LayerNorm, *SUBCLASSES])
def test_torchscript_is_told_to_revert(cls):
    with pytest.raises(RuntimeError, match=rf"{cls.__name__} .*syncnorm\.revert\(model\)"):
        scripted(convert_quietly(nn.Sequential(cls(4))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_hand_written_norm_can_be_traced():
    original, x = perturb_vectors(models.OffsetRMSNorm(4)), torch.randn(3, 4)
    assert_close(
        torch.jit.trace(nn.Sequential(converted_copy(original)), x)(2 * x), original(2 * x)
    )


@pytest.mark.parametrize("ancestor", [nn.LayerNorm, nn.BatchNorm1d, models.OffsetRMSNorm])
def test_no_hook_of_a_class_statement_runs_again(ancestor):
    seen = []

    class Registering(abc.ABCMeta):
        def __new__(cls, name, *arguments, **keywords):
            seen.append(name)
            return super().__new__(cls, name, *arguments, **keywords)

    class Named:
        def __set_name__(self, owner, name):
            seen.append(name)

    class Base(ancestor, metaclass=Registering):
        def __init_subclass__(cls, scale=1.0):
            cls.scale = scale
            seen.append(scale)

    class ScaledRMSNorm(Base, scale=0.1):
        named = Named()

    before, original = list(seen), ScaledRMSNorm(4)
    layer = converted_copy(original)
    assert (layer.scale, seen) == (0.1, before)
    assert type(type(layer)) is Registering
    assert isinstance(original, ScaledRMSNorm)
    assert not isinstance(original, type(layer))

    class Later(type(layer), scale=0.5):
        pass

    assert Later.scale == 0.5


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, nn.LayerNorm, *SUBCLASSES])
def test_a_subclass_of_a_converted_class_is_copied_as_itself(cls, monkeypatch):
    original, x = perturb_vectors(cls(4)), torch.randn(4, 4, 4, 4)
    changed = converted_copy(original)

    class Doubled(type(changed)):
        def forward(self, x):
            return 2 * super().forward(x)

    Doubled.__qualname__ = "Doubled"
    monkeypatch.setitem(globals(), "Doubled", Doubled)
    changed.__class__, made = Doubled, Doubled(4)
    made.load_state_dict(original.state_dict())
    for layer in changed, made:
        for each in copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert type(each) is Doubled
            assert_close(each(x), 2 * original(x))


def made_by_converted_class(cls):
    return make(type(convert_quietly(make(cls))))


@pytest.mark.parametrize("cls", [*BATCH_NORMS, *SUBCLASSES])
def test_a_layer_made_by_a_converted_class_reverts_to_the_original_class(cls):
    layer = syncnorm.revert(made_by_converted_class(cls))
    assert type(layer) is cls
    assert vars(layer).keys() - {"activation"} == vars(make(cls)).keys()  # it may be a subclass's


@pytest.mark.parametrize("cls", [models.OffsetRMSNorm, models.FunctionalRMSNorm])
def test_a_layer_made_by_a_converted_class_is_converted(cls):
    layer, x = convert_quietly(made_by_converted_class(cls)), torch.randn(6, 4)
    assert syncnorm.report(layer) == syncnorm.report(convert_quietly(make(cls)))
    original = make(cls)
    original.load_state_dict(layer.state_dict())
    assert_close(layer(x), original(x))
    assert type(syncnorm.revert(layer)) is cls
