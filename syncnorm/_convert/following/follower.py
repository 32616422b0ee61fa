"""Following each norm's output through a model's source, into layers and functions and out again.

Nothing is run. A subclass says what torch's functions make of the output, and in doubt it is lost.
"""

import contextlib
import functools
import inspect
from collections.abc import Collection, Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..._common.torch_compat import buffers_of, children_of, parameters_of
from ..fusion.classes import methods_of
from .sources import Source, label_of, source_of, written_class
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
_ABSENT = object()
_ANY_ARGUMENTS = Arguments(unpacked=(UNKNOWN,))
_INSPECTING = (len, isinstance, hasattr, type, range, print)
_COLLECTING = (zip, enumerate, reversed, list, tuple, iter, next, sum)
_LISTING_LAYERS = ("children", "named_children", "values", "items")


class Follower:
    """A method's `where` names the code that it is asked from, for the report."""

    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        self._model, self._norm_ids = model, set(map(id, norms))
        layers = list(model.modules())
        self._holders = {id(m) for m in layers if self._norm_ids.intersection(map(id, m.modules()))}
        self._steps_left = _MOST_STEPS_A_LAYER * len(layers)
        self._refusals: dict[nn.Module, str] = {}
        self._inside: Any = None  # the norm whose own code is being read
        self._results: dict[object, Value | None] = {}  # None while it is being read
        self._recursive: set[object] = set()  # the calls that were made again meanwhile
        self._called_from_outside: set[Known] = set()
        self._reached: set[tuple[int, str]] = set()  # the methods, by their object's id
        self._source_of = functools.cache(source_of)

    def follow(self) -> None:
        try:
            self.enter(Known(self._model, ()))
        except RecursionError:
            norms = (each for each in self._model.modules() if id(each) in self._norm_ids)
            self._refusals = dict.fromkeys(norms, "the model's code is too involved to follow")

    def enter(self, known: Known) -> None:
        """Other code may call any public method, and whatever the model's own isn't seen to."""
        module = known.thing
        if id(module) not in self._holders:
            return
        if not _is_list(module) and (id(module), "forward") not in self._reached:
            self._call_from_outside(known, "it reaches the caller of")
        for name in self._methods_with_norms(module):
            if not (name.startswith("_") and (id(module), name) in self._reached):
                self._enter_method(known, name)
        for layer in known.layers():
            self.enter(layer)

    def _enter_method(self, known: Known, name: str) -> None:
        where = f"{written_class(known.thing).__name__}.{name}"
        result = self.call(self._attribute(known, name, where), _ANY_ARGUMENTS, where)
        self.lose(Value(norms=result.norms), f"it reaches the caller of {where}")

    def _methods_with_norms(self, module: nn.Module) -> list[str]:
        """Other than forward, and with the public ones first."""
        layers = {name for name, each in children_of(module).items() if id(each) in self._holders}
        methods = list(methods_of(written_class(module))) if layers else []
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
        """Notes that it is changed in place."""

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
        cls, state = written_class(owner), getattr(owner, "__dict__", {})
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
            case [after], [known] if after.thing in (bases := written_class(known.thing).__mro__):
                later = bases[bases.index(after.thing) + 1 :]
                member = next((vars(each)[name] for each in later if name in vars(each)), None)
                if inspect.isfunction(member):
                    return one_of([Known(member, receiver=known, name=name)])
        return UNKNOWN

    def call(self, callee: Value, arguments: Arguments, where: str) -> Value:
        return union([self._call(known, arguments, where) for known in callee.things] or [UNKNOWN])

    def call_method(self, receiver: Value, name: str, arguments: Arguments, where: str) -> Value:
        if receiver.norms:
            return self.operate(name, arguments.after(receiver), where)
        return self.call(self.attribute(receiver, name, where), arguments, where)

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
        if isinstance(thing, nn.Module):  # a list stands for its items
            return UNKNOWN if _is_list(thing) else self._call_layer(known, arguments, where)
        if thing is None and known.path:  # an optional layer, in a branch that isn't taken
            return self._unknown(Value(given.things), where)
        if inspect.isroutine(thing):
            with self._within(known.receiver or ANY):
                return self._call_function(known, arguments, where)
        if known is not ANY and not isinstance(thing, type):
            return self.call(self._attribute(known, "__call__", where), arguments, where)
        return self._unknown(given, where)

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
        if not self._runs_its_forward(known):
            return self._unknown(arguments.all(), where)
        return self.call(self._attribute(known, "forward", where), arguments, where)

    def _runs_its_forward(self, known: Known) -> bool:
        is_replaced = known.path is None or "forward" in vars(known.thing)
        return not is_replaced and written_class(known.thing).__call__ is nn.Module.__call__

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
        return self._read(known, arguments.after(one_of([receiver])), where)

    def _read(self, known: Known, arguments: Arguments, where: str) -> Value:
        function, given = self._unwrapped(known.thing), arguments.all()
        key = known, arguments, self._inside, self._state_of(given)
        if key in self._results:
            if self._results[key] is None:
                self._recursive.add(key)
            return self._results[key] or UNKNOWN
        source = self._source_of(function) if isinstance(function, FunctionType) else None
        if source is None:
            self.lose(given, f"convert can't read {label_of(function, where)}")
            return UNKNOWN
        self._results[key] = None
        result = self._run(known, source, arguments)
        if key in self._recursive:
            self.lose(computed_from([result]), f"{source.label} calls itself")
        self._results[key] = result
        return result

    def _unwrapped(self, function: Any) -> Any:
        """What is read in its place."""
        return inspect.unwrap(function)

    def _state_of(self, given: Value) -> Hashable:
        """What else decides how a function is read."""
        raise NotImplementedError

    def _run(self, known: Known, source: Source, arguments: Arguments) -> Value:
        raise NotImplementedError

    def _torch_function(self, function: Any, arguments: Arguments, where: str) -> Value:
        if inspect.isfunction(function):  # so that `inplace` is found wherever it is given
            named = zip(function.__code__.co_varnames, arguments.positional, strict=False)
            arguments = arguments._replace(keywords=(*arguments.keywords, *named))
        return self.operate(function.__name__, arguments, where)

    def operate(self, name: str, arguments: Arguments, where: str) -> Value:
        """For one of torch's functions, or a tensor's method."""
        raise NotImplementedError


def _is_list(thing: Any) -> bool:
    """Whether it only holds layers, and can't be called."""
    return isinstance(thing, CONTAINERS) and type(thing).forward is nn.Module.forward
