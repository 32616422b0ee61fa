"""A release's checkpoints and configs, given to the training program."""

import pytest
import torch
from torch.testing import assert_close

from tests.compat import files, jobs

# One interpreter runs the program for each config, since the imports take longer than the runs.
TRAIN_WITH_EACH = """
import runpy, sys
sys.path.insert(0, "launch")
configs = [each for each in sys.argv[1:] if each.endswith(".yaml")]
overrides = sys.argv[1 + len(configs) :]
for config in configs:
    sys.argv[1:] = [config, *overrides]
    runpy.run_path("launch/train.py", run_name="__main__")
"""


def config_path(release, name):
    return files.FOLDER / release / f"configs/{name}.yaml"


@pytest.mark.parametrize(("release", "name"), files.listed("runs"))
def test_a_checkpoint_resumes_inside_an_epoch(release, name, tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes(files.read(release, f"runs/{name}.checkpoint.pt"))
    overrides = [*files.index(release)["runs"][name], f"output={tmp_path}"]
    printed = jobs.run_python("launch/train.py", config_path(release, name), *overrides)
    assert "at step 30 of 44" in printed

    found = jobs.outcome_of_run(tmp_path)
    stored = files.load_tensors(release, f"runs/{name}.results.pt")
    assert_close(found["weights"], stored["weights"], rtol=1e-3, atol=5e-4)
    assert found["metrics"][0].items() >= stored["metrics"][0].items()  # the checkpoint holds it
    (_, last), (_, expected) = found["metrics"], stored["metrics"]
    assert last.keys() >= expected.keys()
    for key in "epoch", "step", "val_images":
        assert last[key] == expected[key]
    for key in "train_loss", "val_loss":
        assert last[key] == pytest.approx(expected[key], rel=1e-3)
    assert last["val_correct"] == pytest.approx(expected["val_correct"], abs=1)


@pytest.mark.parametrize("release", files.RELEASES)
def test_the_other_configs_are_accepted(release, tmp_path):
    """The program checks all of a file's values, even those that the command line replaces."""
    for label in "ab":
        (tmp_path / "images" / label).mkdir(parents=True)
        for number in range(5):
            pixels = bytes(torch.randint(256, (8 * 8 * 3,)).tolist())
            (tmp_path / f"images/{label}/{number}.ppm").write_bytes(b"P6 8 8 255\n" + pixels)
    small = ["model=cnn", "width=4", "image_size=8", "epochs=1", "batch_size=4", "workers=0"]
    places = [f"data={tmp_path}/images", "output=null", "device=cpu"]
    configs = [config_path(release, name) for name in files.index(release)["other_configs"]]
    printed = jobs.run_python("-c", TRAIN_WITH_EACH, *configs, *small, *places)
    assert printed.count("Validation accuracy") == len(configs) > 0
