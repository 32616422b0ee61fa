"""What is known of a value in a model's code, without running it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from ..._common.torch_compat import children_of
from .routes import Path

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
    norms: frozenset[nn.Module] = frozenset()  # those whose layout it may have


UNKNOWN = Value()


def one_of(things: Iterable[Known]) -> Value:
    return Value((*things,))


def union(values: Iterable[Value]) -> Value:
    values = list(values)
    things = dict.fromkeys(thing for value in values for thing in value.things)
    return Value((*things,), frozenset().union(*(value.norms for value in values)))


def computed_from(values: Iterable[Value]) -> Value:
    return Value(norms=union(values).norms)


class Arguments(NamedTuple):
    positional: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    unpacked: tuple[Value, ...] = ()  # these may go to any parameter that is left

    def all(self) -> Value:
        return union([*self.positional, *dict(self.keywords).values(), *self.unpacked])

    def after(self, first: Value) -> "Arguments":
        return self._replace(positional=(first, *self.positional))
