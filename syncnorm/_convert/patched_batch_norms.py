"""Running a patch of a batch norm's forward, or of F.batch_norm, so that ranks still exchange."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._batch_norm.functional import sync_batch_norm
from .._common import operators
from .._common.known_forward import KnownForward, is_patched, patched_function
from .._common.torch_compat import run_while_tracing
from .._exchange.groups import group_name

Forward = Callable[..., Any]

_uncompiled = types.SimpleNamespace()  # filled when needed, since that imports the compiler


class _Synchronising(TorchFunctionMode):
    """Sends calls of torch's batch norm functions to ours."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.has_synchronised = layer, False
        operators.load()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Beneath a patch, torch's function introduces itself as that patch.
        if func is nn.functional.batch_norm:
            return self._synchronise(*args, **kwargs)
        if func is torch.batch_norm:
            return self._synchronise_builtin(*args, **kwargs)
        if func is operators.overload("sync_batch_norm"):
            self.has_synchronised = True
        return func(*args, **kwargs)

    def _synchronise(self, *arguments: Any, **keywords: Any) -> Tensor:
        self.has_synchronised = True
        keywords.update(process_group=self.layer.process_group, exchange=self.layer.exchange)
        return sync_batch_norm(*arguments, **keywords)

    def _synchronise_builtin(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        state = running_mean, running_var, weight, bias
        return self._synchronise(input, *state, training, momentum, eps)


def run_synchronised(forward: Forward, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not _exchanges(layer):
        return forward(layer, *arguments, **keywords)
    if is_patched("batch_norm"):
        _make_uncompiled()
        return _uncompiled.run(forward, layer, *arguments, **keywords)
    with _Synchronising(layer):
        return forward(layer, *arguments, **keywords)


def run_patched_torch_forward(layer: Any, input: Tensor, *others: Any) -> Tensor:
    known = layer._torch_forward
    is_torchs = known.cls is nn.SyncBatchNorm and known.has_same_code()
    if is_torchs and layer.training and _skips_function(layer, input):
        output: Tensor = layer._normalise(input, None, None)
    else:
        output = run_synchronised(known.cls.forward, layer, input, *others)
    return output


def _run_patched_function(forward: Forward, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    with _Synchronising(layer) as mode:
        output = forward(layer, *arguments, **keywords)
    # A patched forward needn't normalise at all. A registered class may lack one of torch's.
    known = getattr(layer, "_torch_forward", None)
    if not mode.has_synchronised and (known is None or known.has_same_code()) and _exchanges(layer):
        raise RuntimeError(
            "F.batch_norm has been patched with code that doesn't call torch's batch norm, so a "
            "converted layer can't synchronise its statistics. Remove the patch, or give the "
            "layer exchange='local'."
        )
    return output


@run_while_tracing
def _make_uncompiled() -> None:
    """torch.compile may take the patch for torch's function, and hand it to the mode unrun."""
    if not hasattr(_uncompiled, "run"):
        reason = "F.batch_norm has been patched, so syncnorm must run its batch norms eagerly"
        _uncompiled.run = torch.compiler.disable(_run_patched_function, reason=reason)


def _exchanges(layer: Any) -> bool:
    return layer.training and group_name(layer.process_group, layer.exchange) is not None


def _skips_function(layer: Any, input: Tensor) -> bool:
    """nn.SyncBatchNorm calls F.batch_norm on a lone rank, but refuses the CPU in a job."""
    if input.is_cpu and dist.is_available() and dist.is_initialized():
        return True
    group = layer.process_group
    return group_name(group, "auto") is not None and dist.get_world_size(group) > 1


def refuse_mask(known: KnownForward, mask: Tensor | None) -> None:
    if mask is not None:
        patched = patched_function(known.calls) or f"nn.{known.cls.__name__}.forward"
        raise RuntimeError(f"{patched} has been patched, and the patch would ignore the mask")
