"""Rewriting a method so that each of its sites is one call. Its control flow stays as it is."""

import ast
import copy
import inspect
from types import FunctionType
from typing import Any, NamedTuple

from ..fused_calls import unshared
from ..refusal import UnconvertibleError
from .decorators import decorated_like, undecorated
from .deferring import defer_calls
from .deferring_rows import RowSite, defer_row_steps
from .liveness import Exits, inner_blocks, with_exits
from .outlines import Outline
from .patterns import Finding
from .roles import Roles
from .sites import Site, site_from, site_in_expression, split_last_step
from .source import definition_of, rebuilt
from .syntax import Reader, assign, assignment, load, replace_child

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Rewritten(NamedTuple):
    function: FunctionType | None  # None if nothing in it can fuse
    findings: list[Finding]
    outlines: list[Outline]  # of its functions that have pending calls
    row_sites: list[RowSite]


def rewritten(
    owner: type, name: str, roles: Roles, *, defers: bool, returns_pending: bool = False
) -> Rewritten:
    """With `returns_pending`, it has a function only if that may return a pending call."""
    method = vars(owner)[name]
    function = undecorated(method)
    if returns_pending and function is not method:  # its decorator would see that call
        return Rewritten(None, [], [], [])
    if function.__code__.co_flags & _SUSPENDS:
        raise UnconvertibleError("is a generator or a coroutine")
    definition = definition_of(function)
    tree = definition.tree
    _WithoutAnnotations().visit(tree)
    reader = Reader(function, tree, roles)
    rewriter = _Rewriter(reader)
    rewriter.visit(tree)
    outlines = defer_calls(reader, tree, returns_pending=returns_pending) if defers else []
    row_sites = defer_row_steps(reader, tree)
    fuses = row_sites or not all(each.refusal for each in rewriter.findings)
    if not outlines and (returns_pending or not fuses):
        return Rewritten(None, rewriter.findings, [], [])
    new = decorated_like(method, rebuilt(function, definition, reader.helpers))
    return Rewritten(new, rewriter.findings, outlines, row_sites)


class _WithoutAnnotations(ast.NodeTransformer):
    """`x: Tensor = value` becomes `x = value`. Only a class's body evaluates such an annotation."""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if isinstance(node.target, ast.Name) and node.value:
            return assign(node.target.id, node.value, node)
        return node


class _Rewriter(ast.NodeTransformer):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.findings: list[Finding] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._rewrite_block(node.body, Exits(self.reader.escaping(node)))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        site = site_in_expression(self.reader, node)
        if site and self._record(site):
            node = ast.copy_location(
                self._fused(site, self._input(site, site.matches[0].input)), node
            )
        return self.generic_visit(node)

    def _rewrite_block(self, block: list[ast.stmt], exits: Exits) -> None:
        for statement, after in with_exits(block, exits):
            if self.reader.may_swallow_errors(statement):
                continue  # like a try, it can end anywhere
            for inner, inner_exits in inner_blocks(statement, after):
                self._rewrite_block(inner, inner_exits)
        place = 0
        while place < len(block):
            site = site_from(self.reader, block, place, exits)
            if site and self._record(site):
                block[place : site.end + 1] = self._statements(site, block)
            elif last := split_last_step(self.reader, block[place:], exits):
                # As one expression, it is a site for `visit_Call`.
                variable, value = assignment(block[place])
                replace_child(block[place + 1], last.node, load(variable))
                replace_child(last.node, last.input, value)
                block[place] = assign(variable, last.node, block[place])
            place += 1

    def _statements(self, site: Site, block: list[ast.stmt]) -> list[ast.stmt]:
        """Until the fused call, the first step's variable holds that step's input."""
        start, *middle = site.statements
        first, last = block[start], block[site.end]
        variable, result = site.statements[start], site.statements[max(site.statements)]
        first_step, *_, last_step = site.matches
        keep_input = assign(variable, first_step.input, first)
        protect = (
            [assign(variable, self._input(site, load(variable)), first)] if site.source else []
        )
        fused = assign(result, self._fused(site, load(variable)), last)
        replace_child(last, last_step.node, load(result))
        others = [place for place in range(start + 1, site.end) if place not in middle]
        if not site.optional_layers:
            passed = [block[place] for place in others if place not in site.identities]
            return [keep_input, *protect, *passed, fused, last]

        # With one of these layers present, everything runs as it was written.
        is_apart = f"_syncnorm_apart_{first.lineno}_{first.col_offset}"
        ifs: list[Any] = [block[place] for place in site.optional_layers]
        tests = [*(copy.deepcopy(each.test) for each in ifs), ast.Constant(False)]

        def if_apart(body: list[ast.stmt], otherwise: list[ast.stmt]) -> ast.stmt:
            return ast.copy_location(ast.If(load(is_apart), body, otherwise), body[0])

        replace_child(first, first_step.input, load(variable))
        later_steps = [*(block[at] for at in middle), assign(result, last_step.node, last)]
        return [
            keep_input,
            assign(is_apart, ast.BoolOp(ast.Or(), tests), first),
            if_apart([first], protect),
            *(if_apart([block[at]], []) if at in site.identities else block[at] for at in others),
            if_apart(copy.deepcopy(later_steps), [fused]),
            last,
        ]

    def _record(self, site: Site) -> bool:
        """Returns whether the site can be fused."""
        self.findings.append(site.finding())
        return site.refusal is None

    def _fused(self, site: Site, input: ast.expr) -> ast.Call:
        keywords = [ast.keyword("input", input)]
        for match in site.matches:
            if match.operand:  # operands are evaluated in the order written
                keywords.insert(0 if match.operand_is_first else len(keywords), match.operand)
        if names := site.identities.values():
            layers: Any = [ast.Attribute(load(self.reader.self_name), n, ast.Load()) for n in names]
            keywords.append(ast.keyword("between", ast.Tuple(layers, ast.Load())))
        arguments = [match.argument for match in reversed(site.matches)]
        if keywords[0].arg == "input":  # a call by position is quicker
            arguments.append(keywords.pop(0).value)
        return ast.Call(self.reader.name_for(site.patterns[0].call), arguments, keywords)

    def _input(self, site: Site, input: ast.expr) -> ast.expr:
        if site.source is None:
            return input
        arguments = [load(self.reader.self_name), ast.Constant(site.source), input]
        return ast.Call(self.reader.name_for(unshared), arguments, [])
