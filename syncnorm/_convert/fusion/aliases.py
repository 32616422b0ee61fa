"""Which of a module's attributes lead to one of its norms, or to that norm's tensors."""

import dis
import functools
import gc
import logging
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..layouts.routes import Route

# Their code knows of no model but the one that it is given.
_SELF_CONTAINED = frozenset({"torch", "syncnorm", "numpy", *sys.stdlib_module_names})
# Ranks that differ in their hooks must still run their norms in one order.
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


def leading_to_norms(attributes: dict[str, Any], norms: dict[str, nn.Module]) -> set[str]:
    """The attributes through which code can see or change a norm that has another name."""
    if not norms:  # as in a module that only holds blocks, which would be slow to search
        return set()
    tensors = {name: [*norm.parameters(), *norm.buffers()] for name, norm in norms.items()}
    identities = {name: {id(norm), *map(id, tensors[name])} for name, norm in norms.items()}
    spans = {name: list(filter(None, map(_span, each))) for name, each in tensors.items()}
    found = set()
    for name, value in attributes.items():
        held = held_by(value)
        held_spans = [span for each in held.values() if (span := _span(each))]
        for other in norms.keys() - {name}:
            if not identities[other].isdisjoint(held) or _overlap(spans[other], held_spans):
                found.add(name)
    return found


def held_by(root: Any) -> dict[int, nn.Module | Tensor]:
    """By their ids, the modules and tensors that `root` and its code can reach."""
    seen, waiting = {}, [root]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            waiting += _references(value)
    return {key: each for key, each in seen.items() if issubclass(type(each), nn.Module | Tensor)}


def _references(value: Any) -> Iterable[Any]:
    cls = type(value)  # isinstance would ask a proxy, which may be dead
    if issubclass(cls, Tensor | ModuleType | logging.Logger | Route):
        return ()
    if issubclass(cls, nn.Module):
        return [cls, *(each for name, each in vars(value).items() if name not in _HOOKS)]
    if issubclass(cls, type):
        owners = (owner for owner in value.__mro__ if not _is_self_contained(owner.__module__))
        return [
            each for owner in owners for name, each in vars(owner).items() if name != "__init__"
        ]
    if cls is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return [*own, *_globals_of(value)]
    if issubclass(cls, weakref.ref):
        return [value()]
    if cls in weakref.ProxyTypes:
        try:
            return [value.__repr__.__self__]
        except (AttributeError, ReferenceError):
            return ()
    return gc.get_referents(value)


def _is_self_contained(module: object) -> bool:
    return str(module).partition(".")[0] in _SELF_CONTAINED


def _globals_of(function: FunctionType) -> Iterator[Any]:
    if _is_self_contained(function.__globals__.get("__name__")):
        return
    names, attributes = _names_in(function.__code__)
    for value in map(function.__globals__.get, names):
        yield value
        if type(value) is ModuleType and not _is_self_contained(value.__name__):
            yield from map(vars(value).get, attributes)


@functools.lru_cache(maxsize=16384)  # one layer of diffusers reaches over a thousand functions
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that it reads, and all that it names."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return names.union(*(a for a, _ in inner)), set(code.co_names).union(*(b for _, b in inner))


_Span = tuple[torch.UntypedStorage, int, int]


def _span(tensor: Any) -> _Span | None:
    """Its storage, and its bytes there: all of a checkpoint's tensors may be in one storage."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_nested or not tensor.numel():
        return None
    start, size = int(tensor.storage_offset()), tensor.element_size()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = start + sum((length - 1) * stride for length, stride in steps)
    return tensor.untyped_storage(), start * size, (last + 1) * size


def _overlap(spans: list[_Span], others: list[_Span]) -> bool:
    return any(
        storage is other and start < other_end and other_start < end
        for storage, start, end in spans
        for other, other_start, other_end in others
    )
