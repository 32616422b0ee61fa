"""The one way from Python into batch norm's operator, and the Python kernels behind it."""

from typing import Any

from torch import Tensor

from .. import _native
from .._common import operators
from .._common.activations import Activation, is_invertible, kind_and_slope
from .._exchange import communicators, desync_check, peers
from .._exchange.groups import Exchange, route_of
from . import compile, meta, reference, transforms


def check_options(
    activation: Activation, memory_efficient: bool, exchange: Exchange
) -> tuple[int, float, int]:
    """Returns the activation's kind and slope, and the route."""
    kind, slope = kind_and_slope(activation)
    route = route_of(exchange)
    if memory_efficient and not is_invertible(kind, slope):
        raise ValueError(
            f"memory_efficient=True runs backward from the output, but the activation "
            f"{activation!r} can't be inverted. It takes none, or a leaky ReLU of positive slope."
        )
    return kind, slope, route


def refuse_dtensor(input: Tensor) -> None:
    if hasattr(input, "device_mesh"):
        raise NotImplementedError("sync_batch_norm takes no DTensor: pass its to_local()")


def _general_call(name: str, input: Tensor, **arguments: Any) -> Any:
    return operators.overload(name)(input, **arguments)


operator = operators.callers(_general_call)


def _run_released(call: operators.Call) -> Any:
    """The operator `batch_norm`, which programs that were exported in training mode may hold."""
    arguments = vars(call)
    peer, even_alone = arguments.pop("peer"), arguments.pop("even_alone")
    arguments["route"] = route_of("peer" if peer else "collective" if even_alone else "auto")
    arguments["from_output"] = arguments.pop("memory_efficient")
    return _general_call("sync_batch_norm", **arguments)


@_native.when_loaded
def _register(loaded: _native.Loaded) -> None:
    library, composite = loaded.library, "CompositeImplicitAutograd"
    for name, stage in reference.STAGES.items():
        operators.add_reference(loaded, name, stage)
    for name, shapes in meta.SHAPES.items():
        operators.add_kernel(library, name, "Meta", shapes)
    for name, kernel in transforms.KERNELS.items():
        for key in (composite, "FuncTorchBatchedDecomposition", "Batched"):
            operators.add_kernel(library, name, key, kernel)
    for name in "sync_batch_norm", "batch_norm_transformable":  # torch.func.functionalize needs it
        library.impl(name, operators.overload(name).decompose, "Functionalize")
    operators.add_kernel(library, "batch_norm", composite, _run_released)
    library.impl("batch_norm_connect_peers", peers.connect_peers, composite)
    library.impl("batch_norm_connect_communicator", communicators.connect_communicator, composite)
    library.impl("batch_norm_check_desync", desync_check.check_desync, composite)
    compile.register(library)
    operators.COMPILED_STAGES += (*reference.STAGES, *compile.EXCHANGES)
