"""Following values through one call of a function, down all of its branches."""

import ast
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from ..fusion.liveness import writes
from .sources import Source
from .values import (
    ANY,
    CONTAINERS,
    UNKNOWN,
    Arguments,
    Known,
    Value,
    holding,
    one_of,
    union,
)

if TYPE_CHECKING:
    from .follower import Follower


class Frame:
    """A subclass says what an attribute of a norm's output is."""

    def __init__(self, follower: "Follower", source: Source) -> None:
        self._follower = follower
        self._function, self._tree, self.label, self._captured = source
        self._variables: dict[str, Value] = {}
        self._returned: list[Value] = []
        # Whether an assignment adds to what the variable may be, in a block that can end anywhere.
        self._accumulates = False
        self.norms: set[nn.Module] = set()  # all whose output comes by
        self.containers: list[Known] = []  # that it takes layers from

    def run(self, arguments: Arguments) -> Value:
        parameters = self._tree.args
        places = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        given = dict(zip(places, arguments.positional, strict=False)) | dict(arguments.keywords)
        left = union([UNKNOWN, *arguments.unpacked])
        for name in *places, *(each.arg for each in parameters.kwonlyargs):
            self._set(name, given.pop(name, left))
        for rest in filter(None, (parameters.vararg, parameters.kwarg)):
            extra = arguments.positional[len(places) :]
            self._set(rest.arg, holding([left, *extra, *given.values()]))
        self._block(self._tree.body)
        return union(self._returned or [UNKNOWN])

    def _lose(self, value: Value, how: str = "code that convert can't follow takes it") -> None:
        self._follower.lose(value, f"{how} in {self.label}")

    def _set(self, name: str, value: Value) -> None:
        self.norms |= value.norms
        if name in self._captured:
            self._lose(Value(norms=value.norms))
        old = [self._variables[name]] if self._accumulates and name in self._variables else []
        self._variables[name] = union([*old, value])

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._set(name, value)
            case ast.Tuple(parts) | ast.List(parts):
                items = value.items or ()
                if len(items) != len(parts):
                    items = (self._items(value),) * len(parts)
                for part, item in zip(parts, items, strict=True):
                    self._assign(part, item)
            case ast.Starred(part):
                self._assign(part, holding([value]))
            case ast.Attribute(owner) | ast.Subscript(owner):
                self._follower.overwrite(self._value(owner), self.label)
                self._lose(value, "it is stored")

    def _block(self, block: Iterable[Any], *, can_end_anywhere: bool = False) -> None:
        before = self._accumulates
        self._accumulates |= can_end_anywhere
        for statement in block:
            self._statement(statement)
        self._accumulates = before

    def _statement(self, statement: ast.AST) -> None:
        match statement:
            case ast.Assign(targets, node):
                value = self._value(node)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, value=ast.expr() as node):
                self._assign(target, self._value(node))
            case ast.AugAssign(target, operator, node):
                old, value = self._value(target), self._value(node)
                if isinstance(node, ast.List):  # other code may have the list that grows
                    self._lose(value, "it is stored")
                self._follower.overwrite(old, self.label)
                self._assign(target, self._operator(operator, old, value))
            case ast.Return(ast.expr() as node):
                self._returned.append(self._value(node))
            case ast.Expr(node):
                self._value(node)
            case ast.If():
                self._branch(statement)
            case ast.For() | ast.While():
                self._loop(statement)
            case ast.withitem(context, target):
                self._lose(self._value(context))
                if target:
                    self._assign(target, UNKNOWN)
            case ast.With(items, body):
                self._block([*items, *body])
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                self._inner_function(statement)
                self._set(name, UNKNOWN)
            case ast.Assert(test):
                self._value(test)
            case ast.expr():
                self._lose(self._value(statement))
            case ast.Import(names) | ast.ImportFrom(names=names):
                for each in names:
                    self._set(each.asname or each.name, UNKNOWN)
            case _:  # such as a try or a match
                self._block(list(ast.iter_child_nodes(statement)), can_end_anywhere=True)

    def _branch(self, statement: ast.If) -> None:
        self._value(statement.test)
        self._merge(self._both(statement.orelse, statement.body))

    def _both(self, first: list[ast.stmt], second: list[ast.stmt]) -> dict[str, Value]:
        """Leaves the variables as the second block does, and returns those of the first."""
        before = dict(self._variables)
        self._block(first)
        after, self._variables = self._variables, before
        self._block(second)
        return after

    def _merge(self, other: dict[str, Value]) -> None:
        for name, value in other.items():
            self._variables[name] = union([value, self._variables.get(name, value)])

    def _loop(self, loop: ast.For | ast.While) -> None:
        jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop))
        values = self._value(loop.iter) if isinstance(loop, ast.For) else UNKNOWN
        match loop, values.things:
            case ast.For(target, ast.Name() | ast.Attribute()), [only] if _is_sequence(only.thing):
                self.containers.append(only)
                for layer in only.layers():
                    self._assign(target, one_of([layer]))
                    self._block(loop.body, can_end_anywhere=jumps)
            case _:
                before = None
                while before != self._variables:  # until another round would add nothing
                    before = dict(self._variables)
                    if isinstance(loop, ast.For):
                        self._assign(loop.target, self._items(values))
                    else:
                        self._value(loop.test)
                    self._block(loop.body, can_end_anywhere=jumps)
                    self._merge(before)
        self._block(loop.orelse, can_end_anywhere=True)

    def _inner_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        """Any code may call it, and get what it returns."""
        outer, returned = dict(self._variables), self._returned
        self._returned = []
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self._lose(self._value(default))
        parameters = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
        self._variables |= dict.fromkeys([*parameters, *writes(node)], UNKNOWN)
        self._block(node.body if isinstance(node.body, list) else [node.body])
        self._lose(union(self._returned))
        self._variables, self._returned = outer, returned

    def _items(self, value: Value) -> Value:
        """A container may also be an item of a tuple, or the source of a slice, so it stays."""
        things: list[Known] = []
        for known in value.things:
            if isinstance(known.thing, CONTAINERS):
                self.containers.append(known)
                things += known.layers()
            things += [known] if isinstance(known.thing, nn.Module) else [known, ANY]
        return holding([value._replace(things=(*things,))])

    def _value(self, node: ast.AST) -> Value:
        value = self._evaluated(node)
        self.norms |= value.norms
        return value

    def _evaluated(self, node: ast.AST) -> Value:
        self._follower.count_step()
        parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        match node:
            case ast.Constant(bool() | str() as constant):
                return one_of([Known(constant)])
            case ast.Name(name):
                return self._variables.get(name) or self._outer(name)
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.Subscript(owner, index):
                value, place = self._value(owner), self._value(index)
                match value.things, index:
                    case [only], ast.Constant(int(number)) if _is_sequence(only.thing):
                        self.containers.append(only)
                        return one_of(only.layers()[number : number + 1] or [ANY])
                    case _, ast.Constant(int(number)) if number < len(value.items or ()):
                        return (value.items or ())[number]
                return self._items(value)._replace(norms=value.norms | place.norms)
            case ast.IfExp(test, body, otherwise):
                self._value(test)
                return union(map(self._value, (body, otherwise)))
            case ast.Tuple() if parts and not any(isinstance(each, ast.Starred) for each in parts):
                items = (*map(self._value, parts),)
                return holding(items)._replace(items=items)
            case ast.Tuple() | ast.List() | ast.BoolOp() | ast.Dict() | ast.Starred():
                return holding(map(self._value, parts)) if parts else UNKNOWN
            case ast.BinOp(left, operator, right):
                return self._operator(operator, self._value(left), self._value(right))
            case ast.UnaryOp() | ast.Compare() | ast.Slice():
                return union([UNKNOWN, *map(self._value, parts)])
            case ast.NamedExpr(target, source):
                value = self._value(source)
                self._assign(target, union([value, self._variables.get(target.id, value)]))
                return value
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                outer = dict(self._variables)
                for loop in loops:
                    self._assign(loop.target, self._items(self._value(loop.iter)))
                    self._block(loop.ifs)
                value = self._value(item)
                self._merge(outer)
                return holding([value])
            case ast.Lambda():
                self._inner_function(node)
            case _:
                self._block(list(ast.iter_child_nodes(node)), can_end_anywhere=True)
        return UNKNOWN

    def _attribute(self, owner: Value, name: str) -> Value:
        raise NotImplementedError

    def _operator(self, operator: ast.operator, left: Value, right: Value) -> Value:
        return union([UNKNOWN, left, right])

    def _outer(self, name: str) -> Value:
        function: Any = self._function
        code = function.__code__
        if name in (*code.co_varnames, *code.co_cellvars):
            return UNKNOWN
        try:
            if name in code.co_freevars:
                thing = function.__closure__[code.co_freevars.index(name)].cell_contents
            else:
                scope = function.__globals__
                thing = (scope if name in scope else function.__builtins__)[name]
        except (KeyError, ValueError):
            return UNKNOWN
        return one_of([Known(thing)])

    def _call(self, node: ast.Call) -> Value:
        follower = self._follower
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super"), explicit), name):
                if explicit:
                    cls, receiver = self._value(explicit[0]), self._value(explicit[-1])
                else:
                    first = [*self._tree.args.posonlyargs, *self._tree.args.args][0]
                    cls, receiver = self._outer("__class__"), self._variables[first.arg]
                callee = follower.inherited(cls, receiver, name)
            case ast.Attribute(owner, name):
                return follower.call_method(
                    self._value(owner), name, self._arguments(node), self.label
                )
            case _:
                callee = self._value(node.func)
        return follower.call(callee, self._arguments(node), self.label)

    def _arguments(self, node: ast.Call) -> Arguments:
        positional: list[Value] = []
        unpacked: list[Value] = []
        for each in node.args:
            is_unpacked = unpacked or isinstance(each, ast.Starred)
            (unpacked if is_unpacked else positional).append(self._value(each))
        keywords = [(each.arg, self._value(each.value)) for each in node.keywords if each.arg]
        unpacked += [self._value(each.value) for each in node.keywords if not each.arg]
        return Arguments((*positional,), (*keywords,), (*unpacked,))


def _is_sequence(thing: object) -> bool:
    iterate = getattr(type(thing), "__iter__", None)
    return iterate in (nn.Sequential.__iter__, nn.ModuleList.__iter__)
