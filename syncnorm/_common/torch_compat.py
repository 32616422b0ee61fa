"""All that the Python code uses of torch's private and experimental interfaces.

Any of them may change in any torch release. Those that every call needs are checked on import, and
the others when they are used, so that a torch that lacks one loses no more than it must.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._build.operators import explain_lack

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _checked(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except (AttributeError, ImportError) as error:
            raise RuntimeError(explain_lack(error)) from error

    return checked


try:
    from torch._C import DisableTorchFunction as DisableTorchFunction
    from torch._C import _are_functorch_transforms_active, _current_graph_task_id
    from torch._C import _is_tracing as is_jit_tracing  # noqa: F401
    from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode as ProxyTorchDispatchMode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode as get_proxy_mode
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.nn.modules.instancenorm import _InstanceNorm
    from torch.nn.modules.module import (
        _global_backward_hooks,
        _global_backward_pre_hooks,
        _global_forward_hooks,
        _global_forward_pre_hooks,
    )
    from torch.utils import _pytree as pytree  # noqa: F401
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    # The functions below read these in every call, where `_checked` would cost too much.
    operator.attrgetter("_world.default_pg", "_world.pg_map")(dist.distributed_c10d)
    operator.attrgetter(
        *("_parameters", "_buffers", "_modules", "_wrapped_call_impl"),
        *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
        *("_get_name", "_load_from_state_dict"),  # our classes override these
    )(nn.Module())
except (AttributeError, ImportError) as error:
    raise RuntimeError(explain_lack(error)) from error

BatchNormBase = _BatchNorm
InstanceNormBase = _InstanceNorm
_MODULE_CALL = nn.Module._wrapped_call_impl
PRINTED_NAME_METHOD = "_get_name"  # of a module
NATIVE_FUNCTIONAL_MODULE = "torch._C._nn"  # where torch.nn.functional's builtins say they are from
CAST_OPERATOR, RMS_NORM_OPERATOR = "_to_copy", "_fused_rms_norm"  # as a dispatch mode sees them


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def parameter(module: nn.Module, name: str) -> Any:
    """As an attribute, a parameter is found only after a failed lookup, which takes a µs."""
    found = module._parameters.get(name)
    is_hidden = hasattr(type(module), name)  # by a property, as some sharding libraries set
    return getattr(module, name) if found is None or is_hidden else found


def buffer(module: nn.Module, name: str) -> Any:
    """The same for a buffer."""
    found = module._buffers.get(name)
    return getattr(module, name) if found is None or hasattr(type(module), name) else found


def set_parameters_of(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks_or_own_forward(module: nn.Module) -> object:
    """Truthy if calling it does more than run its class's forward. Every fused call asks."""
    state = module.__dict__  # a module's attributes are slower to read
    return (
        "forward" in state
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or (torch.compiler.is_dynamo_compiling() and module.forward is None)  # to guard `forward`
    )


def others_see_output(module: nn.Module) -> bool:
    """Whether a hook or a replaced forward has its output before the caller does."""
    state = module.__dict__
    return "forward" in state or bool(state["_forward_hooks"] or _global_forward_hooks)


def all_modules_have_hooks() -> bool:
    return bool(
        _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or nn.Module.__call__ is not nn.Module._wrapped_call_impl  # as while torch.fx traces
    )


def runs_forward_alone(module: nn.Module) -> bool:
    """Whether calling it only runs its class's forward, global hooks and `__call__` included.

    It calls neither function above, since one fused row norm may ask of three layers.
    """
    state = module.__dict__
    return not (
        "forward" in state
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or type(module).__call__ is not _MODULE_CALL
        or module.forward is None  # for torch.compile to guard `forward`
    )


@functools.cache
def let_ddp_take_on_cpu(cls: type) -> None:
    """DDP refuses every nn.SyncBatchNorm on the CPU. Its check now passes over those of `cls`."""
    ddp, name = nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
    check: Any = getattr(ddp, name, None)

    def check_others(self: nn.Module, module: nn.Module) -> None:
        others = [layer for layer in module.modules() if not isinstance(layer, cls)]
        check(self, types.SimpleNamespace(modules=lambda: iter(others)))

    if check is not None:
        setattr(ddp, name, check_others)


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def in_func_transform() -> bool:
    return _are_functorch_transforms_active()


@_checked
def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


@functools.cache
@_checked
def arguments_of(overload: Any) -> dict[str, Any]:
    """An operator's argument names, in order, with their defaults or None."""
    return {each.name: each.default_value for each in overload._schema.arguments}


class _Entry(functools.partial[Any]):
    """An operator's hash is that of its entry, and must not change."""

    __wrapped__: Any

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


@_checked
def wrap_entry(overload: Any, wrapper: Callable[[Any], Any]) -> None:
    """Replaces the function by which a call of `torch.ops.<name>.default` enters C++."""
    overload._op = functools.update_wrapper(_Entry(wrapper(overload._op)), overload._op)


