"""Rewriting a method so that a product, an add, a row norm and its modulation are one call.

A variable may hold a pending step across statements and branches, but only while the code is quiet.
It gets its tensor before any other code runs, so no layer, hook or random draw changes its turn.
"""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from .liveness import Exits, bound_by, inner_blocks, live_before, mentions, unbound_in, with_exits
from .pending_rows import result
from .row_steps import TAKES, Step, StepKind, exposed_in, hoist_norms, is_quiet, step_at
from .syntax import Reader, assign, assignment, load

# The tests of the module's attributes that lead to some code, each as a function's source.
_Tests: TypeAlias = frozenset[str]


class RowSite(NamedTuple):
    """One way in which a norm's call may be fused."""

    norm: str
    steps: frozenset[tuple[StepKind, str | None]]  # each with the layer that it calls
    tests: _Tests
    refusal: str | None = None  # why its module keeps its class


class _Link(NamedTuple):
    kind: StepKind
    node: Any
    tests: _Tests


_Chain: TypeAlias = tuple[_Link, ...]  # each step takes the one before
_Chains: TypeAlias = frozenset[_Chain]
_State: TypeAlias = dict[str, _Chains]  # what each variable may hold


class _Place(NamedTuple):
    """What is known where a statement or a block ends."""

    live: Exits
    exposed: Exits
    tests: _Tests


def defer_row_steps(reader: Reader, function: ast.FunctionDef) -> list[RowSite]:
    """Changes the function, unless it returns no site."""
    if not any(reader.called_layer(node, "row norm") for node in ast.walk(function)):
        return []
    changed = copy.deepcopy(function)
    hoist_norms(reader, changed.body)
    trial = _Deferrer(reader, changed, chains=None)
    trial.body()
    deferrer = _Deferrer(reader, changed, trial.fused)
    body = deferrer.body()
    if deferrer.fused:
        function.body = body
    return [_site_of(reader, chain) for chain in deferrer.fused]


def _site_of(reader: Reader, chain: _Chain) -> RowSite:
    norm = next(link.node.func.attr for link in chain if link.kind == "norm")
    steps = ((link.kind, reader.attribute(getattr(link.node, "func", link.node))) for link in chain)
    tests = frozenset().union(*(link.tests for link in chain))
    return RowSite(norm, frozenset(steps), tests)


