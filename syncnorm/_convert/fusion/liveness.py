"""Which of a function's variables may still be read. In doubt, a variable is."""

import ast
from collections.abc import Callable, Sequence
from typing import NamedTuple

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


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


def unbound_in(function: ast.FunctionDef) -> frozenset[str]:
    """The variables that may lose their values."""
    deletions = (node for node in ast.walk(function) if isinstance(node, ast.Delete))
    handlers = (node for node in ast.walk(function) if isinstance(node, ast.ExceptHandler))
    return frozenset(each.name for each in handlers if each.name).union(*map(writes, deletions))


def bound_by(block: list[ast.stmt]) -> set[str]:
    """The variables that it has set if it reaches its end, whichever way it runs."""
    names: set[str] = set()
    for statement in block:
        if isinstance(statement, ast.Assign):
            targets = (each for t in statement.targets for each in getattr(t, "elts", [t]))
            names |= {each.id for each in targets if isinstance(each, ast.Name)}
        elif isinstance(statement, ast.If):
            branches = statement.body, statement.orelse
            ending = [b for b in branches if not (b and isinstance(b[-1], ast.Raise | ast.Return))]
            names |= set.intersection(*map(bound_by, ending or branches))
    return names


class Exits(NamedTuple):
    """The variables that are live where a block is left."""

    escaping: frozenset[str]  # those that other code may read at any time
    at_end: frozenset[str] = frozenset()
    at_jump: frozenset[str] = frozenset()  # by break or continue
    reads: Callable[[ast.AST], frozenset[str]] = reads  # the uses that count


def live_before(statements: Sequence[ast.stmt], exits: Exits) -> frozenset[str]:
    live, reads = exits.at_end, exits.reads
    for statement in reversed(statements):
        if isinstance(statement, ast.Assign):
            assigned = {each.id for each in statement.targets if isinstance(each, ast.Name)}
            live = (live - assigned) | reads(statement)
        elif isinstance(statement, ast.Return | ast.Raise):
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
        live = exits.at_end | exits.reads(head) | live_before(statement.orelse, exits)
        live |= live_before(statement.body, exits._replace(at_end=live, at_jump=live))
        inner = exits._replace(at_end=live, at_jump=live)
        return [(statement.body, inner), (statement.orelse, exits)]
    return []
