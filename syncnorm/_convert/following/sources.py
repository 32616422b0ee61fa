"""The code that a model's author wrote, whatever `convert` has made of its classes."""

import ast
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..classes import unadapted
from ..fusion.classes import recipe_of
from ..fusion.liveness import mentions
from ..fusion.source import definition_of
from ..refusal import UnconvertibleError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Source(NamedTuple):
    function: FunctionType
    tree: ast.FunctionDef
    label: str  # for the report
    captured: frozenset[str]  # the variables that other code can read


def source_of(function: FunctionType) -> Source | None:
    if function.__globals__.get("__name__", "").partition(".")[0] == "syncnorm":
        return None
    try:
        tree = definition_of(function).tree
    except UnconvertibleError:
        return None
    if {"locals", "eval", "exec"} & {*mentions(tree)}:
        return None
    captured = set()
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            captured.update(node.names)
        elif isinstance(node, _DEFINITIONS):
            captured.update({*mentions(node)} & {*function.__code__.co_cellvars})
    return Source(function, tree, label_of(function, tree.name), frozenset(captured))


def label_of(function: Any, default: str) -> str:
    return ".".join(getattr(function, "__qualname__", default).split(".")[-2:])


def written_class(thing: Any) -> Any:
    """The class whose source says what it does: neither a converted nor a fused one."""
    if not isinstance(thing, nn.Module):
        return type(thing)
    recipe, converted_from = recipe_of(thing), vars(thing).get("_converted_from")
    if recipe and "_fusion_recipe" in vars(type(thing)):
        return recipe.original
    return class_once_run(converted_from or unadapted(type(thing)))


def class_once_run(cls: type) -> type:
    """A lazy layer takes on another."""
    return getattr(cls, "cls_to_become", None) or cls
