"""The ways to run one model: a choice of norms, which runs eagerly, compiled or in CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from architectures import Architecture, tensors_in
from step_timing import TrainingStep
from syncnorm._cli.speed import TorchSyncBatchNorm
from syncnorm._common.torch_compat import BatchNormBase

# The options of syncnorm.convert.
CONVERSIONS: dict[str, dict[str, Any]] = {
    "unfused": {"exchange": "collective"},
    "collective": {"exchange": "collective", "fuse": True},
    "peer": {"exchange": "peer", "fuse": True},
    "local": {"exchange": "local", "fuse": True},
    "autocast": {"exchange": "collective", "fuse": True, "out_dtype": "autocast"},
}


class Variant(NamedTuple):
    norms: str
    mode: str


VARIANTS = {
    norms if mode == "eager" else f"{norms}_{mode}": Variant(norms, mode)
    for mode in ("eager", "compiled", "graphed")
    for norms in ("no_norm", "torch", "torch_sync", *CONVERSIONS)
}


def is_norm(layer: nn.Module) -> bool:
    is_torchs = isinstance(layer, BatchNormBase | nn.LayerNorm | nn.GroupNorm)
    return is_torchs or type(layer).__name__.endswith(("RMSNorm", "FrozenBatchNorm2d"))


def _replace_forward(norm: nn.Module, normalise: Callable[[Tensor], Tensor]) -> None:
    """The layers that a norm holds, as timm's holds its activation, still run after it."""
    held = tuple(norm.children())

    def forward(input: Tensor) -> Tensor:
        output = normalise(input)
        for layer in held:
            output = layer(output)
        return output

    norm.forward = forward if held else normalise


def set_norms(model: nn.Module, norms: str) -> None:
    if norms in CONVERSIONS:
        syncnorm.convert(model, **CONVERSIONS[norms])
    synchronised: Any = TorchSyncBatchNorm.forward  # it reads only what any batch norm has
    for layer in model.modules():
        if norms == "no_norm" and is_norm(layer):
            _replace_forward(layer, lambda input: input)
        elif norms == "torch_sync" and isinstance(layer, BatchNormBase):
            _replace_forward(layer, functools.partial(synchronised, layer))


def new_inputs(architecture: Architecture, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(
        each.contiguous(memory_format=torch.channels_last) if each.dim() == 4 else each
        for each in architecture.new_inputs(device)
    )


def new_model(architecture: Architecture, variant: Variant, inputs: tuple[Tensor, ...]) -> Any:
    device = inputs[0].device
    model: Any = architecture.new_model(device)
    model.to(memory_format=torch.channels_last)
    set_norms(model, variant.norms)
    if variant.mode == "compiled":
        return torch.compile(model, dynamic=False)
    if variant.mode == "graphed" and variant.norms in CONVERSIONS:
        with torch.autocast(device.type, torch.bfloat16):
            return syncnorm.graphed(model, *inputs)
    if variant.mode == "graphed":
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return torch.cuda.make_graphed_callables(model, inputs, allow_unused_input=True)
    return model


def mean_square(output: object) -> Tensor:
    """A loss that suits any model, and gives its outputs dense gradients."""
    losses = (each.float().square().mean() for each in tensors_in(output) if each.requires_grad)
    return functools.reduce(torch.add, losses)


def new_step(
    model: nn.Module, inputs: tuple[Tensor, ...], *, data_parallel: bool, **ddp_options: Any
) -> TrainingStep:
    if not data_parallel:
        return TrainingStep(model, inputs, mean_square)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    return TrainingStep(
        DistributedDataParallel(model, **ddp_options), inputs, mean_square, optimiser
    )
