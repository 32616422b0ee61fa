"""Which of a model's layers a conversion is limited to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from .kinds import KINDS, Kind, in_prose

Names = str | Iterable[str]


def selected_kinds(kinds: Names | None) -> set[Kind]:
    chosen = set(KINDS if kinds is None else _listed(kinds))
    if unknown := chosen - set(KINDS):
        known = in_prose(map(repr, KINDS), "and")
        raise ValueError(f"the kinds are {known}, but got {unknown.pop()!r}")
    return {KINDS[name] for name in chosen}


def selected_layers(
    model: nn.Module, include: Names | None, exclude: Names | None
) -> dict[str, nn.Module]:
    """By name. A shared layer matches if any of its names does."""
    included = None if include is None else _matching(model, "include", include)
    excluded = _matching(model, "exclude", () if exclude is None else exclude)
    return {
        name: layer
        for name, layer in model.named_modules()
        if (included is None or id(layer) in included) and id(layer) not in excluded
    }


def _matching(model: nn.Module, argument: str, patterns: Names) -> set[int]:
    named = list(model.named_modules(remove_duplicate=False))
    found: set[int] = set()
    for pattern in _listed(patterns):
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes layers' names, but got a {type(pattern).__name__}")
        matches = [layer for name, layer in named if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"{argument}={pattern!r} matches no name in model.named_modules()")
        found.update(id(inner) for layer in matches for inner in layer.modules())
    return found


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
