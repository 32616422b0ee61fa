"""A rewritten function less all that touches a tensor. Running it shows which calls would fuse."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from .harmless import Harmless
from .liveness import mentions
from .pending import add, modulate, result, run_now, through
from .syntax import Reader, assign, load

_UNKNOWN = "_syncnorm_unknown"
_STEPS = (add, modulate, result, run_now, through)
_BUILTINS = (len, range, zip, enumerate, getattr)
# A guess may lead it down a branch that no real call takes.
_BAD_GUESS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# A loop's end may depend on what is left out.
_MOST_WHILE_ROUNDS = 64
_MOST_ROUNDS = 4096  # of all loops together
_ROUNDS = "_syncnorm_rounds"


class Outline:
    """Its steps are methods of the `steps` that it is run with, and take layers by their names."""

    def __init__(
        self, reader: Reader, function: ast.FunctionDef, inner: dict[str, "Outline"]
    ) -> None:
        self._inner = inner  # of the functions that it calls for a pending call
        self._reader, self._harmless = reader, Harmless(reader, function)
        self._steps = {reader.name_for(each).id: each.__name__ for each in _STEPS}
        body = self._block(function.body)
        names = {_UNKNOWN, *(name for each in body for name in mentions(each))}
        self._names = sorted(names - {"__debug__"})  # which can't be a parameter
        module: Any = ast.parse(f"def outline({', '.join(self._names)}): pass")
        module.body[0].body = body
        scope: dict[str, Any] = {}
        exec(compile(ast.fix_missing_locations(module), "<outline>", "exec"), scope)
        self._function: Callable[..., Any] = scope["outline"]

    def run(self, steps: object, attributes: dict[str, Any], guess: bool) -> Any:
        """`guess` is taken for each test that only a real call could decide."""
        unknown = guess or None
        known: dict[str, Any] = {each.__name__: each for each in _BUILTINS}
        left = iter(range(_MOST_ROUNDS))
        known[_ROUNDS] = lambda values: (each for each, _ in zip(values, left, strict=False))
        for name, outline in self._inner.items():
            known[name] = functools.partial(outline.run, steps, attributes, guess)
        known |= self._harmless.flags | self._reader.helpers
        known |= {name: getattr(steps, step) for name, step in self._steps.items()}
        known[self._reader.self_name] = SimpleNamespace(**attributes | {"training": guess})
        with contextlib.suppress(*_BAD_GUESS):
            return self._function(*(known.get(name, unknown) for name in self._names))

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.Pass(), *map(self._statement, block)]

    def _statement(self, statement: ast.stmt) -> ast.stmt:
        is_known = isinstance(statement, ast.While | ast.For) and self._harmless.steers(statement)
        match statement:
            case ast.If(test, body, otherwise):
                return ast.If(self._test(test), self._block(body), self._block(otherwise))
            case ast.For(target, values, body) if is_known:
                return _loop(target, values, self._block(body))
            case ast.While(test, body) | ast.For(_, test, body):
                count = _MOST_WHILE_ROUNDS if is_known else 1
                rounds = ast.Tuple([ast.Constant(None)] * count, ast.Load())
                test = test if is_known else ast.Constant(True)
                inner = ast.If(test, self._block(body), [ast.Break()])
                return _loop(ast.Name("_syncnorm_round", ast.Store()), rounds, [inner])
            case ast.Assign([ast.Name(name)], value):
                return assign(name, self._value(value), statement)
            case ast.Return(ast.expr() as value):
                return ast.Return(self._value(value))
            case ast.Raise() | ast.Return():
                return ast.Return(None)
            case ast.Break() | ast.Continue():
                return statement
            case _ if self._harmless.is_count(statement):
                return statement
            case ast.Assign(value=value) | ast.AugAssign(value=value) | ast.Expr(value):
                return ast.Expr(self._value(value))
        return ast.Pass()

    def _test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return ast.BoolOp(node.op, list(map(self._test, node.values)))
        return node if self._harmless.is_test(node) else load(_UNKNOWN)

    def _value(self, node: Any) -> ast.expr:
        match node:
            case ast.Call(ast.Name(helper), arguments) if helper in self._steps:
                line = [ast.Constant(node.lineno)] if self._steps[helper] == "add" else []
                return ast.Call(node.func, [*map(self._argument, arguments), *line], [])
            case ast.Call(ast.Name(name), arguments) if name in self._inner:
                return self._after(arguments, ast.Call(node.func, [], []))
            case ast.expr() if self._harmless.is_lookup(node):
                return node
        return self._after(ast.iter_child_nodes(node), load(_UNKNOWN))

    def _after(self, parts: Iterable[ast.AST], last: ast.expr) -> ast.expr:
        """`last`, after the steps in those parts."""
        steps = [
            self._value(each) for each in parts if {*self._steps, *self._inner} & {*mentions(each)}
        ]
        return ast.Subscript(ast.Tuple([*steps, last], ast.Load()), ast.Constant(-1), ast.Load())

    def _argument(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Tuple([ast.IfExp(body=function)]):  # an activation's, unless it is patched
                return ast.Tuple([function], ast.Load())
            case ast.Tuple([layer]):
                return ast.Tuple([self._argument(layer)], ast.Load())
        name = self._reader.attribute(node)
        return ast.Constant(name) if name else self._value(node)


def _loop(target: ast.expr, values: ast.expr, body: list[ast.stmt]) -> ast.For:
    return ast.For(target, ast.Call(load(_ROUNDS), [values], []), body, [])
