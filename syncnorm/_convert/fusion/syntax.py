"""Recognising norms, activations and harmless code in the syntax tree of a module's method."""

import ast
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..fused_calls import ActivationFunction
from ..refusal import UnconvertibleError
from .liveness import mentions, writes
from .roles import Role, Roles

# Each takes the function's arguments that follow the input.
_TWINS: list[tuple[Any, Callable[..., nn.Module]]] = [
    (nn.functional.relu, nn.ReLU),
    (nn.functional.leaky_relu, nn.LeakyReLU),
    (nn.functional.silu, nn.SiLU),
    (torch.relu, nn.ReLU),
    (torch.relu_, lambda: nn.ReLU(inplace=True)),
    (nn.functional.leaky_relu_, lambda negative_slope=0.01: nn.LeakyReLU(negative_slope, True)),
]
_TORCH_FUNCTION_MODULES = ("torch.nn.functional", "torch._C._nn")
_PLAIN_EXPRESSIONS = (
    ast.Name,
    ast.Constant,
    ast.Attribute,
    ast.Subscript,
    ast.Slice,
    ast.Tuple,
    ast.List,
    ast.BinOp,
    ast.UnaryOp,
    ast.BoolOp,
    ast.Compare,
    ast.IfExp,
    ast.Call,
)
_OPTIONAL_ROLES: tuple[Role, ...] = ("layer", "identity", "convolution", "other activation")
_READ_VARIABLES = {"locals", "vars", "eval", "exec"}


class LayerCall(NamedTuple):
    """self.name(input)"""

    name: str
    input: ast.expr


class ActivationCall(NamedTuple):
    node: ast.Call
    target: str | ActivationFunction  # a layer's name, or a function
    refusal: str | None = None

    @property
    def input(self) -> ast.expr:
        return self.node.args[0]


class Reader:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef, roles: Roles) -> None:
        self._function = function
        self._roles = dict(roles)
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

    def attribute(self, node: ast.AST) -> str | None:
        """The name in `self.name`."""
        if isinstance(node, ast.Attribute) and is_variable(node.value, self.self_name):
            return node.attr
        return None

    def role(self, node: ast.AST) -> Role | None:
        return self._roles.get(self.attribute(node) or "")

    def layer_call(self, node: ast.AST | None, *roles: Role) -> LayerCall | None:
        match node:
            case ast.Call(func=ast.Attribute(attr=name) as layer, args=[input], keywords=[]):
                if self.role(layer) in roles and not isinstance(input, ast.Starred):
                    return LayerCall(name, input)
        return None

    def norm_call(self, node: ast.AST | None) -> LayerCall | None:
        return self.layer_call(node, "norm", "shared norm")

    def activation_call(self, node: ast.AST | None) -> ActivationCall | None:
        if not isinstance(node, ast.Call) or not node.args:
            return None
        if call := self.layer_call(node, "activation"):
            return ActivationCall(node, call.name)
        if call := self.layer_call(node, "other activation"):
            return ActivationCall(node, call.name, f"the kernels lack the activation {call.name}")
        function = self._value_of(node.func)
        make_twin = next((twin for known, twin in _TWINS if known is function), None)
        if make_twin is None:
            return None
        try:
            arguments = tuple(map(ast.literal_eval, node.args[1:]))
            keywords = {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}
            twin = make_twin(*arguments, **keywords)
        except (TypeError, ValueError):
            return ActivationCall(node, "", "the activation's options aren't written as constants")
        return ActivationCall(node, ActivationFunction(function, twin, arguments, keywords))

    def leading_activation(self, statement: ast.stmt) -> ActivationCall | None:
        """The activation that is called before the statement does anything else."""
        node = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
        found = None
        while isinstance(node, ast.Call) and node.args and _is_dotted_name(node.func):
            found = self.activation_call(node) or found
            node = node.args[0]
        if found and isinstance(found.input, ast.Name | ast.BinOp):
            return found
        return None

    def optional_step(self, statement: ast.stmt, variable: str) -> ast.expr | None:
        """The test in `if self.layer is not None: variable = self.layer(variable)`."""
        match statement:
            case ast.If(
                test=ast.Compare(layer, [ast.IsNot()], [ast.Constant(None)]) as test,
                body=[step],
                orelse=[],
            ):
                name = self.step(step, variable, *_OPTIONAL_ROLES)
                if name and name == self.attribute(layer):
                    return test
        return None

    def step(self, statement: ast.stmt, variable: str, *roles: Role) -> str | None:
        """The layer's name in `variable = self.layer(variable)`."""
        target, value = assignment(statement)
        call = self.layer_call(value, *roles)
        if call and target == variable and is_variable(call.input, variable):
            return call.name
        return None

    def may_precede(self, node: ast.AST, norm: str) -> bool:
        """Whether this code, which follows the norm, can neither see nor change the layer."""
        if isinstance(node, ast.If):
            return all(self.may_precede(each, norm) for each in ast.iter_child_nodes(node))
        if isinstance(node, ast.stmt):
            _, value = assignment(node)
            return value is not None and self.may_precede(value, norm)
        if name := self.attribute(node):
            return name != norm and self.role(node) not in ("shared norm", "shared layer")
        if isinstance(node, ast.Call) and not (self.role(node.func) or self._is_torchs(node.func)):
            return False
        if isinstance(node, ast.expr) and not isinstance(node, _PLAIN_EXPRESSIONS):
            return False
        return not is_variable(node, self.self_name) and all(
            self.may_precede(each, norm) for each in ast.iter_child_nodes(node)
        )

    def may_swallow_errors(self, statement: ast.stmt) -> bool:
        """Whether it is a `with` of something other than torch's, such as autocast or no_grad."""
        if not isinstance(statement, ast.With):
            return False
        contexts = (item.context_expr for item in statement.items)
        makers = (self._value_of(getattr(each, "func", each)) for each in contexts)
        return not all(str(getattr(each, "__module__", "")).startswith("torch.") for each in makers)

    def _is_torchs(self, node: ast.expr) -> bool:
        function = self._value_of(node)
        module = getattr(function, "__module__", None)
        return function is torch.cat or module in _TORCH_FUNCTION_MODULES

    def _value_of(self, node: ast.expr) -> Any:
        """What a name such as `F.relu` stands for now, or None."""
        if isinstance(node, ast.Attribute):
            owner = self._value_of(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in self._local_names:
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


def terms_of(node: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return node.left, node.right
    return None


def is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _is_dotted_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_dotted_name(node.value)
    )
