"""Checkpoints and metrics, and runs on several ranks that fail or are killed."""

import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from PIL import Image
from torch import nn

import syncnorm
import train
from tests.support import jobs
from tests.support.ranks import WORLD_SIZE
from tests.training import stalling_job
from tests.training.runs import (
    SMALL,
    contents,
    read_checkpoint,
    read_metrics,
    run_on_rank,
    without_speed,
    write_images,
)
from training import metrics
from training.architectures import new_model
from training.config import Config, read_config
from training.failures import RunError
from training.image_folder import ImageFiles
from training.images import Images, read_rgb
from training.output import Output
from training.trainer import Trainer

CPU = torch.device("cpu")
# Imports take most of a small job's time, so these ranks are forks of one process that has them.
FORKING_TORCHRUN = """
import multiprocessing, runpy
multiprocessing.set_forkserver_preload(["train", "training.images", "torch.distributed.run"])
runpy.run_module("tests.support.loopback_torchrun", run_name="__main__")
"""


@pytest.fixture
def finished(alone, tmp_path):
    """The config of a run that has ended."""
    data = write_images(tmp_path / "photos", per_class=5)
    small = {"width": 4, "image_size": 8, "batch_size": 6, "epochs": 2, "workers": 0}
    config = Config(data=data, output=tmp_path / "run", **small)
    train.run(config, CPU)
    return config


