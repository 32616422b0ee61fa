"""What a fused model runs where only a call can tell what follows a norm.

The norm's call is pending until its output is first used, which may be in the module's caller. It
never passes another layer, so ranks that fuse different calls still exchange in one order.
Only rewritten code sees a `Pending`.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..._common.known_forward import library_forward
from ..._common.torch_compat import (
    all_modules_have_hooks,
    children_of,
    has_hooks_or_own_forward,
    is_exporting,
)
from ..forwards import TIMM_NORM_ACTS
from ..fused_calls import (
    ActivationFunction,
    Add,
    adds_alike,
    backward_needs,
    fuses_after_add,
    is_bare_identity,
)
from ..fusing_norms import FUSING_NORMS, MAY_FUSE, is_plain_norm
from ..known_activations import twin_of

# The member of a fused class that is an `Override` of its forward, and may return a `Pending`.
PENDING_FORWARD = "_fusion_pending_forward"
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets

_SEQUENTIAL_FORWARD = library_forward(nn.Sequential)


class Pending:
    """A norm's call. Once it has run, this stands for an output that no other code has seen."""

    def __init__(self, norm: Any, input: Any) -> None:
        self.norm, self.input = norm, input
        self.residual: Any = None
        self.output: Any = None

    def run(self, activation: Any = None) -> Any:
        if self.output is None:
            self.output = self.norm._normalise(self.input, self.residual, activation)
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
    for layer in layers:
        if type(value) is Pending:
            value = _continue(layer, value)
        elif isinstance(layer, FUSING_NORMS):
            value = _start(layer, value)
        elif (forward := pending_forward_of(layer)) and is_called_plainly(layer):
            value = forward(layer, value)
        else:
            value = layer(value)
    return value


def run_sequential(self: nn.Sequential, input: Any) -> Any:
    """Pairs the layers anew in each call, since a Sequential may be sliced or edited."""
    return result(through(self, input))


def add(left: Any, right: Any, in_place: bool) -> Any:
    if type(right) is Pending and right.output is None:
        # `+=` changes its left term, which is of no account only if nothing else has that.
        is_unseen = not in_place or type(left) is Pending
        if is_unseen and _takes(right, result(left), "residual + norm"):
            return right
    elif type(left) is Pending and left.output is None:
        if _takes(left, result(right), "norm + residual"):
            return left
    total = _overwritable(left) if in_place and type(left) is Pending else result(left)
    if not in_place:
        return total + result(right)
    total += result(right)
    return total


def pending_forward_of(layer: Any) -> Any:
    """What does the work of its class's forward as it is now, but may leave a call pending."""
    cls = type(layer)
    members = cls.__dict__  # its own, since a subclass may have another forward
    original = members.get("_fusion_original", cls)
    forward = getattr(original, "forward", None)
    if forward is _SEQUENTIAL_FORWARD.function and _SEQUENTIAL_FORWARD.is_unchanged():
        found = through
    elif (copy := members.get(PENDING_FORWARD)) and forward is copy.original and copy.is_current():
        found = copy.rewritten
    else:
        return None
    return found if original.__call__ is nn.Module.__call__ else None


def is_called_plainly(layer: nn.Module) -> bool:
    """Whether nothing would miss the module's call. An exported program records each."""
    is_watched = has_hooks_or_own_forward(layer) or all_modules_have_hooks()
    return not (is_watched or COMPILED_CALL in layer.__dict__ or is_exporting())


def _start(norm: Any, input: Any) -> Any:
    cls = type(norm)
    is_watched = has_hooks_or_own_forward(norm) or all_modules_have_hooks()
    if type(input) is Tensor and MAY_FUSE in norm.__dict__ and not is_watched:
        if is_plain_norm(norm, cls):
            return Pending(norm, input)
        if cls.__dict__.get("_syncnorm_forward") in TIMM_NORM_ACTS and cls._is_plain(norm):
            parts = children_of(norm)
            if "drop" in parts and "act" in parts and cls.__call__ is nn.Module.__call__:
                return through((parts["drop"], parts["act"]), Pending(norm, input))
    output = norm(input)
    return output.clone() if backward_needs(output, norm) else output


def _continue(layer: Any, call: Pending) -> Any:
    is_function = type(layer) is ActivationFunction
    twin = layer.twin if is_function else twin_of(layer)
    if twin is not None:
        is_bare = call.output is None and (is_function or not has_hooks_or_own_forward(layer))
        if is_bare and (call.residual is None or fuses_after_add(twin, False)):
            return call.run(twin)
    elif is_bare_identity(layer):
        return call
    elif pending_forward_of(layer) is through and is_called_plainly(layer):
        return through(layer, call)
    output = call.run()
    if call.norm.memory_efficient and (twin is not None or type(layer) is nn.Identity):
        output = _overwritable(call) if getattr(layer, "inplace", True) else output
    return through((layer,), output)


def _takes(call: Pending, residual: Any, add: Add) -> bool:
    """Not for a norm that would then keep the sum and the residual, which may be overwritten."""
    norm = call.norm
    if call.residual is None and not norm.memory_efficient:
        if adds_alike(norm, call.input, residual, add):
            call.residual = residual
            return True
    return False


def _overwritable(call: Pending) -> Any:
    output = call.run()
    return output.clone() if backward_needs(output, call.norm) else output