def run_while_tracing(function: _Result) -> _Result:
    """torch.compiler.assume_constant_result, which would add a second to `import syncnorm`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_checked
def dynamic_module_ints() -> Any:
    """A context in which torch.compile doesn't take a module's integers for constants."""
    return torch._dynamo.patch_dynamo_config(allow_unspec_int_on_nn_module=True)


@_checked
def recompile_limit(graphs: int) -> Any:
    """A context in which torch.compile makes up to so many graphs of one function."""
    from torch._dynamo import config  # slow to import

    return config.patch(recompile_limit=graphs)


def is_exporting() -> bool:
    """Under torch 2.11's compiler the function is always true. 2.16 has no such flag."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


@_checked
def holds_or_is_unknown(condition: bool) -> bool:
    """For compiled code, where a condition on a size that depends on data can't be decided."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import

    return guard_or_true(condition)


@_checked
def is_fx_tracing() -> bool:
    """Whether torch.fx.symbolic_trace is running, and no compiler."""
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing())


@_checked
def has_activation_memory_budget() -> bool:
    return bool(torch._functorch.config.activation_memory_budget < 1)


@_checked
def traced_collective(name: str) -> Any:
    return getattr(torch.ops._c10d_functional, name)


@_checked
def traced_node(mode: Any, tensor: Tensor | None) -> Any:
    """The node that stands for it in the graph that a proxy mode is tracing, or None."""
    proxy = mode.tracer.unwrap_proxy(tensor)
    return proxy.node if isinstance(proxy, torch.fx.Proxy) else None


@_checked
def traced_inputs_without_grad(mode: Any) -> list[torch.fx.Node]:
    """The nodes of the tensor inputs that take no gradient, which their `meta` doesn't tell."""
    traced = mode.tracer.tensor_tracker.items()
    nodes = (each.proxy.node for tensor, each in traced if not tensor.requires_grad)
    return [node for node in nodes if node.op == "placeholder"]


@_checked
def as_functional(mode: Any, tensor: Any) -> Any:
    """As a functional mode's rule sees a tensor that the proxy mode below it has traced."""
    return torch._subclasses.functional_tensor.PythonFunctionalizeAPI(mode).wrap_tensors(tensor)


@_checked
def inside_functional(mode: Any, tensor: Tensor) -> Any:
    """The reverse."""
    return torch._subclasses.functional_tensor.PythonFunctionalizeAPI(mode).unwrap_tensors(tensor)


def is_backward_node(node: torch.fx.Node) -> bool:
    """Of a joint graph. Among its placeholders, those are the outputs' gradients."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def keep_in_backward(node: torch.fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"


# Where an NCCL rank tells the others that a collective has failed. No `PrefixStore` applies to it.
NCCL_FAILURE_KEY = "exception_dump"


def default_group() -> dist.ProcessGroup | None:
    """torch.compile guards this, and takes dist.group.WORLD for a group even when it is None."""
    return dist.distributed_c10d._world.default_pg


@_checked
def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def is_alive(group: dist.ProcessGroup) -> bool:
    """Whether its name still means it. Names are given anew after `destroy_process_group`."""
    if group in dist.distributed_c10d._world.pg_map:
        return True
    try:  # not every way of making a group lists it there
        return group_named(group.group_name) is group
    except RuntimeError:
        return False


def _backends_of(group: dist.ProcessGroup) -> dict[torch.device, Any]:
    backends = {device: group._get_backend(device) for device in group._device_types}
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {device: getattr(each, "wrapped_pg", each) for device, each in backends.items()}


def _is_nccl(backend: Any) -> bool:
    """torch has several NCCL backends, with one class of options."""
    options = getattr(backend, "options", None)
    return dist.is_nccl_available() and isinstance(options, dist.ProcessGroupNCCL.Options)


@_checked
def can_duplicate(group: dist.ProcessGroup) -> bool:
    """Not one that was built by hand, or whose ranks may change."""
    if type(group) is not dist.ProcessGroup or group not in dist.distributed_c10d._world.pg_map:
        return False
    return all(
        (isinstance(each, dist.ProcessGroupGloo) or _is_nccl(each))
        and not getattr(each.options, "enable_reconfigure", False)
        for each in _backends_of(group).values()
    )


@_checked
def duplicate_group(group: dist.ProcessGroup, store: dist.Store) -> dist.ProcessGroup:
    """A group with the same ranks, backends and timeout, of which torch keeps no record.

    `new_group` may need ranks outside `group`, and it changes the names of the user's later groups.
    """
    name: Any = f"{group.group_name}:syncnorm"
    duplicate = dist.ProcessGroup(store, group.rank(), group.size())
    duplicate.bound_device_id = group.bound_device_id
    made: dict[Any, Any] = {}
    for device, backend in _backends_of(group).items():
        kind = group.BackendType.NCCL if _is_nccl(backend) else group.BackendType.GLOO
        if kind not in made:
            made[kind] = _backend_like(group, device, name, dist.PrefixStore(kind.name, store))
        duplicate._register_backend(device, kind, made[kind])
        duplicate._set_default_backend(kind)
    duplicate._set_group_name(name)
    duplicate._set_group_desc("syncnorm")
    return duplicate


def _backend_like(group: dist.ProcessGroup, device: torch.device, name: str, store: Any) -> Any:
    backend, rank, size = _backends_of(group)[device], group.rank(), group.size()
    # New options, since NCCL's may ask for a split of the default group, by all its ranks.
    options = type(backend.options)()
    for option in ("_timeout", *(["config"] if _is_nccl(backend) else ["_devices", "_threads"])):
        setattr(options, option, getattr(backend.options, option))
    options.global_ranks_in_group = dist.get_process_group_ranks(group)
    options.group_name = name
    made = type(backend)(store, rank, size, options)
    if backend is group._get_backend(device):
        return made
    wrap = dist.distributed_c10d._create_process_group_wrapper
    return wrap(made, name, store, rank, size, options._timeout)


@_checked
def register_without_backend(group: dist.ProcessGroup, name: Any) -> None:
    """For ranks that are streams of one process. torch 2.11 keeps a group's name in a backend."""
    fake = torch._C._distributed_c10d.FakeProcessGroup
    backend = fake._create_internal(group.rank(), group.size())
    group._register_backend(torch.device("cuda"), group.BackendType.CUSTOM, backend)
    group._set_group_name(name)
    dist.distributed_c10d._register_process_group(name, group)


