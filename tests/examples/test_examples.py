"""Each example, started on two ranks by the command in its docstring.

On the CPU they fine-tune the real pretrained weights. On GPUs they download nothing.
"""

import json
import re
import runpy
from argparse import Namespace

import pytest
import torch
from torch.testing import assert_close

from tests.examples import tiny
from tests.support import jobs

EXAMPLES = jobs.ROOT / "examples"


def launch(name, device, *flags):
    text = (EXAMPLES / name).read_text()
    ((options, file),) = re.findall(r"^    torchrun (.*) (\S+)$", text, re.MULTILINE)
    assert file == f"examples/{name}"
    torchrun = [*jobs.TORCHRUN, *options.split()]
    status, output = jobs.run([*torchrun, jobs.ROOT / file, *flags], device)
    assert status == 0, output
    return output


def names_in(name):
    return Namespace(**runpy.run_path(str(EXAMPLES / name)))


def losses_in(output):
    (losses,) = re.findall(r"held-out loss on 2 ranks: ([\d.]+) -> ([\d.]+)", output)
    return map(float, losses)


def assert_is_the_printed_loss(loss, printed, device):
    """The examples print four decimals, and on GPUs they compute in bfloat16."""
    assert loss == pytest.approx(printed, abs=1e-4, rel=2**-7 if device == "cuda" else 0)


def assert_names_no_syncnorm(folder):
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert files
    assert [each for each in files if b"syncnorm" in each.read_bytes()] == []


def test_segmentation_learns_with_and_without_synchronisation(device, tmp_path):
    """A model that sees only background scores about 0.18. A random backbone learns slowly."""
    flags = ["--steps=40"]
    if device == "cuda":
        flags = ["--steps=100", "--backbone", tiny.save_backbone(tmp_path)]
    output = launch("segmentation.py", device, *flags)
    scores = dict(re.findall(r"mean IoU (\w+) synchronisation: ([\d.]+)", output))
    assert list(scores) == ["without", "with"]
    assert scores["without"] != scores["with"]
    assert float(scores["with"]) > 0.2
    if device == "cpu":
        assert min(map(float, scores.values())) > 0.25


def test_on_one_rank_the_two_segmentation_runs_are_the_same(alone, tmp_path):
    """So nothing but synchronisation sets them apart on two."""
    args = Namespace(backbone=tiny.save_backbone(tmp_path), steps=2, seed=0)
    fine_tune = names_in("segmentation.py").fine_tune
    runs = [fine_tune(args, each, torch.device("cpu")).state_dict() for each in ("local", "auto")]
    assert_close(*runs, atol=0, rtol=0)


def test_the_language_model_learns_and_loads_in_plain_transformers(device, tmp_path):
    """The printed loss is the ranks' mean, so it is the saved model's only if they are in step."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    saved = tmp_path / "saved"
    flags = ["--steps=2"] if device == "cpu" else ["--model", tiny.save_llm(tmp_path / "llm")]
    output = launch("language_model.py", device, "--output", saved, *flags)
    before, after = losses_in(output)
    assert after < before - 0.05
    layers = json.loads((saved / "config.json").read_text())["num_hidden_layers"]
    assert f"{layers + 1} converted, {layers} fused" in output

    assert_names_no_syncnorm(saved)
    example = names_in("language_model.py")
    samples = example.read_samples(AutoTokenizer.from_pretrained(saved))[: example.HELD_OUT]
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(saved)(
            **torch.utils.data.default_collate(samples)
        ).loss
    assert_is_the_printed_loss(loss.item(), after, device)


def test_the_diffusion_model_learns_and_loads_in_plain_diffusers(device, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    output = launch("diffusion.py", device, "--steps=20", "--output", tmp_path)
    before, after = losses_in(output)
    assert after < before / 2
    assert re.search(r"fused +with SiLU", output)

    assert_names_no_syncnorm(tmp_path)
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    loss = names_in("diffusion.py").held_out_loss(pipeline.unet, pipeline.scheduler)
    assert_is_the_printed_loss(loss, after, device)
    assert pipeline(num_inference_steps=2).images[0].size == (16, 16)


def test_the_recipes_page_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.*?)\)", (jobs.ROOT / "docs/recipes.md").read_text())
    assert set(listed) == {each.name for each in EXAMPLES.glob("*.py")}
