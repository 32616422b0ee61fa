"""Following a value through a pattern's steps, and deciding whether they may be one call.

The fused call is made where the last step was, so the norm moves past any code in between.
"""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from .flows import Flows
from .liveness import Exits, live_before, mentions, reads, writes
from .patterns import PATTERNS, Finding, Match, Pattern, Step
from .syntax import Reader, assignment, is_variable, leading_nodes

_SECOND_CONSUMER = "its output has a second consumer"
_ESCAPES = "its variable is global or used in an inner scope, and may have a second consumer"
_CODE_BETWEEN = "code that can't be moved runs between it and the activation"
_STATE_AT_RISK = "code that may use the norm's state can't be moved before it"
_INPUT_AT_RISK = "a call before the add could overwrite its input"


@dataclasses.dataclass
class Site:
    """A pattern as it is written in a method. Statements are given by their places in the block."""

    matches: list[Match] = dataclasses.field(default_factory=list)
    patterns: Sequence[Pattern] = PATTERNS  # those that begin with the steps matched so far
    # The statements that are steps, other than the last, each with the variable that it sets.
    statements: dict[int, str] = dataclasses.field(default_factory=dict)
    end: int = 0
    identities: dict[int, str] = dataclasses.field(default_factory=dict)
    optional_layers: dict[int, str] = dataclasses.field(default_factory=dict)
    # The layer that makes the norm's input, where other calls come between the two once fused.
    source: str | None = None
    refusal: str | None = None

    def refuse(self, reason: str | None) -> None:
        self.refusal = self.refusal or reason

    def finding(self) -> Finding:
        return Finding(
            **{name: fact for match in self.matches for name, fact in match.facts.items()},
            between=tuple(self.identities.values()),
            must_be_none=tuple(self.optional_layers.values()),
            refusal=self.refusal,
        )


def site_in_expression(reader: Reader, node: ast.AST) -> Site | None:
    for pattern in PATTERNS:
        if matches := _nested(reader, pattern.steps, node):
            site = Site(matches, [pattern])
            later = [each.operand for each in matches if each.operand and not each.operand_is_first]
            return _checked(reader, site, later, matches[0].input)
    return None


def site_from(reader: Reader, block: list[ast.stmt], start: int, exits: Exits) -> Site | None:
    """The site whose first step is the statement at `start`, and whose last is in a later one."""
    site = Site()
    variable = result = _take_step(reader, site, block, start, "")
    if not result:
        return None
    passed: list[ast.AST] = []
    for place in range(start + 1, len(block)):
        statement, follows_first = block[place], len(site.matches) == 1
        if _take_last_steps(reader, site, statement, result):
            site.end = place
            break
        if result not in mentions(statement):
            passed.append(statement)
            if any(match.operand for match in site.matches):  # it could overwrite the operand
                site.refuse(_CODE_BETWEEN)
        elif target := _take_step(reader, site, block, place, result):
            if target != result and result in live_before(block[place + 1 :], exits):
                site.refuse(_SECOND_CONSUMER)
            result = target
        elif follows_first and (name := reader.layer_applied(statement, variable, "identity")):
            site.identities[place] = name
        elif follows_first and (name := reader.optional_layer(statement, variable)):
            site.optional_layers[place] = name
        elif result in writes(statement):
            return None
        else:
            site.refuse(_SECOND_CONSUMER)
    else:
        return None

    escaping = exits.escaping
    if not _is_last_read(result, block[site.end :], exits):
        site.refuse(_SECOND_CONSUMER)
    if escaping.intersection(site.statements.values()):
        site.refuse(_ESCAPES)
    for match in site.matches:
        if match.operand:
            passed.append(match.operand)
            if reads(match.operand).intersection(mentions(match.input)):
                site.refuse(_SECOND_CONSUMER)
    if any(writes(each) & escaping for each in passed):
        site.refuse(_CODE_BETWEEN)
    made_by = site.matches[0].input
    if start and isinstance(made_by, ast.Name):
        name, previous = assignment(block[start - 1])
        is_private = name not in escaping and all(name not in mentions(each) for each in passed)
        if previous and name == made_by.id and is_private:
            made_by = previous
    return _checked(reader, site, passed, made_by)


