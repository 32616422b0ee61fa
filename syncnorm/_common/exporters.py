"""The errors for exporters that don't know syncnorm's operators."""

from typing import NoReturn

import torch
from torch import nn


def refuse_scripting(layer: nn.Module) -> NoReturn:
    """As `__prepare_scriptable__`, which torch.jit.script calls first."""
    raise RuntimeError(
        f"TorchScript can't compile a {type(layer).__name__} that runs on syncnorm's kernels: "
        f"call syncnorm.revert(model) first"
    )


def refuse_onnx_export() -> None:
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError("ONNX lacks syncnorm's operators: call syncnorm.revert(model) first")
