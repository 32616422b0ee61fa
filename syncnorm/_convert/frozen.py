"""What a frozen batch norm runs once converted: our operator, in eval mode.

Pickled models hold these names.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._batch_norm import op
from .._common.activations import KIND_OF_MODULE, NONE, Activation, activate, aten, kind_and_slope
from .._common.torch_compat import buffers_of, in_func_transform, is_jit_tracing
from .._exchange.groups import route_of

BUFFERS = ("weight", "bias", "running_mean", "running_var")
# The layers that one which holds its activation calls after the norm, in order.
LAYERS_AFTER = ("drop", "act")

_LOCAL = route_of("local")
# With any other activation our backward keeps the input. A frozen norm's own doesn't, so the model
# may overwrite that tensor, or count on its being freed.
_NEED_NO_INPUT = (NONE, KIND_OF_MODULE[nn.ReLU])


class FrozenFormula(NamedTuple):
    """Of a forward that is (x - running_mean) / sqrt(running_var + eps) * weight + bias."""

    eps: float
    eps_attribute: str | None
    # The output's, by the input's and the buffers' dtype, and whether the input needs a gradient.
    out_dtypes: dict[tuple[torch.dtype, torch.dtype, bool], torch.dtype]


class FrozenNorm(nn.Module):
    """Not a batch norm by isinstance: nothing that trains or synchronises those must find it."""

    memory_efficient = False
    _frozen_formula = FrozenFormula(0.0, None, {})  # until a layer has been read, no input suits
    _converted_from: Any
    _unpatched_forward: Any

    @classmethod
    def _is_plain(cls, layer: nn.Module) -> bool:
        """Whether the layer would run `_normalise` and no more, as an instance of this class."""
        if is_compiling() or is_jit_tracing() or cls.forward is not cls._unpatched_forward:
            return False
        state = layer.__dict__
        if "_assumptions" not in state:  # it is about to be converted
            return True
        return state["_assumptions"] is not None and not state["_assumptions"].broken_for(layer)

    def _out_dtype_for(self, input: Any) -> torch.dtype | None:
        """None unless the operator would do with this input just what the class's forward does."""
        if type(input) is not Tensor or is_compiling() or is_jit_tracing() or in_func_transform():
            return None
        if input.ndim != 4 or not (input.is_cuda or input.is_cpu):
            return None
        # The output's layout is in doubt if the input has neither of these, or both.
        if input.is_contiguous() is input.is_contiguous(memory_format=torch.channels_last):
            return None
        buffers, shape, dtype = buffers_of(self), (input.shape[1],), None
        for name in BUFFERS:
            buffer = buffers.get(name)
            if type(buffer) is not Tensor or buffer.requires_grad or buffer.shape != shape:
                return None
            if dtype is None:
                dtype = buffer.dtype
            elif buffer.dtype is not dtype:
                return None
        assert dtype is not None
        # Autocast widens some operators' results, and not the same ones on each device.
        if dtype.itemsize == 2 and torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
            return None
        eps = self._eps()
        if not (isinstance(eps, (float, int)) and eps >= 0):
            return None
        return self._frozen_formula.out_dtypes.get((input.dtype, dtype, input.requires_grad))

    def _eps(self) -> Any:
        eps, attribute, _ = self._frozen_formula
        return getattr(self, attribute) if attribute else eps

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
        out_dtype = self._out_dtype_for(input)
        if out_dtype is None:
            output: Tensor = self._converted_from.forward(self, input)
            return _activate_apart(output if residual is None else output + residual, activation)

        buffers = buffers_of(self)
        kind, slope = kind_and_slope(activation)
        needs_gradient = input.requires_grad or (residual is not None and residual.requires_grad)
        stays_apart = needs_gradient and kind not in _NEED_NO_INPUT and torch.is_grad_enabled()
        output = op.operator("sync_batch_norm")(
            input if input.dtype is out_dtype else input.to(out_dtype),
            residual=residual,
            weight=buffers["weight"],
            bias=buffers["bias"],
            running_mean=buffers["running_mean"],
            running_var=buffers["running_var"],
            batches_tracked=None,
            training=False,
            momentum=None,
            eps=float(self._eps()),
            activation=NONE if stays_apart else kind,
            slope=slope,
            group=None,
            route=_LOCAL,
            from_output=False,
            frozen=True,
        )
        return _activate_apart(output, activation) if stays_apart else output


def _activate_apart(output: Tensor, activation: Any) -> Tensor:
    kind, slope = kind_and_slope(activation)
    if type(activation) is nn.LeakyReLU and activation.inplace:  # backward keeps one tensor less
        activated: Tensor = aten.leaky_relu_(output, slope)
        return activated
    return activate(output, kind, slope)
