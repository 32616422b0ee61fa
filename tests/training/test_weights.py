"""Starting from pretrained weights, or from another run's."""

import dataclasses
import shutil
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import train
from tests.training.runs import SMALL, read_checkpoint, run_on_rank, write_images
from training.config import Config
from training.failures import RunError
from training.trainer import Trainer

CPU = torch.device("cpu")
RESNET = "resnet18.a1_in1k"
on_cpu_ranks = pytest.mark.parametrize("ranks", ["cpu"], indirect=True)


def run_noting_first_weights(rank, config):
    """What the rank printed, and its model before the first step."""
    first, take_step = {}, Trainer.step

    def step(trainer, batch):
        if not first:
            first.update({k: v.clone() for k, v in trainer.parts["model"].state_dict().items()})
        take_step(trainer, batch)

    with mock.patch.object(Trainer, "step", step):
        return run_on_rank(rank, config), first


def differing(first, second):
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


@pytest.fixture
def earlier(alone, tmp_path):
    """The config of a run of one rank that has ended."""
    config = Config(data=write_images(tmp_path / "photos", 5), output=tmp_path / "first", **SMALL)
    train.run(config, CPU)
    return config


@on_cpu_ranks
@pytest.mark.parametrize(
    ("change", "new"),
    [
        (lambda red: None, []),
        (lambda red: red.rename(red.with_name("crimson")), ["6.weight", "6.bias"]),
        (shutil.rmtree, ["6.weight", "6.bias"]),
    ],
    ids=["the same classes", "as many other classes", "fewer classes"],
)
def test_four_ranks_start_from_the_weights_of_one(ranks, earlier, tmp_path, change, new):
    change(earlier.data / "red")
    settings = {"output": tmp_path / "second", "fuse": True, "lr": 0.01, "image_size": 12}
    config = dataclasses.replace(earlier, start_from=earlier.output, **settings)
    results = ranks.run(run_noting_first_weights, config)
    for _, weights in results:
        assert differing(weights, read_checkpoint(earlier.output)["model"]) == new
    assert ("with a new head" in results[0][0]) == bool(new)
    assert read_checkpoint(config.output)["progress"]["step"] == 1

    shutil.rmtree(earlier.output)
    assert "at step 1 of 1" in ranks.run(run_on_rank, config)[0]


@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        ("absent", {}, "there is no such file"),
        ("photos", {}, "there is no such file"),
        ("first/curves.png", {}, "it is damaged, or isn't a checkpoint of this program"),
        ("first", {"data": None, "model": "transformer"}, "its model is cnn, and this run's is tr"),
        ("first", {"data": None}, r"0.0.weight has shape \[4, 3, 3, 3\] there and \[4, 1, 3, 3\]"),
        ("first/checkpoint.pt", {"width": 8}, "0.0.weight has shape .* Check width"),
    ],
)
def test_weights_that_dont_fit_are_refused(earlier, tmp_path, source, settings, reason):
    folders = {"start_from": tmp_path / source, "output": tmp_path / "second"}
    with pytest.raises(RunError, match=f"can't start from {tmp_path / source}.*: {reason}"):
        train.run(dataclasses.replace(earlier, **folders, **settings), CPU)
    assert not (tmp_path / "second").exists()


def test_pretrained_weights_never_get_norms_of_another_eps(alone, tmp_path, monkeypatch):
    """timm gives FBNet its eps only along with the weights. EfficientNet always has its own."""
    monkeypatch.setattr(pytest.importorskip("timm").models._builder, "load_pretrained", mock.Mock())
    settings = {"data": write_images(tmp_path / "photos", 5), **SMALL, "batch_size": 12}
    with pytest.raises(RunError, match=r"need batch norms with eps 0\.001"):
        train.run(Config(model="timm/fbnetc_100.rmsp_in1k", **settings), CPU)
    train.run(Config(model="timm/tf_efficientnet_lite0.in1k", fuse=True, **settings), CPU)


def run_with_the_hub_on(rank, online, config, empty_cache):
    """Only the ranks in `online` can get a model's files."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        if rank.index not in online:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            patch.setattr(constants, "HF_HUB_CACHE", str(empty_cache))
        printed, weights = run_noting_first_weights(rank, config)
    return printed, {k: v for k, v in weights.items() if not k.startswith(("layer3", "layer4.1"))}


@on_cpu_ranks
def test_rank_0_alone_downloads_pretrained_weights_and_only_for_a_new_run(ranks, tmp_path):
    timm = pytest.importorskip("timm")
    data, output, cache = write_images(tmp_path / "photos", 5), tmp_path / "run", tmp_path / "hub"
    config = Config(model=f"timm/{RESNET}", data=data, output=output, fuse=True, lr=1e-3, **SMALL)
    for printed, _ in ranks.run(run_with_the_hub_on, [], config, cache):
        assert f"error: on rank 0: can't get the pretrained weights of timm/{RESNET}" in printed
    assert not output.exists()

    results = ranks.run(run_with_the_hub_on, [0], config, cache)
    assert "Starting from the pretrained weights" in results[0][0]
    published = timm.create_model(RESNET, pretrained=True).state_dict()
    for _, weights in results:
        assert differing(weights, {name: published[name] for name in weights}) == [
            "fc.weight",
            "fc.bias",
        ]
        assert_close(weights, results[0][1], rtol=0, atol=0)
    assert read_checkpoint(output)["model"]["fc.weight"].shape == (3, 512)

    assert "at step 1 of 1" in ranks.run(run_with_the_hub_on, [], config, cache)[0][0]
    second = dataclasses.replace(config, start_from=output, output=None)
    assert "Validation accuracy" in ranks.run(run_with_the_hub_on, [], second, cache)[0][0]
