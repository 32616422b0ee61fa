"""All that the rewriting of a module's methods knows of its layers.

Hooks have no part in it, so ranks that differ in them still get the same code.
"""

from collections import Counter
from typing import Literal, TypeAlias, get_args

from torch import nn

from ..._common.activations import KIND_OF_MODULE
from ..._common.torch_compat import children_of
from ..fused_calls import makes_new_tensor

# Pickled models hold these words. A shared layer is, or holds, a norm that has another name too.
NormRole: TypeAlias = Literal["norm", "shared norm"]
Role: TypeAlias = Literal[
    NormRole, "activation", "other activation", "identity", "convolution", "layer", "shared layer"
]
NORM_ROLES: tuple[Role, ...] = get_args(NormRole)
Roles: TypeAlias = tuple[tuple[str, Role], ...]


def roles_in(parent: nn.Module, norms: set[nn.Module], names: set[str]) -> Roles:
    """For those attributes among `names` that are layers, or None in place of one."""
    layers = {name: None for name, value in vars(parent).items() if value is None}
    layers |= children_of(parent)
    own_norms = norms & set(parent.children())
    held = {
        name: own_norms.intersection(layer.modules() if layer is not None else ())
        for name, layer in layers.items()
    }
    holders = Counter(norm for each in held.values() for norm in each)
    return tuple(
        (name, _role(layers[name], own_norms, any(holders[norm] > 1 for norm in held[name])))
        for name in sorted(names & layers.keys())
    )


def _role(layer: nn.Module | None, norms: set[nn.Module], is_shared: bool) -> Role:
    if layer in norms:
        return "shared norm" if is_shared else "norm"
    if is_shared:
        return "shared layer"
    if type(layer) in KIND_OF_MODULE:
        return "activation"
    if is_activation(layer):
        return "other activation"
    if type(layer) is nn.Identity:
        return "identity"
    return "convolution" if makes_new_tensor(layer) else "layer"


def is_activation(layer: nn.Module | None) -> bool:
    classes = type(layer).__mro__
    return any(cls in KIND_OF_MODULE or cls.__module__ == nn.ReLU.__module__ for cls in classes)
