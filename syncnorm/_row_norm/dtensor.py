"""The row norms on DTensors: each rank normalises the whole rows that it holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Positions(NamedTuple):
    """Among an operator's arguments."""

    rows: tuple[int, ...]
    parameters: tuple[int, ...]
    normalized_shape: int | None


_OPERATORS = {
    "row_norm": _Positions((0,), (2, 3), 1),
    "add_row_norm": _Positions((0, 1), (4, 5, 2), 3),
    "dual_layer_norm": _Positions((0,), (1, 2, 3, 4), None),
}


def on_local_rows(name: str, operator: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if name not in _OPERATORS:
        raise NotImplementedError("the in-place forms and out= don't take DTensors")
    positions, local = _OPERATORS[name], list(arguments)
    rows = [index for index in positions.rows if arguments[index] is not None]
    parameters = [index for index in positions.parameters if arguments[index] is not None]
    input = arguments[0]
    if not all(isinstance(arguments[index], DTensor) for index in rows):
        raise TypeError("where any argument is a DTensor, the input and the residual must be too")
    for each in arguments:
        if isinstance(each, DTensor) and each.device_mesh != input.device_mesh:
            raise ValueError(
                f"an argument is on {each.device_mesh}, but the input is on {input.device_mesh}"
            )
    if (residual := arguments[rows[-1]]).shape != input.shape:  # only some ranks' parts may differ
        raise RuntimeError(
            f"residual has shape {residual.shape}, but the input has shape {input.shape}"
        )

    leading = input.dim() - _row_dims(positions, arguments)
    placements: list[Placement] = [
        each if type(each) is Shard and each.dim % input.dim() < leading else Replicate()
        for each in input.placements
    ]
    for index in rows:
        local[index] = _placed(arguments[index], placements).to_local()
    for index in parameters:
        local[index] = _whole_parameter(arguments[index], input, placements)

    def distributed(result: Tensor) -> DTensor:
        return DTensor.from_local(
            result, input.device_mesh, placements, shape=input.shape, stride=_dense(input.shape)
        )

    results = operator(*local)
    return distributed(results) if name == "row_norm" else tuple(map(distributed, results))


def _row_dims(positions: _Positions, arguments: Sequence[Any]) -> int:
    index = positions.normalized_shape
    if index is not None and arguments[index] is not None:
        return len(arguments[index])
    dims = [arguments[each].dim() for each in positions.parameters if arguments[each] is not None]
    return dims[0] if dims else 1


def _placed(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if tensor.placements == tuple(placements):
        return tensor
    return tensor.redistribute(placements=placements)


def _whole_parameter(parameter: Tensor, input: DTensor, placements: list[Placement]) -> Tensor:
    """Its gradient is a partial sum along each dimension of the mesh that divides the rows."""
    everywhere: list[Placement] = [Replicate() for _ in placements]
    if not isinstance(parameter, DTensor):  # its backward then completes the sum
        parameter = DTensor.from_local(parameter, input.device_mesh, everywhere)
    summed = [Partial() if each.is_shard() else Replicate() for each in placements]
    return _placed(parameter, everywhere).to_local(grad_placements=summed)


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)
