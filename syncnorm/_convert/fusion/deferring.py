"""Rewriting a function so that a norm's call stays pending until an add or an activation takes it.

A variable may hold a pending call across branches and loops. The call is run before any code that
isn't harmless, and the variable gets its output before anything but a step reads it.
"""

import ast
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from .harmless import Harmless
from .liveness import Exits, bound_by, inner_blocks, mentions, unbound_in, with_exits, writes
from .outlines import Outline
from .patterns import known_activation
from .pending import add, modulate, result, run_now, through
from .roles import SOURCE_ROLES
from .syntax import Reader, assign, load

_Place: TypeAlias = tuple[int | None, ...]  # of a layer's call in the source


class _Call(NamedTuple):
    """One that a value may stand for."""

    place: _Place
    has_run: bool = False


_Calls: TypeAlias = frozenset[_Call]
_State: TypeAlias = dict[str, _Calls]  # by the variable


def defer_calls(
    reader: Reader, function: ast.FunctionDef, *, returns_pending: bool
) -> list[Outline]:
    """Changes it and its inner functions, and returns the changed ones' outlines, its own first.

    With `returns_pending`, it counts as unchanged unless it may return a pending call.
    """
    twins = dict(_pending_twins(reader, function))
    inner = [
        outline
        for each in _inner_functions(function)
        for outline in defer_calls(reader, each, returns_pending=False)
    ]
    trial = _Deferrer(reader, function, twins, returns_pending, chosen=None)
    trial.body()
    if not (trial.returned if returns_pending else trial.taken):
        return [] if returns_pending else inner
    chosen = trial.taken | trial.returned
    function.body = _Deferrer(reader, function, twins, returns_pending, chosen=chosen).body()
    outlines = {twin.tree.name: twin.outline for twin in twins.values()}
    return [Outline(reader, function, outlines), *inner]


class _Twin(NamedTuple):
    """An inner function's copy for direct calls, which may return a pending call."""

    tree: ast.FunctionDef
    outline: Outline


def _inner_functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.FunctionDef) else _inner_functions(child)


def _pending_twins(reader: Reader, function: ast.FunctionDef) -> Iterator[tuple[str, _Twin]]:
    nodes = list(ast.walk(function))
    # Definitions, imports, parameters and the like.
    names = [getattr(n, key, None) for n in nodes for key in ("name", "asname", "arg", "rest")]
    for inner in (each for each in function.body if isinstance(each, ast.FunctionDef)):
        is_rebound = names.count(inner.name) > 1 or inner.name in writes(function)
        has_options = inner.decorator_list or inner.args.defaults or inner.args.kwonlyargs
        yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(inner))
        if not (is_rebound or has_options or yields):
            tree = copy.deepcopy(inner)
            tree.name = f"_syncnorm_pending_{inner.name}"
            if outlines := defer_calls(reader, tree, returns_pending=True):
                yield inner.name, _Twin(tree, outlines[0])


