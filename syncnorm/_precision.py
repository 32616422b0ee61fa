"""The precision that the plain-torch stages compute in."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