def test_a_finished_run_restores_its_metrics_and_trains_no_further(finished, tmp_path, capsys):
    before = contents(finished.output)
    with (finished.output / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 3, "st')
    (finished.output / "curves.png").unlink()
    moved = finished.data.rename(tmp_path / "moved")
    train.run(dataclasses.replace(finished, data=moved, checkpoint_every=7), CPU)
    assert "at step 4 of 4" in capsys.readouterr().out
    assert contents(finished.output) == before
    assert [record["epoch"] for record in read_metrics(finished.output)] == [1, 2]
    with Image.open(finished.output / "curves.png") as plot:
        assert plot.format == "PNG"


def test_a_checkpoint_that_doesnt_fit_is_refused_and_kept(finished):
    path = finished.output / "checkpoint.pt"
    good, saved = path.read_bytes(), read_checkpoint(finished.output)

    def check_refused(reason, **changes):
        before = contents(finished.output)
        with pytest.raises(RunError, match=f"can't resume from {path}: .*{reason}"):
            train.run(dataclasses.replace(finished, **changes), CPU)
        assert contents(finished.output) == before

    check_refused("lr is 0.1 there and 0.2 here; .*norm is syncnorm there", lr=0.2, norm="local")
    check_refused("decay_norms_and_biases is True there", decay_norms_and_biases=False)
    check_refused("start_from is None there", start_from=finished.output)
    weight = good.index(saved["model"]["6.weight"].numpy().tobytes())
    one_bit_off = good[:weight] + bytes([good[weight] ^ 1]) + good[weight + 1 :]
    for damaged in (b"", good[: len(good) // 2], one_bit_off):
        path.write_bytes(damaged)
        check_refused("it is damaged")
    for other, reason in [
        (saved["model"], "isn't a checkpoint of this program"),
        (saved | {"model": nn.Identity()}, "isn't a checkpoint of this program"),
        (saved | {"format_version": 2}, "format version 2, newer than this program's 1"),
        (saved | {"run": saved["run"] | {"world_size": 8}}, "world_size is 8 there and 1 here"),
        (saved | {"model": {}}, "it doesn't fit this model"),
    ]:
        torch.save(other, path)
        check_refused(reason)
    path.write_bytes(good)
    (finished.data / "red/0.png").unlink()
    check_refused("the images differ")


@pytest.mark.parametrize("lost", [[], ["metrics.jsonl"], ["curves.png"]])
def test_a_new_run_overwrites_no_file_of_an_old_one(finished, lost):
    (finished.output / "checkpoint.pt").rename(finished.output / "best.pt")
    for name in lost:
        (finished.output / name).unlink()
    before = contents(finished.output)
    kept = " and ".join(name for name in ("metrics.jsonl", "curves.png") if name not in lost)
    with pytest.raises(RunError, match=f"would overwrite {kept} in {finished.output}, which"):
        train.run(finished, CPU)
    assert contents(finished.output) == before


def test_a_run_inside_its_data_resumes(alone, tmp_path, capsys):
    data = write_images(tmp_path / "photos", per_class=5)
    for _ in range(2):
        train.run(Config(data=data, output=data / "runs/a", **SMALL), CPU)
    assert "at step 6 of 6" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:syncnorm.convert. memory_efficient is off")
def test_the_device_the_timeout_and_the_keys_for_speed_may_change(finished, capsys):
    speed = {"fuse": True, "exchange": "collective", "memory_efficient": True, "cuda_graphs": True}
    train.run(dataclasses.replace(finished, device="cpu", timeout=5.0, **speed), CPU)
    printed = capsys.readouterr().out
    assert "at step 4 of 4" in printed
    assert "Nothing will be saved" not in printed


def test_other_images_of_the_same_names_are_refused_or_scored_afresh(alone, tmp_path, capsys):
    data = write_images(tmp_path / "photos", per_class=20)
    validation = write_images(tmp_path / "val", per_class=3, classes=["blue", "red"])
    small = {"width": 4, "image_size": 8, "batch_size": 8, "workers": 0}
    config = Config(data=data, validation_data=validation, output=tmp_path / "run", **small)
    train.run(config, CPU)
    assert "(6 of 6)" in capsys.readouterr().out
    for old, new in [("blue", "spare"), ("red", "blue"), ("spare", "red")]:
        (validation / old).rename(validation / new)
    with pytest.raises(RunError, match=r"other file sizes.*accept_changed_images=true"):
        train.run(config, CPU)
    train.run(dataclasses.replace(config, accept_changed_images=True), CPU)
    assert "(0 of 6)" in capsys.readouterr().out
    assert read_metrics(config.output)[-1]["val_correct"] == 0


def run_with_a_mishap(rank, config, step, mishap, *arguments):
    """Calls `mishap(trainer, *arguments)` on rank 0 after that step."""
    take_step = Trainer.step

    def step_then_mishap(trainer, batch):
        take_step(trainer, batch)
        if (rank.index, trainer.progress.step) == (0, step):
            mishap(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step_then_mishap)
        return run_on_rank(rank, config)


def spoil_a_weight(trainer):
    next(trainer.forward.parameters()).data.fill_(float("nan"))


def empty_files(trainer, paths):
    for path in paths:
        path.write_bytes(b"")


def two_epochs_of_two_steps(tmp_path):
    data = write_images(tmp_path / "photos", per_class=6)
    validation = write_images(tmp_path / "val", per_class=4)
    small = {"width": 4, "image_size": 8, "batch_size": 2, "epochs": 2, "workers": 0}
    return Config(data=data, validation_data=validation, output=tmp_path / "run", **small)


def test_a_diverged_run_stops_every_rank_and_keeps_its_checkpoint(ranks, tmp_path):
    config = two_epochs_of_two_steps(tmp_path)
    for output in (config.output, None):
        run = dataclasses.replace(config, output=output)
        for printed in ranks.run(run_with_a_mishap, run, 4, spoil_a_weight):
            assert printed.startswith("error: the run diverged: at step 4,")
    saved = read_checkpoint(config.output)
    assert saved["progress"]["step"] == 2
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())


def test_validation_images_that_go_bad_are_all_named_and_cost_no_training(ranks, tmp_path):
    config = two_epochs_of_two_steps(tmp_path)
    # Two are rank 0's, and one is rank 1's.
    paths = [config.validation_data / name for name in ("blue/0.png", "red/0.png", "red/1.png")]
    originals = [path.read_bytes() for path in paths]
    for printed in ranks.run(run_with_a_mishap, config, 1, empty_files, paths):
        assert all(f"can't read the image {path}" in printed for path in paths)
    for path, original in zip(paths, originals, strict=True):
        path.write_bytes(original + b"\0")  # the same pixels in a file of another size

    resumed = dataclasses.replace(config, accept_changed_images=True)
    assert "at step 2 of 4" in ranks.run(run_on_rank, resumed)[0]
    curve = without_speed(read_metrics(config.output))
    assert [record["val_images"] for record in curve] == [12, 12]
    if ranks.device == "cpu":  # cuDNN's gradients differ from run to run
        ranks.run(run_on_rank, dataclasses.replace(config, output=tmp_path / "unbroken"))
        assert curve == without_speed(read_metrics(tmp_path / "unbroken"))


def run_on_machines_of(rank, size, config):
    new_sync_group = syncnorm.new_sync_group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(syncnorm, "new_sync_group", lambda _: new_sync_group(size))
        return run_on_rank(rank, config)


def test_the_same_ranks_on_fewer_machines_are_another_run(ranks, tmp_path):
    config = dataclasses.replace(two_epochs_of_two_steps(tmp_path), group_size="node", epochs=1)
    assert "Validation accuracy" in ranks.run(run_on_machines_of, 2, config)[0]
    for printed in ranks.run(run_on_machines_of, 4, config):
        assert "another run: group_size is 2 there and 4 here" in printed
    for printed in ranks.run(run_on_machines_of, 2, dataclasses.replace(config, exchange="local")):
        assert "another run: group_size is 2 there and 1 here" in printed


def test_a_full_disk_leaves_the_last_checkpoint(finished, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(finished.output)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RunError, match=r"can't write .*checkpoint\.pt: No space left"):
        Output(finished.output, {}).save_checkpoint({})
    assert contents(finished.output) == before


def test_a_diverged_loss_is_still_json():
    lines = metrics.json_lines([{"epoch": 1, "train_loss": float("nan")}])
    assert json.loads(lines) == {"epoch": 1, "train_loss": None}


def test_ranks_score_the_saved_model_on_each_image_once(ranks, tmp_path):
    """With local norms the ranks' statistics differ, and 3 images leave one rank without any."""
    data = write_images(tmp_path / "photos", per_class=7)
    for images in (3, 9):
        validation = write_images(tmp_path / f"val{images}", per_class=images // 3)
        output = tmp_path / f"run{images}"
        config = Config(data=data, validation_data=validation, norm="local", output=output, **SMALL)
        printed = ranks.run(run_on_rank, config)
        assert f" of {images})" in printed[0]
        assert printed[1:] == [""] * 3

        model = new_model(config, 8, classes=3).eval()
        model.load_state_dict(read_checkpoint(output)["model"])
        paths = sorted(validation.glob("*/*"))
        transform = Images(ImageFiles(validation, [], []), 8, augment=False).transform
        scores = model(torch.stack([transform(read_rgb(path)) for path in paths]))
        loss = nn.functional.cross_entropy(scores, torch.arange(3).repeat_interleave(images // 3))
        rel = 1e-5 if ranks.device == "cpu" else 5e-3  # cuDNN convolves in TF32
        assert read_metrics(output)[0]["val_loss"] == pytest.approx(loss.item(), rel=rel)


@pytest.mark.parametrize("split", ["photos", "val"])
def test_an_unreadable_image_stops_every_rank_before_anything_is_saved(ranks, tmp_path, split):
    data, validation = (write_images(tmp_path / name, per_class=4) for name in ("photos", "val"))
    broken = tmp_path / split / "green/1.png"
    broken.write_bytes(broken.read_bytes()[:200])
    small = {"width": 4, "image_size": 8, "batch_size": 3, "workers": 0}
    config = Config(data=data, validation_data=validation, output=tmp_path / "run", **small)
    for printed in ranks.run(run_on_rank, config):
        assert printed.startswith("error: on rank")
        assert f"can't read the image {broken}: image file is truncated" in printed
    assert not (config.output / "checkpoint.pt").exists()


def run_with_other_settings_on_rank_2(rank):
    return run_on_rank(rank, Config(lr=0.2, fuse=True) if rank.index == 2 else Config())


def test_every_rank_names_a_bad_setting(ranks, tmp_path):
    for printed in ranks.run(run_on_rank, Config(group_size=3)):
        assert printed.startswith("error: group_size 3: 4 rank(s) can't be divided")
    for printed in ranks.run(run_with_other_settings_on_rank_2):
        assert "on rank 2: rank 0 has another run: lr is 0.1 there and 0.2 here; fuse" in printed
    (tmp_path / "file").touch()
    for printed in ranks.run(run_on_rank, Config(output=tmp_path / "file")):
        assert f"can't use {tmp_path / 'file'} as the output folder" in printed


def run_with_dropout(rank, config):
    with stalling_job.with_dropout():
        return run_on_rank(rank, config)


def test_a_killed_rank_is_restarted_and_the_result_is_the_same(ranks, tmp_path):
    """With augmentation, dropout, loader workers, a loss scaler and two groups of ranks."""
    on_cpu = ranks.device == "cpu"
    path = tmp_path / "run.yaml"
    path.write_text(
        f"data: {write_images(tmp_path / 'photos', per_class=25)}\nwidth: 4\n"
        f"image_size: 8\nbatch_size: 3\nepochs: 3\nlr: 0.01\nprecision: float16\n"
        f"group_size: 2\ncheckpoint_every: 2\nfuse: true\ndecay_norms_and_biases: false\n"
    )
    unbroken, broken, note = tmp_path / "unbroken", tmp_path / "broken", tmp_path / "pid"
    config = read_config(path, [f"output={unbroken}", "workers=0"])
    assert "Validation accuracy" in ranks.run(run_with_dropout, config)[0]

    forking = ["-c", FORKING_TORCHRUN, "--run-path", "--start-method=forkserver"]
    torchrun = [sys.executable, *forking] if on_cpu else jobs.TORCHRUN
    options = ["--max-restarts=1", f"--nproc-per-node={WORLD_SIZE}"]
    program = [stalling_job.__file__, path, f"output={broken}", "workers=1"]
    variables = jobs.environment(ranks.device, {"PID_FILE": note} | jobs.importing_train())
    log = tmp_path / "log"
    with log.open("w") as file:
        command = [*torchrun, *options, *program]
        job = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
    watchdog = threading.Timer(jobs.TIMEOUT_SECONDS, job.terminate)
    watchdog.start()
    try:
        while not note.is_symlink():
            assert job.poll() is None, log.read_text()
            time.sleep(0.1)
        if on_cpu:  # a GPU would now be busy with the ranks that wait
            second_run = dataclasses.replace(config, output=broken)
            assert f"another run is writing to {broken}" in ranks.run(run_on_rank, second_run)[0]
        os.kill(int(os.readlink(note)), signal.SIGKILL)
        assert job.wait() == 0, log.read_text()
    finally:
        watchdog.cancel()
        job.terminate()  # torchrun then ends its ranks
        job.wait()
    assert "at step 8 of 15" in log.read_text()

    expected, resumed = read_checkpoint(unbroken), read_checkpoint(broken)
    curves = [without_speed(read_metrics(folder)) for folder in (unbroken, broken)]
    assert [record["step"] for record in curves[1]] == [5, 10, 15]
    assert resumed["schedule"] == expected["schedule"]
    if on_cpu:
        assert curves[1] == curves[0]
        assert resumed["scaler"] == expected["scaler"]
        assert len(resumed["optimiser"]["state"]) > 0  # the scaler didn't skip every step
        torch.testing.assert_close(resumed["model"], expected["model"], rtol=0, atol=0)
        states = [saved["optimiser"]["state"] for saved in (resumed, expected)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    else:  # cuDNN's gradients differ from run to run
        assert resumed["model"]["0.1.num_batches_tracked"] == 15
        losses = [[record["train_loss"] for record in curve] for curve in curves]
        assert losses[1] == pytest.approx(losses[0], rel=0.02)
