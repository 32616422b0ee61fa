"""LayerScale layers, told by what their code computes."""

from typing import Any

from torch import nn

from .._common.torch_compat import children_of, parameter, parameters_of
from .recognise.scale_trial import ScaleReading
from .recognise.trial_readings import current_reading_of


def factor_of(layer: nn.Module) -> Any:
    """The parameter by which its forward would now multiply the input, if that is all it does."""
    if len(parameters_of(layer)) != 1 or children_of(layer):
        return None
    reading = current_reading_of(layer, ScaleReading)
    return None if reading is None else parameter(layer, reading.parameter)
