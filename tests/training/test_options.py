"""The keys that turn on syncnorm's options and CUDA graphs, and weight decay's groups."""

import dataclasses
import gc
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
import train
from tests.support import jobs
from tests.support.cpu_graphs import graphs_on
from tests.training import speed_job, stalling_job
from tests.training.runs import SMALL, read_checkpoint, read_metrics, run_on_rank, write_images
from training.architectures import new_model
from training.config import Config
from training.digits import Examples, load_splits
from training.output import Output
from training.parallel import in_parallel
from training.trainer import new_optimiser

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:syncnorm.convert. memory_efficient is off")


def test_the_options_reach_the_layers():
    plain, fused = (new_model(Config(fuse=fuse), 8) for fuse in (False, True))
    assert "relu" not in str(syncnorm.report(plain)).lower()
    assert "relu" in str(syncnorm.report(fused)).lower()
    for model, kind, count in [
        ("cnn", syncnorm.SyncBatchNorm, 6),
        ("transformer", syncnorm.RMSNorm | syncnorm.AddLayerNorm, 13),
    ]:
        layers = new_model(Config(model=model, memory_efficient=True), 8).modules()
        assert [each.memory_efficient for each in layers if isinstance(each, kind)] == [
            True
        ] * count
    assert new_model(Config(exchange="local"), 8)[0][1].exchange == "local"


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
@pytest.mark.parametrize("decays", [True, False])
def test_which_parameters_decay(optimiser, decays):
    model = nn.ModuleDict(
        {"conv": nn.Conv2d(2, 2, 1), "batch": nn.BatchNorm2d(2), "row": syncnorm.RMSNorm(2)}
    )
    model.position_bias = nn.Parameter(torch.empty(2, 2))
    for parameter in model.parameters():
        nn.init.ones_(parameter).grad = torch.zeros_like(parameter)
    new_optimiser(model, Config(optimiser=optimiser, decay_norms_and_biases=decays)).step()
    shrunk = [name for name, parameter in model.named_parameters() if (parameter < 1).all()]
    assert shrunk == (list(dict(model.named_parameters())) if decays else ["conv.weight"])


def test_two_ranks_learn_the_same_with_all_the_keys_for_speed(device, tmp_path):
    """The test set ends in a short batch. On the CPU, tests/support/cpu_graphs.py replays."""
    status, output = jobs.run(
        [*jobs.TORCHRUN, "--nproc-per-node=2", speed_job.__file__, tmp_path],
        device,
        **jobs.importing_train(),
        TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1,
    )
    assert status == 0, output
    assert "runs this call eagerly" not in output
    plain = tmp_path / "plain"
    for name in ["collective", *(speed_job.GPU_RUNS if device == "cuda" else [])]:
        run = tmp_path / name
        assert [(run / f"replays{rank}").read_text() for rank in (0, 1)] == ["12"] * 2  # 6 steps
        for key in "train_loss", "val_loss":
            curves = [[record[key] for record in read_metrics(each)] for each in (run, plain)]
            assert curves[0] == pytest.approx(curves[1], rel=1e-3), name
        weights = [read_checkpoint(each)["model"] for each in (run, plain)]
        assert_close(*weights, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("error:syncnorm.graphed", "ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bfloat16", "channels_last": True},
        {"precision": "float16", "fuse": True},
        {"norm": "local", "fuse": True},
        {"model": "transformer", "memory_efficient": True},
        {"compile": True, "fuse": True},
    ],
    ids=str,
)
def test_every_step_is_replayed(alone_on, monkeypatch, settings):
    compile_ = torch.compile  # Inductor would take a minute
    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend="aot_eager"))
    data = Examples(*(tensor[:35] for tensor in load_splits(alone_on)[0]))
    curves = []
    for graphed in (False, True):
        config = Config(width=8, epochs=2, lr=0.01, cuda_graphs=graphed, **settings)
        torch.manual_seed(0)
        with graphs_on(alone_on) as replays:
            history = train.train(new_model(config, 8, device=alone_on), data, config, data)
        assert replays == [0, 1] * 4 * graphed
        curves.append([each[key] for each in history for key in ("train_loss", "val_loss")])
        torch.compiler.reset()
        gc.collect()  # collected during a later capture, these graphs would fail it
    assert curves[1] == pytest.approx(curves[0], rel=0 if alone_on == CPU else 1e-2)


