"""What takes a norm's output, across methods and modules, for the report. Nothing is run."""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import nn

from ..._common.activations import KIND_OF_MODULE, TABLE
from ..._common.torch_compat import children_of
from ..drop_paths import is_drop_path
from ..fused_calls import is_identity
from ..known_activations import is_known
from ..refusal import UnconvertibleError
from .classes import methods_of, recipe_of
from .roles import is_activation, layers_of
from .source import definition_of
from .uses import Body

_ACTIVATION_NAME = re.compile(
    r"elu|silu|swish|mish|sigmoid|tanh|soft(plus|sign|max)|shrink|glu$|activation$", re.I
)
_MOST_OPERATIONS = 3  # that are followed from one norm


class Step(NamedTuple):
    kind: Literal[
        "activation",
        "other activation",
        "add",
        "add to another",
        "operation",
        "return",
    ]
    name: str
    place: tuple[nn.Module, int] | None = None  # of an add: its module, and its line


_ADD = Step("add", "an add")


class _Output(NamedTuple):
    parent: nn.Module
    layer: str


class _Value(NamedTuple):
    body: Body
    node: ast.AST


_Place: TypeAlias = _Output | _Value
_Move: TypeAlias = tuple[tuple[Step, ...], _Place | None]  # with None, it is followed no further


def activation_name(layer: nn.Module) -> str:
    """With its library, if it could be taken for one that the kernels have."""
    cls = type(layer)
    is_torchs = cls.__module__.startswith("torch.nn.")
    is_namesake = not is_torchs and any(each.__name__ in cls.__name__ for each in KIND_OF_MODULE)
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}" if is_namesake else cls.__name__


def operations_in(steps: tuple[Step, ...]) -> list[Step]:
    return [step for step in steps if step.kind != "return"]


class Consumers:
    def __init__(self, model: nn.Module) -> None:
        self._outputs: dict[nn.Module, list[_Output]] = {}
        for parent in model.modules():
            for name, layer in layers_of(parent).items():
                self._outputs.setdefault(layer, []).append(_Output(parent, name))
        self._methods = functools.cache(_methods_run)
        self._tree = functools.cache(_tree_of)
        self._body = functools.cache(Body)

    def holder_of(self, layer: nn.Module) -> _Output | None:
        return next(iter(self._outputs.get(layer, ())), None)

    def is_off_path(self, module: nn.Module, method: str, layer: str) -> bool:
        """Whether its forward calls that layer, but not through `method`, as "Class.name"."""
        methods = self._methods(_class_of(module)).items()
        users = [f"{owner.__name__}.{name}" for (owner, name), names in methods if layer in names]
        return method not in users and (bool(users) or isinstance(module, nn.Sequential))

    def steps_after(self, layer: nn.Module) -> tuple[Step, ...]:
        """The shortest way from its output to an activation, or else to its first consumer."""
        moves: list[_Move] = [((), output) for output in self._outputs.get(layer, ())]
        seen, ends = set(), []
        while moves:
            steps, place = moves.pop()
            if place is None or len(operations_in(steps)) > _MOST_OPERATIONS:
                ends.append(steps)
            elif (steps, place) not in seen:
                seen.add((steps, place))
                following = [((*steps, *more), then) for more, then in self._moves(place)]
                is_circular = len(steps) > 32  # as in a method that calls itself
                moves += reversed(following) if following and not is_circular else [(steps, None)]
        activated = [steps for steps in ends if steps and "activation" in steps[-1].kind]
        first = next(filter(operations_in, ends), next(filter(None, ends), ()))
        return min(activated, key=lambda steps: len(operations_in(steps)), default=first)

    def _moves(self, place: _Place) -> Iterator[_Move]:
        if isinstance(place, _Value):
            yield from self._from_value(*place)
            return
        parent, name = place
        if (nn.Sequential, "forward") not in self._methods(_class_of(parent)):
            yield from (((), call) for call in self._calls(parent, name))
        elif following := dict(itertools.pairwise(children_of(parent))).get(name):
            yield _into(children_of(parent)[following], _Output(parent, following))
        else:
            yield from self._from_method(parent, "forward", None, "a Sequential")

    def _calls(self, module: nn.Module, name: str) -> Iterator[_Value]:
        for (owner, method), names in self._methods(_class_of(module)).items():
            if name in names and (tree := self._tree(owner, method)):
                body = self._body(module, f"{owner.__name__}.{method}", tree)
                yield from (_Value(body, call) for call in body.calls_of(name))

    def _from_method(
        self, module: nn.Module, method: str, body: Body | None, label: str
    ) -> Iterator[_Move]:
        callers: list[Any] = [call for call in self._calls(module, method) if call.body is not body]
        if not callers and method == "forward":
            callers = self._outputs.get(module, [])
        for caller in callers or [None]:
            yield (Step("return", label),), caller

    def _from_value(self, body: Body, node: ast.AST) -> Iterator[_Move]:
        user = body.around[node]
        result = _Value(body, user)
        match node, user:
            case (ast.AugAssign(ast.Name(variable)) as statement, _) | (
                _,
                (ast.Assign([ast.Name(variable)]) | ast.AnnAssign(ast.Name(variable))) as statement,
            ):
                yield from (((), _Value(body, use)) for use in body.uses_after(statement, variable))
            case _, ast.Return():
                function = next(n for n in body.ancestors(node) if isinstance(n, ast.FunctionDef))
                if function is body.tree and not isinstance(node, ast.Tuple | ast.List):
                    method = body.name.rpartition(".")[2]
                    yield from self._from_method(body.module, method, body, body.name)
                else:
                    label = body.name if function is body.tree else function.name
                    yield (Step("return", label),), None
            case _, ast.BinOp(op=operator) | ast.AugAssign(op=operator):
                if not isinstance(operator, ast.Add):
                    yield (Step("operation", "arithmetic"),), result
                else:
                    is_added_to_another = isinstance(user, ast.AugAssign) and node is user.value
                    step = Step("add to another", _ADD.name) if is_added_to_another else _ADD
                    yield (step._replace(place=(body.module, user.lineno)),), result
            case _, ast.Subscript():
                yield (Step("operation", "indexing"),), result
            case _, ast.Tuple() | ast.List() | ast.IfExp() | ast.keyword() | ast.Starred():
                yield (), result
            case _, ast.Attribute(attr=name) if name not in ("size", "dim"):
                if isinstance(call := body.around[user], ast.Call) and call.func is user:
                    yield _into_function(name, _Value(body, call))
            case _, ast.Call(function):
                if isinstance(callee := body.attribute(function), nn.Module):
                    yield _into(callee, result)
                    return
                written = ast.unparse(function).rpartition(".")[2]
                is_named = isinstance(function, ast.Name | ast.Attribute)
                if is_named and not body.stores_of(function) and not _is_method(body, written):
                    yield _into_function(getattr(callee, "__name__", written), result)
                else:
                    yield (Step("operation", f"{written}()"),), None


