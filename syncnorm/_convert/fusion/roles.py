"""All that the rewriting of a module's methods knows of its layers.

Hooks have no part in it, so ranks that differ in them still get the same code.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Container
from types import CodeType
from typing import Any, Literal, TypeAlias, get_args

from torch import nn

from ..._common.activations import KIND_OF_MODULE
from ..._common.torch_compat import children_of, parameters_of
from ..drop_paths import is_drop_path
from ..fused_calls import is_identity, makes_new_tensor
from ..known_activations import is_known
from ..layer_scales import factor_of
from .aliases import leading_to_norms

# Pickled models hold these words. A shared layer leads to a norm that has another name, or to its
# tensors. A value is a constant or a parameter that leads to none. A setting is such a constant,
# and a list is a ModuleList. Only beside a row norm are a layer scale and an absent layer, which
# is None, told from other layers.
NormRole: TypeAlias = Literal["norm", "shared norm"]
Role: TypeAlias = Literal[
    NormRole,
    "activation",
    "other activation",
    "identity",
    "drop path",
    "convolution",
    "layer",
    "shared layer",
    "value",
    "setting",
    "ends in norm",
    "list",
    "list with norms",
    "row norm",
    "layer scale",
    "absent",
]
NORM_ROLES: tuple[Role, ...] = get_args(NormRole)
SOURCE_ROLES: tuple[Role, ...] = (*NORM_ROLES, "ends in norm")  # their calls may be left pending
LIST_ROLES: tuple[Role, ...] = ("list", "list with norms")
Roles: TypeAlias = tuple[tuple[str, Role], ...]


def roles_in(
    parent: nn.Module,
    norms: set[nn.Module],
    row_norms: set[nn.Module],
    sources: Container[nn.Module],
    names: set[str],
) -> Roles:
    """For those attributes among `names` that are layers, None in place of one, or values.

    `sources` are the modules that end in a norm, and the lists of such.
    """
    own = layers_of(parent)
    layers = {name: None for name, value in vars(parent).items() if value is None} | own
    layers = {name: layer for name, layer in layers.items() if name in names}
    values = {name: value for name in names if _is_value(value := _stored(parent, name))}
    own_norms = {name: layer for name, layer in own.items() if layer in norms}
    shared = leading_to_norms(layers | values, own_norms)
    roles = {name: _role(layer, norms, name in shared) for name, layer in layers.items()}
    for name, layer in layers.items():
        if roles[name] == "layer" and type(layer) is nn.ModuleList:
            roles[name] = "list with norms" if layer in sources else "list"
        elif roles[name] == "layer" and layer in sources:
            roles[name] = "ends in norm"
        elif roles[name] == "layer" and row_norms:
            roles[name] = "row norm" if layer in row_norms else _role_beside_row_norm(layer)
    for name in values.keys() - shared:
        roles[name] = "setting" if _is_constant(values[name]) else "value"
    return tuple(sorted(roles.items()))


def attributes_in(parent: nn.Module, roles: Roles) -> dict[str, Any]:
    """With the paths of a list's layers in place of the list."""
    layers = layers_of(parent)
    found = {name: layers.get(name, _stored(parent, name)) for name, _ in roles}
    lists = {name: each for name, each in found.items() if type(each) is nn.ModuleList}
    return found | {
        name: [f"{name}.{n}" for n in children_of(each)] for name, each in lists.items()
    }


def layers_of(parent: nn.Module) -> dict[str, Any]:
    """Its children, and those of its properties that only look one up."""
    layers = dict(children_of(parent).items())
    for name in _properties_of(type(parent)):  # type: ignore[arg-type]
        member = _stored(parent, name)  # a subclass may have overridden it
        getter = member.fget if type(member) is property else None
        if not (inspect.isfunction(getter) and _only_looks_up(getter.__code__)):
            continue
        read = set(getter.__code__.co_names) - {"getattr"}
        if all(each in layers or _is_constant(_stored(parent, each)) for each in read):
            with contextlib.suppress(AttributeError, TypeError):
                layer = getattr(parent, name)
                if any(layer is each for each in children_of(parent).values()):
                    layers[name] = layer
    return layers


def layer_at(parent: Any, path: str) -> Any:
    for name in path.split("."):
        if parent is not None:
            children = children_of(parent)
            parent = children[name] if name in children else layers_of(parent).get(name)
    return parent


@functools.lru_cache(maxsize=256)
def _properties_of(cls: type) -> list[str]:
    members = (each for base in cls.__mro__ for each in vars(base).items())
    return [name for name, member in members if isinstance(member, property)]


@functools.lru_cache(maxsize=1024)
def _only_looks_up(code: CodeType) -> bool:
    """Whether it stores and raises nothing, and calls nothing but getattr."""
    steps = list(dis.get_instructions(code))
    lookups = [each for each in steps if each.argval == "getattr"]
    calls = [each for each in steps if each.opname.startswith("CALL")]
    others = "STORE", "DELETE", "BINARY", "INPLACE", "RAISE"
    does_more = code.co_freevars or any(each.opname.startswith(others) for each in steps)
    return len(calls) == len(lookups) and not does_more


def _stored(parent: nn.Module, name: str) -> object:
    """Without running a property."""
    parameters = dict(parameters_of(parent).items())  # a scripted module's is no dict
    return inspect.getattr_static(parent, name, parameters.get(name))


def _is_value(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_value, value))
    return _is_constant(value) or isinstance(value, nn.Parameter)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str)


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
    if is_identity(layer) or is_drop_path(layer):  # dropout's rate may rise, so it keeps its turn
        return "drop path"
    return "convolution" if makes_new_tensor(layer) else "layer"


def _role_beside_row_norm(layer: nn.Module | None) -> Role:
    if layer is None:
        return "absent"
    return "layer" if factor_of(layer) is None else "layer scale"


def is_activation(layer: nn.Module | None) -> bool:
    if is_known(layer):
        return True
    classes = type(layer).__mro__
    return any(cls in KIND_OF_MODULE or cls.__module__ == nn.ReLU.__module__ for cls in classes)