@pytest.mark.filterwarnings("error:syncnorm.graphed")
def test_a_run_in_graphs_resumes_with_the_same_dropout(alone_on, tmp_path, monkeypatch):
    def save_and_copy(output, state, save=Output.save_checkpoint):
        save(output, state)
        if state["progress"]["step"] == 1:
            shutil.copytree(output.folder, tmp_path / "resumed")

    monkeypatch.setattr(Output, "save_checkpoint", save_and_copy)
    settings = {"width": 4, "epochs": 2, "batch_size": 400, "checkpoint_every": 1, "fuse": True}
    curves = []
    for name in ("unbroken", "resumed"):
        with graphs_on(alone_on) as replays, stalling_job.with_dropout():
            train.run(Config(cuda_graphs=True, output=tmp_path / name, **settings), alone_on)
        assert replays == [0, 1] * 6  # resuming takes one step of its own
        history = read_metrics(tmp_path / name)
        curves.append([each[key] for each in history for key in ("train_loss", "val_loss")])
        gc.collect()
    assert curves[1] == pytest.approx(curves[0], rel=0 if alone_on == CPU else 1e-3)


@pytest.mark.parametrize("ranks", ["cpu"], indirect=True)
def test_the_peer_exchange_is_refused_on_the_cpu_before_anything_is_written(ranks, tmp_path):
    config = Config(width=4, exchange="peer", group_size=2, output=tmp_path / "run")
    for rank, printed in enumerate(ranks.run(run_on_rank, config)):
        assert printed.startswith(f"error: on rank {rank}: cnn can't train with exchange=peer")
        assert "the input is not on a GPU" in printed
    assert not config.output.exists()


def fail_on_rank_2(rank, config):
    """The other ranks join no collective, as if they were stuck in an exchange."""
    if rank.index == 2:
        too_wide = Examples(torch.ones(2, 3), torch.zeros(2, dtype=torch.long))
        with graphs_on("cpu"), pytest.raises(SystemExit, match=r"on rank 2: .*be multiplied"):
            in_parallel(nn.Linear(2, 2), config, too_wide)


@pytest.mark.parametrize("ranks", ["cpu"], indirect=True)
@pytest.mark.parametrize("key", ["memory_efficient", "cuda_graphs"])
def test_a_rank_that_fails_alone_in_a_trial_step_waits_for_no_other(ranks, key):
    ranks.run(fail_on_rank_2, Config(**{key: True}))


def test_a_model_that_overwrites_its_norms_outputs_needs_fuse_to_save_memory(alone, tmp_path):
    data, output = write_images(tmp_path / "photos", per_class=3), tmp_path / "run"
    model = "torchvision/shufflenet_v2_x0_5"
    config = Config(model=model, data=data, output=output, memory_efficient=True, **SMALL)
    with pytest.raises(SystemExit, match=r"memory_efficient=true fuse=false: .*in place"):
        train.run(config, CPU)
    assert not output.exists()
    train.run(dataclasses.replace(config, fuse=True, lr=1e-4), CPU)
    assert len(read_metrics(output)) == 1


def test_other_norms_say_that_they_ignore_the_options(alone, capsys):
    train.run(Config(width=4, epochs=1, batch_size=500, norm="local", exchange="peer"), CPU)
    assert "fuse, exchange and memory_efficient have no effect" in capsys.readouterr().out


def test_a_model_that_cant_be_captured_is_named(alone):
    class ReadsValue(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.sum().item()

    data = Examples(torch.randn(16, 2), torch.zeros(16, dtype=torch.long))
    with graphs_on("cpu"), pytest.raises(SystemExit, match=r"cuda_graphs=true: .*\.item\(\)"):
        train.train(ReadsValue(2, 2), data, Config(cuda_graphs=True))
