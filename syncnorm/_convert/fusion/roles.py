"""All that the rewriting of a module's methods knows of its layers.

Hooks have no part in it, so ranks that differ in them still get the same code.
"""

import inspect
from typing import Literal, TypeAlias, get_args

from torch import nn

from ..._common.activations import KIND_OF_MODULE
from ..._common.torch_compat import children_of, parameters_of
from ..fused_calls import makes_new_tensor
from ..known_activations import is_known
from .aliases import leading_to_norms

# Pickled models hold these words. A shared layer leads to a norm that has another name, or to its
# tensors. A value is a constant or a parameter that leads to none.
NormRole: TypeAlias = Literal["norm", "shared norm"]
Role: TypeAlias = Literal[
    NormRole,
    "activation",
    "other activation",
    "identity",
    "convolution",
    "layer",
    "shared layer",
    "value",
]
NORM_ROLES: tuple[Role, ...] = get_args(NormRole)
Roles: TypeAlias = tuple[tuple[str, Role], ...]


def roles_in(parent: nn.Module, norms: set[nn.Module], names: set[str]) -> Roles:
    """For those attributes among `names` that are layers, None in place of one, or values."""
    layers = {name: None for name, value in vars(parent).items() if value is None}
    layers |= children_of(parent)
    layers = {name: layer for name, layer in layers.items() if name in names}
    values = {name: value for name in names if _is_value(value := _stored(parent, name))}
    own_norms = {name: layer for name, layer in children_of(parent).items() if layer in norms}
    shared = leading_to_norms(layers | values, own_norms)
    roles = {name: _role(layer, norms, name in shared) for name, layer in layers.items()}
    roles |= dict.fromkeys(values.keys() - shared, "value")
    return tuple(sorted(roles.items()))


def _stored(parent: nn.Module, name: str) -> object:
    """Without running a property."""
    return inspect.getattr_static(parent, name, parameters_of(parent).get(name))


def _is_value(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_value, value))
    return isinstance(value, int | float | str | nn.Parameter)


def _role(layer: nn.Module | None, norms: set[nn.Module], is_shared: bool) -> Role:
    if layer in norms:
        return "shared norm" if is_shared else "norm"
    if is_shared:
        return "shared layer"
    if is_known(layer):
        return "activation"
    if is_activation(layer):
        return "other activation"
    if type(layer) is nn.Identity:
        return "identity"
    return "convolution" if makes_new_tensor(layer) else "layer"


def is_activation(layer: nn.Module | None) -> bool:
    if is_known(layer):
        return True
    classes = type(layer).__mro__
    return any(cls in KIND_OF_MODULE or cls.__module__ == nn.ReLU.__module__ for cls in classes)
