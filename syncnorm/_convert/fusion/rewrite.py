"""Rewriting a method so that each of its sites is one call. Its control flow stays as it is."""

import ast
import copy
import inspect
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .. import fused_calls
from ..refusal import UnconvertibleError
from .liveness import Exits, escaping, inner_blocks, live_before
from .roles import Roles
from .sites import Run, Site, is_last_read, run_from, site_in_expression
from .source import definition_of, rebuilt
from .syntax import ActivationCall, Reader, assignment, is_variable, terms_of

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Finding(NamedTuple):
    """A norm that an activation follows. Layers are given by their names in the parent."""

    norm: str
    activation: str | nn.Module | None = None  # a module stands for a function
    add: fused_calls.Add | None = None
    between: tuple[str, ...] = ()
    must_be_none: tuple[str, ...] = ()
    refusal: str | None = None


def rewritten(owner: type, name: str, roles: Roles) -> tuple[FunctionType | None, list[Finding]]:
    """The method with its sites fused, or None if none can be, and what was found in it."""
    function = vars(owner)[name]
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        raise UnconvertibleError("is wrapped by a decorator")
    if function.__code__.co_flags & _SUSPENDS:
        raise UnconvertibleError("is a generator or a coroutine")
    definition = definition_of(function)
    rewriter = _Rewriter(Reader(function, definition.tree, roles))
    rewriter.visit(definition.tree)
    if all(finding.refusal for finding in rewriter.findings):
        return None, rewriter.findings
    rewriter.defer_to_patches(definition.tree, owner, name)
    return rebuilt(function, definition, rewriter.helpers), rewriter.findings


