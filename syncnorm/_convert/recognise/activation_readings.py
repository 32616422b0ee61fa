"""What other libraries' activations were found to compute. The layers themselves stay untouched.

A layer is read when it is first asked about, as after a copy or a load, and again once it changes.
"""

import functools
import gc
import types
import weakref
from typing import Any

import torch
from torch import nn

from ..._common.torch_compat import buffers_of, children_of, parameters_of, run_while_tracing
from .activation_assumptions import Expected
from .activation_formula import WIDENED_BY_AUTOCAST
from .activation_trial import Trial


class Reading:
    def __init__(self, layer: nn.Module) -> None:
        trial = Trial(layer)
        self.expected, self.twin = trial.expected, trial.twin
        self.depends_on_autocast = not WIDENED_BY_AUTOCAST.isdisjoint(trial.operators)
        if not self.expected.holds_for(layer):  # Python finds other attributes than the trial did
            self.expected, self.twin = Expected(type(layer)), None

    def twin_in_call_of(self, layer: nn.Module) -> nn.Module | None:
        if self.depends_on_autocast and torch.is_autocast_enabled("cuda"):
            return None
        return None if self.expected.calls_layer_with_hooks(layer) else self.twin


# By the layer's id, since its class may have its own idea of equality.
_readings: dict[int, tuple["weakref.ref[nn.Module]", Reading]] = {}
# torch.compile guards each attribute alone. It would guard all keys of a dict, and miss new ones.
_for_compiler = types.SimpleNamespace()


def reading_of(layer: Any) -> Reading | None:
    """None unless the layer is now one of the kernels' activations."""
    if not isinstance(layer, nn.Module) or _has_state(layer):
        return None
    if not torch.compiler.is_dynamo_compiling():
        return _current_reading(layer)
    readings: tuple[Reading, ...] = getattr(_for_compiler, _publish_readings_of(type(layer)))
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


def _current_reading(layer: nn.Module) -> Reading | None:
    key = id(layer)
    known = _readings.get(key)
    if known is None or not known[1].expected.holds_for(layer):
        reference = weakref.ref(layer, functools.partial(_readings.pop, key))
        known = _readings[key] = reference, Reading(layer)
    return None if known[1].twin is None else known[1]


@run_while_tracing
def _publish_readings_of(cls: type) -> str:
    """Takes the class, since a graph that took the layer could serve no other."""

    def instances_in(objects: list[Any]) -> list[Any]:
        return [each for each in objects if type(each) is cls]

    layers = instances_in([reference() for reference, _ in list(_readings.values())])
    readings: list[Reading] = []
    # A model that was loaded may be compiled before it has ever run.
    for layer in layers or instances_in(gc.get_referrers(cls)):
        if not any(each.expected.holds_for(layer) for each in readings):
            readings += filter(None, [_current_reading(layer)])
    name = f"readings_{len(vars(_for_compiler))}"
    setattr(_for_compiler, name, tuple(readings))
    return name
