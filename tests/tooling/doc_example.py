"""Runs the example in the given file, in that file's folder, with the names that it assumes."""

import ast
import importlib
import os
import sys
from pathlib import Path

import torch
from torch import nn

import syncnorm
from tests.examples import tiny

CHANNELS, WIDTH = 4, 4096


def model():
    layers = nn.Conv2d(3, CHANNELS, 1), nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.LayerNorm(4)
    return nn.Sequential(*layers)


def batches():
    return [torch.randn(2, 3, 4, 4) for _ in range(3)]


def ddp():
    syncnorm.init_distributed()
    return nn.parallel.DistributedDataParallel(syncnorm.convert(model(), exchange="collective"))


def train_on():
    trained = assumed("ddp")
    return lambda batch: trained(batch).sum().backward()


def lightning():
    sys.modules["mpi4py"] = None  # or Lightning starts MPI, which listens on every interface
    return importlib.import_module("lightning")


class MyFusedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.epsilon = nn.Parameter(torch.ones(WIDTH)), 1e-6


PRELUDE = {
    "syncnorm": lambda: syncnorm,
    "torch": lambda: torch,
    "nn": lambda: nn,
    "dist": lambda: torch.distributed,
    "torchvision": lambda: importlib.import_module("torchvision"),
    "lightning": lightning,
    "Join": lambda: importlib.import_module("torch.distributed.algorithms").Join,
    "MyFusedNorm": lambda: MyFusedNorm,
    "device": lambda: torch.device("cpu"),
    "model": model,
    "ddp": ddp,
    "train_on": train_on,
    "batches": batches,
    "loader": batches,
    "x": lambda: torch.randn(2, WIDTH),
    "residual": lambda: torch.randn(2, WIDTH),
    "classifier_name": lambda: tiny.save_classifier("classifier"),
    "llm_name": lambda: tiny.save_llm("llm"),
    "training_args": tiny.training_args,
    "train_dataset": tiny.labelled_images,
    "token_batches": tiny.token_batches,
    "DetectionTrainer": lambda: tiny.DetectionTrainer,
}
_names = {"__name__": "example"}


def assumed(name):
    if name not in _names:
        _names[name] = PRELUDE[name]()
    return _names[name]


def run(file):
    os.chdir(file.parent)
    tree = ast.parse(file.read_text())
    # Only those that it uses, so that an example that starts a process group finds none.
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in PRELUDE:
            assumed(node.id)
    exec(compile(tree, file, "exec"), _names)


if __name__ == "__main__":
    run(Path(sys.argv[1]).resolve())
