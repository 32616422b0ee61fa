"""What is known of a value in a model's code, without running it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from ..._common.torch_compat import children_of

Path: TypeAlias = tuple[str, ...]  # of attributes

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclasses.dataclass(frozen=True)
class Known:
    """An object that exists before the model runs, such as a layer or a function."""

    thing: Any = dataclasses.field(compare=False)
    path: Path | None = None  # from the model
    receiver: "Known | None" = None  # of a method
    name: str = ""  # of a method
    identity: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", id(self.thing))

    def part(self, name: str, thing: Any) -> "Known":
        return Known(thing, None if self.path is None else (*self.path, name))

    def layers(self) -> list["Known"]:
        return [self.part(name, layer) for name, layer in children_of(self.thing).items()]


ANY = Known(object())


class Value(NamedTuple):
    """All that it may be or hold: a tuple or a list counts as the union of its items."""

    things: tuple[Known, ...] = (ANY,)
    norms: frozenset[nn.Module] = frozenset()  # those whose output it may be, for what is asked
    sources: frozenset[nn.Module] = frozenset()  # those whose output went into it in another way
    items: "tuple[Value, ...] | None" = None  # if it is a tuple of known length
    is_fixed: bool = False  # whether it is its one thing in every call


UNKNOWN = Value()


def one_of(things: Iterable[Known]) -> Value:
    return Value((*things,))


def union(values: Iterable[Value]) -> Value:
    """It is one of them."""
    values = list(values)
    if len(values) == 1:
        return values[0]
    whole, tuples = holding(values), [value.items or () for value in values]
    if len(set(map(len, tuples))) == 1 and tuples[0]:
        return whole._replace(items=(*map(union, zip(*tuples, strict=True)),))
    return whole._replace(is_fixed=len(whole.things) == 1 and all(each.is_fixed for each in values))


def holding(values: Iterable[Value]) -> Value:
    """It holds them, in an order that isn't known."""
    values = list(values)
    return Value(
        (*dict.fromkeys(thing for value in values for thing in value.things),),
        frozenset().union(*(value.norms for value in values)),
        frozenset().union(*(value.sources for value in values)),
    )


def computed_from(values: Iterable[Value]) -> Value:
    return holding(values)._replace(things=(ANY,))


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


class Arguments(NamedTuple):
    positional: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    unpacked: tuple[Value, ...] = ()  # these may go to any parameter that is left

    def all(self) -> Value:
        return holding([*self.positional, *dict(self.keywords).values(), *self.unpacked])

    def after(self, first: Value) -> "Arguments":
        return self._replace(positional=(first, *self.positional))
