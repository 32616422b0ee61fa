"""What a fused model runs where only a call can tell what follows a norm.

The norm's call is pending until its output is first used, which may be in the module's caller. It
never passes another norm, so ranks that fuse different calls still exchange in one order.
Only rewritten code sees a `Pending`.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._batch_norm.modules import SyncBatchNorm
from ..._common.activations import KIND_OF_MODULE
from ..._common.known_forward import library_forward
from ..._common.torch_compat import (
    CALL_OVERRIDE,
    all_modules_have_hooks,
    children_of,
    has_hooks_or_own_forward,
    is_exporting,
    runs_forward_alone,
)
from ..drop_paths import draw_factors, scales_samples
from ..forwards import TIMM_NORM_ACTS
from ..fused_calls import (
    MAY_BE_IDENTITY,
    ActivationFunction,
    Add,
    activate_apart,
    adds_alike,
    backward_needs,
    does_more_than_forward,
    fuses_after_add,
    is_bare_identity,
)
from ..fusing_norms import FUSING_NORMS, MAY_FUSE, is_plain_norm, output_dtype, takes_add
from ..known_activations import is_known, twin_by_trial, twin_of
from ..recognise.trial_readings import is_stateless
from .metaclass import StandsIn

_SEQUENTIAL_FORWARD = library_forward(nn.Sequential)
# The commonest layers that can't end in a norm, which are spared the other tests.
_LEAVES = frozenset({nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Identity, nn.ReLU})


class Pending:
    """A norm's call. Once it has run, no other code has its output, except as `_guarded` says."""

    factors: Any = None  # of a drop-path between the norm and the add
    residual: Any = None
    output: Any = None

    def __init__(self, norm: Any, input: Any) -> None:
        self.norm, self.input = norm, input

    def run(self, activation: Any = None) -> Any:
        if self.output is None:
            if self.factors is None:
                self.output = self.norm._normalise(self.input, self.residual, activation)
            elif self.residual is None:
                self.output = self.norm._normalise(self.input, None, None) * self.factors
            else:
                scale = self.factors.flatten()
                self.output = self.norm._normalise(self.input, self.residual, activation, scale)
            self.input = self.residual = None
        return self.output


def result(value: Any) -> Any:
    return value.run() if type(value) is Pending else value


def run_now(value: Any, unless_identity: Any = None) -> Any:
    """Before other code runs, or before that layer does."""
    if type(value) is Pending and not is_bare_identity(unless_identity):
        value.run()
    return value


def through(layers: Iterable[Any], value: Any) -> Any:
    """Calls the layers in turn. The value and the result may be pending."""
    norm: Any = None  # pending on `value`. Its activation is often next, and then needs no object.
    for layer in layers:
        cls = type(layer)
        if norm is not None:
            twin = None if cls in MAY_BE_IDENTITY else twin_of(layer)
            if twin is not None and not does_more_than_forward(layer):
                value, norm = norm._normalise(value, None, twin), None
                continue
            value, norm = Pending(norm, value), None  # which frees the input once it has run
        if type(value) is Pending:
            value = _continue(layer, value)
        elif cls in _LEAVES:
            value = layer(value)
        elif isinstance(layer, FUSING_NORMS):
            is_selected = type(value) is Tensor and MAY_FUSE in layer.__dict__
            if not (is_selected and runs_forward_alone(layer)):
                value = _guarded(layer(value), layer)
            elif is_plain_norm(layer, cls):
                norm = layer
            else:
                value = _start_with_own_layers(layer, value)
        elif (forward := pending_forward_of(layer)) and _is_called_plainly(layer):
            value = forward(layer, value)
        else:
            value = layer(value)
    return value if norm is None else Pending(norm, value)


def run_sequential(self: nn.Sequential, input: Any) -> Any:
    """Pairs the layers anew in each call, since a Sequential may be sliced or edited."""
    return result(through(self, input))


def add(left: Any, right: Any, in_place: bool) -> Any:
    is_wrapped = type(left) is Pending
    if type(right) is Pending and right.output is None:
        # `+=` changes its left term, which is of no account only if nothing else has that.
        is_unseen = not in_place or (is_wrapped and not left.norm.memory_efficient)
        if is_unseen and _takes(right, result(left), "residual + norm"):
            return right
    elif is_wrapped and left.output is None and _takes(left, result(right), "norm + residual"):
        return left
    total = result(left)
    if not in_place:
        return total + result(right)
    if is_wrapped and backward_needs(total, left.norm):
        total = total.clone()
    total += result(right)
    return total


class _Modulated:
    """Stands for a group or instance norm in a pending call that has a scale and a shift."""

    memory_efficient = False

    def __init__(self, norm: Any, scale: Tensor, shift: Tensor) -> None:
        self.norm, self.scale, self.shift = norm, scale, shift

    def _normalise(self, input: Tensor, residual: None, activation: Any) -> Any:
        return self.norm._normalise(input, None, activation, scale=self.scale, shift=self.shift)


