"""Small image folders, and runs of the training program inside the tests' own processes."""

import contextlib
import io
import json

import numpy as np
import torch
from PIL import Image

import train
from training.config import ConfigError
from training.failures import RunError

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SMALL = {"width": 4, "image_size": 8, "batch_size": 2, "epochs": 1, "workers": 0}


def write_images(root, per_class, classes=tuple(COLOURS)):
    """Noisy images of each class's colour, in several sizes."""
    noise = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = noise.normal(COLOURS[name], 40, (24 + index % 5, 32, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def run_on_rank(rank, config):
    """What the rank printed, or the error that it stopped with."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            train.run(config, rank.device)
    except (ConfigError, RunError) as error:
        return f"error: {error}"
    except SystemExit as stopped:
        return stopped.code
    return printed.getvalue()


def read_checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def without_speed(history):
    return [{k: v for k, v in record.items() if k != "images_per_second"} for record in history]


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
