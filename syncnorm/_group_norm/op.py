"""The one way from Python into group norm's operators, and the Python kernels behind them."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._common import operators
from .._common.torch_compat import ProxyTorchDispatchMode
from . import meta, recompute, reference


def _general_call(name: str, input: Tensor, **arguments: Any) -> Any:
    for key, each in {"input": input, **arguments}.items():
        if isinstance(each, Tensor) and hasattr(each, "device_mesh"):
            raise NotImplementedError(f"{name} takes no DTensor, but {key} is one")
    return operators.overload(name)(input, **arguments)


operator = operators.callers(_general_call)


@_native.when_loaded
def _register(loaded: _native.Loaded) -> None:
    library = loaded.library
    for name, stage in reference.STAGES.items():
        operators.add_reference(loaded, name, stage)
    for name, stage in {**reference.STAGES, "instance_norm_fixed": reference.fixed}.items():
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
            operators.add_kernel(library, f"{name}_plain", key, stage)
    for name, shapes in meta.SHAPES.items():
        operators.add_kernel(library, name, "Meta", shapes)
    # torch.func.functionalize needs this of an operator that changes its arguments.
    library.impl("instance_norm", operators.overload("instance_norm").decompose, "Functionalize")
    backward = operators.overload("group_norm_backward")
    torch.library.register_torch_dispatch(
        backward, ProxyTorchDispatchMode, recompute.trace_backward
    )
    operators.COMPILED_STAGES += reference.STAGES
