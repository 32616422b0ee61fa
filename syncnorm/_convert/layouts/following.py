"""Following each norm's output through a model's source, to all code that could tell its layout.

Both ways of every branch count, and in doubt the layout shows.
"""

import ast
import inspect
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from torch import nn

from ..._common.known_forward import library_forward
from ..._common.torch_compat import InstanceNormBase, children_of
from ..following.follower import Follower
from ..following.frames import Frame
from ..following.sources import Source, class_once_run, written_class
from ..following.values import ANY, UNKNOWN, Arguments, Known, Path, Value, computed_from, one_of
from .operations import CONVOLUTIONS, COPYING_OR_NOT, DROPOUTS, ERASING, PASSING
from .routes import Method, Route, Stop, at_path

_MOST_STOPS = 48  # each takes about a microsecond
_NORM_FORWARDS = {
    "group_norm": library_forward(nn.GroupNorm),
    "instance_norm": library_forward(InstanceNormBase),
}


def find_routes(model: nn.Module, norms: Collection[nn.Module]) -> dict[nn.Module, Route]:
    follower = _LayoutFollower(model, norms)
    follower.follow()
    return {norm: follower.route_of(norm) for norm in norms}


class _LayoutFollower(Follower):
    """A value's `norms` are those whose layout it may have."""

    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        super().__init__(model, norms)
        self._names = {layer: name for name, layer in model.named_modules()}
        self._stops: dict[nn.Module, dict[Path, Stop]] = {}  # of the norms whose calls were seen
        self._reshaped: set[nn.Module] = set()

    def route_of(self, norm: nn.Module) -> Route:
        if norm in self._refusals or norm not in self._stops:
            return Route(self._refusals.get(norm, "convert can't follow its own forward"))
        stops = self._stops[norm].values()
        if len(stops) > _MOST_STOPS:
            return Route("it meets too many layers to check in each call")
        # On the way to its first name, since a copy of the model gets to the norm by that one.
        start = (*filter(None, self._names[norm].split(".")),)
        while not (
            all(stop.path[: len(start)] == start for stop in stops)
            and isinstance(at_path(self._model, start), nn.Module)
        ):
            start = start[:-1]
        relative = (stop._replace(path=stop.path[len(start) :]) for stop in stops)
        return Route(None, at_path(self._model, start), (*relative,))

    def overwrite(self, value: Value, where: str) -> None:
        """That would show whether an earlier `reshape` had made a copy."""
        self.lose(Value(norms=value.norms & self._reshaped), f"{where} changes it after a reshape")

    def need(
        self, norms: Iterable[nn.Module], known: Known, method: Method | None = None, **facts: Any
    ) -> None:
        """Notes that the norms' routes rest on this object, unless it is a global."""
        thing, path = known.thing, known.path
        if path is None:
            return
        for stops in (self._stops[norm] for norm in norms):
            expected = thing if inspect.isroutine(thing) else class_once_run(type(thing))
            stop = stops.get(path, Stop(path, expected))
            methods = tuple(dict.fromkeys(filter(None, (*stop.methods, method))))
            stops[path] = stop._replace(methods=methods, **facts)

    def _need_code(self, norms: Iterable[nn.Module], method: Known) -> None:
        if method.receiver:
            cls, name = written_class(method.receiver.thing), method.name
            definer = next(each for each in cls.__mro__ if vars(each).get(name) is method.thing)
            is_first = getattr(cls, name) is method.thing  # and not reached through super()
            self.need(norms, method.receiver, (cls if is_first else definer, name, method.thing))

    def _call(self, known: Known, arguments: Arguments, where: str) -> Value:
        result = super()._call(known, arguments, where)
        facts = {"is_crossed": True} if isinstance(known.thing, nn.Module) else {}
        self.need(arguments.all().norms | result.norms, known, None, **facts)
        return result

    def _call_layer(self, known: Known, arguments: Arguments, where: str) -> Value:
        cls, given = written_class(known.thing), arguments.all()
        is_known = cls in (*CONVOLUTIONS, *DROPOUTS) and library_forward(cls).is_unchanged()
        if not (is_known and self._runs_its_forward(known)):
            return super()._call_layer(known, arguments, where)
        method = cls, "forward", cls.forward
        if cls in CONVOLUTIONS:
            self.need(given.norms, known, method, is_convolution=True)
            return UNKNOWN
        self.need(given.norms, known, method, is_dropout=True)
        return computed_from([given])

    def _read(self, known: Known, arguments: Arguments, where: str) -> Value:
        for name, forward in _NORM_FORWARDS.items():
            if known.receiver and known.thing is forward.function:
                result = self.operate(name, arguments, where)
                self._need_code(arguments.all().norms | result.norms, known)
                return result
        return super()._read(known, arguments, where)

    def _state_of(self, given: Value) -> Hashable:
        return given.norms & self._reshaped

    def _run(self, known: Known, source: Source, arguments: Arguments) -> Value:
        frame = _LayoutFrame(self, source)
        result = frame.run(arguments)
        if source.function is not known.thing:
            taken = computed_from([arguments.all(), result])
            self.lose(taken, f"a decorator of {source.label} takes it")
        self._need_code(frame.norms, known)
        for container in frame.containers:
            self.need(frame.norms, container, length=len(children_of(container.thing)))
        return result

    def operate(self, name: str, arguments: Arguments, where: str) -> Value:
        given, keywords = arguments.all(), dict(arguments.keywords)
        if name in _NORM_FORWARDS:
            return self._normalised(name, given)
        if name in ERASING:
            return UNKNOWN
        if name.removesuffix("_") not in PASSING or "out" in keywords:
            self.lose(given, f"{name}() takes it in {where}")
            return UNKNOWN
        in_place = keywords.get("inplace", one_of([])).things
        if name.endswith("_") or any(each.thing is not False for each in in_place):
            self.overwrite(given, where)
        if name in COPYING_OR_NOT or "memory_format" in keywords:
            self._reshaped |= given.norms
        return computed_from([given])

    def _normalised(self, function: str, input: Value) -> Value:
        """On some devices, torch's GroupNorm hands its input's layout on."""
        norms = set(input.norms if function == "group_norm" else ())
        if self._inside is not None:
            self._stops.setdefault(self._inside.thing, {})
            norms.add(self._inside.thing)
        return Value(norms=frozenset(norms))


class _LayoutFrame(Frame):
    _follower: _LayoutFollower

    def _attribute(self, owner: Value, name: str) -> Value:
        if name not in PASSING and name not in ERASING:
            self._lose(Value(norms=owner.norms), f".{name} is read")
        norms = frozenset() if name in ERASING else owner.norms
        return self._follower.attribute(owner, name, self.label)._replace(norms=norms)

    def _branch(self, statement: ast.If) -> None:
        """Where it asks for an optional layer, a layout goes on only by the way that is taken."""
        match statement.test:
            case ast.Compare(
                ast.Attribute() as node, [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]
            ):
                optional, *more = self._value(node).things or [ANY]
            case _:
                return super()._branch(statement)
        if more or not (optional.path and isinstance(optional.thing, nn.Module | None)):
            return super()._branch(statement)
        taken, other = statement.body, statement.orelse
        if (optional.thing is None) != isinstance(test, ast.Is):
            taken, other = other, taken
        after = self._both(other, taken)
        for name, value in after.items():
            self._follower.need(value.norms - self._variables.get(name, UNKNOWN).norms, optional)
            after[name] = Value(value.things)
        self._merge(after)