def split_last_step(reader: Reader, statements: list[ast.stmt], exits: Exits) -> Match | None:
    """The last step, if the first statement has several others and the second begins with it."""
    variable, value = assignment(statements[0])
    if len(statements) < 2 or variable in exits.escaping:
        return None
    for *steps, last in (pattern.steps for pattern in PATTERNS):
        if len(steps) > 1 and _nested(reader, steps, value):
            matches = _leading(reader, [last], statements[1], variable)
            if matches and _is_last_read(variable, statements[1:], exits):
                return matches[0]
    return None


def _nested(reader: Reader, steps: Sequence[Step], node: Any, variable: str = "") -> list[Match]:
    """The steps, if the node is all of them in one expression. The first takes `variable`."""
    *inner, last = steps
    for match in last(reader, node):
        if not inner and (not variable or is_variable(match.input, variable)):
            return [match]
        if inner and (matches := _nested(reader, inner, match.input, variable)):
            return [*matches, match]
    return []


def _leading(reader: Reader, steps: Sequence[Step], statement: ast.stmt, name: str) -> list[Match]:
    """The steps, if the statement runs them on that variable before it does anything else."""
    nodes = (node for node in leading_nodes(statement) if any(steps[-1](reader, node)))
    return _nested(reader, steps, next(nodes, None), name)


def _take_step(reader: Reader, site: Site, block: list[ast.stmt], place: int, input: str) -> str:
    """If the statement is a next step, and not a last, returns the variable that it sets."""
    target, value = assignment(block[place])
    done = len(site.matches)
    for step in (pattern.steps[done] for pattern in site.patterns if pattern.steps[done + 1 :]):
        if matches := _nested(reader, [step], value or block[place], input):
            site.matches += matches
            site.patterns = [each for each in site.patterns if each.steps[done:-1][:1] == (step,)]
            site.statements[place] = target or input  # as in `input += ...`
            return site.statements[place]
    return ""


def _take_last_steps(reader: Reader, site: Site, statement: ast.stmt, input: str) -> bool:
    for pattern in site.patterns:
        if matches := _leading(reader, pattern.steps[len(site.matches) :], statement, input):
            site.matches += matches
            site.patterns = [pattern]
            return True
    return False


def _is_last_read(variable: str, statements: list[ast.stmt], exits: Exits) -> bool:
    """Whether the first statement reads the variable's value once, and no later one does."""
    first = statements[0]
    overwrites = assignment(first)[0] == variable
    if mentions(first).count(variable) != 1 + overwrites:
        return False
    is_final = overwrites or isinstance(first, ast.Return)
    return is_final or variable not in live_before(statements[1:], exits)


def _checked(reader: Reader, site: Site, passed: Sequence[ast.AST], made_by: ast.expr) -> Site:
    """Refuses the site if its norm can't move past that code, or if one of its steps says so."""
    norm = site.matches[0]
    if not all(map(reader.is_simple, passed)):
        site.refuse(_CODE_BETWEEN)
    elif any(_may_use(reader, each, norm) for each in passed):
        site.refuse(_STATE_AT_RISK)
    elif any(isinstance(node, ast.Call) for each in passed for node in ast.walk(each)):
        site.source = reader.called_layer(made_by, "convolution")
        site.refuse(None if site.source else _INPUT_AT_RISK)
    for match in site.matches:
        site.refuse(match.refusal)
    return site


def _may_use(reader: Reader, code: ast.AST, norm: Match) -> bool:
    if any(reader.attribute(node) == norm.facts["norm"] for node in ast.walk(code)):
        return True
    if isinstance(code, ast.keyword) and isinstance(code.value, ast.Name):
        return False  # only the add reads it
    return Flows(reader).may_use_norm(code, norm.input)
