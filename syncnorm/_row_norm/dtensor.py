"""The row norms on DTensors: each rank normalises the whole rows that it holds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._common.operators import overload


def on_local_rows(name: str, input: Any, arguments: dict[str, Any]) -> Any:
    if name == "row_norm_into":
        raise NotImplementedError("the in-place forms and out= don't take DTensors")
    tensors = {key: each for key, each in arguments.items() if isinstance(each, Tensor)}
    rows: dict[str, Any] = {"input": input}
    rows |= {"residual": tensors.pop("residual")} if "residual" in tensors else {}
    if not all(isinstance(each, DTensor) for each in rows.values()):
        raise TypeError("where any argument is a DTensor, the input and the residual must be too")
    for each in arguments.values():
        if isinstance(each, DTensor) and each.device_mesh != input.device_mesh:
            raise ValueError(
                f"an argument is on {each.device_mesh}, but the input is on {input.device_mesh}"
            )
    if (shape := rows.get("residual", input).shape) != input.shape:  # only some parts may differ
        raise RuntimeError(f"residual has shape {shape}, but the input has shape {input.shape}")

    # The other tensors are parameters, which have a row's shape.
    shapes = [arguments.get("normalized_shape"), *(each.shape for each in tensors.values())]
    leading = input.dim() - next((len(shape) for shape in shapes if shape is not None), 1)
    placements: list[Placement] = [
        each if type(each) is Shard and each.dim % input.dim() < leading else Replicate()
        for each in input.placements
    ]
    local = {key: _placed(each, placements).to_local() for key, each in rows.items()}
    local |= {key: _whole_parameter(each, input, placements) for key, each in tensors.items()}

    def distributed(result: Tensor) -> DTensor:
        return DTensor.from_local(
            result, input.device_mesh, placements, shape=input.shape, stride=_dense(input.shape)
        )

    results = overload(name)(**arguments | local)
    return distributed(results) if name == "row_norm" else tuple(map(distributed, results))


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
