"""The row norms on DTensors: each rank normalises the whole rows that it holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._common.operators import overload

_LIKE_INPUT = ("residual", "gate")
_BROADCAST = ("input_scale", "scale", "shift")


def on_local_rows(name: str, input: Any, arguments: dict[str, Any]) -> Any:
    if name == "row_norm_into":
        raise NotImplementedError("the in-place forms and out= don't take DTensors")
    tensors = {key: each for key, each in arguments.items() if isinstance(each, Tensor)}
    rows: dict[str, Any] = {"input": input}
    rows |= {key: tensors.pop(key) for key in _LIKE_INPUT if key in tensors}
    if not all(isinstance(each, DTensor) for each in rows.values()):
        names = " and the ".join(rows)
        raise TypeError(f"where any argument is a DTensor, the {names} must be too")
    for each in arguments.values():
        if isinstance(each, DTensor) and each.device_mesh != input.device_mesh:
            raise ValueError(
                f"an argument is on {each.device_mesh}, but the input is on {input.device_mesh}"
            )
    _check_shapes(rows | tensors, input.shape)

    parameters = [each for key, each in tensors.items() if key not in _BROADCAST]
    shapes = [arguments.get("normalized_shape"), *(each.shape for each in parameters)]
    leading = input.dim() - next((len(shape) for shape in shapes if shape is not None), 1)
    placements: list[Placement] = [
        each if type(each) is Shard and each.dim % input.dim() < leading else Replicate()
        for each in input.placements
    ]
    local = {key: _placed(each, placements).to_local() for key, each in rows.items()}
    local |= {key: _local_part(each, input, placements) for key, each in tensors.items()}

    def distributed(result: Tensor) -> DTensor:
        return DTensor.from_local(
            result, input.device_mesh, placements, shape=input.shape, stride=_dense(input.shape)
        )

    results = overload(name)(**arguments | local)
    return distributed(results) if isinstance(results, Tensor) else tuple(map(distributed, results))


def _check_shapes(tensors: dict[str, Tensor], whole: torch.Size) -> None:
    """The operator sees only a rank's parts, which may fit where the whole tensors don't."""
    for key, tensor in tensors.items():
        shape = tensor.shape
        if key in _LIKE_INPUT and shape != whole:
            raise RuntimeError(f"{key} has shape {shape}, but the input has shape {whole}")
        pairs = zip(reversed(shape), reversed(whole), strict=False)
        if key in _BROADCAST and any(size != 1 and size != full for size, full in pairs):
            raise RuntimeError(
                f"{key} has shape {shape}, which doesn't broadcast to the input's shape {whole}"
            )


def _placed(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if tensor.placements == tuple(placements):
        return tensor
    return tensor.redistribute(placements=placements)


def _local_part(operand: Tensor, input: DTensor, placements: list[Placement]) -> Tensor:
    """What this rank's rows need of a tensor that broadcasts to the input, as a parameter does.

    Where ranks with different rows share its values, its gradient is a partial sum.
    """

    def of_gradient(placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        dim = placement.dim % input.dim() - input.dim() + operand.dim()
        return Shard(dim) if dim >= 0 and operand.size(dim) != 1 else Partial()

    gradient = [of_gradient(each) for each in placements]
    values = [Replicate() if each.is_partial() else each for each in gradient]
    if not isinstance(operand, DTensor):  # its backward then completes the sum
        operand = DTensor.from_local(operand, input.device_mesh, [Replicate() for _ in placements])
    return _placed(operand, values).to_local(grad_placements=gradient)


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)
