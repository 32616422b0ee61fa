"""The training program's models, norms and options, on one rank."""

import math
import sys

import pytest
import torch
from torch import nn

import syncnorm
import train
from tests.training.runs import read_checkpoint, read_metrics, write_images
from training.architectures import new_model, to_torch_sync_batch_norm
from training.config import Config, ConfigError
from training.digits import Examples, load_splits
from training.failures import RunError
from training.trainer import Trainer


def kinds(model):
    return {type(module) for module in model.modules()}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("torchvision/googlenet", {"channels_last": True}),
        ("timm/test_efficientnet", {"precision": "bfloat16", "channels_last": True}),
        ("timm/test_vit", {"optimiser": "adamw", "lr": 1e-3}),
        ("timm/test_resnet", {"norm": "local", "precision": "float16"}),
        ("timm/test_efficientnet", {"norm": "torch"}),
    ],
)
def test_a_library_model_trains_on_a_folder(alone_on, tmp_path, model, settings):
    pytest.importorskip(model.partition("/")[0])
    if settings.get("norm") == "torch" and alone_on.type == "cpu":
        pytest.skip("nn.SyncBatchNorm needs a GPU")
    data, output = write_images(tmp_path / "photos", per_class=5), tmp_path / "run"
    small = {"image_size": 32, "batch_size": 6, "epochs": 1, "workers": 0, "lr": 0.01}
    train.run(Config(model=model, data=data, output=output, **small | settings), alone_on)
    (record,) = read_metrics(output)
    assert (record["step"], record["val_images"]) == (2, 3)
    assert math.isfinite(record["train_loss"] + record["val_loss"])
    saved = read_checkpoint(output)
    assert saved["run"]["classes"] == ["blue", "green", "red"]
    assert ("scale" in saved["scaler"]) == (settings.get("precision") == "float16")


def test_the_classes_of_a_folder_are_learnt(alone, tmp_path, capsys):
    data = write_images(tmp_path / "photos", per_class=20)
    train.run(
        Config(data=data, width=4, image_size=8, batch_size=8, workers=0), torch.device("cpu")
    )
    assert "Validation accuracy: 100.00% (12 of 12)" in capsys.readouterr().out


def test_auxiliary_heads_are_trained(alone):
    config = Config(model="torchvision/googlenet", weight_decay=0)
    model = new_model(config, 32, classes=3)
    before = model.aux1.fc2.bias.clone()
    batch = Examples(torch.randn(2, 3, 32, 32), torch.tensor([0, 1]))
    Trainer(model, config, 10, batch).step(batch)
    assert not torch.equal(model.aux1.fc2.bias, before)


def test_a_parameter_that_the_model_never_uses_does_not_stop_ddp(alone, monkeypatch):
    import torchvision

    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    model.spare = nn.Parameter(torch.ones(1))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, **options: model)
    config = Config(model="torchvision/resnet18")
    batch = Examples(torch.randn(2, 3, 2, 2), torch.tensor([0, 1]))
    trainer = Trainer(new_model(config, 2), config, 10, batch)
    for _ in range(2):
        trainer.step(batch)
    assert (model.spare.requires_grad, model[1].weight.requires_grad) == (False, True)


def test_each_norm_gets_its_layers(device):
    ours = kinds(new_model(Config(), 8, device=device))
    assert any(issubclass(kind, syncnorm.SyncBatchNorm) for kind in ours)
    assert nn.BatchNorm2d not in ours
    assert nn.BatchNorm2d in kinds(new_model(Config(norm="local"), 8, device=device))
    if device == "cuda":
        assert nn.SyncBatchNorm in kinds(new_model(Config(norm="torch"), 8, device=device))
    else:
        with pytest.raises(ConfigError, match=r"norm: torch needs a GPU.*nn\.SyncBatchNorm"):
            new_model(Config(norm="torch"), 8)


