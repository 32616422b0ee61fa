"""What trials have found layers to compute. The layers themselves stay untouched.

A layer is read when it is first asked about, as after a copy or a load, and again once it changes.
"""

import functools
import gc
import types
import weakref
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from torch import nn

from ..._common.torch_compat import buffers_of, children_of, parameters_of, run_while_tracing
from .trial_assumptions import Expected

# By the layer's id, since its class may have its own idea of equality.
Readings: TypeAlias = dict[int, tuple["weakref.ref[nn.Module]", Any]]


class Reading:
    """Each subclass looks for one kind of layer, and is made from the layer alone."""

    by_layer: ClassVar[Readings]

    def __init__(self, layer: nn.Module, expected: Expected, *, is_recognised: bool) -> None:
        self.expected, self.is_recognised = expected, is_recognised
        if not expected.holds_for(layer):  # Python finds other attributes than the trial did
            self.expected, self.is_recognised = Expected(type(layer)), False


_Kind = TypeVar("_Kind", bound=Reading)
# torch.compile guards each attribute alone. It would guard all keys of a dict, and miss new ones.
_for_compiler = types.SimpleNamespace()


def reading_of(layer: Any, kind: type[_Kind]) -> _Kind | None:
    """None unless the layer is now of that kind."""
    return current_reading_of(layer, kind) if is_stateless(layer) else None


def is_stateless(layer: Any) -> bool:
    return isinstance(layer, nn.Module) and not _has_state(layer)


def current_reading_of(layer: Any, kind: type[_Kind]) -> _Kind | None:
    """Whatever state the layer has, which is the caller's to check."""
    if not torch.compiler.is_dynamo_compiling():
        current: _Kind | None = _current_reading(layer, kind)
        return current
    readings: tuple[_Kind, ...] = getattr(_for_compiler, _publish_readings_of(type(layer), kind))
    for reading in readings:
        if reading.expected.holds_for(layer):  # traced, so these become the graph's guards
            return reading
    return None


def _has_state(layer: nn.Module) -> bool:
    if parameters_of(layer) or buffers_of(layer):
        return True
    for child in children_of(layer).values():  # noqa: SIM110, since a generator costs host time
        if child is not None and _has_state(child):
            return True
    return False


def _current_reading(layer: nn.Module, kind: Any) -> Any:
    key = id(layer)
    known = kind.by_layer.get(key)
    if known is None or not known[1].expected.holds_for(layer):
        reference = weakref.ref(layer, functools.partial(kind.by_layer.pop, key))
        known = kind.by_layer[key] = reference, kind(layer)
    return known[1] if known[1].is_recognised else None


@run_while_tracing
def _publish_readings_of(cls: type, kind: type[Reading]) -> str:
    """Takes the class, since a graph that took the layer could serve no other."""

    def instances_in(objects: list[Any]) -> list[Any]:
        return [each for each in objects if type(each) is cls]

    layers = instances_in([reference() for reference, _ in list(kind.by_layer.values())])
    readings: list[Reading] = []
    # A model that was loaded may be compiled before it has ever run.
    for layer in layers or instances_in(gc.get_referrers(cls)):
        if not any(each.expected.holds_for(layer) for each in readings):
            readings += filter(None, [_current_reading(layer, kind)])
    name = f"readings_{len(vars(_for_compiler))}"
    setattr(_for_compiler, name, tuple(readings))
    return name