def modulate(value: Any, scale: Any, shift: Any) -> Any:
    """value * (1 + scale) + shift"""
    if type(value) is Pending and value.output is None and not takes_add(value.norm):
        input = value.input
        is_batch = input.ndim > getattr(value.norm, "_sample_dims", 1)
        if is_batch and _is_per_channel(scale, input) and _is_per_channel(shift, input):
            value.norm = _Modulated(value.norm, scale.flatten(1), shift.flatten(1))
            return value
    return result(value) * (1 + scale) + shift


def _is_per_channel(factors: Any, input: Tensor) -> bool:
    """Whether it has one value for each sample and channel, and wouldn't widen the result."""
    shape = (*input.shape[:2], *(1,) * (input.ndim - 2))
    return type(factors) is Tensor and factors.shape == shape and factors.dtype == input.dtype


def pending_forward_of(layer: Any) -> Any:
    """What does the work of its class's forward as it is now, but may leave a call pending."""
    original, copy = type(layer), None
    if isinstance(original, StandsIn):
        fused, original, copy = layer._fusion_parts  # the class itself is slow to ask
        if fused is not type(layer):
            return None
    if copy is not None:
        found = copy.rewritten if original.forward is copy.original and copy.is_current() else None
    elif isinstance(layer, nn.Sequential) and original.forward is _SEQUENTIAL_FORWARD.function:
        found = through if original.forward.__code__ is _SEQUENTIAL_FORWARD.code else None
    else:
        return None
    return found if original.__call__ is nn.Module.__call__ else None


def _is_called_plainly(layer: nn.Module) -> bool:
    """Whether nothing would miss the module's call. An exported program records each."""
    if has_hooks_or_own_forward(layer) or all_modules_have_hooks():
        return False
    return not (CALL_OVERRIDE in layer.__dict__ or (is_dynamo_compiling() and is_exporting()))


def _start_with_own_layers(norm: Any, input: Tensor) -> Any:
    cls, parts = type(norm), children_of(norm)
    if calls_own_layers(cls) and "drop" in parts and "act" in parts and cls._is_plain(norm):
        return through((parts["drop"], parts["act"]), Pending(norm, input))
    return _guarded(norm(input), norm)


def calls_own_layers(cls: Any) -> bool:
    """Whether a norm of just this class runs `_normalise`, then its layers `drop` and `act`."""
    holds_them = cls.__dict__.get("_syncnorm_forward") in TIMM_NORM_ACTS
    return holds_them and issubclass(cls, SyncBatchNorm) and cls.__call__ is nn.Module.__call__


def _continue(layer: Any, call: Pending) -> Any:
    cls, is_waiting = type(layer), call.output is None  # if it is, there are no global hooks
    if cls in MAY_BE_IDENTITY:
        if is_bare_identity(layer) and (is_waiting or not all_modules_have_hooks()):
            return call
        return _guarded(layer(call.run()), call.norm)
    may_be_read = False
    if cls is ActivationFunction:
        twin = layer.twin
    elif cls in KIND_OF_MODULE:
        twin = twin_of(layer)
    else:
        may_be_read = cls not in _LEAVES and is_stateless(layer)
        twin = twin_by_trial(layer) if may_be_read else None
    if twin is None:
        if pending_forward_of(layer) is through and _is_called_plainly(layer):
            return through(layer, call)
        if may_be_read and scales_samples(layer, call.input if is_waiting else call.output):
            return _drop_path(layer, call)
        if not (call.norm.memory_efficient and (cls is ActivationFunction or is_known(layer))):
            return through((layer,), call.run())
    elif is_waiting and (cls is ActivationFunction or not does_more_than_forward(layer)):
        is_bare = call.residual is None and call.factors is None
        if is_bare or (call.residual is not None and fuses_after_add(twin, memory_efficient=False)):
            return call.run(twin)
    return activate_apart(layer, call.norm, call.run())


def _drop_path(layer: Any, call: Pending) -> Any:
    """It draws now, and the norm draws nothing, so the random numbers keep their order."""
    is_bare = call.output is None and call.residual is None and call.factors is None
    dtype = output_dtype(call.norm, call.input) if is_bare else None
    if dtype is None or not _is_called_plainly(layer):
        return _guarded(layer(call.run()), call.norm)
    call.factors = draw_factors(layer, call.input, dtype)
    return call


def _guarded(output: Any, norm: Any) -> Any:
    """An output that backward needs stays wrapped, so that no step overwrites it. Hooks have it."""
    if not backward_needs(output, norm):
        return output
    call = Pending(norm, None)
    call.output = output
    return call


def _takes(call: Pending, residual: Any, add: Add) -> bool:
    # With memory_efficient it would keep the sum and the residual, which the model may overwrite.
    is_free = call.residual is None and not call.norm.memory_efficient
    if call.factors is not None:  # a frozen norm takes none, and wider ones would widen the sum
        is_free &= isinstance(call.norm, SyncBatchNorm) and call.factors.dtype == call.input.dtype
    if is_free and adds_alike(call.norm, call.input, residual, add):
        call.residual = residual
        return True
    return False
