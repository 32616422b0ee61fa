"""The program against releases that lacked the keys from `start_from` on.

tests/compat/ holds a release's stored results, which other machines match only roughly. Where git
has the history, the last test runs a release's program here, so it can ask for the same bits.
"""

import dataclasses
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import syncnorm
import train
from tests.compat import files
from tests.support import jobs
from tests.training.runs import read_checkpoint, read_metrics, without_speed, write_images
from training.config import read_config
from training.transformer import Attention

CPU = torch.device("cpu")
STORED = "32b0f19"
RELEASE = "704cbde331be8a765ffb79c7cc03f2b58a832468"
# Takes a program's folder and its runs' arguments. It keeps a copy of each run after step 3.
TRAIN_EACH = """
import shutil, sys
sys.path.insert(0, sys.argv[1])
import train

def save_and_copy(output, state, save=train.Output.save_checkpoint):
    save(output, state)
    if state["progress"]["step"] == 3:
        shutil.copytree(output.folder, f"{output.folder}_stopped")

train.Output.save_checkpoint = save_and_copy
for arguments in sys.argv[2:]:
    sys.argv[1:] = arguments.split("|")
    train.main()
"""


def stored_run(name, configs, output):
    overrides = [*files.index(STORED)["runs"][name], f"output={output}"]
    return read_config(configs / f"{name}.yaml", overrides)


def check_is_stored_run(name, output):
    stored = files.load_tensors(STORED, f"runs/{name}.results.pt")
    assert_close(read_checkpoint(output)["model"], stored["weights"], rtol=1e-3, atol=5e-4)
    for found, expected in zip(read_metrics(output), stored["metrics"], strict=True):
        assert found["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-3)


def test_a_stored_config_gives_its_run_from_the_first_step(alone, tmp_path):
    """The transformer has no ReLU, whose kink would let other machines' roundings grow."""
    name = "digits_transformer"
    train.run(stored_run(name, files.FOLDER / STORED / "configs", tmp_path), CPU)
    check_is_stored_run(name, tmp_path)


@pytest.mark.parametrize("name", ["digits", "digits_transformer"])
def test_a_stored_checkpoint_goes_on_under_todays_config(alone, tmp_path, capsys, name):
    (tmp_path / "checkpoint.pt").write_bytes(files.read(STORED, f"runs/{name}.checkpoint.pt"))
    config = stored_run(name, jobs.ROOT / "configs", tmp_path)
    for step in (30, 44):  # the second time, from a checkpoint that today's program wrote
        train.run(config, CPU)
        printed = capsys.readouterr().out
        assert f"at step {step} of 44" in printed
        assert "keeps decaying" in printed
        check_is_stored_run(name, tmp_path)


def test_a_run_starts_from_a_stored_checkpoint(alone, tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(files.read(STORED, "runs/digits.checkpoint.pt"))
    config = stored_run("digits", jobs.ROOT / "configs", tmp_path / "next")
    train.run(dataclasses.replace(config, start_from=path, epochs=1, lr=1e-12), CPU)
    heads = [read_checkpoint(each)["model"]["6.weight"] for each in (config.output, tmp_path)]
    assert_close(*heads)


def test_a_trainer_takes_its_released_arguments(alone):
    config = read_config(jobs.ROOT / "configs/digits.yaml", ["width=4"])
    model = train.new_model(config, 8)
    with pytest.warns(UserWarning, match="cuda_graphs has no effect without any_batch"):
        trainer = train.Trainer(model, config, 10)
    assert trainer.parallel.module is model
    before = model[-1].bias.clone()
    trainer.step(train.Examples(torch.randn(2, 1, 8, 8), torch.tensor([0, 1])))
    assert not torch.equal(model[-1].bias, before)


def test_attention_takes_its_released_arguments():
    assert type(Attention(8).query_norm) is syncnorm.RMSNorm
    assert type(Attention(8, torch_norms=True).query_norm) is torch.nn.RMSNorm


def test_released_configs_and_checkpoints_give_the_same_bits(tmp_path):
    archive = ["git", "archive", RELEASE, "launch", "configs", f"--output={tmp_path}/release.tar"]
    if not shutil.which("git") or subprocess.run(archive, cwd=jobs.ROOT).returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "xf", "release.tar"], cwd=tmp_path, check=True)
    photos = write_images(tmp_path / "photos", per_class=5)
    configs = {
        "digits": "width=4|batch_size=300",
        "digits_bf16": "width=4|batch_size=300",
        "digits_transformer": "width=8|batch_size=300",
        "image_folder": f"data={photos}|model=cnn|width=4|image_size=16|batch_size=3|workers=0",
    }
    for program, outputs in [(tmp_path, ["old"]), (jobs.ROOT, ["new", "old_stopped"])]:
        runs = [
            f"{tmp_path}/configs/{name}.yaml|{small}|epochs=2|checkpoint_every=3"
            f"|output={tmp_path / name / output}"
            for name, small in configs.items()
            for output in outputs
        ]
        status, printed = jobs.run([sys.executable, "-c", TRAIN_EACH, program / "launch", *runs])
        assert status == 0, printed
    assert printed.count("at step 3 of 8") == len(configs)

    def outcome(folder):
        saved = read_checkpoint(folder)
        rest = saved["optimiser"]["param_groups"], without_speed(read_metrics(folder))
        return (saved["model"], saved["optimiser"]["state"]), rest

    for name in configs:
        tensors, rest = outcome(tmp_path / name / "old")
        for found in (outcome(tmp_path / name / output) for output in outputs):
            assert_close(found[0], tensors, rtol=0, atol=0)
            assert found[1] == rest
