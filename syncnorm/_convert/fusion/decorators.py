"""Reaching a method through decorators that only call it, and putting a copy in its place."""

import ast
import contextlib
import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from ..assumptions import Assumptions
from ..refusal import UnconvertibleError
from .source import copy_of, definition_of

_WRAPPED = "is wrapped by a decorator"


def undecorated(function: Any) -> FunctionType:
    """Raises unless each wrapper would treat a copy of what it wraps as it treats that itself."""
    if not isinstance(function, FunctionType):
        raise UnconvertibleError(_WRAPPED)
    if not hasattr(function, "__wrapped__"):
        return function
    try:
        body = ast.Module(definition_of(function).tree.body, [])
    except UnconvertibleError as refusal:
        raise UnconvertibleError(f"{_WRAPPED} that {refusal}") from refusal
    wrapped, itself = _cells_of(function, function.__wrapped__), _cells_of(function, function)
    variables = [node for node in ast.walk(body) if isinstance(node, ast.Name)]
    only_calls = {each for each in variables if each.id in wrapped} <= set(_called_or_named(body))
    only_compares = {each for each in variables if each.id in itself} <= set(_compared(body))
    if not (wrapped and only_calls and only_compares):
        raise UnconvertibleError(f"{_WRAPPED} that does more with it than call it")
    return undecorated(function.__wrapped__)


def decorated_like(function: Any, inner: FunctionType) -> FunctionType:
    """`inner` in copies of the function's wrappers, which share all their other variables."""
    if not hasattr(function, "__wrapped__"):
        return inner
    return seeing(function, function.__wrapped__, decorated_like(function.__wrapped__, inner))


def seeing(function: FunctionType, old: object, new: object) -> FunctionType:
    """A copy whose closure has `new` for `old`."""
    replaced = _cells_of(function, old)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(new) if name in replaced else cell for name, cell in cells)
    return copy_of(function, function.__code__, closure)


def assumptions_inside(function: Any) -> Assumptions | None:
    """While these hold, its wrappers call what they call now. None if it has no wrapper."""
    entries: list[tuple[Any, str, Any]] = []
    while inner := getattr(function, "__wrapped__", None):
        entries += [(cell, "cell_contents", inner) for cell in _cells_of(function, inner).values()]
        names = "__code__", "__defaults__", "__kwdefaults__"
        entries += [(inner, name, getattr(inner, name)) for name in names]
        function = inner
    return Assumptions(entries, ()) if entries else None


def _cells_of(function: FunctionType, value: object) -> dict[str, CellType]:
    """Those of its closure that hold the value, by their variables."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            if cell.cell_contents is value:
                found[name] = cell
    return found


def _called_or_named(tree: ast.AST) -> Iterator[ast.expr]:
    """What is called, now or by a partial, or asked for what `functools.wraps` copies."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("partial") | ast.Attribute(attr="partial"), [function, *_]):
                yield function
            case ast.Call(function):
                yield function
            case ast.Attribute(owner, name, ast.Load()) if name in functools.WRAPPER_ASSIGNMENTS:
                yield owner


def _compared(tree: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                yield from (left, right)
