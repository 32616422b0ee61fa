"""The attributes in which a layer keeps what was read of its forward."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._common.torch_compat import buffers_of
from ..assumptions import assumptions_of
from ..frozen import BUFFERS, LAYERS_AFTER
from ..refusal import UnconvertibleError
from .permutations import permutations_of
from .stand_in import as_instance_of

Attributes = dict[str, Any]
Reader = Callable[[nn.Module], Attributes]

# The last of each class and size, since a model has many layers alike.
_read_on_loading: dict[tuple[object, ...], Attributes] = {}


def formula_attributes(layer: nn.Module) -> Attributes:
    from .formula import read_formula  # importing sympy takes half a second

    has_buffers = next(layer.buffers(), None) is not None
    if next(layer.children(), None) is not None or (has_buffers and _names_a_buffer(layer)):
        raise UnconvertibleError("it holds other layers or buffers")
    formula = read_formula(layer)
    return {"_formula": formula, "_assumptions": assumptions_of(layer, [formula.eps_attribute])}


def _names_a_buffer(layer: nn.Module) -> bool:
    """A weightless norm may keep one for other code, which its own forward never reads."""
    buffers = buffers_of(layer)
    entries = assumptions_of(layer, ()).entries
    return any(name in buffers or value is buffers for _, name, value in entries)


def frozen_attributes(layer: nn.Module, layers_after: tuple[str, ...] = ()) -> Attributes:
    from .frozen import read_frozen  # which imports sympy

    live = (*BUFFERS, *layers_after)
    # Reading runs the forward a hundred times, and a converted layer never runs it.
    if assumptions_of(layer, live).allow_side_effects():
        raise UnconvertibleError("its forward may have side effects")
    formula = read_frozen(layer, layers_after)
    assumptions = assumptions_of(layer, [formula.eps_attribute, *live])
    return {"_frozen_formula": formula, "_assumptions": assumptions}


def frozen_act_attributes(layer: nn.Module) -> Attributes:
    return frozen_attributes(layer, LAYERS_AFTER)


def permutation_attributes(layer: nn.Module) -> Attributes:
    """Empty if the forward does more than permute."""
    if not (permutations := permutations_of(layer)):
        return {}
    assumptions = assumptions_of(layer, ["eps", "normalized_shape", "weight", "bias"])
    return {"_permutations": permutations, "_assumptions": assumptions}


def fits(attributes: Attributes, layer: nn.Module) -> bool:
    """Whether a reading holds for this layer, whichever it was taken of."""
    assumptions = attributes.get("_assumptions")
    return assumptions is not None and assumptions.broken_for(layer) is None


def read_again(layer: nn.Module, original: type[nn.Module], read: Reader) -> None:
    """For a loaded or copied layer, whose class may no longer be as it was when it was read."""
    if fits(vars(layer), layer):
        return
    shapes = [(name, each.shape) for name, each in layer.named_parameters()]
    key = (read, original, *shapes)
    if not fits(attributes := _read_on_loading.get(key, {}), layer):
        try:
            attributes = _read_on_loading[key] = read(as_instance_of(original, layer))
        except UnconvertibleError:
            attributes = {}
    vars(layer).update({"_assumptions": None} | attributes)
