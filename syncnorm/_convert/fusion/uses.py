"""Where one module's method uses a value, in the branches that its attributes let it take."""

import ast
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._common.torch_compat import children_of
from .liveness import writes
from .syntax import is_variable


class Body:
    def __init__(self, module: nn.Module, name: str, tree: ast.FunctionDef) -> None:
        self.module, self.name, self.tree = module, name, tree
        self.around = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        parameters = [*tree.args.posonlyargs, *tree.args.args]
        self._self_name = parameters[0].arg if parameters else ""
        self._attributes = vars(module) | children_of(module)

    def attribute(self, node: ast.AST) -> Any:
        """The value of `self.name`, or of a variable that is only ever that. Or else Ellipsis."""
        match self.around.get(stores[0]) if len(stores := self.stores_of(node)) == 1 else None:
            case ast.Assign([ast.Name()], value):
                node = value
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_variable(owner, self._self_name):
                return self._attributes.get(name, ...)
        return ...

    def stores_of(self, node: ast.AST) -> list[ast.Name]:
        """Where it is assigned, if it is a variable."""
        names = (each for each in self.around if is_variable(each, getattr(node, "id", "")))
        return [each for each in names if isinstance(each, ast.Name) and writes(each)]

    def calls_of(self, name: str) -> Iterator[ast.Call]:
        """Each `self.name(...)` and `super().name(...)` that can run."""
        for node in self._walk(self.tree):
            match node:
                case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), attr)) if attr == name:
                    yield node
                case ast.Call(ast.Attribute(owner, attr)) if attr == name:
                    if is_variable(owner, self._self_name):
                        yield node

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.around:
            node = self.around[node]
            yield node

    def block_of(self, node: ast.AST) -> list[Any]:
        statement = next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))
        fields = (value for _, value in ast.iter_fields(self.around[statement]))
        return next(each for each in fields if isinstance(each, list) and statement in each)

    def uses_after(self, statement: ast.AST, variable: str) -> list[ast.Name]:
        """Of the value that the statement gives the variable. A loop's next round is left out."""
        found: list[ast.Name] = []
        for node in statement, *self.ancestors(statement):
            if isinstance(node, ast.FunctionDef):
                break
            if isinstance(node, ast.stmt):
                block = self.block_of(node)
                if self._scan(block[block.index(node) + 1 :], variable, found):
                    break
        return found

    def _scan(self, block: list[ast.stmt], variable: str, found: list[ast.Name]) -> bool:
        """Adds to `found`, and returns whether the value is gone at the block's end."""
        for statement in block:
            if isinstance(statement, ast.If):
                branches = self._branches(statement)
                is_gone = all([self._scan(each, variable, found) for each in branches])  # noqa: C419
            elif isinstance(statement, ast.With | ast.Try | ast.For | ast.While):
                is_gone = self._scan(statement.body, variable, found)
            else:
                is_update = isinstance(statement, ast.AugAssign)
                names = (each for each in self._walk(statement) if isinstance(each, ast.Name))
                read = (each for each in names if is_update or isinstance(each.ctx, ast.Load))
                found += [each for each in read if each.id == variable]
                is_gone = isinstance(statement, ast.Return | ast.Raise)
                is_gone |= variable in writes(statement)
            if is_gone:
                return True
        return False

    def _walk(self, node: ast.AST) -> Iterator[ast.AST]:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If):
            children = [each for branch in self._branches(node) for each in branch]
        elif isinstance(node, ast.IfExp):
            children = self._branches(node)
        for child in children:
            yield from self._walk(child)

    def _branches(self, node: ast.If | ast.IfExp) -> list[Any]:
        holds = self._holds(node.test)
        return [node.body, node.orelse] if holds is None else [node.body if holds else node.orelse]

    def _holds(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(ast.Not(), operand) if (holds := self._holds(operand)) is not None:
                return not holds
            case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
                if (value := self.attribute(left)) is not ...:
                    return (value is None) == isinstance(operator, ast.Is)
            case ast.Attribute(attr=name) if name != "training":
                if isinstance(value := self.attribute(test), int | nn.Module | None):
                    return bool(value)
        return None