class _Deferrer:
    """Defers the calls at the `chosen` places, or else all. It leaves the tree as it was."""

    def __init__(
        self,
        reader: Reader,
        function: ast.FunctionDef,
        twins: dict[str, _Twin],
        returns_pending: bool,
        chosen: set[_Place] | None,
    ) -> None:
        self.reader, self.function, self.harmless = reader, function, Harmless(reader, function)
        self.twins, self.returns_pending, self.chosen = twins, returns_pending, chosen
        self.escaping = reader.escaping(function) | unbound_in(function)
        self.taken: set[_Place] = set()  # those that may reach an add or an activation
        self.returned: set[_Place] = set()

    def body(self) -> list[ast.stmt]:
        bound = {node.arg for node in ast.walk(self.function.args) if isinstance(node, ast.arg)}
        return self._block(self.function.body, {}, Exits(self.escaping), bound, set())

    def _block(
        self, block: list[ast.stmt], state: _State, exits: Exits, bound: set[str], kept: set[str]
    ) -> list[ast.stmt]:
        """Updates `state`. Only the variables in `kept` may still be pending at its end."""
        new: list[ast.stmt] = []
        for statement, after in with_exits(list(map(_with_branches, block)), exits):
            made = self._statement(statement, state, after, bound)
            new += [ast.copy_location(each, statement) for each in made]
            bound = bound | bound_by([statement])
        last, like = self._finish(state, state.keys() - kept), (block or [self.function])[-1]
        return new + [ast.copy_location(each, like) for each in last]

    def _statement(
        self, statement: ast.stmt, state: _State, after: Exits, bound: set[str]
    ) -> list[ast.stmt]:
        match statement:
            case ast.If() | ast.While(orelse=[]) | ast.For(orelse=[]):
                return self._compound(statement, state, after, bound)
            case ast.Pass():
                return [statement]
            case ast.FunctionDef(name) if name in self.twins:
                return [*self._finish(state, state.keys()), statement, self.twins[name].tree]
            case ast.AugAssign(ast.Name(name)) if self.harmless.is_count(statement):
                return [statement]
            case ast.AugAssign(ast.Name(name), ast.Add(), right) if name not in self.escaping:
                value: ast.expr = _InPlace(load(name), ast.Add(), right)
                ast.copy_location(value, statement)
            case ast.Assign([ast.Name(name)], value) if name not in self.escaping:
                pass
            case ast.Return(ast.expr() as value):
                name = ""
            case ast.Assign(value=value) | ast.Expr(value):
                before, statement = self._finish(state, state.keys()), copy.copy(statement)
                statement.value = self._closed(value, {})
                return [*before, statement]
            case _:
                return [*self._finish(state, state.keys()), statement]

        live = after.at_end - {name} if name else frozenset()
        before, given = self._prepare(value, name, state, live)
        rewritten, calls = self._value(value, given)
        if name and calls:
            state[name] = calls
        if isinstance(rewritten, _InPlace):
            return [*before, ast.AugAssign(ast.Name(name, ast.Store()), ast.Add(), rewritten.right)]
        if name:
            return [*before, assign(name, rewritten, statement)]
        before += self._finish(state, state.keys())
        if self.returns_pending:
            self.returned |= _waiting(calls)
        elif calls:
            rewritten = self._helper(result, rewritten)
        return [*before, ast.Return(rewritten)]

    def _compound(
        self, statement: ast.If | ast.While | ast.For, state: _State, after: Exits, bound: set[str]
    ) -> list[ast.stmt]:
        is_harmless, new = self.harmless.steers(statement), copy.copy(statement)
        head = [statement.target] if isinstance(statement, ast.For) else [statement.test]
        named = {name for each in head for name in mentions(each)}
        before = self._finish(state, state.keys() & named if is_harmless else state.keys())
        (_, exits), _ = inner_blocks(statement, after)
        if isinstance(statement, ast.If):
            other, kept = dict(state), bound | bound_by([statement])
            new.body = self._block(statement.body, state, exits, bound, kept)
            new.orelse = self._block(statement.orelse, other, exits, bound, kept)
            _merge(state, other)
            return [*before, new]
        while True:  # until another round of the loop would begin as this one did
            end = dict(state)
            kept = bound - named if is_harmless else set()
            new.body = self._block(statement.body, end, exits, bound, kept)
            if not _merge(state, end):
                return [*before, new]

    def _finish(self, state: _State, names: Iterable[str]) -> list[ast.stmt]:
        """Gives these variables their outputs."""
        names = sorted(names)
        for name in names:
            del state[name]
        return [assign(name, self._helper(result, load(name)), self.function) for name in names]

    def _prepare(
        self, value: ast.expr, target: str, state: _State, live: frozenset[str]
    ) -> tuple[list[ast.stmt], _State]:
        """What must precede the value's code, and the variables whose calls that code takes."""
        before: list[ast.stmt] = []
        given, events = {}, list(self._events(value))
        for name in sorted(state):
            count = mentions(value).count(name)
            is_taken = count == 1 and name in events and name not in live
            if not is_taken and (count or name == target):
                before += self._finish(state, [name])
                continue
            earlier = events[: events.index(name)] if is_taken else events
            run, state[name] = self._past(earlier, load(name), state[name])
            if not isinstance(run, ast.Name):
                before.append(ast.Expr(run))
            if is_taken:
                given[name] = state.pop(name)
        return before, given

    def _events(self, node: ast.expr) -> Iterator[str | ast.expr | None]:
        """In order: the variables it reads, the identities it calls, and None for other code."""
        match node:
            case ast.Name(name):
                yield name
            case _ if self.harmless.is_lookup(node):
                pass
            case ast.Subscript(ast.Name(), ast.Constant(int())):  # an item, or a view
                pass
            case _ if parts := _modulation(node):
                yield from self._events(parts[0])
                yield None
            case ast.BinOp(left, ast.Add(), right):
                yield from (*self._events(left), *self._events(right), None)
            case ast.Call(function, [first, *_]) if self._only_names(function):
                yield from self._events(first)
                yield function if self.reader.called_layer(node, "identity") else None
            case _:
                yield None

    def _only_names(self, function: ast.expr) -> bool:
        """Any other attribute may be a property, which could read the norm's state."""
        return self.harmless.is_lookup(function) or self.reader.value_of(function) is not None

    def _past(self, events: list[Any], value: ast.expr, calls: _Calls) -> tuple[ast.expr, _Calls]:
        """The value, with its call run first unless these events turn out to be harmless."""
        if not _waiting(calls):
            return value, calls
        if None in events:
            return self._helper(run_now, value), frozenset(_Call(c.place, True) for c in calls)
        for layer in (each for each in events if isinstance(each, ast.expr)):
            value = self._helper(run_now, value, layer)
        return value, calls

    def _value(self, node: ast.expr, given: _State) -> tuple[ast.expr, _Calls]:
        """Its new code, and the calls that this may give in place of a tensor."""
        reader, place = self.reader, _place_of(node)
        own = frozenset([_Call(place)] if self.chosen is None or place in self.chosen else [])
        match node:
            case ast.Name(name):
                return node, given.get(name, frozenset())
            case _ if parts := _modulation(node):
                return self._modulate(node, parts, given)
            case ast.BinOp(_, ast.Add()):
                return self._add(node, given)
            case ast.Call(layer, [input]) if reader.called_layer(node, *SOURCE_ROLES):
                if own:
                    return self._through(layer, self._closed(input, given), node), own
            case ast.Call(ast.Name(name)) if name in self.twins and own:
                new = self._inside(node, given)
                new.func = load(self.twins[name].tree.name)
                return new, own
            case ast.Call(_, [ast.Starred(), *_]):
                pass
            case ast.Call(layer, [input], []) if self.harmless.is_member(layer):
                input, calls = self._value(input, given)
                self.taken |= _waiting(calls)  # it may be an activation
                if own or calls:
                    return self._through(layer, input, node), calls | {_Call(place)}
                return ast.copy_location(ast.Call(layer, [input], []), node), calls
            case ast.Call(layer, [input, *options]):
                hands_on = reader.called_layer(node, "identity", "drop path")
                if step := layer if hands_on else known_activation(reader, node):
                    input, calls = self._value(input, given)
                    if not calls:
                        as_written = ast.Call(layer, [input, *options], node.keywords)
                        return ast.copy_location(as_written, node), calls
                    call = self._through(step, input, node)
                    # Either may since have been replaced by a layer that ends in a norm.
                    if hands_on:
                        return call, calls | {_Call(place)}
                    self.taken |= _waiting(calls)
                    return self._helper(result, call), frozenset()
        return self._inside(node, given), frozenset()

    def _add(self, node: ast.BinOp, given: _State) -> tuple[ast.expr, _Calls]:
        in_place = isinstance(node, _InPlace)
        left, firsts = self._past(list(self._events(node.right)), *self._value(node.left, given))
        right, seconds = self._value(node.right, given)
        if not (firsts or seconds):
            return ast.copy_location(type(node)(left, node.op, right), node), firsts
        places = _waiting(firsts)
        if not in_place:
            places |= _waiting(seconds)
        elif firsts and _waiting(seconds):  # only so does `add` know that the left one is unseen
            places |= {each.place for each in firsts | seconds}
        self.taken |= places
        call = self._helper(add, left, right, ast.Constant(in_place))
        return ast.copy_location(call, node), firsts | seconds

    def _modulate(
        self, node: ast.expr, parts: list[ast.expr], given: _State
    ) -> tuple[ast.expr, _Calls]:
        (value, calls), (_, scale, shift) = self._value(parts[0], given), parts
        if calls:
            return ast.copy_location(self._helper(modulate, value, scale, shift), node), calls
        new: Any = copy.deepcopy(node)
        new.left.left = value
        return new, calls

    def _closed(self, node: ast.expr, given: _State) -> ast.expr:
        new, calls = self._value(node, given)
        return ast.copy_location(self._helper(result, new), node) if calls else new

    def _inside(self, node: Any, given: _State) -> Any:
        """A copy, whose parts are rewritten to give their outputs."""

        def part(each: Any) -> Any:
            if isinstance(each, list):
                return list(map(part, each))
            if isinstance(each, ast.expr):
                return self._closed(each, given)
            return self._inside(each, given) if isinstance(each, ast.keyword) else each

        new = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(new, name, part(value))
        return new

    def _through(self, layer: ast.expr, input: ast.expr, like: ast.expr) -> ast.expr:
        return ast.copy_location(self._helper(through, ast.Tuple([layer], ast.Load()), input), like)

    def _helper(self, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        return ast.Call(self.reader.name_for(function), list(arguments), [])


class _InPlace(ast.BinOp):
    """The value of `left += right`."""


def _modulation(node: ast.expr) -> list[ast.expr]:
    """The parts of `value * (1 + scale) + shift`, where the last two are variables."""
    match node:
        case ast.BinOp(
            ast.BinOp(
                value,
                ast.Mult(),
                ast.BinOp(ast.Constant(1), ast.Add(), ast.Name() as scale)
                | ast.BinOp(ast.Name() as scale, ast.Add(), ast.Constant(1)),
            ),
            ast.Add(),
            ast.Name() as shift,
        ):
            return [value, scale, shift]
    return []


def _place_of(node: ast.expr) -> _Place:
    ends = "lineno", "col_offset", "end_lineno", "end_col_offset"
    return tuple(getattr(node, name, None) for name in ends)


def _waiting(calls: _Calls) -> set[_Place]:
    return {each.place for each in calls if not each.has_run}


def _merge(state: _State, other: _State) -> bool:
    """Returns whether `state` grew."""
    grown = {name: state.get(name, calls) | calls for name, calls in other.items()}
    has_grown = any(state.get(name) != calls for name, calls in grown.items())
    state.update(grown)
    return has_grown


def _with_branches(statement: ast.stmt) -> ast.stmt:
    """`return a if test else b` as an if statement, and likewise an assignment."""
    if not isinstance(statement, ast.Assign | ast.Return):
        return statement
    if not isinstance(choice := statement.value, ast.IfExp):
        return statement
    first, second = copy.copy(statement), copy.copy(statement)
    first.value, second.value = choice.body, choice.orelse
    return ast.copy_location(ast.If(choice.test, [first], [second]), statement)
