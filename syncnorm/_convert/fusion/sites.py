"""Following a norm's output to its activation, and deciding whether the two may be one call.

The fused call is made where the activation was, so the norm moves past any code in between.
"""

import ast
import dataclasses
from collections.abc import Sequence

from ..fused_calls import Add
from .liveness import Exits, live_before, mentions, reads, writes
from .syntax import ActivationCall, LayerCall, Reader, assignment, has_call, is_variable, terms_of

_SECOND_CONSUMER = "its output has a second consumer"
_CODE_BETWEEN = "code that can't be moved runs between it and the activation"
_INPUT_AT_RISK = "a call before the add could overwrite its input"


@dataclasses.dataclass
class Site:
    norm: LayerCall
    activation: ActivationCall = dataclasses.field(init=False)
    add: Add | None = None
    residual: ast.expr | None = None
    # The layer that makes the norm's input, where other calls now come between the two.
    source: str | None = None
    refusal: str | None = None

    def refuse(self, reason: str | None) -> None:
        self.refusal = self.refusal or reason


@dataclasses.dataclass
class Run(Site):
    """A site of several statements, which are given by their places in the block."""

    result: str = ""  # the variable that the activation reads
    end: int = 0
    add_statement: int | None = None
    identities: dict[int, str] = dataclasses.field(default_factory=dict)
    optional_steps: list[ast.expr] = dataclasses.field(default_factory=list)  # their tests


def site_in_expression(reader: Reader, node: ast.AST) -> Site | None:
    """activation(norm(x)), with or without a term added on either side."""
    activation = reader.activation_call(node)
    if activation is None:
        return None
    left, right = terms_of(activation.input) or (activation.input, None)
    if norm := reader.norm_call(right):
        site = Site(norm, "residual + norm", left)
    elif norm := reader.norm_call(left):
        site = Site(norm, None if right is None else "norm + residual", right)
        _move_past(reader, site, [] if right is None else [right], norm.input)
    else:
        return None
    site.activation = activation
    site.refuse(activation.refusal)
    return site


def run_from(
    reader: Reader, block: list[ast.stmt], start: int, exits: Exits, escaping: frozenset[str]
) -> Run | None:
    """The site that begins with `variable = norm(x)` at `start`, if an activation follows."""
    variable, value = assignment(block[start])
    norm = reader.norm_call(value)
    if norm is None:
        return None
    run = Run(norm, result=variable)
    passed: list[ast.AST] = []
    for place in range(start + 1, len(block)):
        statement, rest = block[place], block[place + 1 :]
        if _ends_run(reader, run, statement):
            run.end = place
            break
        if run.result not in mentions(statement):
            passed.append(statement)
            if run.add:  # it could overwrite the residual
                run.refuse(_CODE_BETWEEN)
        elif not run.add and _is_add(run, statement):
            run.add_statement = place
            if run.result != variable and variable in live_before(rest, exits):
                run.refuse(_SECOND_CONSUMER)
        elif not run.add and (name := reader.step(statement, variable, "identity")):
            run.identities[place] = name
        elif not run.add and (test := reader.optional_step(statement, variable)):
            run.optional_steps.append(test)
        elif run.result in writes(statement):
            return None
        else:
            run.refuse(_SECOND_CONSUMER)
    else:
        return None

    if not is_last_read(run.result, block[run.end :], exits) or {variable, run.result} & escaping:
        run.refuse(_SECOND_CONSUMER)
    if run.residual is not None:
        passed.append(run.residual)
        if variable in reads(run.residual):
            run.refuse(_SECOND_CONSUMER)
    if any(writes(each) & escaping for each in passed):
        run.refuse(_CODE_BETWEEN)
    made_by = norm.input
    if start and isinstance(made_by, ast.Name):
        name, previous = assignment(block[start - 1])
        is_private = name not in escaping and all(name not in mentions(each) for each in passed)
        if previous and name == made_by.id and is_private:
            made_by = previous
    _move_past(reader, run, passed, made_by)
    run.refuse(run.activation.refusal)
    return run


def is_last_read(variable: str, statements: list[ast.stmt], exits: Exits) -> bool:
    """Whether the first statement reads the variable's value once, and no later one does."""
    first = statements[0]
    overwrites = assignment(first)[0] == variable
    if mentions(first).count(variable) != 1 + overwrites:
        return False
    is_final = overwrites or isinstance(first, ast.Return)
    return is_final or variable not in live_before(statements[1:], exits)


def _ends_run(reader: Reader, run: Run, statement: ast.stmt) -> bool:
    activation = reader.leading_activation(statement)
    if activation is None:
        return False
    if is_variable(activation.input, run.result) or (
        not run.add and _is_sum(run, activation.input)
    ):
        run.activation = activation
        return True
    return False


def _is_add(run: Run, statement: ast.stmt) -> bool:
    match statement:
        case ast.AugAssign(ast.Name(variable), ast.Add(), residual) if variable == run.result:
            run.add, run.residual = "norm += residual", residual
            return True
    target, value = assignment(statement)
    if not _is_sum(run, value):
        return False
    run.result = target
    return True


def _is_sum(run: Run, node: ast.expr | None) -> bool:
    terms = terms_of(node)
    if terms and is_variable(terms[0], run.result):
        run.add, run.residual = "norm + residual", terms[1]
    elif terms and is_variable(terms[1], run.result):
        run.add, run.residual = "residual + norm", terms[0]
    return run.add is not None


def _move_past(reader: Reader, site: Site, passed: Sequence[ast.AST], made_by: ast.expr) -> None:
    if not all(reader.may_precede(each, site.norm.name) for each in passed):
        site.refuse(_CODE_BETWEEN)
    elif any(map(has_call, passed)):
        if source := reader.layer_call(made_by, "convolution"):
            site.source = source.name
        else:
            site.refuse(_INPUT_AT_RISK)
