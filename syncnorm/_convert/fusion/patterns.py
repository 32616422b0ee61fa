"""The patterns that the rewriter looks for, and how each of their steps is written in source."""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from .. import fused_calls
from ..known_activations import is_torchs_function, twin_maker_of
from .pending import run_sequential
from .roles import NORM_ROLES
from .syntax import Reader, load

LACKS_ACTIVATION = "the kernels lack the activation"
NO_ADD = "the kernels of a group or instance norm fuse no add"
RESIDUAL = "it is the residual of another norm's fused add"


class Finding(NamedTuple):
    """A pattern that was found. Layers are given by their names or paths in the parent."""

    norm: str
    activation: str | nn.Module | None = None  # a module stands for a function
    add: fused_calls.Add | None = None
    between: tuple[str, ...] = ()
    drop_path: str = ""  # between the norm and what takes a pending call
    is_modulated: bool = False  # by a scale and a shift, before the activation
    must_be_none: tuple[str, ...] = ()
    line: int = 0  # of the add, if that is in the parent's own code
    is_pending: bool = False  # whether it is fused by pending.py
    crossed: tuple[str, ...] = ()  # the modules that the pending call leaves or enters
    # Those that make the left term of its `+=`. A hook on one may keep that tensor.
    make_residual: tuple[str, ...] = ()
    refusal: str | None = None


class Match(NamedTuple):
    """One way to read a node as a step."""

    node: Any
    input: ast.expr  # where the step before it must be
    argument: ast.expr  # what tells the run-time call of this step
    facts: dict[str, Any]  # fields of the Finding
    operand: ast.keyword | None = None  # any other than the input
    operand_is_first: bool = False
    refusal: str | None = None


Step: TypeAlias = Callable[[Reader, Any], Iterator[Match]]


class Pattern(NamedTuple):
    steps: tuple[Step, ...]  # each takes the result of the one before
    # Takes each step's argument, from the last to the first, then `input`, and by name the other
    # operands, and `between` if identities follow the first step.
    call: Callable[..., Any]


def _norm(reader: Reader, node: Any) -> Iterator[Match]:
    if name := reader.called_layer(node, *NORM_ROLES):
        yield Match(node, node.args[0], node.func, {"norm": name})


def _add(reader: Reader, node: Any) -> Iterator[Match]:
    def reading(add: fused_calls.Add, input: ast.expr, residual: ast.expr) -> Match:
        operand, is_first = ast.keyword("residual", residual), add == "residual + norm"
        facts = {"add": add, "line": node.lineno}
        return Match(node, input, ast.Constant(add), facts, operand, is_first)

    match node:
        case ast.BinOp(left, ast.Add(), right):
            yield reading("residual + norm", right, left)  # first, as the norm then needn't move
            yield reading("norm + residual", left, right)
        case ast.AugAssign(target, ast.Add(), value):
            yield reading("norm += residual", target, value)


def _activation(reader: Reader, node: Any) -> Iterator[Match]:
    if name := reader.called_layer(node, "activation", "other activation"):
        is_known = reader.role(node.func) == "activation"
        refusal = None if is_known else f"{LACKS_ACTIVATION} {name}"
        yield Match(node, node.args[0], node.func, {"activation": name}, refusal=refusal)
    elif isinstance(node, ast.Call) and node.args:
        function = reader.value_of(node.func)
        if make_twin := twin_maker_of(function):
            yield _activation_function(reader, node, function, make_twin)


def known_activation(reader: Reader, node: ast.Call) -> ast.expr | None:
    """If it calls one that the kernels have: what to call with the input alone."""
    match = next(_activation(reader, node), None)
    return match.argument if match and not match.refusal else None


def _activation_function(reader: Reader, node: ast.Call, function: Any, make_twin: Any) -> Match:
    input, *options = node.args
    try:
        arguments = tuple(map(ast.literal_eval, options))
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}
        twin = make_twin(*arguments, **keywords)
    except (TypeError, ValueError):
        refusal = "the activation's options aren't written as constants"
        return Match(node, input, node.func, {}, refusal=refusal)
    if not is_torchs_function(function, type(twin)):
        return Match(node, input, node.func, {}, refusal="the activation's function is patched")
    # The function's name may come to mean another.
    is_unchanged = ast.Compare(node.func, [ast.Is()], [reader.name_for(function)])
    known = reader.name_for(fused_calls.ActivationFunction(function, twin, arguments, keywords))
    parameters = ast.arguments([], [ast.arg("_syncnorm_input")], None, [], [], None, [])
    as_written = ast.Call(node.func, [load("_syncnorm_input"), *options], node.keywords)
    choice = ast.IfExp(is_unchanged, known, ast.Lambda(parameters, as_written))
    return Match(node, input, ast.copy_location(choice, node), {"activation": twin})


PATTERNS = (
    Pattern((_norm, _activation), fused_calls.norm_activate),
    Pattern((_norm, _add, _activation), fused_calls.norm_add_activate),
)
# Methods whose layers can't be read from their source, each with the function that replaces it.
REPLACED_METHODS: dict[Any, Any] = {(nn.Sequential, "forward"): run_sequential}
