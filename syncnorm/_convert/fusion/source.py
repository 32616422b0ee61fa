"""From a function to its syntax tree, and from a changed tree to a function in the same scope."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ..bytecode import codes_in
from ..refusal import UnconvertibleError


class Definition(NamedTuple):
    tree: ast.FunctionDef
    class_name: str | None  # which private names are mangled with


def definition_of(function: FunctionType) -> Definition:
    """The tree is the caller's to change, and is known to compile to the code that runs."""
    try:
        return _cached_definition(function)
    except UnconvertibleError:
        linecache.checkcache(function.__code__.co_filename)  # its module may have been reloaded
        return _cached_definition(function)


def _cached_definition(function: FunctionType) -> Definition:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise UnconvertibleError("has no source")
    flags = _future_flags(code)
    try:
        module, compiled = _read(text, flags)
    except (SyntaxError, ValueError) as error:
        raise UnconvertibleError("differs from its source") from error
    for statement in module.body:
        for tree, class_name in _definitions(statement, None):
            if (tree.name, _first_line(tree)) != (code.co_name, code.co_firstlineno):
                continue
            # A notebook compiles each statement alone, which gives slightly different code.
            alone = ast.Module([statement], [])
            if code in codes_in(compiled) or code in codes_in(_compile(alone, "", flags)):
                return Definition(copy.deepcopy(tree), class_name)
    raise UnconvertibleError("differs from its source")


def rebuilt(
    function: FunctionType, definition: Definition, helpers: dict[str, Any]
) -> FunctionType:
    """`definition`, with the globals and the closure of `function`. It can also see `helpers`."""
    old, tree = function.__code__, definition.tree
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(helper) for name, helper in helpers.items()}

    # The scopes around it never run. They only tell the compiler where each name lives.
    module: Any = ast.parse(f"def scope({', '.join(cells)}): pass")
    outermost: Any = tree
    if definition.class_name:
        outermost = ast.parse(f"class {definition.class_name}: pass").body[0]
        outermost.body = [tree]
    declarations = [] if outermost.name in cells else [ast.Global([outermost.name])]
    module.body[0].body = [*declarations, outermost]
    compiled = _compile(ast.fix_missing_locations(module), old.co_filename, _future_flags(old))
    _module, _scope, *inner = codes_in(compiled)
    code = next(
        code
        for code in inner
        if (code.co_name, code.co_firstlineno) == (old.co_name, old.co_firstlineno)
    )

    return copy_of(function, code, tuple(cells[name] for name in code.co_freevars))


def copy_of(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(new, function)
    del vars(new)["__wrapped__"]  # or whoever unwraps it would run the old code
    return new


@functools.lru_cache(maxsize=8)
def _read(text: str, flags: int) -> tuple[ast.Module, CodeType]:
    module = _compile(text, "", ast.PyCF_ONLY_AST)
    return module, _compile(module, "", flags)


def _compile(source: ast.Module | str, filename: str, flags: int) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has given them
        return compile(source, filename, "exec", flags, dont_inherit=True)


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _definitions(node: ast.AST, class_name: str | None) -> Iterator[Definition]:
    if isinstance(node, ast.FunctionDef):
        yield Definition(node, class_name)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _definitions(
                child, node.name if isinstance(node, ast.ClassDef) else class_name
            )


def _first_line(tree: ast.FunctionDef) -> int:
    return tree.decorator_list[0].lineno if tree.decorator_list else tree.lineno
