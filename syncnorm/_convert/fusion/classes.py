"""The class that a module takes on to run rewritten methods: a subclass, made at run time."""

import contextlib
import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._common.known_forward import library_forward
from ..._common.torch_compat import children_of
from ..bytecode import names_in
from ..hooks import may_bypass_forward
from ..refusal import UnconvertibleError
from ..reloads import follow_reloads
from ..subclassing import subclass
from .deferring_rows import RowSite
from .metaclass import stand_in
from .outlines import Outline
from .overrides import Override, override_in
from .patterns import REPLACED_METHODS, Finding
from .pending import pending_forward_of, through
from .rewrite import rewritten
from .roles import NORM_ROLES, SOURCE_ROLES, Roles


class Method(NamedTuple):
    owner: type
    name: str
    names: set[str]  # those that its code uses


@dataclasses.dataclass(frozen=True)
class Recipe:
    original: type[nn.Module]
    roles: Roles
    defers: bool = False  # whether its methods may leave calls pending, which costs time if in vain


@dataclasses.dataclass
class Rewriting:
    # The new methods, by the class that has the old.
    members: dict[type, dict[str, Any]] = dataclasses.field(default_factory=dict)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    outlines: list[Outline] = dataclasses.field(default_factory=list)
    row_sites: list[RowSite] = dataclasses.field(default_factory=list)
    # The forward that a fused caller runs, which may return a pending call.
    pending_forward: Override | None = None
    pending_outline: Outline | None = None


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


def runs_rewritten(layer: nn.Module) -> bool:
    """Whether it is fused, and no rewritten method has since been hidden, patched or reloaded."""
    if recipe_of(layer) is None or may_bypass_forward(layer):
        return False
    reached = {(owner, name) for owner, name, _ in methods_of(type(layer))}
    overrides = _overrides_in(type(layer))
    if not overrides:  # only its callers fuse
        return pending_forward_of(layer) not in (None, through)
    # Hugging Face wraps the forward that a subclass inherits, such as the one that FSDP2 makes.
    if wrapped := override_in(inspect.unwrap(type(layer).forward, stop=override_in)):
        reached.add((wrapped.holder, wrapped.name))
    hidden = vars(layer).keys() - {"forward"}
    return all(
        each.is_current() and (each.holder, each.name) in reached and each.name not in hidden
        for each in overrides
    )


def rewriting(recipe: Recipe) -> Rewriting:
    return _rewriting(recipe, _version(recipe.original))


def fused_class(recipe: Recipe) -> type[nn.Module]:
    return _fused_class(recipe, _version(recipe.original))


def blank(original: type[nn.Module], roles: Roles, defers: bool = False) -> nn.Module:
    """For pickle, which holds this name. The methods are rewritten from the source as it is now."""
    return object.__new__(fused_class(Recipe(original, roles, defers)))


def _version(cls: type) -> Hashable:
    """Changes with any of its methods, so that no cache serves a copy of older code."""
    methods = [vars(owner)[name] for owner, name, _ in methods_of(cls)]
    functions = [*methods, *filter(inspect.isfunction, map(inspect.unwrap, methods))]
    # The key keeps the code alive, and a copy its defaults, so their ids aren't reused.
    return tuple(
        (each, each.__code__, id(each.__code__), id(each.__defaults__), id(each.__kwdefaults__))
        for each in functions
    )


@functools.cache
def _rewriting(recipe: Recipe, version: Hashable) -> Rewriting:
    roles = recipe.roles
    norms = [name for name, role in roles if role in NORM_ROLES]
    wanted = (*SOURCE_ROLES, "list with norms", "row norm")
    sources = {name for name, role in roles if role in wanted}
    found = Rewriting()
    for owner, name, names in methods_of(recipe.original):
        function: Any = REPLACED_METHODS.get((owner, name))
        if function and not library_forward(owner).is_unchanged():
            function = None
        if not function and names & sources:
            try:
                function, findings, outlines, row_sites = rewritten(
                    owner, name, roles, defers=recipe.defers
                )
                found.outlines += outlines
                found.row_sites += row_sites
                if (
                    recipe.defers
                    and name == "forward"
                    and vars(owner)[name] is recipe.original.forward
                ):
                    pending, _, outlines, _ = rewritten(
                        owner, name, roles, defers=True, returns_pending=True
                    )
                    if pending:
                        found.pending_forward = Override(owner, owner, name, pending)
                        found.pending_outline = outlines[0]
            except UnconvertibleError as refusal:
                reason = f"{owner.__name__}.{name} {refusal}"
                findings = [Finding(norm, refusal=reason) for norm in norms if norm in names]
            found.findings += findings
        if function:
            found.members.setdefault(owner, {})[name] = function
    return found


@functools.cache
def _fused_class(recipe: Recipe, version: Hashable) -> type[nn.Module]:
    original = recipe.original
    if (original.__reduce_ex__, original.__reduce__) != (object.__reduce_ex__, object.__reduce__):
        raise UnconvertibleError(f"{original.__name__} has its own way to be pickled")

    def reduce(layer: nn.Module, protocol: int) -> Any:
        if type(layer) is not fused:
            return object.__reduce_ex__(layer, protocol)
        return blank, (original, recipe.roles, recipe.defers), layer.__getstate__()

    def get_item(layer: Any, index: Any) -> Any:
        if isinstance(index, slice) and torch.compiler.is_compiling() and type(layer) is fused:
            # Dynamo can't construct a class that has our metaclass.
            return original(OrderedDict(list(children_of(layer).items())[index]))
        return original.__getitem__(layer, index)  # type: ignore[index]

    def move(layer: nn.Module, reloaded: type[nn.Module]) -> None:
        with contextlib.suppress(UnconvertibleError):
            reloaded = fused_class(dataclasses.replace(recipe, original=reloaded))
        object.__setattr__(layer, "__class__", reloaded)

    found = _rewriting(recipe, version)
    members = found.members
    try:
        # Each class's new methods come just before it in the MRO, where super() finds them.
        bases = [_holder_of(owner, methods) for owner, methods in members.items()]
        if original not in members:
            bases.insert(0, original)
        own = {"_fusion_recipe": recipe, "__reduce_ex__": reduce}
        if getattr(original, "__getitem__", None) is nn.Sequential.__getitem__:
            own["__getitem__"] = get_item
        fused: Any = stand_in(original, (*bases,), own)
    except TypeError as error:
        raise UnconvertibleError(f"{original.__name__} can't be subclassed ({error})") from error
    # For `pending_forward_of`, which reads it from a layer in each call.
    type.__setattr__(fused, "_fusion_parts", (fused, original, found.pending_forward))
    follow_reloads(fused, original, move)
    return fused  # type: ignore[no-any-return]


def _holder_of(owner: type, methods: dict[str, Any]) -> type:
    holder = subclass(owner, (owner,), {})
    for name, function in methods.items():
        Override(holder, owner, name, function).install()
    return holder


def _overrides_in(cls: type) -> list[Override]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return list(filter(None, map(override_in, members)))
