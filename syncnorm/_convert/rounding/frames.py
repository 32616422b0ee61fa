"""Following a row norm's output through one call, down the branches that its model can take."""

import ast
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..following.frames import Frame
from ..following.values import UNKNOWN, Arguments, Known, Value, computed_from, holding, union
from .operations import DESCRIBING, PASSING

if TYPE_CHECKING:
    from .following import RoundingFollower

_OPEN = object()  # in place of a constant that only a call can tell
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.MatMult: "matmul",
}
_COMPARISONS: dict[type, Any] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, items: item in items if isinstance(items, list) else _OPEN,
    ast.NotIn: lambda item, items: item not in items if isinstance(items, list) else _OPEN,
}


def _fixed(constant: Any) -> Value:
    return Value((Known(constant),), is_fixed=True)


class RoundingFrame(Frame):
    _follower: "RoundingFollower"

    def run(self, arguments: Arguments) -> Value:
        parameters = self._tree.args
        places = [*parameters.posonlyargs, *parameters.args]
        left = places[len(arguments.positional) :]
        defaults = [
            *zip(left[::-1], parameters.defaults[::-1], strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        constants = [
            (parameter.arg, _fixed(default.value))
            for parameter, default in defaults
            if isinstance(default, ast.Constant) and not arguments.unpacked
        ]
        result = super().run(arguments._replace(keywords=(*constants, *arguments.keywords)))
        return result._replace(is_fixed=False)  # it may also end without returning a value

    def _block(self, block: Iterable[Any], *, can_end_anywhere: bool = False) -> None:
        reached = block if can_end_anywhere else self._reached(block)
        super()._block(reached, can_end_anywhere=can_end_anywhere)

    def _reached(self, block: Iterable[Any]) -> Iterator[ast.AST]:
        """Lazily, since each test depends on the statements before it."""
        ahead = list(block)
        while ahead:
            statement = ahead.pop(0)
            if isinstance(statement, ast.If) and (truth := self._truth(statement.test)) is not None:
                ahead[:0] = statement.body if truth else statement.orelse
            elif isinstance(statement, ast.Raise):
                return
            else:
                yield statement
                if isinstance(statement, ast.Return):
                    return

    def _truth(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self._truth(operand)) is None else not truth
            case ast.BoolOp(kind, operands):
                truths, deciding = set(map(self._truth, operands)), isinstance(kind, ast.Or)
                return deciding if deciding in truths else None if None in truths else not deciding
        constant = self._constant(test)
        return None if constant is _OPEN else bool(constant)

    def _constant(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                value = UNKNOWN if name in self._captured else self._value(node)
            case ast.Attribute():
                value = self._value(node)
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                constants = list(map(self._constant, parts))
                return _OPEN if _OPEN in constants else constants
            case ast.Compare(left, [kind], [right]) if type(kind) in _COMPARISONS:
                sides = self._constant(left), self._constant(right)
                return _OPEN if _OPEN in sides else _COMPARISONS[type(kind)](*sides)
            case _:
                return _OPEN
        return value.things[0].thing if value.is_fixed else _OPEN

    def _statement(self, statement: ast.AST) -> None:
        match statement:
            case ast.If(test, body, otherwise) if (truth := self._truth(test)) is not None:
                self._block(body if truth else otherwise)
            case ast.With(items) if any(map(self._may_be_autocast, items)):
                with self._follower.in_scope(block=(self.label, statement.lineno)):
                    super()._statement(statement)
            case ast.AugAssign(target, value=node):
                self._follower.store(self._value(node), self._value(target), self.label)
                super()._statement(statement)
            case ast.Expr(node):  # such as outputs.add(output)
                self._lose(Value(norms=self._value(node).norms), "it is stored")
            case _:
                super()._statement(statement)

    def _may_be_autocast(self, item: ast.withitem) -> bool:
        """Any may but torch's others, such as no_grad."""
        makers = self._value(getattr(item.context_expr, "func", item.context_expr)).things
        modules = [str(getattr(each.thing, "__module__", "")) for each in makers]
        return not all(name.startswith("torch.") and "autocast" not in name for name in modules)

    def _evaluated(self, node: ast.AST) -> Value:
        match node:
            case ast.Constant(None | bool() | str() as constant):
                return _fixed(constant)
            case ast.IfExp(test, body, otherwise) if (truth := self._truth(test)) is not None:
                return self._value(body if truth else otherwise)
            case ast.JoinedStr():
                return UNKNOWN
        return super()._evaluated(node)

    def _attribute(self, owner: Value, name: str) -> Value:
        if name in DESCRIBING:
            return UNKNOWN
        if name not in PASSING:
            self._lose(Value(norms=owner.norms), f".{name} is read")
        found = self._follower.attribute(owner, name, self.label)
        return union([found, computed_from([owner])]) if owner.norms or owner.sources else found

    def _operator(self, operator: ast.operator, left: Value, right: Value) -> Value:
        if left.items or right.items:  # joining tuples makes no residual stream
            return holding([left, right])
        name = _OPERATORS.get(type(operator), type(operator).__name__.lower())
        result = self._follower.operate(name, Arguments((left, right)), self.label)
        return result._replace(things=union([UNKNOWN, left, right]).things)  # they may be lists
