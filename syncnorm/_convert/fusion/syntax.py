"""Recognising layers' calls and harmless code in the syntax tree of a module's method."""

import ast
import copy
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._common.torch_compat import NATIVE_FUNCTIONAL_MODULE
from ..refusal import UnconvertibleError
from .liveness import escaping, mentions, writes
from .roles import Role, Roles

_TORCH_FUNCTION_MODULES = ("torch.nn.functional", NATIVE_FUNCTIONAL_MODULE)
_VALUES = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call)
_OPTIONAL_ROLES: tuple[Role, ...] = (
    "layer",
    "ends in norm",
    "identity",
    "convolution",
    "other activation",
    "row norm",
    "layer scale",
    "absent",
)
_READ_VARIABLES = {"locals", "vars", "eval", "exec"}


class Reader:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef, roles: Roles) -> None:
        self._function = function
        self._roles = dict(roles)
        self.tree = copy.deepcopy(tree)  # as it was written
        self.helpers: dict[str, Any] = {}  # the objects that new code refers to, by name
        parameters = [*tree.args.posonlyargs, *tree.args.args]
        if not parameters:
            raise UnconvertibleError("has no parameter for the module")
        self.self_name = parameters[0].arg
        bound = [each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)]
        bound += writes(tree)
        if bound.count(self.self_name) > 1:
            raise UnconvertibleError(f"gives {self.self_name} another meaning")
        if _READ_VARIABLES.intersection(mentions(tree)):
            raise UnconvertibleError("can read its variables by name")
        self._local_names = {*bound, *function.__code__.co_varnames, *function.__code__.co_cellvars}

    def is_local(self, name: str) -> bool:
        return name in self._local_names

    def escaping(self, function: ast.FunctionDef) -> frozenset[str]:
        """The variables that other code may read at any time."""
        names = escaping(function)
        if (function.lineno, function.name) != (self.tree.lineno, self.tree.name):
            return names
        code = self._function.__code__  # the compiler has seen which are an inner scope's own
        return names - {*code.co_varnames}.difference(code.co_cellvars)

    def is_builtin(self, node: ast.expr, *names: str) -> bool:
        is_named = isinstance(node, ast.Name) and node.id in names and not self.is_local(node.id)
        return is_named and self.value_of(node) is None

    def attribute(self, node: ast.AST) -> str | None:
        """The name in `self.name`."""
        if isinstance(node, ast.Attribute) and is_variable(node.value, self.self_name):
            return node.attr
        return None

    def role(self, node: ast.AST) -> Role | None:
        return self._roles.get(self.attribute(node) or "")

    def called_layer(self, node: ast.AST | None, *roles: Role) -> str | None:
        """The name in `self.name(input)`, if that layer has one of the roles."""
        match node:
            case ast.Call(func=ast.Attribute(attr=name) as layer, args=[input], keywords=[]):
                if self.role(layer) in roles and not isinstance(input, ast.Starred):
                    return name
        return None

    def name_for(self, helper: Any) -> ast.Name:
        known = (name for name, each in self.helpers.items() if each is helper)
        name = next(known, f"_syncnorm_helper_{len(self.helpers)}")
        self.helpers[name] = helper
        return load(name)

    def optional_layer(self, statement: ast.stmt, variable: str) -> str | None:
        """The layer's name in `if self.layer is not None: variable = self.layer(variable)`."""
        match statement:
            case ast.If(ast.Compare(layer, [ast.IsNot()], [ast.Constant(None)]), [body], []):
                name = self.layer_applied(body, variable, *_OPTIONAL_ROLES)
                return name if name == self.attribute(layer) else None
        return None

    def layer_applied(self, statement: ast.stmt, variable: str, *roles: Role) -> str | None:
        """The layer's name in `variable = self.layer(variable)`."""
        target, value = assignment(statement)
        if isinstance(value, ast.Call) and (name := self.called_layer(value, *roles)):
            return name if target == variable and is_variable(value.args[0], variable) else None
        return None

    def is_simple(self, node: ast.AST) -> bool:
        """Whether it only computes values, with operators, layers and torch's functions."""
        if isinstance(node, ast.stmt) and not isinstance(node, ast.If):
            _, value = assignment(node)
            return value is not None and self.is_simple(value)
        if isinstance(node, ast.Call) and not (self.role(node.func) or self._is_torchs(node.func)):
            return False
        if isinstance(node, ast.expr) and not isinstance(node, (*_VALUES, *_OPERATIONS)):
            return False
        return all(map(self.is_simple, ast.iter_child_nodes(node)))

    def may_swallow_errors(self, statement: ast.stmt) -> bool:
        """Whether it is a `with` of something other than torch's, such as autocast or no_grad."""
        if not isinstance(statement, ast.With):
            return False
        contexts = (item.context_expr for item in statement.items)
        makers = (self.value_of(getattr(each, "func", each)) for each in contexts)
        return not all(str(getattr(each, "__module__", "")).startswith("torch.") for each in makers)

    def _is_torchs(self, node: ast.expr) -> bool:
        function = self.value_of(node)
        module = getattr(function, "__module__", None)
        return function is torch.cat or module in _TORCH_FUNCTION_MODULES

    def value_of(self, node: ast.expr) -> Any:
        """What a name such as `F.relu` stands for now, or None."""
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        if not isinstance(node, ast.Name) or self.is_local(node.id):
            return None
        function = self._function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            return (
                cells[node.id].cell_contents if node.id in cells else function.__globals__[node.id]
            )
        except (KeyError, ValueError):  # a builtin, or not yet assigned
            return None


def assignment(statement: ast.stmt) -> tuple[str, ast.expr | None]:
    """The two sides of `variable = value`."""
    match statement:
        case ast.Assign(targets=[ast.Name(variable)], value=value):
            return variable, value
    return "", None


def assign(variable: str, value: ast.expr, like: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(variable, ast.Store())], value), like)


def replace_child(tree: ast.AST, old: ast.AST, new: ast.AST | None) -> None:
    holder = next(node for node in ast.walk(tree) if old in ast.iter_child_nodes(node))
    for name, value in ast.iter_fields(holder):
        if value is old:
            setattr(holder, name, new)
        elif isinstance(value, list) and old in value:
            value[value.index(old)] = new


def leading_nodes(statement: ast.stmt) -> list[Any]:
    """Those that are evaluated before anything else in it, in that order: x, g(x), f(g(x), y)."""
    nodes = [statement.value if isinstance(statement, ast.Assign | ast.Return) else None]
    while isinstance(call := nodes[0], ast.Call) and call.args and is_dotted_name(call.func):
        nodes.insert(0, call.args[0])
    return nodes


def load(variable: str) -> ast.Name:
    return ast.Name(variable, ast.Load())


def is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def is_dotted_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and is_dotted_name(node.value)
    )
