"""The code that may run while a norm's call is pending: it reads no tensor and calls no layer."""

import ast
from collections.abc import Iterator

from .liveness import escaping, writes
from .roles import LIST_ROLES
from .syntax import Reader

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Subscript, ast.Slice, ast.Tuple)


class Harmless:
    def __init__(self, reader: Reader, function: ast.FunctionDef) -> None:
        self._reader = reader
        nodes = list(ast.walk(function))
        self._stored = {
            node.attr
            for node in ast.walk(reader.tree)
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        }
        self.flags = _flags_of(function.args)
        others = {node.arg for node in nodes if isinstance(node, ast.arg)} - self.flags.keys()
        # The variables that only ever hold numbers and strings.
        self._plain = {*self.flags, *writes(function)} - others - escaping(function)
        sources = dict(filter(None, map(_binding, nodes)))
        stores = [n for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]
        while unsure := self._plain & {n.id for n in stores if not self.is_plain(sources.get(n))}:
            self._plain -= unsure
        loops = (node for node in nodes if isinstance(node, ast.For) and self._is_list(node.iter))
        self._members = {
            name for each in loops for name in self._members_in(each.target, each.iter)
        }

    def is_plain(self, node: ast.AST | None) -> bool:
        """Whether it computes with numbers and strings alone."""
        reader = self._reader
        match node:
            case ast.Constant():
                return True
            case ast.Name(name):
                return name in self._plain
            case ast.Attribute(attr=name):
                return reader.role(node) == "setting" and name not in self._stored
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return self.is_lookup(left)
            case ast.Call(function, [layers], []) if reader.role(layers) in LIST_ROLES:
                return reader.is_builtin(function, "len")
            case ast.Call(function, arguments, []):
                return reader.is_builtin(function, "len", "range") and all(
                    map(self.is_plain, arguments)
                )
        if not isinstance(node, _OPERATIONS):
            return False
        parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return all(map(self.is_plain, parts))

    def is_lookup(self, node: ast.AST) -> bool:
        """Whether it is plain, or only names an object."""
        match node:
            case ast.Subscript(layers, index) if self._reader.role(layers) in LIST_ROLES:
                return self.is_plain(index) and not isinstance(index, ast.Slice)
            case ast.Call(function, [owner, ast.Constant(str(name)), ast.Constant()], []):
                node = (
                    ast.Attribute(owner, name)
                    if self._reader.is_builtin(function, "getattr")
                    else node
                )
        return isinstance(node, ast.Name) or bool(self._reader.role(node)) or self.is_plain(node)

    def is_test(self, node: ast.expr) -> bool:
        match node:
            case ast.BoolOp(values=parts):
                return all(map(self.is_test, parts))
            case ast.UnaryOp(ast.Not(), operand):
                return self.is_test(operand)
        return self._reader.role(node) not in (None, "value", "setting") or self.is_plain(node)

    def is_count(self, statement: ast.stmt) -> bool:
        """Such as `index += 1`."""
        return isinstance(statement, ast.AugAssign) and self.is_plain(statement.target)

    def steers(self, statement: ast.If | ast.While | ast.For) -> bool:
        """Whether its first line is harmless."""
        if isinstance(statement, ast.For):
            parts = (each for each in ast.walk(statement.target) if isinstance(each, ast.expr))
            sets_variables = all(isinstance(each, ast.Name | ast.Tuple) for each in parts)
            return sets_variables and (
                self.is_plain(statement.iter) or self._is_list(statement.iter)
            )
        return self.is_test(statement.test)

    def is_member(self, node: ast.expr) -> bool:
        """Whether it names a layer of a list that has norms."""
        if isinstance(node, ast.Subscript):
            return self._reader.role(node.value) == "list with norms" and self.is_lookup(node)
        return isinstance(node, ast.Name) and node.id in self._members

    def _is_list(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call) and self._reader.is_builtin(node.func, "zip", "enumerate"):
            has_constants = all(isinstance(each.value, ast.Constant) for each in node.keywords)
            return has_constants and all(map(self._is_list, node.args))
        return self._reader.role(node) in LIST_ROLES

    def _members_in(self, target: ast.expr, values: ast.expr) -> Iterator[str]:
        match target, values:
            case ast.Name(name), _ if self._reader.role(values) == "list with norms":
                yield name
            case ast.Tuple(targets), ast.Call(args=lists):
                # From the end, since enumerate puts its count first.
                for pair in zip(reversed(targets), reversed(lists), strict=False):
                    yield from self._members_in(*pair)


def _flags_of(parameters: ast.arguments) -> dict[str, bool]:
    """The parameters whose default is True or False."""
    positional = [*parameters.posonlyargs, *parameters.args]
    pairs = [
        *zip(reversed(positional), reversed(parameters.defaults), strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    constants = (
        (each.arg, value.value) for each, value in pairs if isinstance(value, ast.Constant)
    )
    return {name: value for name, value in constants if isinstance(value, bool)}


def _binding(node: ast.AST) -> tuple[ast.AST, ast.expr] | None:
    match node:
        case ast.Assign([target], value) | ast.AugAssign(target, _, value) | ast.For(target, value):
            return target, value
    return None
