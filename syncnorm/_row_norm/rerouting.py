"""Sending the calls of torch's row norm functions in a layer's forward to our operator."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._common.precision import as_kernel_parameter, split_out_dtype
from .op import operator

LAYER_NORMS = (nn.functional.layer_norm, torch.layer_norm)
RMS_NORMS = (nn.functional.rms_norm, torch.rms_norm)


class Rerouting(TorchFunctionMode):
    """`options` are further arguments of the operator."""

    def __init__(self, layer: Any, options: dict[str, Any]) -> None:
        super().__init__()
        dtype, to_autocast = split_out_dtype(options.get("out_dtype"))
        self.layer, self.options = layer, options | {"out_dtype": dtype, "to_autocast": to_autocast}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Beneath a patch, torch's function introduces itself as that patch.
        if func in LAYER_NORMS or func is nn.functional.layer_norm:
            return self._norm(True, *args, **kwargs)
        if func in RMS_NORMS or func is nn.functional.rms_norm:
            return self._rms_norm(*args, **kwargs)
        return func(*args, **kwargs)

    def _rms_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
    ) -> Tensor:
        if isinstance(input, Tensor):
            weight = as_kernel_parameter(weight, input.dtype)
        return self._norm(False, input, normalized_shape, weight, None, eps)

    def _norm(
        self,
        centred: bool,
        input: Tensor,
        normalized_shape: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float | None = 1e-5,
        cudnn_enable: bool = True,
    ) -> Tensor:
        layer = self.layer
        # Only the layer's own weight is checked for values that can't be inverted.
        from_output = layer.memory_efficient and weight is getattr(layer, "weight", None)
        output: Tensor = operator("row_norm")(
            input,
            normalized_shape=normalized_shape,
            weight=weight,
            bias=bias,
            eps=eps,
            centred=centred,
            memory_efficient=from_output,
            **self.options,
        )
        if from_output:
            layer._check_weight_for(output)
        return output


class _BeneathPatch(Rerouting):
    is_reached = False

    def _norm(self, *arguments: Any, **keywords: Any) -> Tensor:
        self.is_reached = True
        return super()._norm(*arguments, **keywords)


def run_with_options(
    forward: Callable[[], Any], layer: nn.Module, options: dict[str, Any], *, patched: str
) -> Any:
    """For a forward whose function is patched. The options apply where the patch calls torch's."""
    # torch.compile may take the patch for torch's function, and hand it to the mode unrun.
    if not torch.compiler.is_dynamo_compiling():
        with _BeneathPatch(layer, options) as mode:
            output = torch.compiler.disable(forward)()  # or it compiles the patch by itself
        if mode.is_reached:
            return output
    refuse_patch(patched, layer)


def refuse_patch(patched: str, layer: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"{patched} has been patched, and the patch would ignore the options of {layer}"
    )
