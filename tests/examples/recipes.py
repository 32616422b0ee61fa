"""Runs the code of docs/recipes.md. As a program, it is one rank of two recipes."""

import os
import sys

import torch

import syncnorm
from tests.examples import tiny
from tests.support.jobs import ROOT
from tests.support.pages import python_blocks


def follow(word, **names):
    """Runs the one block that has the word, and returns its variables."""
    (block,) = (each for each in python_blocks([ROOT / "docs/recipes.md"]) if word in each.code)
    names |= {"syncnorm": syncnorm, "torch": torch}
    exec(block.code, names)
    return names


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    follow(
        "trainer.train()",
        classifier_name="classifier",
        training_args=tiny.training_args(),
        train_dataset=tiny.labelled_images(),
    )
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(tiny.images(), batch_size=2)
    follow("Accelerator()", model=tiny.Detector(), loader=loader)
    torch.distributed.destroy_process_group()
