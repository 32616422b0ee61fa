"""Whole training runs: under DDP in the worker processes, and as the program under torchrun."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
import train
from tests.support.jobs import ROOT
from training.digits import CLASSES, load_splits
from training.model import residual_cnn

STEPS = 20


def loss_curve(device, wrap, share=slice(None)):
    """Train on joint batches of 8 images, of which this process sees `share`."""
    torch.manual_seed(0)
    model = wrap(residual_cnn(8, CLASSES).to(device))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    data, _ = load_splits(device)
    losses = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in torch.arange(8 * STEPS).view(STEPS, 8)[:, share]:
            loss = nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return torch.tensor(losses)


def loss_curve_of_rank(rank, synchronised):
    def wrap(model):
        return DistributedDataParallel(syncnorm.convert(model) if synchronised else model)

    return loss_curve(rank.device, wrap, slice(2 * rank.index, 2 * rank.index + 2))


def test_four_ranks_of_two_follow_one_process_of_eight(ranks):
    alone = loss_curve(torch.device(ranks.device), lambda model: model)
    synchronised, unsynchronised = (
        torch.stack(ranks.run(loss_curve_of_rank, flag)).mean(dim=0) for flag in (True, False)
    )
    assert alone[-5:].mean() < alone[:5].mean()
    assert (synchronised - alone).abs().max() < 1e-3
    assert (unsynchronised - alone).abs().max() > 1e-1


def run_program(launcher, config, device, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, *launcher, ROOT / "launch/train.py", config]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def accuracy(result):
    assert result.returncode == 0, result.stderr
    (percent,) = re.findall(r"Test accuracy: ([\d.]+)%", result.stdout)
    return float(percent)


def test_the_demo_reaches_97_percent_under_torchrun(device, monkeypatch, tmp_path):
    for unneeded in ("matplotlib", "PIL", "timm", "torchvision"):
        (tmp_path / f"{unneeded}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    torchrun = [ROOT / "tests/support/loopback_torchrun.py", "--nproc-per-node=2"]
    result = run_program(torchrun, ROOT / "configs/digits.yaml", device, monkeypatch)
    assert accuracy(result) >= 97
    assert f"on {device} over {'nccl' if device == 'cuda' else 'gloo'}" in result.stdout
    assert "100%" in result.stderr
    sharing = device == "cuda" and torch.cuda.device_count() == 1
    assert ("2 ranks share 1 GPU" in result.stdout) == sharing


@pytest.mark.gpu
def test_the_mixed_precision_demo_under_plain_python(monkeypatch):
    assert accuracy(run_program([], ROOT / "configs/digits_bf16.yaml", "cuda", monkeypatch)) >= 97


def test_the_transformer_learns_through_the_fused_add(device, monkeypatch):
    torchrun = [ROOT / "tests/support/loopback_torchrun.py", "--nproc-per-node=2"]
    launcher = torchrun if device == "cpu" else []  # ranks that share a GPU are slow
    config = ROOT / "configs/digits_transformer.yaml"
    assert accuracy(run_program(launcher, config, device, monkeypatch)) >= 95


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"device": None, "timeout": None}),
        (["device=cpu", "timeout=90"], {"device": "cpu", "timeout": 90}),
    ],
)
def test_the_device_and_the_timeout_reach_init_distributed(monkeypatch, overrides, expected):
    monkeypatch.setattr(syncnorm, "init_distributed", lambda **options: sys.exit(options))
    monkeypatch.setattr(sys, "argv", ["train.py", str(ROOT / "configs/digits.yaml"), *overrides])
    with pytest.raises(SystemExit) as stopped:
        train.main()
    assert stopped.value.code == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("device: cuda", "this process sees 0 GPU(s)"), ("device: gpu", "device must be auto or")],
)
def test_a_device_that_cant_be_used_is_named(tmp_path, monkeypatch, text, message):
    config = tmp_path / "run.yaml"
    config.write_text(text)
    result = run_program([], config, "cpu", monkeypatch)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_batch_larger_than_the_data_is_named(tmp_path, monkeypatch):
    config = tmp_path / "huge.yaml"
    config.write_text("batch_size: 5000")
    result = run_program([], config, "cpu", monkeypatch)
    assert result.returncode == 1
    assert "batch_size 5000 on 1 ranks is more than the 1437 training images" in result.stderr
    assert "Traceback" not in result.stderr
