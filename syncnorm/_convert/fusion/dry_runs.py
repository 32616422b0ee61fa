"""What the functions of pending.py would fuse in a module, hooks aside. No layer is called."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ..._common.torch_compat import children_of
from ..drop_paths import is_drop_path
from ..fused_calls import ActivationFunction, is_identity
from ..fusing_norms import takes_add
from ..known_activations import is_known
from .patterns import LACKS_ACTIVATION, RESIDUAL, Finding
from .pending import pending_forward_of, through
from .roles import is_activation, layer_at


@dataclasses.dataclass
class _Pending:
    finding: Finding
    has_run: bool = False


class DryRun:
    """`endings` has the call that each layer leaves pending. A norm's own names no layer."""

    def __init__(self, parent: nn.Module, endings: Mapping[nn.Module, Finding]) -> None:
        self._parent, self._endings = parent, endings
        self.findings: list[Finding] = []

    def ending(self, value: Any) -> Finding | None:
        return value.finding if _waits(value) else None

    def result(self, value: Any) -> bool:
        self.run_now(value)
        return True  # for a tensor

    def run_now(self, value: Any, unless_identity: str = "") -> Any:
        if _waits(value) and not (unless_identity and self._passes(unless_identity, value)):
            self._run(value)
        return value

    def through(self, names: Iterable[Any], value: Any) -> Any:
        for name in names:
            if type(name) is ActivationFunction:
                value = self._run(value, activation=name.module)
            elif not isinstance(name, str):  # a variable that no longer holds a list's layer
                value = self.result(value)
            elif not (isinstance(value, _Pending) and self._continue(name, value)):
                ending = self._endings.get(layer_at(self._parent, name))
                value = _Pending(_within(name, ending)) if ending else True
        return value

    def add(self, left: Any, right: Any, in_place: bool, line: int) -> Any:
        call: Any
        if _waits(right):
            is_unseen = not in_place or isinstance(left, _Pending)
            call, other, add = right if is_unseen else None, left, "residual + norm"
        else:
            call, other, add = left, right, "norm += residual" if in_place else "norm + residual"
        if not self._may_add(call) or type(other) in (int, float):
            return self.result(left) and self.result(right)
        if isinstance(other, _Pending) and in_place and other is left and not left.finding.add:
            first = left.finding
            self.findings.append(first._replace(add="norm += residual", refusal=RESIDUAL))
            makers = filter(None, (first.norm, *first.between, first.drop_path, *first.crossed))
            call.finding = call.finding._replace(make_residual=(*makers,))
        call.finding = call.finding._replace(add=add, line=line)
        return call

    def modulate(self, value: Any, scale: Any, shift: Any) -> Any:
        is_free = _waits(value) and not value.finding.is_modulated
        if not is_free or takes_add(layer_at(self._parent, value.finding.norm)):
            return self.result(value)
        value.finding = value.finding._replace(is_modulated=True)
        return value

    def _may_add(self, value: Any) -> bool:
        if not _waits(value) or value.finding.add:
            return False
        return takes_add(layer_at(self._parent, value.finding.norm))

    def _passes(self, name: str, call: _Pending) -> bool:
        passes = is_identity(layer_at(self._parent, name))
        if passes:
            call.finding = call.finding._replace(between=(*call.finding.between, name))
        return passes

    def _continue(self, name: str, call: _Pending) -> bool:
        """Whether the layer hands the call on."""
        layer = layer_at(self._parent, name)
        if self._passes(name, call):
            return True
        if pending_forward_of(layer) is through:
            call.finding = call.finding._replace(crossed=(*call.finding.crossed, name))
            return all(self._continue(f"{name}.{each}", call) for each in children_of(layer))
        if self._may_add(call) and not call.finding.drop_path and is_drop_path(layer):
            call.finding = call.finding._replace(drop_path=name)
            return True
        if is_known(layer):
            self._run(call, activation=name)
        elif is_activation(layer) and not call.finding.add:
            self._run(call, activation=name, refusal=f"{LACKS_ACTIVATION} {type(layer).__name__}")
        else:
            self._run(call)
        return False

    def _run(self, value: Any, **facts: Any) -> bool:
        if _waits(value):
            value.has_run = True
            if facts or value.finding.add:
                self.findings.append(value.finding._replace(**facts))
        return True


def _waits(value: Any) -> bool:
    return isinstance(value, _Pending) and not value.has_run


def _within(name: str, ending: Finding) -> Finding:
    """As the module sees it that holds the layer `name`."""
    paths = ending.between, ending.crossed, ending.make_residual
    between, crossed, make_residual = ([f"{name}.{path}" for path in each] for each in paths)
    return ending._replace(
        norm=f"{name}.{ending.norm}" if ending.norm else name,
        between=(*between,),
        drop_path=ending.drop_path and f"{name}.{ending.drop_path}",
        crossed=(name, *crossed) if ending.norm else (),
        make_residual=(*make_residual,),
        line=0,
        is_pending=True,
    )
