"""What a fused model runs in place of a norm, an add and an activation.

Each call checks that nothing could tell the difference, and otherwise makes the original calls.
The norm runs at the same point either way, so ranks that choose differently stay in step.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._common.activations import KIND_OF_MODULE, TABLE, activate, is_invertible, kind_and_slope
from .._common.known_forward import library_forward
from .._common.torch_compat import (
    all_modules_have_hooks,
    children_of,
    has_hooks_or_own_forward,
    others_see_output,
)
from .fusing_norms import FUSING_NORMS, MAY_FUSE, is_plain_norm, output_dtype
from .known_activations import is_known, twin_of

Add = Literal["norm += residual", "norm + residual", "residual + norm"]

IDENTITY_FORWARD = library_forward(nn.Identity)
_DROPOUT_FORWARDS = {
    cls: library_forward(cls) for cls in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
}
MAY_BE_IDENTITY = frozenset({nn.Identity, *_DROPOUT_FORWARDS})
_CONVOLUTIONS = (nn.Conv2d, nn.Conv1d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NEW_TENSOR_FORWARDS = tuple(
    cls.forward
    for cls in (*_CONVOLUTIONS, nn.Linear, *_TRANSPOSED)
    if library_forward(cls).is_unchanged()
)


class ActivationFunction:
    """A call such as `F.leaky_relu(..., 0.2)`, with the module that computes the same."""

    def __init__(
        self, function: Callable[..., Any], module: Any, arguments: Any, keywords: dict[str, Any]
    ) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords
        self.module, self.inplace = module, getattr(module, "inplace", False)

    @property
    def twin(self) -> Any:
        """None while `torch.relu` is patched, since `F.relu` calls it."""
        return twin_of(self.module) if type(self.module) is nn.ReLU else self.module

    def __call__(self, input: Any) -> Any:
        return self.function(input, *self.arguments, **self.keywords)


def does_more_than_forward(layer: nn.Module) -> object:
    """Truthy if a fused call can't stand in for calling it."""
    return has_hooks_or_own_forward(layer) or type(layer).__call__ is not nn.Module.__call__


def is_identity(layer: Any) -> bool:
    """Patches and hooks aside. Dropout at rate 0 returns its input, and draws nothing."""
    return type(layer) is nn.Identity or (type(layer) in _DROPOUT_FORWARDS and layer.p == 0)


def is_patched_identity(layer: Any) -> bool:
    known = _DROPOUT_FORWARDS.get(type(layer), IDENTITY_FORWARD)
    return is_identity(layer) and not known.is_unchanged()


def is_bare_identity(layer: Any) -> bool:
    if type(layer) is nn.Identity:  # the commonest, without the calls
        return IDENTITY_FORWARD.is_unchanged() and not does_more_than_forward(layer)
    return is_identity(layer) and not (is_patched_identity(layer) or does_more_than_forward(layer))


def makes_new_tensor(layer: Any) -> bool:
    return getattr(type(layer), "forward", None) in _NEW_TENSOR_FORWARDS


def fuses_after_add(activation: Any, memory_efficient: bool) -> bool:
    """Whether backward keeps the output anyway, as torch's does or as the user has asked.

    Otherwise ours would keep a tensor that the model is free to overwrite.
    """
    if TABLE[KIND_OF_MODULE[type(activation)]].keeps_output(activation):
        return True
    return memory_efficient and is_invertible(*kind_and_slope(activation))


def _for_kernels(activation: Any, norm: Any, input: Any, between: tuple[Any, ...]) -> Any:
    """The activation as `_normalise` takes it, or None if the calls must stay apart."""
    if type(input) is not Tensor or MAY_FUSE not in norm.__dict__ or all_modules_have_hooks():
        return None
    for layer in between:
        if not is_bare_identity(layer):
            return None
    if type(activation) is ActivationFunction:
        return activation.twin
    twin = twin_of(activation)
    return None if twin is None or does_more_than_forward(activation) else twin


def norm_activate(activation: Any, norm: Any, input: Any, between: tuple[Any, ...] = ()) -> Any:
    """activation(norm(input)), with the layers of `between` after the norm."""
    if is_plain_norm(norm, type(norm)) and not does_more_than_forward(norm):
        fused = _for_kernels(activation, norm, input, between)
        if fused is not None:
            return norm._normalise(input, None, fused)
    return activate_apart(activation, norm, _through(between, norm(input)))


def activate_within(activation: Any, norm: Any, input: Any, between: tuple[Any, ...]) -> Any:
    """The same, from the forward of a norm that holds its activation."""
    fused = _for_kernels(activation, norm, input, between)
    if fused is not None:
        return norm._normalise(input, None, fused)
    return activate_apart(activation, norm, _through(between, norm._normalise(input, None, None)))


def norm_add_activate(
    activation: Any, add: Add, norm: Any, input: Any, residual: Any, between: tuple[Any, ...] = ()
) -> Any:
    """activation(norm(input) + residual), with the layers of `between` after the norm."""
    if is_plain_norm(norm, type(norm)) and not does_more_than_forward(norm):
        fused = _for_kernels(activation, norm, input, between)
        if fused is not None and adds_alike(norm, input, residual, add):
            if fuses_after_add(fused, norm.memory_efficient):
                return norm._normalise(input, residual, fused)
            return activate(norm._normalise(input, residual, None), *kind_and_slope(fused))
    output = _through(between, norm(input))
    if add == "norm += residual":
        if backward_needs(output, norm):
            output = output.clone()
        output += residual
        return activation(output)
    return activation(output + residual if add == "norm + residual" else residual + output)


def adds_alike(norm: nn.Module, input: Tensor, residual: Any, add: Add) -> bool:
    return (
        type(residual) is Tensor
        and residual.layout is torch.strided
        and residual.dtype == output_dtype(norm, input)
        and residual.shape == input.shape
        # A frozen norm would gain a backward, and so an exchange that unfused ranks lack.
        and (input.requires_grad or not residual.requires_grad or _learns(norm))
        # A broadcast may be of the running statistics, which the add reads after the norm.
        and (residual.requires_grad or 0 not in residual.stride())
        # A sum has the layout of its left term.
        and (add != "residual + norm" or _has_layout_of_output(residual, input))
    )


def _has_layout_of_output(residual: Tensor, input: Tensor) -> bool:
    """The norm's output has its input's layout only if that is one of these."""
    return residual.stride() == input.stride() and (
        input.is_contiguous()
        or input.is_contiguous(memory_format=torch.channels_last)
        or input.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _learns(norm: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in norm.parameters())


def _through(layers: tuple[Any, ...], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def activate_apart(activation: Any, norm: Any, output: Any) -> Any:
    # Another library's class may work in place without saying so.
    if backward_needs(output, norm) and getattr(activation, "inplace", is_known(activation)):
        output = output.clone()
    return activation(output)


def backward_needs(output: Any, norm: Any) -> bool:
    """Then it must not be overwritten, or a hook would break a model that works when fused."""
    is_selected = isinstance(norm, FUSING_NORMS) and MAY_FUSE in norm.__dict__
    return is_selected and norm.memory_efficient and type(output) is Tensor and output.requires_grad


def unshared(parent: nn.Module, source: str, input: Any) -> Any:
    """The output of the layer `source`, as a tensor that no call before the norm can overwrite."""
    layer: Any = children_of(parent).get(source)
    if makes_new_tensor(layer) and not others_see_output(layer):
        return input
    return input.clone() if isinstance(input, Tensor) else input
