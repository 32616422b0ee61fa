"""The program against the last release that lacked the keys from `start_from` on.

tests/compat/ holds a release's stored results, which other machines match only roughly. This takes
the release's program from git and runs it here, so it can ask for the same bits.
"""

import shutil
import subprocess
import sys

import pytest
from torch.testing import assert_close

from tests.support import jobs
from tests.training.runs import read_checkpoint, read_metrics, without_speed, write_images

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


def test_its_configs_and_checkpoints_give_the_same_bits(tmp_path):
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
