"""Following each norm's output through a model's source, to all code that could tell its layout.

Nothing is run. Both ways of every branch count, and in doubt the layout shows.
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..._common.known_forward import library_forward
from ..._common.torch_compat import InstanceNormBase, buffers_of, children_of, parameters_of
from ..classes import unadapted
from ..fusion.classes import methods_of, recipe_of
from ..fusion.liveness import mentions
from ..fusion.source import definition_of
from ..refusal import UnconvertibleError
from .frames import Frame
from .operations import CONVOLUTIONS, COPYING_OR_NOT, DROPOUTS, ERASING, PASSING
from .routes import Method, Path, Route, Stop, at_path
from .values import (
    ANY,
    CONTAINERS,
    UNKNOWN,
    Arguments,
    Known,
    Value,
    computed_from,
    one_of,
    union,
)

_MOST_STEPS_A_LAYER = 20_000
_MOST_STOPS = 48  # each takes about a microsecond
_ABSENT = object()
_ANY_ARGUMENTS = Arguments(unpacked=(UNKNOWN,))
_NORM_FORWARDS = {
    "group_norm": library_forward(nn.GroupNorm),
    "instance_norm": library_forward(InstanceNormBase),
}
_INSPECTING = (len, isinstance, hasattr, type, range, print)
_COLLECTING = (zip, enumerate, reversed, list, tuple, iter, next, sum)
_LISTING_LAYERS = ("children", "named_children", "values", "items")


def find_routes(model: nn.Module, norms: Collection[nn.Module]) -> dict[nn.Module, Route]:
    follower = Follower(model, norms)
    try:
        follower.enter(Known(model, ()))
    except RecursionError:
        return dict.fromkeys(norms, Route("the model's code is too involved to follow"))
    return {norm: follower.route_of(norm) for norm in norms}


class Follower:
    """A method's `where` names the code that it is asked from, for the report."""

    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        self._model, self._norm_ids = model, set(map(id, norms))
        self._names = layers = {layer: name for name, layer in model.named_modules()}
        self._holders = {id(m) for m in layers if self._norm_ids.intersection(map(id, m.modules()))}
        self._steps_left = _MOST_STEPS_A_LAYER * len(layers)
        self._stops: dict[nn.Module, dict[Path, Stop]] = {}  # of the norms whose calls were seen
        self._refusals: dict[nn.Module, str] = {}
        self._reshaped: set[nn.Module] = set()
        self._inside: Any = None  # the norm whose own code is being read
        self._results: dict[object, Value | None] = {}  # None while it is being read
        self._recursive: set[object] = set()  # the calls that were made again meanwhile
        self._called_from_outside: set[Known] = set()
        self._reached: set[tuple[int, str]] = set()  # the methods, by their object's id
        self._tree = functools.cache(_tree_of)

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

    def enter(self, known: Known) -> None:
        """Other code may call any public method, and whatever the model's own isn't seen to."""
        module = known.thing
        if id(module) not in self._holders:
            return
        cls = _written_class(module)
        if not _is_list(module) and (id(module), "forward") not in self._reached:
            self._call_from_outside(known, "it reaches the caller of")
        for name in self._methods_with_norms(module):
            if not (name.startswith("_") and (id(module), name) in self._reached):
                where = f"{cls.__name__}.{name}"
                result = self.call(self._attribute(known, name, where), _ANY_ARGUMENTS, where)
                self.lose(Value(norms=result.norms), f"it reaches the caller of {where}")
        for layer in known.layers():
            self.enter(layer)

    def _methods_with_norms(self, module: nn.Module) -> list[str]:
        """Other than forward, and with the public ones first."""
        layers = {name for name, each in children_of(module).items() if id(each) in self._holders}
        methods = list(methods_of(_written_class(module))) if layers else []
        found = set(layers)
        while more := {each.name for each in methods if each.names & found} - found:
            found |= more
        return sorted(found - layers - {"forward"}, key=lambda name: (name.startswith("_"), name))

    def count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise RecursionError

    def lose(self, value: Value, reason: str) -> None:
        """Unknown code gets it, and may call any layer in it."""
        for norm in value.norms:
            self._refusals.setdefault(norm, reason)
        for known in value.things:
            if known.receiver and id(known.receiver.thing) in self._holders:
                result = self._call(known, _ANY_ARGUMENTS, known.name)
                self.lose(Value(norms=result.norms), reason)
            elif id(known.thing) in self._holders:
                self._call_from_outside(known, "code that convert can't follow calls")

    def _call_from_outside(self, known: Known, how: str) -> None:
        name = type(known.thing).__name__
        if _is_list(known.thing):
            self.lose(one_of(known.layers()), f"{how} {name}")
        elif known not in self._called_from_outside:
            self._called_from_outside.add(known)
            result = self._call(known, _ANY_ARGUMENTS, name)
            self.lose(Value(norms=result.norms), f"{how} {name}")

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
            expected = thing if inspect.isroutine(thing) else _class_once_run(type(thing))
            stop = stops.get(path, Stop(path, expected))
            methods = tuple(dict.fromkeys(filter(None, (*stop.methods, method))))
            stops[path] = stop._replace(methods=methods, **facts)

    def attribute(self, owner: Value, name: str, where: str) -> Value:
        return union(self._attribute(known, name, where) for known in owner.things)

    def _attribute(self, known: Known, name: str, where: str) -> Value:
        owner = known.thing
        if known is ANY or inspect.isroutine(owner):
            return UNKNOWN
        if isinstance(owner, ModuleType):
            return one_of([Known(vars(owner)[name]) if name in vars(owner) else ANY])
        if isinstance(owner, type):
            member = inspect.getattr_static(owner, name, None)
            return one_of([Known(member) if inspect.isfunction(member) else ANY])
        cls, state = _written_class(owner), getattr(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            state = state | dict(children_of(owner).items())  # a scripted module's is no dict
            if name == "__call__":
                return one_of([known])
            if name in parameters_of(owner) or name in buffers_of(owner):
                return UNKNOWN
        if name in state:
            return one_of([known.part(name, state[name])])
        member = inspect.getattr_static(cls, name, _ABSENT)
        if inspect.isfunction(member):
            return one_of([Known(member, receiver=known, name=name)])
        if isinstance(member, property) and id(owner) in self._holders:
            return self._call(Known(member.fget), Arguments((one_of([known]),)), where)
        is_missing = member is _ABSENT and getattr(cls, "__getattr__", 0) is nn.Module.__getattr__
        return one_of([known.part(name, None) if is_missing else ANY])

    def inherited(self, cls: Value, receiver: Value, name: str) -> Value:
        """The method `super(cls, receiver).name`."""
        match cls.things, receiver.things:
            case [after], [known] if after.thing in (bases := _written_class(known.thing).__mro__):
                later = bases[bases.index(after.thing) + 1 :]
                member = next((vars(each)[name] for each in later if name in vars(each)), None)
                if inspect.isfunction(member):
                    return one_of([Known(member, receiver=known, name=name)])
        return UNKNOWN

    def call(self, callee: Value, arguments: Arguments, where: str) -> Value:
        return union([self._call(known, arguments, where) for known in callee.things] or [UNKNOWN])

    def _call(self, known: Known, arguments: Arguments, where: str) -> Value:
        thing, given = known.thing, arguments.all()
        if any(thing is each for each in _COLLECTING):
            return given
        if thing is getattr and not given.norms and len(arguments.positional) > 1:
            return self._look_up(*arguments.positional, where=where)
        involved = (known, known.receiver or known, *given.things)
        has_norms = given.norms or any(id(each.thing) in self._holders for each in involved)
        if not (has_norms or self._inside) or any(thing is each for each in _INSPECTING):
            return UNKNOWN
        if isinstance(thing, nn.Module):
            result = self._call_layer(known, arguments, where)
            self.need(given.norms | result.norms, known, is_crossed=True)
            return result
        if thing is None and known.path:  # an optional layer, in a branch that isn't taken
            result = self._unknown(Value(given.things), where)
        elif inspect.isroutine(thing):
            with self._within(known.receiver or ANY):
                result = self._call_function(known, arguments, where)
        elif known is not ANY and not isinstance(thing, type):
            result = self.call(self._attribute(known, "__call__", where), arguments, where)
        else:
            result = self._unknown(given, where)
        self.need(given.norms | result.norms, known)
        return result

    def _unknown(self, given: Value, where: str) -> Value:
        self.lose(given, f"code that convert can't follow takes it in {where}")
        return UNKNOWN

    def _look_up(self, owner: Value, names: Value, *default: Value, where: str) -> Value:
        if all(isinstance(each.thing, str) and each.path is None for each in names.things):
            found = [self.attribute(owner, each.thing, where) for each in names.things]
        else:
            modules = (each for each in owner.things if isinstance(each.thing, nn.Module))
            found = [UNKNOWN, *(one_of(each.layers()) for each in modules)]
        return union([*found, *default])

    def _call_layer(self, known: Known, arguments: Arguments, where: str) -> Value:
        layer, cls, given = known.thing, _written_class(known.thing), arguments.all()
        if _is_list(layer):
            return UNKNOWN  # it stands for its items
        if known.path is None or "forward" in vars(layer) or cls.__call__ is not nn.Module.__call__:
            return self._unknown(given, where)
        method = cls, "forward", cls.forward
        if cls in CONVOLUTIONS and library_forward(cls).is_unchanged():
            self.need(given.norms, known, method, is_convolution=True)
            return UNKNOWN
        if cls in DROPOUTS and library_forward(cls).is_unchanged():
            self.need(given.norms, known, method, is_dropout=True)
            return computed_from([given])
        return self.call(self._attribute(known, "forward", where), arguments, where)

    @contextlib.contextmanager
    def _within(self, layer: Known) -> Iterator[None]:
        outer = self._inside
        self._inside = layer if id(layer.thing) in self._norm_ids else outer
        try:
            yield
        finally:
            self._inside = outer

    def _call_function(self, known: Known, arguments: Arguments, where: str) -> Value:
        function, receiver = known.thing, known.receiver
        source = getattr(function, "__globals__", {}).get("__name__")
        source = str(source or getattr(function, "__module__", None))
        if receiver is None:
            if source.partition(".")[0] == "torch":
                return self._torch_function(function, arguments, where)
            return self._read(known, arguments, where)
        owner = receiver.thing
        self._reached.add((id(owner), known.name))
        if source in (nn.Module.__module__, nn.Sequential.__module__):
            if known.name in _LISTING_LAYERS:
                return one_of([receiver] if isinstance(owner, CONTAINERS) else receiver.layers())
            if known.name != "forward":
                return self._unknown(arguments.all(), where)
        for name, forward in _NORM_FORWARDS.items():
            if function is forward.function:
                result = self.operate(name, arguments, where)
                self._need_code(arguments.all().norms | result.norms, known)
                return result
        return self._read(known, arguments.after(one_of([receiver])), where)

    def _need_code(self, norms: Iterable[nn.Module], method: Known) -> None:
        if method.receiver:
            cls, name = _written_class(method.receiver.thing), method.name
            definer = next(each for each in cls.__mro__ if vars(each).get(name) is method.thing)
            is_first = getattr(cls, name) is method.thing  # and not reached through super()
            self.need(norms, method.receiver, (cls if is_first else definer, name, method.thing))

    def _read(self, known: Known, arguments: Arguments, where: str) -> Value:
        function, given = inspect.unwrap(known.thing), arguments.all()
        key = known, arguments, self._inside, given.norms & self._reshaped
        if key in self._results:
            if self._results[key] is None:
                self._recursive.add(key)
            return self._results[key] or UNKNOWN
        tree = self._tree(function) if isinstance(function, FunctionType) else None
        label = ".".join(getattr(function, "__qualname__", where).split(".")[-2:])
        if tree is None:
            self.lose(given, f"convert can't read {label}")
            return UNKNOWN
        self._results[key] = None
        frame = Frame(self, function, tree, label)
        result = frame.run(arguments)
        if function is not known.thing:
            self.lose(computed_from([given, result]), f"a decorator of {label} takes it")
        if key in self._recursive:
            self.lose(computed_from([result]), f"{label} calls itself")
        self._need_code(frame.norms, known)
        for container in frame.containers:
            self.need(frame.norms, container, length=len(children_of(container.thing)))
        self._results[key] = result
        return result

    def _torch_function(self, function: Any, arguments: Arguments, where: str) -> Value:
        if inspect.isfunction(function):  # so that `inplace` is found wherever it is given
            named = zip(function.__code__.co_varnames, arguments.positional, strict=False)
            arguments = arguments._replace(keywords=(*arguments.keywords, *named))
        return self.operate(function.__name__, arguments, where)

    def operate(self, name: str, arguments: Arguments, where: str) -> Value:
        """For one of torch's functions, or a tensor's method."""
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


def _is_list(thing: Any) -> bool:
    """Whether it only holds layers, and can't be called."""
    return isinstance(thing, CONTAINERS) and type(thing).forward is nn.Module.forward


def _written_class(thing: Any) -> Any:
    """The class whose source says what it does: neither a converted nor a fused one."""
    if not isinstance(thing, nn.Module):
        return type(thing)
    recipe, converted_from = recipe_of(thing), vars(thing).get("_converted_from")
    if recipe and "_fusion_recipe" in vars(type(thing)):
        return recipe.original
    return _class_once_run(converted_from or unadapted(type(thing)))


def _class_once_run(cls: type) -> type:
    """A lazy layer takes on another."""
    return getattr(cls, "cls_to_become", None) or cls


def _tree_of(function: FunctionType) -> ast.FunctionDef | None:
    if function.__globals__.get("__name__", "").partition(".")[0] == "syncnorm":
        return None
    try:
        tree = definition_of(function).tree
    except UnconvertibleError:
        return None
    return None if {"locals", "eval", "exec"} & {*mentions(tree)} else tree
