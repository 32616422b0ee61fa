"""The class that a module takes on to run rewritten methods: a subclass, made at run time."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..refusal import UnconvertibleError
from .patterns import REPLACED_METHODS, Finding
from .rewrite import rewritten
from .roles import NORM_ROLES, Roles
from .source import names_in


class Method(NamedTuple):
    owner: type
    name: str
    names: set[str]  # those that its code uses


@dataclasses.dataclass(frozen=True)
class Recipe:
    original: type[nn.Module]
    roles: Roles


def recipe_of(layer: nn.Module) -> Recipe | None:
    """None unless its class is a fused one, or derives from one."""
    return getattr(type(layer), "_fusion_recipe", None)


def methods_of(cls: type) -> Iterator[Method]:
    """Those that an instance runs, directly or through super()."""
    hidden: set[str] = set()
    for owner in cls.__mro__:
        if owner in nn.Module.__mro__:
            continue
        for name, member in vars(owner).items():
            if name in hidden or name.startswith("__"):
                continue
            function = inspect.unwrap(member) if inspect.isfunction(member) else None
            code = getattr(function, "__code__", None)
            names = names_in(code) if code else set()
            if not {"super", name} <= names:
                hidden.add(name)
            if code:
                yield Method(owner, name, names)


@functools.cache
def rewriting(recipe: Recipe) -> tuple[dict[type, dict[str, Any]], list[Finding]]:
    """The new methods, by the class that has the old, and all that was found."""
    norms = [name for name, role in recipe.roles if role in NORM_ROLES]
    members: dict[type, dict[str, Any]] = {}
    findings = []
    for owner, name, names in methods_of(recipe.original):
        function: Any = REPLACED_METHODS.get((owner, name))
        if not function and (used := [norm for norm in norms if norm in names]):
            try:
                function, found = rewritten(owner, name, recipe.roles)
            except UnconvertibleError as refusal:
                reason = f"{owner.__name__}.{name} {refusal}"
                found = [Finding(norm, refusal=reason) for norm in used]
            findings += found
        if function:
            members.setdefault(owner, {})[name] = function
    return members, findings


@functools.cache
def fused_class(recipe: Recipe) -> type[nn.Module]:
    original = recipe.original
    if (original.__reduce_ex__, original.__reduce__) != (object.__reduce_ex__, object.__reduce__):
        raise UnconvertibleError(f"{original.__name__} has its own way to be pickled")

    def reduce(layer: nn.Module, protocol: int) -> Any:
        if type(layer) is not fused:
            return object.__reduce_ex__(layer, protocol)
        return blank, (original, recipe.roles), layer.__getstate__()

    members, _ = rewriting(recipe)
    try:
        # Each class's new methods come just before it in the MRO, where super() finds them.
        bases = [_subclass(owner, (owner,), methods) for owner, methods in members.items()]
        if original not in members:
            bases.insert(0, original)
        fused: type[nn.Module] = _subclass(
            original, (*bases,), {"_fusion_recipe": recipe, "__reduce_ex__": reduce}
        )
    except Exception as error:  # __init_subclass__ may raise anything
        raise UnconvertibleError(f"{original.__name__} can't be subclassed ({error})") from error
    return fused


def blank(original: type[nn.Module], roles: Roles) -> nn.Module:
    """For pickle, which holds this name. The methods are rewritten from the source as it is now."""
    return object.__new__(fused_class(Recipe(original, roles)))


def _subclass(like: type, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """Libraries find a model's file and settings by its class's names, so those stay."""
    names = {name: getattr(like, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(like)
    return metaclass(like.__name__, bases, names | members)
