"""What torch.compile must be told of batch norm's exchanges and buffers.

Every rank compiles its own graph, and Inductor orders independent operators by their sizes. So as a
graph is traced, each exchange is made to depend on the collective before it, and the reverse.

A training layer is one operator a direction. Where the compiler might repeat or drop its forward,
that is taken apart into the stages, so that the exchange can be kept apart from the arithmetic.
"""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from .._common import torch_compat
from .._common.operators import by_name, call_with
from .._common.torch_compat import ProxyTorchDispatchMode, in_backward
from .recompute import recompute_output

# torch.distributed's calls, as they are traced. Inductor keeps these in order among themselves.
_COLLECTIVES = (
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "all_to_all_single",
    "broadcast",
)
EXCHANGES = (
    *("batch_norm_forward", "batch_norm_backward"),
    *("batch_norm_joint_statistics", "batch_norm_joint_gradients"),
)
_BUFFERS = ("running_mean", "running_var", "batches_tracked")


@dataclasses.dataclass
class _Collective:
    result: Tensor  # of ours, a small one
    is_ours: bool
    in_backward: bool


_latest: weakref.WeakKeyDictionary[fx.Graph, _Collective] = weakref.WeakKeyDictionary()


def register(library: torch.library.Library) -> None:
    def add_rule(operator: Any, mode: type, rule: Any) -> None:
        torch.library.register_torch_dispatch(operator.default, mode, rule)

    ours = torch.ops.syncnorm
    for name in EXCHANGES:
        # An empty rank may use none of its results, while the other ranks wait for its message.
        fx.node.has_side_effect(getattr(ours, name).default)
    # An operator that changes buffers is wrapped in another before the proxy mode sees it.
    add_rule(ours.batch_norm_forward, torch_compat.FunctionalTensorMode, _trace_forward)
    add_rule(ours.batch_norm_output, torch_compat.FunctionalTensorMode, _trace_output)
    add_rule(ours.batch_norm_backward, ProxyTorchDispatchMode, _trace_backward)
    for exchange in ours.batch_norm_joint_statistics, ours.batch_norm_joint_gradients:
        add_rule(exchange, ProxyTorchDispatchMode, _trace_exchange)
    for name in _COLLECTIVES:
        add_rule(torch_compat.traced_collective(name), ProxyTorchDispatchMode, _trace_other)
    for stage in ours.batch_norm_parameter_gradients, ours.batch_norm_data_gradient:
        add_rule(stage, ProxyTorchDispatchMode, _trace_gradients)
    # Copies that the compiler can't see through.
    library.impl("copy_after", lambda tensor, _: tensor.clone(), "CompositeExplicitAutograd")
    library.impl("snapshot", torch.stack, "CompositeExplicitAutograd")


