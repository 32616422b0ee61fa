"""The recipes' own code, and what their page says of it."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import syncnorm
from tests.examples import tiny
from tests.examples.recipes import follow
from tests.support import jobs


@pytest.fixture
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def take_step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def summary(model):
    return syncnorm.report(model).splitlines()[-1]


def test_trainer_and_accelerate_on_two_ranks_give_what_torch_gives_on_one(tmp_path):
    classifier = tiny.save_classifier(tmp_path / "classifier")
    command = [*jobs.TORCHRUN, "--nproc-per-node=2", "-m", "tests.examples.recipes", tmp_path]
    status, output = jobs.run(command, ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME="lo")
    assert status == 0, output

    model = AutoModelForImageClassification.from_pretrained(classifier).train()
    take_step(model, model(**torch.utils.data.default_collate(tiny.labelled_images())).loss)
    saved = AutoModelForImageClassification.from_pretrained(tmp_path / "fine-tuned")
    assert_close(saved.state_dict(), model.state_dict())

    torch.manual_seed(0)
    model = tiny.Detector()
    take_step(model, model(tiny.images()).square().mean())
    assert_close(load_file(tmp_path / "trained/model.safetensors"), model.state_dict())


@pytest.mark.usefixtures("_in_tmp_path")
def test_lora_learns_what_it_would_without_syncnorm_and_loads_without_it(monkeypatch):
    given = {"llm_name": tiny.save_llm("llm"), "token_batches": tiny.token_batches()}
    tokens = given["token_batches"][0]
    with monkeypatch.context() as patch:
        patch.setattr(syncnorm, "convert", lambda model, **options: model)
        torch.manual_seed(0)
        expected = follow("get_peft_model", **given)["merged"](tokens).logits
    torch.manual_seed(0)
    merged = follow("get_peft_model", **given)["merged"]
    assert summary(merged) == "3 converted, 2 fused"

    base = AutoModelForCausalLM.from_pretrained("llm")
    assert not torch.allclose(base(tokens).logits, expected, atol=1e-3)
    adapted = PeftModel.from_pretrained(base, "adapter")
    for model in merged, adapted, AutoModelForCausalLM.from_pretrained("merged"):
        assert_close(model(tokens).logits, expected)


@pytest.mark.parametrize(("converts_first", "rounding"), [(True, 4), (False, 0)])
def test_only_converting_before_lora_gives_out_dtype(converts_first, rounding, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_llm(tmp_path))
    steps = [
        lambda model: syncnorm.convert(model, fuse=True, out_dtype="autocast"),
        lambda model: get_peft_model(model, LoraConfig(target_modules="all-linear")),
    ]
    for step in steps if converts_first else reversed(steps):
        model = step(model)
    assert summary(model) == "3 converted, 2 fused"
    dtypes = [getattr(layer, "out_dtype", None) for layer in model.modules()]
    assert dtypes.count("autocast") == rounding


@pytest.mark.parametrize("saves_norms", [True, False])
def test_an_adapter_has_the_running_statistics_only_of_modules_to_save(saves_norms, tmp_path):
    base = AutoModelForImageClassification.from_pretrained(tiny.save_classifier(tmp_path / "base"))
    config = LoraConfig(
        target_modules=["convolution"], modules_to_save=["normalization"] if saves_norms else None
    )
    model = get_peft_model(syncnorm.convert(copy.deepcopy(base), fuse=True), config).train()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert all(isinstance(layer, syncnorm.SyncBatchNorm) for layer in norms)
    assert ("fused nothing" in summary(model)) == saves_norms

    take_step(model, model(tiny.images()).logits.square().mean()).save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base, tmp_path)
    logits = [each.eval()(tiny.images()).logits for each in (model, loaded)]
    assert torch.allclose(*logits, atol=1e-5) == saves_norms
    assert summary(model.merge_and_unload()) == "5 fused, 1 converted"


def trained_detectors(device):
    """One that was converted, and one that wasn't, in eval."""
    plain = tiny.Detector().to(device)
    models = syncnorm.convert(copy.deepcopy(plain), fuse=True), plain
    for model in models:
        take_step(model, model(tiny.images().to(device)).square().mean()).eval()
    return models


def test_convs_that_share_an_activation_fuse_until_it_has_a_hook():
    model = syncnorm.convert(tiny.Detector(), fuse=True)
    assert summary(model) == "3 fused"
    assert model.stem.act is model.inner.act is tiny.Conv.shared
    with model.stem.act.register_forward_hook(lambda *_: None):
        assert summary(model) == "2 converted, 1 fused"


def test_only_a_test_of_the_exact_type_misses_converted_layers():
    stem = syncnorm.convert(tiny.Detector(), fuse=True).stem
    assert stem.bn.momentum == 0.03
    for layer, cls in (stem, tiny.Conv), (stem.bn, nn.BatchNorm2d):
        assert isinstance(layer, cls)
        assert type(layer) is not cls


@pytest.mark.parametrize("folds", [False, True])
def test_a_copy_is_pickled_in_half_precision_and_folded(folds, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        model, plain = trained_detectors(device)
        x = tiny.images().to(device)
        assert_close(copy.deepcopy(model)(x), plain(x))
    pickled = pickle.dumps(copy.deepcopy(model).half())
    assert b"syncnorm" in pickled
    loaded = pickle.loads(pickled)
    if folds:
        for layer in loaded.children():
            layer.fold()
    # A few of half precision's roundings, on values of about 1.
    assert_close(loaded(x.half()).float(), plain(x), atol=1e-2, rtol=0)
    assert b"syncnorm" not in pickle.dumps(syncnorm.revert(loaded))


@pytest.mark.usefixtures("_in_tmp_path")
def test_the_detection_trainer_trains_converted_and_saves_reverted():
    trainer = follow("DetectionTrainer", DetectionTrainer=tiny.DetectionTrainer)["SyncTrainer"]()
    for _ in range(2):
        assert trainer.save_model()
        assert b"syncnorm" not in Path("last.pt").read_bytes()
    assert summary(trainer.model) == "3 fused"
    saved = torch.load("last.pt", weights_only=False)
    assert_close(saved.state_dict(), trainer.model.half().state_dict())
