"""How the steps around a row norm are written in source, and what may run while one is pending."""

import ast
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from . import pending_rows
from .liveness import mentions, reads
from .roles import Role
from .syntax import Reader, assign, assignment, is_dotted_name, load, replace_child

StepKind: TypeAlias = Literal["product", "sum", "norm", "modulation"]
# The kind of pending step that each kind takes.
TAKES: dict[StepKind, StepKind] = {
    "product": "product",
    "sum": "product",
    "norm": "sum",
    "modulation": "norm",
}
_SCALING: tuple[Role, ...] = ("identity", "drop path", "layer scale")
_METADATA = ("shape", "ndim", "dtype", "device", "size", "dim")
_VIEWS = ("unsqueeze", "view", "reshape")
_VALUES = (ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Slice, ast.Subscript)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare)
_HOISTED = "_syncnorm_normalised"


class Step(NamedTuple):
    kind: StepKind
    call: Callable[..., Any]  # takes the layer, if there is one, the inputs and the operands
    inputs: list[ast.expr]  # these may be pending
    operands: list[ast.expr]
    layer: ast.expr | None = None


def step_at(reader: Reader, node: Any) -> Step | None:
    match node:
        case ast.BinOp(ast.BinOp(value, ast.Mult(), gain), ast.Add(), shift) if (
            parts := _one_plus(gain)
        ) and all(is_quiet(reader, each) for each in (gain, shift)):
            return Step("modulation", pending_rows.modulate, [value], [*parts, shift])
        case ast.BinOp(left, _, right) if _is_number(reader, left) or _is_number(reader, right):
            return None
        case ast.BinOp(left, ast.Add(), right):
            return Step("sum", pending_rows.add, [left, right], [])
        case ast.BinOp(left, ast.Mult(), right):
            return Step("product", pending_rows.multiply, [], [left, right])
    if reader.called_layer(node, "row norm"):
        return Step("norm", pending_rows.normalise, node.args, [], node.func)
    if reader.called_layer(node, *_SCALING):
        return Step("product", pending_rows.scale_by, node.args, [], node.func)
    return None


def _is_number(reader: Reader, node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or reader.role(node) == "setting"


def _one_plus(node: ast.expr) -> list[ast.expr]:
    """The terms of `1 + scale`. In `(1 + scale)[:, None]`, the view moves to the scale."""
    match node:
        case ast.BinOp(ast.Constant(1) as one, ast.Add(), scale) | ast.BinOp(
            scale, ast.Add(), ast.Constant(1) as one
        ):
            return [one, scale]
        case ast.Subscript(value, index) if parts := _one_plus(value):
            return [parts[0], ast.Subscript(parts[1], index, ast.Load())]
        case ast.Call(ast.Attribute(value, "unsqueeze")) if parts := _one_plus(value):
            method = ast.Attribute(parts[1], "unsqueeze", ast.Load())
            return [parts[0], ast.Call(method, node.args, node.keywords)]
    return []


def is_quiet(
    reader: Reader, node: ast.AST, calls: Callable[[ast.Call], object] | None = None
) -> bool:
    """Whether it changes nothing, and runs only operators, views and the calls that are allowed."""
    parts: list[Any] = list(ast.iter_child_nodes(node))
    match node:
        case ast.Attribute(attr=name):
            if reader.attribute(node):  # any other may be a property
                return reader.role(node) is not None or name == "training"
            if name not in (*_METADATA, *_VIEWS):
                return False
        case ast.Call(function):
            is_method = isinstance(function, ast.Attribute) and not reader.attribute(function)
            if not (is_method or reader.is_builtin(function, "len") or (calls and calls(node))):
                return False
        case ast.expr() if not isinstance(node, (*_VALUES, *_OPERATIONS)):
            return False
    return all(is_quiet(reader, each, calls) for each in parts)


def exposed_in(reader: Reader, code: ast.AST) -> frozenset[str]:
    """The variables whose tensors it may hand on, and so overwrite or ask for their gradients."""
    match code:
        case ast.BinOp(left, _, right):
            unexposed = [left, right]
        case ast.Attribute(value, name) if name in _METADATA:
            unexposed = [value]
        case ast.Call(layer, arguments) if reader.role(layer) in ("row norm", "absent"):
            unexposed = arguments
        case ast.AugAssign(target, _, value):
            added = frozenset() if isinstance(value, ast.Name) else exposed_in(reader, value)
            return added.union(mentions(target))
        case ast.Name():
            return reads(code)
        case _:
            unexposed = []
    parts: Iterator[ast.AST] = ast.iter_child_nodes(code)
    parts = (each for each in parts if not (isinstance(each, ast.Name) and each in unexposed))
    return frozenset().union(*(exposed_in(reader, each) for each in parts))


def hoist_norms(reader: Reader, block: list[ast.stmt]) -> None:
    """Gives a norm a statement of its own where a longer one computes it first."""
    new: list[ast.stmt] = []
    for statement in block:
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
            hoist_norms(reader, statement.body)
            hoist_norms(reader, getattr(statement, "orelse", []))
        path = list(_first_evaluated(statement))
        units = (each for each in path[1:] if _is_norm_of_quiet_code(reader, each))
        unit: Any = next(units, None)
        if unit is None or unit is assignment(statement)[1]:
            new.append(statement)
            continue
        replace_child(path[path.index(unit) - 1], unit, load(_HOISTED))
        release = ast.copy_location(ast.Delete([ast.Name(_HOISTED, ast.Del())]), statement)
        new += [assign(_HOISTED, unit, statement), statement]
        new += [] if isinstance(statement, ast.Return) else [release]
    block[:] = new


def _first_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The node, the first of its parts that is more than a name, the first of that one's, ..."""
    yield node
    parts: list[Any] = []
    match node:
        case ast.Assign(value=part) | ast.Return(ast.expr() as part) | ast.keyword(str(), part):
            parts = [part]
        case ast.AugAssign(ast.Name(), _, part) | ast.Attribute(part) | ast.Expr(part):
            parts = [part]
        case ast.BinOp() | ast.Call() | ast.Tuple() | ast.Subscript():
            parts = [each for each in ast.iter_child_nodes(node) if each._fields]
    for part in parts:
        value = part.value if isinstance(part, ast.keyword) and part.arg else part
        if not (is_dotted_name(value) or isinstance(value, ast.Constant)):
            yield from _first_evaluated(part)
            return


def _is_norm_of_quiet_code(reader: Reader, node: ast.AST) -> bool:
    step = step_at(reader, node)
    if step and step.kind == "modulation":
        step = step_at(reader, step.inputs[0])
    if step is None or step.kind != "norm":
        return False
    return is_quiet(reader, step.inputs[0], lambda call: step_at(reader, call))