class _Rewriter(ast.NodeTransformer):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.findings: list[Finding] = []
        self.helpers: dict[str, Any] = {}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._rewrite_block(node.body, Exits(), escaping(node))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        site = site_in_expression(self.reader, node)
        if site and self._record(site):
            node = ast.copy_location(self._fused(site, self._input(site, site.norm.input)), node)
        return self.generic_visit(node)

    def defer_to_patches(self, tree: ast.FunctionDef, owner: type, name: str) -> None:
        """A method that is later replaced in its class must not stay hidden behind this copy."""
        parameters = tree.args
        arguments = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        arguments += [f"*{parameters.vararg.arg}"] if parameters.vararg else []
        arguments += [f"{each.arg}={each.arg}" for each in parameters.kwonlyargs]
        arguments += [f"**{parameters.kwarg.arg}"] if parameters.kwarg else []
        method = f"{self._helper(owner).id}.{name}"
        known = self._helper(vars(owner)[name]).id
        check = ast.parse(f"if {method} is not {known}: return {method}({', '.join(arguments)})")
        for node in ast.walk(check):
            ast.copy_location(node, tree.body[0])
        tree.body.insert(0, check.body[0])

    def _rewrite_block(self, block: list[ast.stmt], exits: Exits, shared: frozenset[str]) -> None:
        for place, statement in enumerate(block):
            if self.reader.may_swallow_errors(statement):
                continue  # like a try, it can end anywhere
            after = exits._replace(at_end=live_before(block[place + 1 :], exits))
            for inner, inner_exits in inner_blocks(statement, after):
                self._rewrite_block(inner, inner_exits, shared)
        place = 0
        while place < len(block):
            run = run_from(self.reader, block, place, exits, shared)
            if run and self._record(run):
                block[place : run.end + 1] = self._statements(run, block, place)
            else:
                self._join_sum_to_activation(block, place, exits, shared)
            place += 1

    def _join_sum_to_activation(
        self, block: list[ast.stmt], place: int, exits: Exits, shared: frozenset[str]
    ) -> None:
        """Makes one expression of `x = norm(...) + y` and the activation of x that follows."""
        variable, total = assignment(block[place])
        following = block[place + 1 :]
        if not (total and following and any(map(self.reader.norm_call, terms_of(total) or ()))):
            return
        activation = self.reader.leading_activation(following[0])
        if not (activation and is_variable(activation.input, variable)):
            return
        if variable not in shared and is_last_read(variable, following, exits):
            call = _take_out(activation, following[0], variable)
            call.args[0] = total
            block[place] = _assign(variable, call, block[place])

    def _statements(self, run: Run, block: list[ast.stmt], start: int) -> list[ast.stmt]:
        """Until the fused call, the norm's variable holds the norm's input."""
        first, last = block[start], block[run.end]
        variable, _ = assignment(first)
        statements: list[ast.stmt] = [_assign(variable, run.norm.input, first)]
        waiting: list[ast.stmt] = []
        if run.source:
            waiting.append(_assign(variable, self._input(run, _load(variable)), first))
        between = [self._layer(name) for name in run.identities.values()]
        fused = _assign(run.result, self._fused(run, _load(variable), between), last)
        activated = _assign(run.result, _take_out(run.activation, last, run.result), last)
        others = [place for place in range(start + 1, run.end) if place != run.add_statement]
        if not run.optional_steps:
            passed = [block[place] for place in others if place not in run.identities]
            return [*statements, *waiting, *passed, fused, last]

        # With one of these layers present, everything runs as it was written.
        is_apart = f"_syncnorm_apart_{first.lineno}_{first.col_offset}"
        tests = [*copy.deepcopy(run.optional_steps), ast.Constant(False)]

        def if_apart(body: list[ast.stmt], otherwise: list[ast.stmt]) -> ast.stmt:
            return ast.copy_location(ast.If(_load(is_apart), body, otherwise), body[0])

        normalised = ast.Call(self._layer(run.norm.name), [_load(variable)], [])
        add = [] if run.add_statement is None else [block[run.add_statement]]
        return [
            *statements,
            _assign(is_apart, ast.BoolOp(ast.Or(), tests), first),
            if_apart([_assign(variable, normalised, first)], waiting),
            *(if_apart([block[at]], []) if at in run.identities else block[at] for at in others),
            if_apart(copy.deepcopy([*add, activated]), [fused]),
            last,
        ]

    def _record(self, site: Site) -> bool:
        """Returns whether the site can be fused."""
        target = site.activation.target
        activation = target if isinstance(target, str) else target.twin
        finding = Finding(site.norm.name, activation, site.add, refusal=site.refusal)
        if isinstance(site, Run):
            tested = (node for test in site.optional_steps for node in ast.walk(test))
            finding = finding._replace(
                between=tuple(site.identities.values()),
                must_be_none=tuple(filter(None, map(self.reader.attribute, tested))),
            )
        self.findings.append(finding)
        return site.refusal is None

    def _fused(
        self, site: Site, input: ast.expr, between: list[ast.expr] | None = None
    ) -> ast.Call:
        arguments = [self._activation(site.activation), self._layer(site.norm.name)]
        keywords = [ast.keyword("between", ast.Tuple(between, ast.Load()))] if between else []
        if site.residual is None:
            return ast.Call(self._helper(fused_calls.norm_activate), [*arguments, input], keywords)
        terms = [ast.keyword("input", input), ast.keyword("residual", site.residual)]
        if site.add == "residual + norm":  # they are evaluated in the order written
            terms.reverse()
        arguments.append(ast.Constant(site.add))
        return ast.Call(self._helper(fused_calls.norm_add_activate), arguments, terms + keywords)

    def _input(self, site: Site, input: ast.expr) -> ast.expr:
        if site.source is None:
            return input
        arguments = [_load(self.reader.self_name), ast.Constant(site.source), input]
        return ast.Call(self._helper(fused_calls.unshared), arguments, [])

    def _activation(self, activation: ActivationCall) -> ast.expr:
        if isinstance(activation.target, str):
            return self._layer(activation.target)
        # The function's name may come to mean another.
        name, target = activation.node.func, activation.target
        is_unchanged = ast.Compare(name, [ast.Is()], [self._helper(target.function)])
        as_written: Any = ast.parse("lambda _syncnorm_input: None", mode="eval").body
        for node in ast.walk(as_written):
            ast.copy_location(node, activation.node)
        arguments = [_load("_syncnorm_input"), *activation.node.args[1:]]
        as_written.body = ast.Call(name, arguments, activation.node.keywords)
        return ast.IfExp(is_unchanged, self._helper(target), as_written)

    def _layer(self, name: str) -> ast.expr:
        return ast.Attribute(_load(self.reader.self_name), name, ast.Load())

    def _helper(self, value: Any) -> ast.Name:
        known = (name for name, helper in self.helpers.items() if helper is value)
        name = next(known, f"_syncnorm_helper_{len(self.helpers)}")
        self.helpers[name] = value
        return _load(name)


def _take_out(activation: ActivationCall, statement: ast.stmt, variable: str) -> ast.Call:
    """Puts the variable in place of the statement's leading activation, which is returned."""
    holder: Any = next(
        node for node in ast.walk(statement) if activation.node in ast.iter_child_nodes(node)
    )
    if isinstance(holder, ast.Assign | ast.Return):
        holder.value = _load(variable)
    else:
        holder.args[0] = _load(variable)
    return activation.node


def _load(variable: str) -> ast.Name:
    return ast.Name(variable, ast.Load())


def _assign(variable: str, value: ast.expr, like: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(variable, ast.Store())], value), like)
