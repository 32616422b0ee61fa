"""Where a model's batch norms could be fused, and where they are, both from watching it run.

Nothing here asks the converter. A *pair* is an activation that a norm's output reaches: directly,
or through identities, drop-path and at most one add. An *add* is one that it reaches likewise. Each
activation and each add counts once, however many norms reach it.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from architectures import tensors_in
from syncnorm._common.operators import by_name
from syncnorm._common.torch_compat import InstanceNormBase, TorchDispatchMode

PAIR, ADD_BEFORE_ACTIVATION, ADD_ALONE = "pairs", "adds before an activation", "other adds"

# ATen's names. Any hand-written activation is one of these amid arithmetic.
_NONLINEAR = {
    *("relu", "leaky_relu", "_prelu_kernel", "rrelu_with_noise", "threshold", "elu", "celu"),
    *("hardtanh", "hardswish", "hardsigmoid", "clamp", "clamp_min"),
    *("silu", "gelu", "mish", "softplus", "sigmoid", "tanh", "erf"),
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "exp"}
_COPIES = {"clone", "_to_copy"}
_VIEWS = {"alias", "view", "_unsafe_view"}


class NormCall(NamedTuple):
    name: str  # of the layer
    number: int  # of the call, since a layer may be shared


@dataclasses.dataclass
class Site:
    kind: str
    norms: list[NormCall]  # those that reach it, the likeliest to be fused first


@dataclasses.dataclass(eq=False)
class _Value:
    """What a tensor holds between two writes."""

    shape: torch.Size
    operator: str = ""
    operands: list["_Value"] = dataclasses.field(default_factory=list)
    users: list["_Value"] = dataclasses.field(default_factory=list)


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Frozen ones too, which are of no common class."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if hasattr(layer, "running_var") and not isinstance(layer, InstanceNormBase)
    }


class _Dataflow(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.norm_outputs: dict[NormCall, _Value] = {}
        self._values: dict[int, tuple[Tensor, _Value]] = {}  # kept alive, so that ids stay unique
        self._calls: Counter[str] = Counter()
        self._entered: tuple[str, torch.Size] | None = None

    def enter_norm(self, name: str, input: Tensor) -> None:
        self._entered = name, input.shape

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        operator = function.overloadpacket.__name__.removesuffix("_")
        output = next(tensors_in(result), None)
        reads_no_values = operator.startswith("new_") or operator.endswith("_like")
        if output is None or operator == "detach" or reads_no_values:
            return result
        if operator == "add" and not isinstance(arguments[1], Tensor) and arguments[1] == 0:
            operator = "clone"  # a sum of branches may start from 0
        operands = [self._value_of(each) for each in tensors_in([arguments, keywords])]
        value = _Value(output.shape, operator, operands)
        for operand in operands:
            operand.users.append(value)
        self._values[id(output)] = output, value
        # A norm's module may go on to an activation. A frozen one ends in `x * scale + shift`.
        ends_norm = "batch_norm" in operator or operator in ("add", "addcmul")
        if self._entered and ends_norm and output.shape == self._entered[1]:
            name, self._entered = self._entered[0], None
            self.norm_outputs[NormCall(name, self._calls[name])] = value
            self._calls[name] += 1
        return result

    def _value_of(self, tensor: Tensor) -> _Value:
        return self._values.setdefault(id(tensor), (tensor, _Value(tensor.shape)))[1]


def _is_mask(value: _Value, like: _Value) -> bool:
    """Whether it has one number for each sample."""
    return value.shape == (like.shape[0], *[1] * (len(like.shape) - 1))


def _is_drop_path(value: _Value, user: _Value) -> bool:
    """`x * mask`, with or without a division by the share that is kept."""

    def masks(step: _Value) -> bool:
        return step.operator == "mul" and any(_is_mask(each, value) for each in step.operands)

    rescales = user.operator == "div" and user.operands == [value]
    return masks(user) or (rescales and any(map(masks, [value, *user.users])))


def _passed_on(value: _Value) -> Iterator[_Value]:
    """The value, and what identities and drop-path make of it."""
    yield value
    for user in value.users:
        is_identity = user.operator in _COPIES | _VIEWS
        if user.shape == value.shape and (is_identity or _is_drop_path(value, user)):
            yield from _passed_on(user)


def _is_activated(value: _Value) -> bool:
    """Whether a nonlinear function is taken of each element, with constants at most beside it."""
    derived = [value]
    for each in derived:
        for user in each.users:
            if user.operator in _NONLINEAR and user.operands[0] is each:
                return True
            is_closed = all(other in derived or other.shape.numel() == 1 for other in user.operands)
            if user.operator in _ARITHMETIC and is_closed and user not in derived:
                derived.append(user)
    return False


def _is_function_of(other: _Value, value: _Value) -> bool:
    is_elementwise = other.operator in _ARITHMETIC | _NONLINEAR
    operands = [each for each in other.operands if each.shape.numel() > 1]
    return other is value or (
        is_elementwise and bool(operands) and all(_is_function_of(each, value) for each in operands)
    )


def _adds_of(value: _Value) -> Iterator[_Value]:
    """Those with another tensor of its shape, and not the ones within a hand-written activation."""
    for user in value.users:
        is_sum = [each.shape for each in user.operands] == [value.shape] * 2
        if user.operator == "add" and is_sum and not _is_function_of(user, value):
            yield user


def _is_ever_activated(value: _Value) -> bool:
    return any(map(_is_activated, _passed_on(value)))


def find_sites(model: nn.Module, inputs: tuple[Tensor, ...]) -> list[Site]:
    """Of a model that is not converted."""
    flow = _Dataflow()
    with contextlib.ExitStack() as stack, flow:
        for name, layer in batch_norms(model).items():
            stack.enter_context(
                layer.register_forward_pre_hook(
                    lambda _, arguments, name=name: flow.enter_norm(name, arguments[0])
                )
            )
        model(*inputs)
    reached: dict[tuple[str, _Value], list[NormCall]] = {}
    # Of two norms that meet, one whose output is also used elsewhere is only the shortcut.
    for call, output in sorted(flow.norm_outputs.items(), key=lambda item: len(item[1].users) > 1):
        ends = [(PAIR, output)] if _is_ever_activated(output) else []
        for add in (add for value in _passed_on(output) for add in _adds_of(value)):
            kinds = (ADD_BEFORE_ACTIVATION, PAIR) if _is_ever_activated(add) else (ADD_ALONE,)
            ends += [(kind, add) for kind in kinds]
        for end in ends:
            reached.setdefault(end, []).append(call)
    return [Site(kind, norms) for (kind, _), norms in reached.items()]


class FusedCalls(TorchFunctionMode):
    """What batch norm's operator is asked to do, while a converted model runs inside this."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._with_activation: set[NormCall] = set()
        self._with_add: set[NormCall] = set()
        self._calls: Counter[str] = Counter()
        # A hook would keep its layer from being fused, so a layer is known by its tensors.
        self._owners = {
            id(tensor): name
            for name, layer in batch_norms(model).items()
            for tensor in (*layer.parameters(), *layer.buffers())
        }

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if str(function) == "syncnorm.sync_batch_norm.default":
            self._record(by_name(function, arguments, keywords or {}))
        return function(*arguments, **keywords or {})

    def _record(self, call: dict[str, Any]) -> None:
        names = [self._owners[id(each)] for each in tensors_in(call) if id(each) in self._owners]
        if not names:
            raise RuntimeError("a call of batch norm's operator got no tensor of any layer's")
        norm = NormCall(names[0], self._calls[names[0]])
        self._calls[norm.name] += 1
        if call["activation"]:
            self._with_activation.add(norm)
        if call["residual"] is not None:
            self._with_add.add(norm)

    def has_fused(self, site: Site) -> bool:
        fused = self._with_activation if site.kind == PAIR else self._with_add
        return not fused.isdisjoint(site.norms)
