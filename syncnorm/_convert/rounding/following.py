"""Following each row norm's output through a model's source, until autocast rounds it.

A value's `norms` are those whose output it is, or is an elementwise function of. Its `sources` are
those whose output went into it through a layer. A sum of the two is a residual stream.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._common.known_forward import library_forward
from ..._row_norm.modules import AddLayerNorm, AddRMSNorm
from ..bytecode import codes_in, names_in
from ..following.follower import Follower
from ..following.sources import Source, written_class
from ..following.values import ANY, UNKNOWN, Arguments, Known, Value, computed_from
from ..forwards import run_rerouted
from ..registry import kind_of
from .frames import RoundingFrame
from .operations import ADDING, DESCRIBING, PASSING, ROUNDING, fixes_dtype

_STREAM = "it is the residual stream"
_NORM_FUNCTIONS = ("layer_norm", "rms_norm")
_ATTENTION_PARAMETERS = {"query", "key", "value"}
_MULTIHEAD_ATTENTION = library_forward(nn.MultiheadAttention)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")
_SETTINGS = (type(None), bool, int, float, str)


def find_obstacles(model: nn.Module, norms: Collection[nn.Module]) -> dict[nn.Module, str | None]:
    """For each norm, why its output must keep its precision. None if autocast rounds it anyway."""
    follower = RoundingFollower(model, norms)
    follower.follow()
    return {norm: follower.obstacle_of(norm) for norm in norms}


class _Scope(NamedTuple):
    block: tuple[str, int] | None = None  # the innermost `with` that may switch autocast
    # Whether the function takes torch's arguments of attention. It may pick its kernel in each
    # call, and so hand them to code that can't be followed.
    is_attention: bool = False
    # Whether forward doesn't lead here. Such code hands layers around to initialise or load them.
    is_aside: bool = False


class RoundingFollower(Follower):
    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        super().__init__(model, norms)
        self._rounded: set[nn.Module] = set()
        self._blocks: defaultdict[nn.Module, set[Any]] = defaultdict(set)  # of calls and roundings
        self._streams: set[nn.Module] = set()
        self._scope = _Scope()
        self._is_reassigned = functools.cache(_is_reassigned)

    def obstacle_of(self, norm: nn.Module) -> str | None:
        if norm in self._streams:
            return _STREAM
        if norm in self._refusals:
            return self._refusals[norm]
        if len(blocks := self._blocks[norm]) > 1:
            return f"autocast may be switched in {min(filter(None, blocks))[0]}"
        return None if norm in self._rounded else "nothing rounds it"

    @contextlib.contextmanager
    def in_scope(self, **changes: Any) -> Iterator[None]:
        outer, self._scope = self._scope, self._scope._replace(**changes)
        try:
            yield
        finally:
            self._scope = outer

    def lose(self, value: Value, reason: str) -> None:
        if self._scope.is_attention:
            self._round(value)
            value = Value(value.things)
        if self._scope.is_aside:
            value = Value(norms=value.norms)
        with self.in_scope(is_attention=False):
            super().lose(value, reason)

    def _refuse(self, value: Value, reason: str) -> Value:
        for norm in value.norms:
            self._refusals.setdefault(norm, reason)
        return Value(sources=value.norms | value.sources)

    def _round(self, value: Value) -> Value:
        self._rounded |= value.norms
        for norm in value.norms:
            self._blocks[norm].add(self._scope.block)
        return Value(sources=value.norms | value.sources)

    def _enter_method(self, known: Known, name: str) -> None:
        with self.in_scope(is_aside=True):
            super()._enter_method(known, name)

    def _call_from_outside(self, known: Known, how: str) -> None:
        if id(known.thing) in self._norm_ids:
            self._refusals.setdefault(known.thing, "convert can't see all the code that calls it")
        else:
            super()._call_from_outside(known, how)

    def attribute(self, owner: Value, name: str, where: str) -> Value:
        """A layer or a setting that only a constructor assigns is taken to stay as it is."""
        found = super().attribute(owner, name, where)
        match owner.things, found.things:
            case [known], [part] if part.path and part.path[:-1] == known.path:
                is_layer = isinstance(part.thing, nn.Module) and not hasattr(part.thing, "__len__")
                is_setting = type(part.thing) in _SETTINGS and name in vars(known.thing)
                if is_layer or is_setting:
                    is_reassigned = self._is_reassigned(written_class(known.thing), name)
                    return found._replace(is_fixed=not is_reassigned)
        return found

    def call_method(self, receiver: Value, name: str, arguments: Arguments, where: str) -> Value:
        is_tensors = ANY in receiver.things and hasattr(Tensor, name)
        is_layers = any(isinstance(each.thing, nn.Module) for each in receiver.things)
        if receiver.norms or (is_tensors and not is_layers):
            return self.operate(name, arguments.after(receiver), where)
        return _also_from(super().call_method(receiver, name, arguments, where), receiver.sources)

    def call(self, callee: Value, arguments: Arguments, where: str) -> Value:
        return _also_from(super().call(callee, arguments, where), arguments.all().sources)

    def _call(self, known: Known, arguments: Arguments, where: str) -> Value:
        if isinstance(known.thing, type) and dataclasses.is_dataclass(known.thing):
            given = Value(norms=arguments.all().norms)
            self.lose(given, f"it is stored in a {known.thing.__name__}")
        return super()._call(known, arguments, where)

    def _call_layer(self, known: Known, arguments: Arguments, where: str) -> Value:
        layer, given = known.thing, arguments.all()
        if id(layer) in self._norm_ids:
            return self._call_norm(known, given, where)
        if kind_of(layer):
            return self._refuse(given, f"another norm takes it in {where}")
        if not self._runs_its_forward(known):
            return self._unknown(given, where)
        if written_class(layer).forward is _MULTIHEAD_ATTENTION.function:
            return self._round(given)
        if given.norms or not self._scope.is_aside:
            return self._call_forward(known, arguments, where)
        # As when `generate` runs the model inside a `with`, which matters only to what leaves it.
        with self.in_scope(block=None):
            result = self._call_forward(known, arguments, where)
        for norm in result.norms:
            self._blocks[norm].add(self._scope.block)
        return result

    def _call_forward(self, known: Known, arguments: Arguments, where: str) -> Value:
        forward = Known(written_class(known.thing).forward, receiver=known, name="forward")
        return self._call(forward, arguments, where)

    def _call_norm(self, known: Known, given: Value, where: str) -> Value:
        norm = known.thing
        self._reached.add((id(norm), "forward"))
        self._blocks[norm].add(self._scope.block)
        sources = self._refuse(given, f"another norm takes it in {where}").sources - {norm}
        output = Value(norms=frozenset([norm]), sources=sources)
        _, _, forward = getattr(norm, "_syncnorm_recipe", (None, None, ANY))
        if isinstance(norm, AddLayerNorm | AddRMSNorm):
            if norm.post_norm:
                self._streams.add(norm)
            return output._replace(items=(output, Value(sources=sources)))
        if forward in (None, run_rerouted):  # the option reaches torch's function inside it
            self._call_forward(known, Arguments(unpacked=(UNKNOWN,)), where)
        return output

    def _runs_its_forward(self, known: Known) -> bool:
        layer = known.thing
        if replaced := vars(layer).get("forward"):  # as accelerate wraps it, to move tensors
            wrapped = getattr(replaced, "__wrapped__", None)
            if not (inspect.ismethod(wrapped) and wrapped.__self__ is layer):
                return False
        call = written_class(layer).__call__
        return known.path is not None and (call is nn.Module.__call__ or _passes_on(call))

    def _call_function(self, known: Known, arguments: Arguments, where: str) -> Value:
        function = known.thing
        if function is checkpoint and arguments.positional:
            first, *others = arguments.positional
            return self.call(first, arguments._replace(positional=(*others,)), where)
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if package in sys.stdlib_module_names:
            return self._unknown(arguments.all(), where)
        if package != "torch" and known.receiver is None:  # even under one of torch's decorators
            return self._read(known, arguments, where)
        return super()._call_function(known, arguments, where)

    def _unwrapped(self, function: Any) -> Any:
        return inspect.unwrap(function, stop=lambda wrapper: not _passes_on(wrapper))

    def _state_of(self, given: Value) -> Hashable:
        return self._scope.block, self._scope.is_aside

    def _run(self, known: Known, source: Source, arguments: Arguments) -> Value:
        if source.function is not known.thing:  # a decorator may fill in arguments
            arguments = arguments._replace(unpacked=(*arguments.unpacked, UNKNOWN))
        parameters = {each.arg for each in source.tree.args.args}
        is_attention = not known.receiver and parameters >= _ATTENTION_PARAMETERS
        with self.in_scope(is_attention=is_attention):
            result = RoundingFrame(self, source).run(arguments)
        # Or each value would name all the norms before it, and no two calls would be alike.
        return _limited(result, (arguments.all().norms | result.norms) - self._streams)

    def operate(self, name: str, arguments: Arguments, where: str) -> Value:
        given = arguments.all()
        if name in DESCRIBING:
            return UNKNOWN
        if given.norms and fixes_dtype(name, arguments):
            return self._refuse(given, f"{name}() takes it in {where}")
        if name in ROUNDING:
            return self._round(given)
        if name in _NORM_FUNCTIONS:
            result = self._refuse(given, f"another norm takes it in {where}")
            inside = [self._inside.thing] if self._inside else []
            return result._replace(norms=frozenset(inside), sources=result.sources - {*inside})
        if name.removesuffix("_") in ADDING:
            self._add([*arguments.positional, *dict(arguments.keywords).values()])
        if name.removesuffix("_") in PASSING:
            if name.endswith("_") and arguments.positional:
                self.store(given, arguments.positional[0], where)
            return computed_from([given])
        if not (hasattr(Tensor, name) or hasattr(torch, name) or hasattr(nn.functional, name)):
            return self._unknown(given, where)  # such as a method of a dict that holds it
        self._unknown(Value(given.things), where)  # it may call a layer, as torch.vmap does
        return self._refuse(given, f"{name}() takes it in {where}")

    def store(self, value: Value, target: Value, where: str) -> None:
        """For a change in place, since other code may have the target too."""
        self._refuse(Value(norms=value.norms - target.norms), f"it is stored in {where}")

    def _add(self, terms: Iterable[Value]) -> None:
        for one, other in itertools.permutations(terms, 2):
            streams = one.norms & other.sources
            if self._scope.is_aside:  # which may only be collecting outputs: forward's reason wins
                self._refuse(Value(norms=streams), _STREAM)
            else:
                self._streams |= streams


def _also_from(value: Value, sources: frozenset[nn.Module]) -> Value:
    if not sources:
        return value
    items = value.items and (*(_also_from(each, sources) for each in value.items),)
    return value._replace(sources=value.sources | sources, items=items)


def _limited(value: Value, norms: frozenset[nn.Module]) -> Value:
    items = value.items and (*(_limited(each, norms) for each in value.items),)
    return value._replace(norms=value.norms & norms, sources=value.sources & norms, items=items)


def _passes_on(wrapper: Any) -> bool:
    """Whether it takes `*arguments`, so that it knows of no tensor, and leaves autocast alone."""
    code = getattr(wrapper, "__code__", None)
    if code is None or code.co_argcount > 1 or not code.co_flags & inspect.CO_VARARGS:
        return False
    return not any("autocast" in name for name in (*names_in(code), *code.co_freevars))


def _is_reassigned(cls: type, attribute: str) -> bool:
    codes = (
        code
        for owner in cls.__mro__
        for name, member in vars(owner).items()
        if inspect.isfunction(member) and name not in _CONSTRUCTORS
        for code in codes_in(getattr(inspect.unwrap(member), "__code__", member.__code__))
        if attribute in code.co_names
    )
    instructions = (each for code in codes for each in dis.get_instructions(code))
    return any(each.opname == "STORE_ATTR" and each.argval == attribute for each in instructions)
