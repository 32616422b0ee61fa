"""Which of a method's values may be, or hold, a part of a norm. In doubt, a value may."""

import ast
import builtins
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .aliases import held_by
from .liveness import mentions, writes
from .roles import NORM_ROLES
from .syntax import Reader

_NORM = "a norm"  # among the names of variables, for any value that may hold one
_PLAIN_BUILTINS = frozenset(vars(builtins)) - {"super", "globals", "__import__"}


class _Flow(NamedTuple):
    line: int  # no code before it runs later
    targets: list[str]
    made_from: set[str]
    may_hold: set[str]


class Flows:
    def __init__(self, reader: Reader) -> None:
        self._reader, tree = reader, reader.tree
        inner = [node for statement in tree.body for node in ast.walk(statement)]
        runs_in_order = not any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in inner)
        self._assigned = writes(tree)
        parameters = (node.arg for node in ast.walk(tree) if isinstance(node, ast.arg))
        self._arguments = [name for name in parameters if name != reader.self_name]
        self._flows = [
            flow
            for statement in tree.body
            for flow in self._flows_in(statement, statement.lineno if runs_in_order else 0)
        ]

    def may_use_norm(self, code: ast.AST, input: ast.expr) -> bool:
        """Whether code that follows the call of a norm on `input` may see or change its state."""
        line = max(getattr(node, "lineno", 0) for node in ast.walk(code))
        flows = [flow for flow in self._flows if flow.line <= line]
        sources = _closure(set(mentions(input)), [(f.targets, f.made_from) for f in flows])
        # The data comes in one parameter. In any other, a caller may pass the norm's statistics.
        data = next((name for name in self._arguments if name in sources), None)
        used = _closure(self._held(code, is_run=True), [(f.targets, f.may_hold) for f in flows])
        return not used.isdisjoint({_NORM, *self._arguments} - {data})

    def _flows_in(self, node: ast.AST, line: int) -> Iterator[_Flow]:
        match node:
            case ast.Assign(targets, value):
                names = [name for target in targets for name in mentions(target)]
            case ast.AugAssign(target, value=value) | ast.AnnAssign(
                target, value=ast.expr() as value
            ):
                names = mentions(target)
            case ast.Expr(ast.Call(function, arguments) as value):  # such as `kept.append(...)`
                names = mentions(function)
                given = [each.id for each in arguments if isinstance(each, ast.Name)]
                yield _Flow(line, given, set(), self._held(value) & {_NORM})
            case ast.Global(names) | ast.Nonlocal(names):
                yield _Flow(0, names, set(), {_NORM})
                return
            case ast.expr():  # such as a loop's variable
                yield _Flow(line, list(writes(node)), set(), {_NORM})
                return
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self._flows_in(child, line)
                return
        made_from = set(mentions(value)) - {self._reader.self_name}
        yield _Flow(line, names, made_from, self._held(value))
        yield from self._flows_in(value, line)

    def _held(self, node: ast.AST, is_run: bool = False) -> set[str]:
        """The variables that its value may hold, or with `is_run` that it uses."""
        reader = self._reader
        module = {reader.self_name}  # the method may have stored something in it
        if not is_run and reader.called_layer(node, "convolution", *NORM_ROLES):
            return set()  # a new tensor
        parts: list[ast.AST] = list(ast.iter_child_nodes(node))
        match node:
            case ast.Compare(layer, [ast.Is() | ast.IsNot()], [ast.Constant()]) if reader.role(
                layer
            ):
                return set()
            case ast.Call(layer) if reader.role(layer) not in (None, "shared layer", "shared norm"):
                return module.union(*(self._held(each, is_run) for each in parts[1:]))
            case ast.Attribute() if reader.attribute(node):
                return module if reader.role(node) in ("value", "setting") else {_NORM}
            case ast.Name(ctx=ast.Store()):
                return set()
            case ast.Name(name) if reader.is_local(name):
                return {name if name in self._assigned or name in self._arguments else _NORM}
            case ast.Name() | ast.Attribute() if _is_inert(reader.value_of(node)):
                return set()
            case ast.Name(name):
                is_builtin = name in _PLAIN_BUILTINS and reader.value_of(node) is None
                return set() if is_builtin else {_NORM}
        return set().union(*(self._held(each, is_run) for each in parts))


def _is_inert(value: object) -> bool:
    """Whether a global is a constant, or a function that has only what it is given."""
    is_constant = isinstance(value, int | float | str | torch.dtype)
    return is_constant or (callable(value) and not held_by(value))


def _closure(names: set[str], edges: list[tuple[list[str], set[str]]]) -> set[str]:
    more = names.union(*(sources for targets, sources in edges if names.intersection(targets)))
    return names if more == names else _closure(more, edges)
