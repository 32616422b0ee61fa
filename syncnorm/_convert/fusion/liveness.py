"""Which of a function's variables may still be read. In doubt, a variable is."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


class Exits(NamedTuple):
    """The variables that are live where a block is left."""

    escaping: frozenset[str]  # those that other code may read at any time
    at_end: frozenset[str] = frozenset()
    at_jump: frozenset[str] = frozenset()  # by break or continue


def mentions(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def reads(node: ast.AST) -> frozenset[str]:
    found = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            found.add(each.id)
        elif isinstance(each, ast.AugAssign):
            found.update(mentions(each.target))
    return frozenset(found)


def writes(node: ast.AST) -> frozenset[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Load))


def escaping(function: ast.FunctionDef) -> frozenset[str]:
    found = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, _SCOPES) and node is not function:
            found.update(mentions(node))
    return frozenset(found)


def live_before(statements: Sequence[ast.stmt], exits: Exits) -> frozenset[str]:
    live = exits.at_end
    for statement in reversed(statements):
        if isinstance(statement, ast.Assign):
            assigned = {each.id for each in statement.targets if isinstance(each, ast.Name)}
            live = (live - assigned) | reads(statement)
        elif isinstance(statement, ast.Return):
            live = reads(statement)
        elif isinstance(statement, ast.If):
            inner = exits._replace(at_end=live)
            branches = live_before(statement.body, inner) | live_before(statement.orelse, inner)
            live = reads(statement.test) | branches
        else:
            live |= reads(statement)
            if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement)):
                live |= exits.at_jump
    return live


def with_exits(block: Sequence[ast.stmt], exits: Exits) -> list[tuple[ast.stmt, Exits]]:
    """Each of the block's statements, with the exits that are its own."""
    found = []
    for statement in reversed(block):
        found.append((statement, exits))
        exits = exits._replace(at_end=live_before([statement], exits))
    return found[::-1]


def inner_blocks(statement: ast.stmt, exits: Exits) -> list[tuple[list[ast.stmt], Exits]]:
    """`exits` are the statement's own. A try's blocks are left out: they can end anywhere."""
    if isinstance(statement, ast.If):
        return [(statement.body, exits), (statement.orelse, exits)]
    if isinstance(statement, ast.With):
        return [(statement.body, exits)]
    if isinstance(statement, ast.For | ast.While):
        head = statement.test if isinstance(statement, ast.While) else statement.target
        live = exits.at_end | reads(head) | live_before(statement.orelse, exits)
        live |= live_before(statement.body, Exits(exits.escaping, live, live))
        return [(statement.body, Exits(exits.escaping, live, live)), (statement.orelse, exits)]
    return []
