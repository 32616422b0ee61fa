"""The one way from Python into the row norms' operators, and the Python kernels behind them."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._common import operators, torch_compat
from . import compile, meta, reference

_INTO_ARGUMENTS: dict[str, Any] = {}


def _general_call(name: str, input: Any, **arguments: Any) -> Any:
    """This also unwraps the kinds of tensor that the operators don't know."""
    overload = operators.overload(name)
    with torch_compat.DisableTorchFunction():  # a subclass or a mode should see the operator alone
        is_nested = isinstance(input, Tensor) and input.is_nested
    if is_nested and name == "row_norm":
        return _on_nested_rows(overload, input, arguments)
    tensors = [each for each in (input, *arguments.values()) if isinstance(each, Tensor)]
    if any(hasattr(each, "device_mesh") for each in tensors):
        from .dtensor import on_local_rows  # importing DTensor takes half a second

        return on_local_rows(name, input, arguments)
    if name == "row_norm_into":  # torch.compile refuses a strided tensor under the keyword `out`
        return overload(*{**_INTO_ARGUMENTS, "input": input, **arguments}.values())
    results = overload(input, **arguments)
    # An exported program keeps our operators, which follow autocast when it runs.
    if torch.compiler.is_dynamo_compiling() and not (is_nested or torch_compat.is_exporting()):
        results = compile.choose(name, results, input, arguments)
    return (results[0], results[1]) if name == "add_row_norm" else results  # torch.fx gives a proxy


# operator(name)(input, **arguments) calls one of the operators of csrc/ops/library.cpp.
operator = operators.callers(_general_call)


def _on_nested_rows(norm: Any, input: Any, arguments: dict[str, Any]) -> Tensor:
    if input.layout != torch.jagged:
        return torch.nested.as_nested_tensor([norm(x, **arguments) for x in input.unbind()])
    ragged_dim = torch_compat.ragged_dim(input)
    if input.dim() - len(arguments["normalized_shape"]) <= ragged_dim:
        raise RuntimeError("normalized_shape can't include the input's ragged dimension")
    values = norm(input.values(), **arguments)
    return torch.nested.nested_tensor_from_jagged(
        values, input.offsets(), input.lengths(), ragged_dim
    )


@_native.when_loaded
def _register(loaded: _native.Loaded) -> None:
    _INTO_ARGUMENTS.update(torch_compat.arguments_of(operators.overload("row_norm_into")))
    operators.COMPILED_STAGES.extend(reference.STAGES)
    for name, stage in reference.STAGES.items():
        operators.add_reference(loaded, name, stage)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
            operators.add_kernel(loaded.library, f"{name}_plain", key, stage)
    for name, shapes in meta.SHAPES.items():
        operators.add_kernel(loaded.library, name, "Meta", shapes)