class _Deferrer:
    """Defers the steps of the `chains`, or else all. It leaves the tree as it was."""

    def __init__(
        self, reader: Reader, function: ast.FunctionDef, chains: set[_Chain] | None
    ) -> None:
        self.reader, self.function = reader, function
        self.chosen = None if chains is None else {link.node for each in chains for link in each}
        self.awaited = {link.node for each in chains or () for link in each[:-1]}
        self.escaping = reader.escaping(function) | unbound_in(function)
        self.fused: set[_Chain] = set()

    def body(self) -> list[ast.stmt]:
        bound = {node.arg for node in ast.walk(self.function.args) if isinstance(node, ast.arg)}
        live = Exits(self.escaping)
        exposed = live._replace(reads=functools.partial(exposed_in, self.reader))
        return self._block(self.function.body, {}, _Place(live, exposed, frozenset()), bound, set())

    def _block(
        self, block: list[ast.stmt], state: _State, end: _Place, bound: set[str], kept: set[str]
    ) -> list[ast.stmt]:
        """Updates `state`. Only the variables in `kept` may still be pending at its end."""
        new: list[ast.stmt] = []
        exits = zip(with_exits(block, end.live), with_exits(block, end.exposed), strict=True)
        for (statement, live), (_, exposed) in exits:
            _keep_only(state, live_before([statement], live))
            made = self._statement(statement, state, _Place(live, exposed, end.tests), bound)
            new += [ast.copy_location(each, statement) for each in made]
            bound = bound | bound_by([statement])
        _keep_only(state, end.live.at_end)
        last, like = self._finish(state, state.keys() - kept), (block or [self.function])[-1]
        return new + [ast.copy_location(each, like) for each in last]

    def _statement(
        self, statement: ast.stmt, state: _State, after: _Place, bound: set[str]
    ) -> list[ast.stmt]:
        new: Any = copy.copy(statement)
        match statement:
            case ast.Delete(targets) if all(isinstance(each, ast.Name) for each in targets):
                return [statement]
            case ast.If():
                return self._branches(statement, state, after, bound)
            case ast.Assign() | ast.AugAssign() | ast.Expr() | ast.Return(ast.expr()):
                target = assignment(statement)[0]
                target = "" if target in self.escaping else target
                before = self._finish(state, self._needed_by(statement, target, state, after))
                new.value, chains = self._value(new.value, state, after, statement)
                if chains and target:
                    state[target] = chains
                else:
                    state.pop(target, None)
                    new.value = self._helper(result, new.value) if chains else new.value
                return [*before, new]
        before = self._finish(state, state.keys())
        if not self.reader.may_swallow_errors(statement):
            blocks = inner_blocks(statement, after.live), inner_blocks(statement, after.exposed)
            for field, (block, live), (_, exposed) in zip(
                ("body", "orelse"), *blocks, strict=False
            ):
                end = _Place(live, exposed, after.tests)
                setattr(new, field, self._block(block, {}, end, bound, set()))
        return [*before, new]

    def _branches(
        self, statement: ast.If, state: _State, after: _Place, bound: set[str]
    ) -> list[ast.stmt]:
        new, test, self_name = copy.copy(statement), statement.test, self.reader.self_name
        is_harmless = is_quiet(self.reader, test)
        unfit = self._unfit(test, state, frozenset(state)) if is_harmless else state.keys()
        before = self._finish(state, unfit)
        other, kept = dict(state), bound | bound_by([statement])
        for field, each, sign in ("body", state, ""), ("orelse", other, "not "):
            end = after
            if is_harmless and set(mentions(test)) == {self_name}:
                source = f"lambda {self_name}: {sign}({ast.unparse(test)})"
                end = after._replace(tests=after.tests | {source})
            setattr(new, field, self._block(getattr(statement, field), each, end, bound, kept))
        state.update({name: state.get(name, chains) | chains for name, chains in other.items()})
        return [*before, new]

    def _needed_by(
        self, statement: Any, target: str, state: _State, after: _Place
    ) -> Iterable[str]:
        """The variables that must have their tensors before it runs."""
        is_plain = assignment(statement)[0] or isinstance(statement, ast.Return)
        if not (is_plain and is_quiet(self.reader, statement.value, self._step)):
            return state.keys()
        live = frozenset() if isinstance(statement, ast.Return) else after.live.at_end - {target}
        if target and isinstance(statement.value, ast.Name):  # another name for it
            name = statement.value.id
            return {name} & state.keys() if _kinds(state.get(name, frozenset())) != {"sum"} else ()
        unfit = self._unfit(statement.value, state, live)
        # A fused sum's gradient lacks the norm's share, and backward keeps the sum itself.
        exposed = live_before([statement], after.exposed)
        for node, kind in self._taken_in(statement.value):
            if kind == "sum" and node.id in state and exposed & _holders(state, [node.id]):
                unfit.add(node.id)
        return unfit

    def _unfit(self, code: ast.expr, state: _State, live: frozenset[str]) -> set[str]:
        """The variables that quiet code reads, other than to take their pending steps."""
        nodes = list(ast.walk(code))
        taken = dict(self._taken_in(code))
        sizes = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr == "ndim"]
        unfit = set()
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in state:
                kinds = _kinds(state[node.id])
                # Only a sum can be shared, since the fused call gives no other step's result.
                is_last = node.id not in live and mentions(code).count(node.id) == 1
                is_taken = taken.get(node) in kinds and (is_last or kinds == {"sum"})
                if not (is_taken or node in sizes):
                    unfit.add(node.id)
        return unfit

    def _taken_in(self, node: ast.AST) -> Iterator[tuple[ast.Name, StepKind]]:
        """The variables that are a step's input, each with the kind that this step takes."""
        step = self._step(node)
        for part in [*step.inputs, *step.operands] if step else ast.iter_child_nodes(node):
            if step and part in step.inputs and isinstance(part, ast.Name):
                yield part, TAKES[step.kind]
            yield from self._taken_in(part)

    def _finish(self, state: _State, names: Iterable[str]) -> list[ast.stmt]:
        """Gives these variables their tensors, and those that may hold one of the same steps."""
        names = _in_order(state, _holders(state, names))
        for name in names:
            del state[name]
        return [assign(name, self._helper(result, load(name)), self.function) for name in names]

    def _step(self, node: ast.AST) -> Step | None:
        return step_at(self.reader, node) if self.chosen is None or node in self.chosen else None

    def _value(
        self, node: Any, state: _State, after: _Place, statement: ast.stmt
    ) -> tuple[ast.expr, _Chains]:
        """Its new code, and the steps that this may give in place of a tensor."""

        def closed(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(closed, part))
            if not isinstance(part, ast.expr | ast.keyword) or isinstance(part, ast.Name):
                return part
            new, chains = self._value(part, state, after, statement)
            return self._helper(result, new) if chains else new

        if isinstance(node, ast.Name):
            return node, state.get(node.id, frozenset())
        if (step := self._step(node)) is None:
            new = copy.copy(node)
            for field, value in ast.iter_fields(node):
                setattr(new, field, closed(value))
            return new, frozenset()

        link, arguments = _Link(step.kind, node, after.tests), []
        taken: set[_Chain] = set()
        for place, input in enumerate(step.inputs):
            can_wait = all(is_quiet(self.reader, each) for each in step.inputs[place + 1 :])
            if not (can_wait or isinstance(input, ast.Name)):
                arguments.append(closed(input))
                continue
            argument, chains = self._value(input, state, after, statement)
            arguments.append(argument)
            taken |= {(*chain, link) for chain in chains if chain[-1].kind == TAKES[step.kind]}
        arguments += closed(step.operands)
        own = getattr(arguments[0], "id", "")
        waits = step.kind != "modulation" and (self.chosen is None or node in self.awaited)
        if step.kind == "norm":
            live = after.live.at_end - {assignment(statement)[0]}
            is_last = own not in state or live.isdisjoint(_holders(state, [own]))
            arguments += ast.Constant(is_last), ast.Constant(waits)
        if step.layer:
            arguments = [step.layer, *arguments, *map(load, _in_order(state, state.keys() - {own}))]
        if step.kind in ("norm", "modulation"):
            self.fused |= taken
        call = ast.copy_location(self._helper(step.call, *arguments), node)
        return call, frozenset({(link,), *taken} if waits else ())

    def _helper(self, function: Any, *arguments: ast.expr) -> ast.expr:
        return ast.Call(self.reader.name_for(function), list(arguments), [])


def _kinds(chains: _Chains) -> set[StepKind]:
    return {chain[-1].kind for chain in chains}


def _holders(state: _State, names: Iterable[str]) -> set[str]:
    """Those variables, and any other that may hold one of their steps."""
    links = {name: {link for chain in chains for link in chain} for name, chains in state.items()}
    wanted = set().union(*(links[name] for name in names))
    return {name for name in state if links[name] & wanted}


def _in_order(state: _State, names: Iterable[str]) -> list[str]:
    """A norm comes before the sum that it takes."""
    return sorted(names, key=lambda name: ("norm" not in _kinds(state[name]), name))


def _keep_only(state: _State, live: frozenset[str]) -> None:
    for name in state.keys() - live:
        del state[name]