@_checked
def timeout_seconds(group: dist.ProcessGroup) -> float:
    backends = _backends_of(group).values()
    timeouts = [each.options._timeout for each in backends if getattr(each, "options", None)]
    return float(min(timeouts, default=dist.default_pg_timeout).total_seconds())


@_checked
def empty_symmetric_bytes(length: int, device: torch.device) -> Tensor:
    """The public `empty` may return part of a pooled block, at an unknown offset."""
    from torch.distributed._symmetric_memory import _SymmetricMemory  # slow to import

    return _SymmetricMemory.empty_strided_p2p((length,), (1,), torch.uint8, device)


@_checked
def map_symmetric(tensor: Tensor, group: dist.ProcessGroup) -> tuple[Any, list[int]]:
    """A handle that keeps every rank's tensor mapped into this process, and their addresses."""
    from torch.distributed._symmetric_memory import rendezvous

    handle = rendezvous(tensor, group)
    return handle, list(handle.buffer_ptrs)


@_checked
def torch_sync_batch_norm() -> Any:
    """The autograd function behind nn.SyncBatchNorm."""
    from torch.nn.modules._functions import SyncBatchNorm

    return SyncBatchNorm


# What `Module.compile` sets. Calling the module runs it, and copies and pickles leave it out.
CALL_OVERRIDE = "_compiled_call_impl"
STATE_DICT_ATTRIBUTES = (  # of a module: no forward reads them
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
MEMBER_ATTRIBUTES = ("_parameters", "_buffers", "_modules")


@_checked
def call_without_override(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


@_checked
def versions_of(tensors: list[Tensor]) -> list[int]:
    """Each goes up when its tensor is changed in place. Not for inference tensors."""
    return [tensor._version for tensor in tensors]


@_checked
def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """In a few launches, if they are dense and of one dtype."""
    return list(torch._foreach_mul(tensors, 1))


@_checked
def with_values(sparse: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The public `values` needs a coalesced tensor, and coalescing waits for the GPU."""
    values = change(sparse._values())
    return torch.sparse_coo_tensor(sparse._indices(), values, sparse.shape, check_invariants=False)


@_checked
def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@_checked
def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


@_checked
def uses_gloo_for_cuda(group: dist.ProcessGroup) -> bool:
    return isinstance(_backends_of(group).get(torch.device("cuda")), dist.ProcessGroupGloo)


@_checked
def group_in(argument: Any) -> dist.ProcessGroup | None:
    """The group that an operator's argument holds, as a dispatch mode sees it."""
    if isinstance(argument, torch.ScriptObject):
        is_group = argument._type().name() == "ProcessGroup"  # type: ignore[attr-defined]
        return dist.ProcessGroup.unbox(argument) if is_group else None
    return argument if isinstance(argument, dist.ProcessGroup) else None


@_checked
def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Raises RuntimeError if no capture is allocating from the pool."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


@_checked
def inductor_benchmarker() -> Any:
    """The one object through whose `benchmark_gpu` Inductor times kernels while it autotunes."""
    from torch._inductor.runtime.benchmarking import benchmarker

    return benchmarker