def _trace_forward(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    call = by_name(operator, arguments, keywords)
    # The partitioner copies a node with a side effect into backward, if that has all its arguments.
    # It never has all the buffers.
    has_buffers = all(call[name] is not None for name in _BUFFERS)
    proxy_mode = torch_compat.get_proxy_mode()
    may_be_moved = not has_buffers or _may_be_recomputed() or _traces_backward(proxy_mode)
    if may_be_moved or torch_compat.is_exporting():
        first = "batch_norm_statistics" if call["group"] is None else "batch_norm_joint_statistics"
        with mode:
            return call_with("batch_norm_output", call | {"message": call_with(first, call)})
    is_ordered = proxy_mode and call["group"] is not None
    if is_ordered and (latest := _follows(proxy_mode)):
        call["after"] = torch_compat.as_functional(mode, latest.result)
    results = mode.__torch_dispatch__(operator, types, tuple(call.values()), {})
    if proxy_mode and results is not NotImplemented:
        moments = torch_compat.inside_functional(mode, results[1])
        (node,) = torch_compat.traced_node(proxy_mode, moments).all_input_nodes
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # whatever the partitioner's settings
        if is_ordered:
            _record(proxy_mode, moments, True)
    return results


def _trace_backward(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    if by_name(operator, arguments, keywords)["group"] is None:
        return _trace_gradients(mode, operator, types, arguments, keywords)
    results = _trace_exchange(mode, operator, types, arguments, keywords)
    if results is not NotImplemented:
        _record(mode, results[1], True)  # the weight's gradient
    return results


def _trace_exchange(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    if operator is not torch.ops.syncnorm.batch_norm_joint_statistics.default:
        recompute_output(mode, by_name(operator, arguments, keywords))
    if latest := _follows(mode):
        keywords = {**keywords, "after": latest.result}
    results = mode.__torch_dispatch__(operator, types, arguments, keywords)
    if results is not NotImplemented and _traces_backward(mode):
        # The partitioner would move it to forward if the gradient that it gets is a constant.
        # That may be so on an empty rank alone, as the gradient of an empty layer norm's input is.
        node = mode.tracer.graph.find_nodes(op="call_function", target=operator)[-1]
        torch_compat.keep_in_backward(node)
    return _record(mode, results, True)


def _traces_backward(mode: Any) -> bool:
    """Not `in_backward`, which also holds if a checkpoint's second pass compiles a forward."""
    placeholders = mode.tracer.graph.find_nodes(op="placeholder") if mode else ()
    return any(map(torch_compat.is_backward_node, placeholders))  # marked once forward is traced


def _trace_gradients(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    recompute_output(mode, by_name(operator, arguments, keywords))
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def _trace_other(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    latest = _follows(mode)
    if latest and latest.is_ours:
        sent = arguments[0]
        with mode:
            copy = torch.ops.syncnorm.copy_after.default(_first(sent), latest.result)
        arguments = (copy if isinstance(sent, Tensor) else [copy, *sent[1:]], *arguments[1:])
    return _record(mode, mode.__torch_dispatch__(operator, types, arguments, keywords), False)


def _follows(mode: Any) -> _Collective | None:
    """Backward comes after forward anyway, and shouldn't keep a large result to say so."""
    latest = _latest.get(mode.tracer.graph)
    return latest if latest and (latest.is_ours or latest.in_backward == in_backward()) else None


def _record(mode: Any, results: Any, is_ours: bool) -> Any:
    if results is not NotImplemented and results is not None:  # a tensor subclass goes first
        _latest[mode.tracer.graph] = _Collective(_first(results), is_ours, in_backward())
    return results


def _first(tensors: Any) -> Tensor:
    first: Tensor = tensors if isinstance(tensors, Tensor) else tensors[0]
    return first


def _trace_output(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Leaves nothing but arithmetic for backward to recompute."""
    call = by_name(operator, arguments, keywords)

    def run(**changes: Any) -> Any:
        return mode.__torch_dispatch__(operator, types, tuple((call | changes).values()), {})

    _keep_messages()
    tracks = call["message"] is not None and any(call[name] is not None for name in _BUFFERS)
    if tracks and not call["tracks_repeats"] and _traces_backward(torch_compat.get_proxy_mode()):
        # A reversible block's second pass. The kernel can't tell, if it is moved to forward.
        return run(**dict.fromkeys(_BUFFERS))
    if not (tracks and _may_be_recomputed()):
        return run()
    # Backward would otherwise keep the buffers, and the next forward changes them.
    with mode:
        nothing = call["input"].new_empty(0, call["input"].size(1))
    run(input=nothing, residual=None, weight=None, bias=None, mask=None)
    return run(**dict.fromkeys(_BUFFERS))


def _may_be_recomputed() -> bool:
    in_checkpoint = "recompute" in fx.traceback.get_current_meta()
    return in_checkpoint or torch_compat.has_activation_memory_budget()


def _keep_messages() -> None:
    """A checkpoint would repeat the exchange in backward, at no set place among those there.

    It marks a node just after that is traced, so this can't be done any sooner.
    """
    if proxy_mode := torch_compat.get_proxy_mode():
        exchange = torch.ops.syncnorm.batch_norm_joint_statistics.default
        for node in proxy_mode.tracer.graph.find_nodes(op="call_function", target=exchange):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
