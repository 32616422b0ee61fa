"""What a graph has fixed of a model: its modules' classes and attributes, and its tensors' memory.

A replay runs none of the model's Python, so it is right only while all of these are as they were.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import operator
import types
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._common import torch_compat
from .trees import CONSTANTS, is_plain

_CONTAINERS = (dict, list, tuple, set, collections.deque)
# What counts in a configuration object. Saving a model may write names and dtypes into it.
_SETTINGS = (bool, int, float, Tensor)
# No result depends on these attributes.
_IGNORED = {*torch_compat.STATE_DICT_ATTRIBUTES, "_weight_is_checked"}
_ABSENT = object()
_requires_grad = operator.attrgetter("requires_grad")


_Kind = Literal["items", "attributes", "settings"]


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _is_configuration(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_record or isinstance(value, types.SimpleNamespace | argparse.Namespace)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    return isinstance(first, CONSTANTS) and bool(first == second)


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # All that it holds, by name. A container counts by its type and its contents, since a
        # model may put an empty cache in the place of one that validation has filled.
        self._values: dict[str, Any] = {}
        self._saved: list[tuple[Any, dict[Any, Any]]] = []  # each container, with its items
        self._names: dict[int, str] = {}  # the first of each object, by its id
        self.tensors: dict[Tensor, str] = {}  # with their names
        self.generators: list[torch.Generator] = []
        self.modules: dict[nn.Module, str] = {}  # those in plain lists too
        self._add("model", model)
        self._classes = list(map(type, self.modules))
        self._memory = [tensor.data for tensor in self.tensors]  # the graphs read it, come what may
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._need_grad = list(map(_requires_grad, self.tensors))
        self._on_host: list[Tensor] = []
        self._versions: list[int] = []
        self._changed_name: str | None = None
        self._watch(self._saved)

    def _add(self, name: str, value: Any, kind: _Kind = "items") -> None:
        is_container = isinstance(value, _CONTAINERS)
        self._values.setdefault(name, type(value) if is_container else value)
        if id(value) in self._names and not isinstance(value, tuple):
            if is_container:
                self._values[name] = self._names[id(value)]
            return
        self._names[id(value)] = name
        if is_plain(value):
            self.tensors[value] = name
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, nn.Module):
            self.modules[value] = name
            self._add(name, vars(value), "attributes")
        elif is_container:
            items = _items(value)
            self._saved.append((value, items))
            for key, item in items.items():
                if kind == "items":
                    self._add(f"{name}[{key!r}]", item)
                elif key in torch_compat.MEMBER_ATTRIBUTES:
                    self._add(name, item, "attributes")
                elif key not in _IGNORED and (kind != "settings" or isinstance(item, _SETTINGS)):
                    self._add(f"{name}.{key}", item)
        elif _is_configuration(value):
            self._add(name, vars(value), "settings")

    def fix_values_outside(self, device: torch.device) -> None:
        """A kernel gets a CPU tensor's value, and not its address."""
        self._on_host = [t for t in self.tensors if t.device != device and not t.is_inference()]
        self._versions = torch_compat.versions_of(self._on_host)

    def _watch(self, saved: list[tuple[Any, dict[Any, Any]]]) -> None:
        mutable = [live for live, _ in saved if not isinstance(live, tuple)]
        self._empty = [each for each in mutable if not each]  # most are, as a module's hooks
        filled = filter(None, mutable)
        self._views = [dict.values(each) if isinstance(each, dict) else each for each in filled]
        self._lengths = list(map(len, self._views))
        self._contents = list(itertools.chain.from_iterable(self._views))

    def change(self) -> str | None:
        """What has changed, if anything. Every step asks, so the usual case has no Python loop."""
        contents = itertools.chain.from_iterable(self._views)
        if (
            any(self._empty)
            or list(map(len, self._views)) != self._lengths
            or not all(map(operator.is_, contents, self._contents))
        ):
            current = Snapshot(self._model)
            self._changed_name = _first_difference(current._values, self._values)
            self._watch(current._saved)
        if self._changed_name:
            return f"{self._changed_name} has changed"
        checks: list[tuple[Any, list[Any], list[Any], str]] = [
            (self.modules, list(map(type, self.modules)), self._classes, "has another class"),
            (self.tensors, list(map(Tensor.data_ptr, self.tensors)), self._addresses, "has moved"),
            (
                self.tensors,
                list(map(_requires_grad, self.tensors)),
                self._need_grad,
                "has another requires_grad",
            ),
            (self._on_host, torch_compat.versions_of(self._on_host), self._versions, "has changed"),
        ]
        for objects, now, before, what in checks:
            if now != before:
                changed = next(itertools.compress(objects, map(operator.ne, now, before)))
                names: dict[Any, str] = self.tensors if isinstance(changed, Tensor) else objects
                return f"{names[changed]} {what}"
        return None

    @contextlib.contextmanager
    def substituted(self, substitutes: dict[Tensor, Tensor]) -> Iterator[None]:
        """Put other tensors in the model for a while. Then undo all changes to its attributes."""
        for live, saved in self._saved:
            for key, item in saved.items() if isinstance(live, dict | list) else ():
                is_weak = type(item) is weakref.ref  # by which an RNN knows its weights
                target = item() if is_weak else item
                if isinstance(target, Tensor) and target in substitutes:
                    live[key] = weakref.ref(substitutes[target]) if is_weak else substitutes[target]
        try:
            yield
        finally:
            for live, saved in self._saved:
                _put_back(live, saved)
            for tensor, memory in zip(self.tensors, self._memory, strict=True):
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory


def _first_difference(now: dict[str, Any], before: dict[str, Any]) -> str | None:
    for name in now | before:
        if not _are_equal(now.get(name, _ABSENT), before.get(name, _ABSENT)):
            return name
    # The order counts too, as that of a Sequential's layers.
    return next((name for name, other in zip(now, before, strict=True) if name != other), None)


def _put_back(live: Any, saved: dict[Any, Any]) -> None:
    now = _items(live)
    if len(now) == len(saved) and all(map(operator.is_, now.values(), saved.values())):
        return
    live.clear()
    if isinstance(live, dict):
        live.update(saved | {key: now[key] for key in _IGNORED if key in now})
    else:
        (live.update if isinstance(live, set) else live.extend)(saved.values())
