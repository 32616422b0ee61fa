"""`graphed`, and the choice in each call between replaying and running eagerly."""

import gc
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._batch_norm.functional import sync_batch_norm
from .._cluster.switches import is_debugging
from .._common import torch_compat
from .._common.torch_compat import CALL_OVERRIDE
from . import cuda
from .capture import capture
from .snapshot import Snapshot
from .trees import Tree, arguments_tree, is_plain

_Model = TypeVar("_Model", bound=nn.Module)


def graphed(model: _Model, *sample_inputs: Any, **sample_keywords: Any) -> _Model:
    """Make a model's training calls replay CUDA graphs of its forward and backward.

    That helps at small batch sizes, where the GPU waits for Python to launch its kernels. Call this
    on every rank, in training mode, under the autocast that training will use, and after anything
    else that changes the model. It runs a few warm-up steps, and leaves the parameters, buffers,
    gradients and random state as they were.

    A call that a replay wouldn't get right, such as one with another shape, runs eagerly with a
    warning. If the graphs hold NCCL collectives, all ranks must make such a call together, or it
    raises. Calls in eval mode or under `no_grad`, copies of the model and a model on the CPU always
    run eagerly. See docs/cuda-graphs.md for the details.

    Args:
        model: A module on one GPU, or a `DistributedDataParallel` around one.
        *sample_inputs: The positional arguments of one training call on this rank. They may be
            tensors on the model's GPU, numbers, strings and None, also inside tuples, lists and
            dicts. A later call replays only if it has the same shapes, dtypes, numbers and strings.
        **sample_keywords: The keyword arguments of that call, under the same rules.

    Returns:
        `model` itself, changed in place. It keeps its class, its `forward` and its state dict, and
        is called as before. `model.forward(...)` bypasses the graphs, and calling `graphed` again
        replaces them.

    Raises:
        RuntimeError: A replay couldn't do what the model does, for example because it calls
            `.item()`, draws random numbers on the CPU or communicates over gloo. The message names
            the cause.
        TypeError: `model` isn't a `torch.nn.Module`, or an argument or a result is an object that a
            graph can't hold.
        ValueError: The model is in eval mode, has module hooks or has sharded parameters; or the
            parameters and the sample aren't all on one GPU.

    Example:
        device = syncnorm.init_distributed()
        model = syncnorm.convert(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).to(device)
        batch = torch.randn(4, 8, device=device)
        syncnorm.graphed(model, batch)
        model(batch).sum().backward()  # on a GPU, both passes are replays
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"graphed expects a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        graphed(model.module, *sample_inputs, **sample_keywords)
        return model
    sample = arguments_tree(sample_inputs, sample_keywords)
    devices = (each.device for each in (*model.parameters(), *model.buffers(), *sample.tensors))
    device = next((each for each in devices if each.type == cuda.Graphs.DEVICE_TYPE), None)
    if device is not None and is_debugging():
        message = "syncnorm.graphed captured nothing, because SYNCNORM_DEBUG can't check a replay"
        warnings.warn(message, stacklevel=2)
        device = None
    if device is not None:
        sample.check("", device)
        _check_model(model, device)
    if _install(model, sample, device):
        gc.collect()  # the old graphs hold a step's memory, and are part of a cycle
    return model


def _install(model: nn.Module, sample: Tree, device: torch.device | None) -> bool:
    """Returns whether it has removed graphs of the model or its parts, which can't be nested.

    With no device, it does no more than that.
    """
    overrides = {each: vars(each).get(CALL_OVERRIDE) for each in model.modules()}
    earlier = {each: call for each, call in overrides.items() if isinstance(call, GraphedCall)}
    for module, call in earlier.items():
        vars(module)[CALL_OVERRIDE] = call.compiled
        if call.compiled is None:
            del vars(module)[CALL_OVERRIDE]  # fusion stops at a module that has one
    try:
        if device is not None:
            GraphedCall(model, sample, device)
    except BaseException:
        for module, call in earlier.items():
            vars(module)[CALL_OVERRIDE] = call
        raise
    return bool(earlier)


def _check_model(model: nn.Module, device: torch.device) -> None:
    if not model.training:
        raise ValueError("syncnorm.graphed captures a training call: call model.train() first")
    for module, name in Snapshot(model).modules.items():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ValueError(
                f"syncnorm.graphed: {name} is a {type(module).__name__}, which can't be captured"
            )
        if torch_compat.has_hooks(module) or torch_compat.all_modules_have_hooks():
            raise ValueError(
                f"syncnorm.graphed: {name} has hooks, which a replay wouldn't run. Remove them, or "
                f"graph a part that has none. A lazy module has one until its first call."
            )
    for name, parameter in model.named_parameters(prefix="model"):
        if not is_plain(parameter) or parameter.device != device:
            raise ValueError(
                f"syncnorm.graphed needs plain, dense parameters on {device}, but {name} is a "
                f"{type(parameter).__name__} on {parameter.device}"
            )


class GraphedCall:
    """Takes the place in a module that `Module.compile` uses, so its class and forward stay."""

    def __init__(self, model: nn.Module, sample: Tree, device: torch.device) -> None:
        self.compiled: Callable[..., Any] | None = vars(model).get(CALL_OVERRIDE)
        self._model, self._device_type = model, device.type
        self._eager = self.compiled or torch_compat.call_without_override(model)
        self._step, self._ranks, observer = capture(model, self._eager, sample, device)
        self._probe = (
            torch.ones(1, 1, dtype=torch.float32, device=device) if observer.exchanges else None
        )
        self._autocast = self._autocast_dtype()
        self._default_group = torch_compat.default_group()
        self._warned_of: set[str] = set()
        vars(model)[CALL_OVERRIDE] = self
        self._state = Snapshot(model)
        self._state.fix_values_outside(device)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module with its own `__getstate__`, which may not leave this out."""
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_traced() or not (self._model.training and torch.is_grad_enabled()):
            return self._eager(*args, **kwargs)
        arguments = arguments_tree(args, kwargs)
        if (reason := self._obstacle(arguments)) is None:
            self._raise_earlier_mismatch()
            self._ranks.calls += 1
            return self._step.replay(arguments)
        if (kind := reason.partition(":")[0]) not in self._warned_of:
            self._warned_of.add(kind)
            warnings.warn(
                f"syncnorm.graphed runs this call eagerly, because {reason}.", stacklevel=3
            )
        if not self._step.is_released:
            self._ranks.agree_to_run_eagerly(reason)
        return self._eager(*args, **kwargs)

    def _raise_earlier_mismatch(self) -> None:
        """If ranks have mixed two layers' statistics, the next call of any batch norm says so."""
        if self._probe is not None:
            statistics = self._probe[0]
            sync_batch_norm(self._probe, statistics, statistics, training=False)

    def _autocast_dtype(self) -> torch.dtype | None:
        is_on = torch.is_autocast_enabled(self._device_type)
        return torch.get_autocast_dtype(self._device_type) if is_on else None

    def _obstacle(self, arguments: Tree) -> str | None:
        if self._step.is_released or torch_compat.default_group() is not self._default_group:
            return "a process group has been started or destroyed since the capture"
        if arguments.layout != self._step.arguments.layout:
            return arguments.difference_from(self._step.arguments)
        if (dtype := self._autocast_dtype()) != self._autocast:
            return (
                f"autocast is {dtype or 'off'}, and was {self._autocast or 'off'} at the capture: "
                f"call graphed under the same autocast"
            )
        if torch_compat.in_backward() or torch_compat.has_saved_tensor_hooks():
            return "it is inside a checkpoint, or under other hooks on saved tensors"
        if torch_compat.in_func_transform() or torch_compat.has_dispatch_mode():
            return "it is under a torch.func transform or a dispatch mode"
        if torch_compat.all_modules_have_hooks():
            return "there are hooks on all modules"
        if cuda.Graphs.is_capturing():
            return "another graph is being captured"
        if self._step.awaits_backward():
            return (
                "the graph holds the activations of an earlier call, whose backward hasn't run: if "
                "it never will, delete or detach that call's results"
            )
        if change := self._state.change():
            return f"{change} since the capture: if that is to last, call graphed again"
        return None


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch_compat.is_jit_tracing()
        or torch_compat.is_fx_tracing()
    )
