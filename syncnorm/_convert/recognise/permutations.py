"""Spotting a LayerNorm subclass that only permutes its input around torch's function.

Those are common, and rerouting their calls would cost more host time than torch's norm takes.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..forwards import Permutations
from ..refusal import UnconvertibleError
from .stand_in import stand_in_for

_TRIAL_EPS = 0.25  # a forward that has its own doesn't follow the attribute


def permutations_of(layer: nn.Module) -> Permutations | None:
    """Those before and after the norm, or None if the forward does anything else."""
    if not isinstance(layer, nn.LayerNorm) or len(layer.normalized_shape) != 1:
        return None
    try:
        found = {_follow(layer, *flags) for flags in itertools.product((False, True), repeat=2)}
    except UnconvertibleError:
        return None
    return found.pop() if len(found) == 1 else None


def _follow(layer: nn.LayerNorm, training: bool, autocast: bool) -> Permutations:
    shape = tuple(layer.normalized_shape)
    parameters = {name: torch.empty(shape, device="meta") for name, _ in layer.named_parameters()}
    changes = {"training": training, "eps": _TRIAL_EPS}
    with stand_in_for(layer, parameters, changes, autocast) as stand_in:
        chain = _Chain(torch.empty(shape * 4, device="meta"), parameters)  # may be too large
        with chain:
            output = stand_in.forward(chain.last)
    if output is not chain.last or len(chain.permutations) != 2:
        raise UnconvertibleError
    before, after = chain.permutations
    return before, after


class _Chain(TorchFunctionMode):
    """Accepts permutations and the layer's own norm, each of the result before."""

    def __init__(self, input: Tensor, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self.last, self.parameters = input, parameters
        self.permutations: list[tuple[int, ...] | None] = [None]  # each norm starts another

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (args and args[0] is self.last and torch.is_grad_enabled()):
            raise UnconvertibleError
        if func is Tensor.permute and not kwargs and self.permutations[-1] is None:
            self.permutations[-1] = tuple(args[1] if len(args) == 2 else args[1:])
        elif func is nn.functional.layer_norm and self._is_own_norm(*args, **kwargs):
            self.permutations.append(None)
        else:
            raise UnconvertibleError
        self.last = func(*args, **kwargs)
        return self.last

    def _is_own_norm(self, _: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> bool:
        is_own = weight is self.parameters.get("weight") and bias is self.parameters.get("bias")
        return is_own and len(shape) == 1 and eps == _TRIAL_EPS