def _is_method(body: Body, name: str) -> bool:
    return hasattr(type(body.module), name) and any(body.calls_of(name))


def _into(layer: nn.Module, result: _Place) -> _Move:
    while type(layer).__name__ == "Sequential" and children_of(layer):
        name, first = next(iter(children_of(layer).items()))
        layer, result = first, _Output(layer, name)
    cls = vars(layer).get("_converted_from", type(layer))
    if is_identity(layer) or cls is nn.Sequential or is_drop_path(layer):
        return (), result
    if is_known(layer):
        return (Step("activation", cls.__name__),), None
    is_leaf = not children_of(layer)
    if is_leaf and (is_activation(layer) or _ACTIVATION_NAME.search(cls.__name__)):
        return (Step("other activation", activation_name(layer)),), None
    has_weights = next(layer.parameters(), None) is not None
    return (Step("operation", cls.__name__),), None if has_weights else result


def _into_function(name: str, result: _Place) -> _Move:
    plain = name.rstrip("_")
    if any(plain == entry.name for entry in TABLE):
        return (Step("activation", f"{name}()"),), None
    if _ACTIVATION_NAME.search(plain):
        return (Step("other activation", f"{name}()"),), None
    return (_ADD if plain == "add" else Step("operation", f"{name}()"),), result


def _class_of(module: nn.Module) -> type:
    recipe = recipe_of(module)
    return recipe.original if recipe else type(module)


def _methods_run(cls: type) -> dict[tuple[type, str], set[str]]:
    """Those that its forward may reach, each with the names that it uses."""
    methods = {(each.owner, each.name): each.names for each in methods_of(cls)}
    reached = {"forward"}
    while more := {n for (_, m), names in methods.items() if m in reached for n in names} - reached:
        reached |= more
    return {key: names for key, names in methods.items() if key[1] in reached} or methods


def _tree_of(owner: type, name: str) -> ast.FunctionDef | None:
    try:
        return definition_of(inspect.unwrap(vars(owner)[name])).tree
    except UnconvertibleError:
        return None
