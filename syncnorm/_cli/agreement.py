"""A few synchronised training steps, held against one process that has all the data."""

import functools
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._batch_norm.modules import SyncBatchNorm
from .._exchange.groups import Exchange
from .._group_norm.modules import GroupNorm
from .._row_norm.modules import AddRMSNorm, LayerNorm

STEPS = 4
TOLERANCE = 1e-4  # of a tensor's largest value; float32's rounding comes to about 1e-6

_BATCH_SIZES = (2, 5, 0, 3)  # they move on by one rank at each step
_CHANNELS, _GROUPS, _SIDE = 32, 4, 6
_EPS, _LEARNING_RATE = 1e-5, 0.1


class _Network(nn.Module):
    """Batch norm and group norm in both layouts, then both row norms, from torch's own layers."""

    def __init__(self) -> None:
        super().__init__()
        self.planes: nn.Module = nn.BatchNorm2d(_CHANNELS, _EPS)
        self.columns: nn.Module = nn.BatchNorm2d(_CHANNELS, _EPS)
        self.plane_groups: nn.Module = nn.GroupNorm(_GROUPS, _CHANNELS, _EPS)
        self.column_groups: nn.Module = nn.GroupNorm(_GROUPS, _CHANNELS, _EPS)
        self.layer_norm: nn.Module = nn.LayerNorm(_CHANNELS, _EPS)
        self.rms_norm: nn.Module = nn.RMSNorm(_CHANNELS, _EPS)
        self.mixers = nn.Parameter(torch.empty(2, _CHANNELS, _CHANNELS))

    def forward(self, images: Tensor) -> Tensor:
        # Without its SiLU, the next batch norm would cancel the group norm's bias and its gradient.
        planes = self._with_silu(self.plane_groups, self._with_silu(self.planes, images))
        columns = self._mix(0, planes.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        pixels = self.column_groups(self.columns(columns)).permute(0, 2, 3, 1)
        return self._add_and_rms_norm(self._mix(1, self.layer_norm(pixels)), pixels)

    def _mix(self, index: int, pixels: Tensor) -> Tensor:
        """In float64, so that no TF32 setting can be taken for a fault."""
        return (pixels.double() @ self.mixers[index].double()).to(pixels.dtype)

    def _with_silu(self, norm: nn.Module, images: Tensor) -> Tensor:
        return nn.functional.silu(norm(images))

    def _add_and_rms_norm(self, input: Tensor, residual: Tensor) -> Tensor:
        output: Tensor = self.rms_norm(input + residual)
        return output


class _SynchronisedNetwork(_Network):
    """The same function, from syncnorm's layers."""

    def __init__(self, group: dist.ProcessGroup, exchange: Exchange) -> None:
        super().__init__()
        batch_norm = functools.partial(
            SyncBatchNorm, _CHANNELS, _EPS, process_group=group, exchange=exchange
        )
        self.planes, self.columns = batch_norm(activation="silu"), batch_norm()
        self.plane_groups = GroupNorm(_GROUPS, _CHANNELS, _EPS, activation="silu")
        self.column_groups = GroupNorm(_GROUPS, _CHANNELS, _EPS)
        self.layer_norm, self.rms_norm = LayerNorm(_CHANNELS, _EPS), AddRMSNorm(_CHANNELS, _EPS)

    def _with_silu(self, norm: nn.Module, images: Tensor) -> Tensor:
        output: Tensor = norm(images)
        return output

    def _add_and_rms_norm(self, input: Tensor, residual: Tensor) -> Tensor:
        output: Tensor = self.rms_norm(input, residual)[0]
        return output


def largest_errors(
    device: torch.device, group: dist.ProcessGroup, exchange: Exchange
) -> dict[str, float]:
    """By kind of result, over every step and rank of the job. Every rank gets the same answer."""
    generator = torch.Generator().manual_seed(0)
    alone, together = _Network(), _SynchronisedNetwork(group, exchange)
    with torch.no_grad():
        for parameter in alone.parameters():
            is_matrix = parameter.dim() > 1
            parameter.normal_(0.0 if is_matrix else 1.0, 0.25, generator=generator)
    together.load_state_dict(alone.state_dict())
    alone.double()
    together.to(device)

    errors: dict[str, float] = {}
    for images, targets, own in _batches(generator, group):
        count = targets.numel()
        expected = _step(alone, images.double(), targets.double(), count, None)
        images, targets = images[own].to(device), targets[own].to(device)
        actual = _step(together, images, targets, count, group)
        for kind, tensors in actual.items():
            part = own if kind in ("outputs", "input gradients") else slice(None)
            for ours, right in zip(tensors, expected[kind], strict=True):
                errors[kind] = max(errors.get(kind, 0.0), _error(ours, right, part))

    worst = torch.tensor(list(errors.values()), dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return dict(zip(errors, worst.tolist(), strict=True))


def _batches(
    generator: torch.Generator, group: dist.ProcessGroup
) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """All ranks' images and targets, and which of them are this rank's."""
    rank, ranks = group.rank(), group.size()
    for step in range(STEPS):
        sizes = [_BATCH_SIZES[(each + step) % len(_BATCH_SIZES)] for each in range(ranks)]
        if not any(sizes):
            sizes[0] = 1
        # Each image has a mean of its own, so that one rank's statistics are far from the whole's.
        images = torch.randn(sum(sizes), _CHANNELS, _SIDE, _SIDE, generator=generator)
        images += torch.randn(sum(sizes), _CHANNELS, 1, 1, generator=generator) + 1
        targets = torch.randn(sum(sizes), _SIDE, _SIDE, _CHANNELS, generator=generator)
        yield images, targets, slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def _step(
    network: _Network, images: Tensor, targets: Tensor, count: int, group: dist.ProcessGroup | None
) -> dict[str, list[Tensor]]:
    """One step of SGD on the mean squared error over all ranks' `count` targets."""
    parameters = list(network.parameters())
    output = network(images.requires_grad_())
    loss = (output - targets).square().sum() / count
    image_gradient, *gradients = torch.autograd.grad(loss, [images, *parameters])
    with torch.no_grad():
        if group is not None:
            joined = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(joined, group=group)
            parts = joined.split([parameter.numel() for parameter in parameters])
            gradients = [part.view_as(each) for part, each in zip(parts, parameters, strict=True)]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(gradient, alpha=_LEARNING_RATE)
    return {
        "outputs": [output],
        "input gradients": [image_gradient],
        "parameter gradients": gradients,
        "trained parameters": list(parameters),
        "running statistics": list(network.buffers()),
    }


def _error(ours: Tensor, right: Tensor, part: slice) -> float:
    ours, right = (torch.atleast_1d(each.detach().cpu().double()) for each in (ours, right))
    if ours.shape != right[part].shape:
        return math.inf
    if ours.numel() == 0:
        return 0.0
    error = float((ours - right[part]).abs().max() / right.abs().max())
    return math.inf if math.isnan(error) else error  # a maximum may drop a NaN