@pytest.mark.parametrize("model", ["transformer", "timm/test_efficientnet"])
def test_torchs_norms_compute_the_same_function(model):
    if model != "transformer":
        pytest.importorskip("timm")
    images = torch.randn(4, 1, 8, 8) if model == "transformer" else torch.randn(4, 3, 32, 32)
    ours = new_model(Config(model=model), images.size(-1))
    theirs = new_model(Config(model=model, norm="local"), images.size(-1))
    theirs.load_state_dict(ours.state_dict())
    theirs = to_torch_sync_batch_norm(theirs, model.partition("/")[0], None)
    assert not any(kind.__module__.startswith("syncnorm") for kind in kinds(theirs))
    assert (model != "transformer") == any(issubclass(k, nn.SyncBatchNorm) for k in kinds(theirs))
    torch.testing.assert_close(theirs(images), ours(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "torchvision/resnet51"}, "no image classifier named 'resnet51'; did you mean"),
        ({"model": "torchvision/fcn_resnet50"}, "no image classifier named 'fcn_resnet50'"),
        ({"model": "timm/resnet18.a1_in1"}, "^model: timm has no .* mean timm/resnet18.a1_in1k"),
        ({"model": "torchvision/vit_b_16"}, "fails at image_size 8: .* patch size"),
        ({"model": "torchvision/squeezenet1_0"}, "fails at image_size 8"),
        ({"model": "torchvision/shufflenet_v2_x0_5", "batch_size": 1}, "with batch_size 1 fails"),
    ],
)
def test_a_model_that_cant_be_trained_is_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        new_model(Config(**settings), image_size=8)


def test_so_is_the_built_in_cnn_on_images_too_small_for_a_batch_of_one(alone, tmp_path):
    config = Config(data=write_images(tmp_path, per_class=5), image_size=2, batch_size=1)
    with pytest.raises(ConfigError, match="cnn with batch_size 1 fails at image_size 2"):
        train.run(config, torch.device("cpu"))


def test_timm_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(RunError, match=r"model timm/resnet18 needs timm .*: pip install timm"):
        new_model(Config(model="timm/resnet18"), 32)


def test_a_compiled_model_learns_as_the_eager_one_does(alone_on):
    data = Examples(*(tensor[:32] for tensor in load_splits(alone_on)[0]))
    curves = []
    for compiled in (False, True):
        config = Config(width=4, epochs=3, lr=0.02, compile=compiled)
        torch.manual_seed(0)
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            history = train.train(new_model(config, 8, device=alone_on), data, config)
        assert bool(torch._dynamo.utils.counters["stats"]["unique_graphs"]) == compiled
        curves.append([record["train_loss"] for record in history])
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)


def test_a_run_without_an_output_folder_writes_nothing(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.run(Config(width=4, epochs=1, batch_size=500, checkpoint_every=1), torch.device("cpu"))
    assert not list(tmp_path.iterdir())


def test_a_run_says_what_it_found_and_that_it_saves_nothing(alone, tmp_path, capsys):
    data = write_images(tmp_path / "photos", per_class=5)
    config = Config(data=data, width=4, image_size=8, batch_size=6, epochs=1, workers=0)
    train.run(config, torch.device("cpu"))
    printed = capsys.readouterr().out
    assert "3 classes ('blue', 'green', 'red'), with 12 training and 3 validation" in printed
    assert "Nothing will be saved" in printed


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_skipped_float16_step_and_a_mask_are_not_divergence(alone_on):
    config = Config(width=4, precision="float16")
    model = new_model(config, 8, device=alone_on)
    model.register_buffer("mask", torch.tensor([-math.inf], device=alone_on))
    batch = Examples(torch.randn(4, 1, 8, 8), torch.arange(4))
    trainer = Trainer(model, config, 10, batch)
    trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**100})
    trainer.step(batch)
    assert trainer.scaler.get_scale() == 2.0**99  # so the step was skipped
    trainer.stop_if_diverged()
    model.get_buffer("0.1.running_var")[0] = math.inf
    with pytest.raises(RunError, match=r"at step 1, 1 of .* such as 0\.1\.running_var"):
        trainer.stop_if_diverged()


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_run_whose_every_float16_step_overflows_has_diverged(alone_on):
    config = Config(width=4, precision="float16")
    batch = Examples(torch.full((4, 1, 8, 8), 1e6), torch.arange(4))
    trainer = Trainer(new_model(config, 8, device=alone_on), config, 50, batch)
    for _ in range(33):
        trainer.step(batch)
    with pytest.raises(RunError, match="overflowed at every loss scale"):
        trainer.stop_if_diverged()


def test_the_steps_of_a_run_can_be_called_one_by_one(alone):
    config = Config(width=8, epochs=2, batch_size=64)
    train_set, test_set = load_splits(torch.device("cpu"))
    model = train.new_model(config, 8)
    train.train(model, train_set, config)
    correct = train.count_correct(model, test_set, config)
    assert correct == (model(test_set.images).argmax(dim=1) == test_set.labels).sum() > 180
