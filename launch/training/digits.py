"""scikit-learn's copy of the UCI handwritten digits: 1,797 images of 8 x 8 pixels."""

from typing import NamedTuple

import torch
from torch import Tensor

CLASSES = 10


class Examples(NamedTuple):
    images: Tensor
    labels: Tensor


def load_splits(device: torch.device) -> tuple[Examples, Examples]:
    """The training set, and a test set of every fifth image."""
    from sklearn.datasets import load_digits  # slow to import, and image folders don't need it

    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32, device=device).unsqueeze(1)
    labels = torch.tensor(digits.target, device=device)
    held_out = torch.arange(len(labels), device=device) % 5 == 0
    return (
        Examples(images[~held_out], labels[~held_out]),
        Examples(images[held_out], labels[held_out]),
    )
