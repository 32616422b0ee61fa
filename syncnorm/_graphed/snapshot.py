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
from typing import Any, Literal, NamedTuple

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


class _Entry(NamedTuple):
    name: str
    live: Any  # a module's attributes, or a container among them
    saved: dict[Any, Any]
    kind: Literal["items", "attributes", "settings"]

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]" if self.kind == "items" else f"{self.name}.{key}"

    def counts(self, key: Any, value: Any) -> bool:
        return key not in _IGNORED and (self.kind != "settings" or isinstance(value, _SETTINGS))


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _is_configuration(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_record or isinstance(value, types.SimpleNamespace | argparse.Namespace)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return isinstance(first, CONSTANTS) and bool(first == second)


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._entries: list[_Entry] = []
        self._seen: set[int] = set()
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
        self._containers = [entry.live for entry in self._entries]
        self._note_contents()

    def _add(self, name: str, value: Any, kind: Any = "items") -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if is_plain(value):
            self.tensors[value] = name
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, nn.Module):
            self.modules[value] = name
            self._add(name, vars(value), "attributes")
        elif isinstance(value, _CONTAINERS):
            entry = _Entry(name, value, _items(value), kind)
            self._entries.append(entry)
            for key, item in entry.saved.items():
                if kind == "attributes" and key in torch_compat.MEMBER_ATTRIBUTES:
                    self._add(name, item, "attributes")
                elif entry.counts(key, item):
                    self._add(entry.name_of(key), item)
        elif _is_configuration(value):
            self._add(name, vars(value), "settings")

    def fix_values_outside(self, device: torch.device) -> None:
        """A kernel gets a CPU tensor's value, and not its address."""
        self._on_host = [t for t in self.tensors if t.device != device and not t.is_inference()]
        self._versions = torch_compat.versions_of(self._on_host)

    def _note_contents(self) -> None:
        self._lengths = list(map(len, self._containers))
        filled = filter(None, self._containers)
        self._views = [dict.values(each) if isinstance(each, dict) else each for each in filled]
        self._contents = list(itertools.chain.from_iterable(self._views))

    def change(self) -> str | None:
        """What has changed, if anything. Every step asks, so the usual case has no Python loop."""
        contents = itertools.chain.from_iterable(self._views)
        if list(map(len, self._containers)) != self._lengths or not all(
            map(operator.is_, contents, self._contents)
        ):
            if name := next(self._changed_attributes(), None):
                return f"{name} has changed"
            self._note_contents()  # equal values have been assigned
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

    def _changed_attributes(self) -> Iterator[str]:
        for entry in self._entries:
            now = _items(entry.live)
            for key in now | entry.saved:
                new, old = now.get(key, _ABSENT), entry.saved.get(key, _ABSENT)
                if not _are_equal(new, old) and (entry.counts(key, new) or entry.counts(key, old)):
                    yield entry.name_of(key)

    @contextlib.contextmanager
    def substituted(self, substitutes: dict[Tensor, Tensor]) -> Iterator[None]:
        """Put other tensors in the model for a while. Then undo all changes to its attributes."""
        for _, live, saved, _ in self._entries:
            for key, item in saved.items() if isinstance(live, dict | list) else ():
                is_weak = type(item) is weakref.ref  # by which an RNN knows its weights
                target = item() if is_weak else item
                if isinstance(target, Tensor) and target in substitutes:
                    live[key] = weakref.ref(substitutes[target]) if is_weak else substitutes[target]
        try:
            yield
        finally:
            for entry in self._entries:
                _put_back(entry.live, entry.saved)
            for tensor, memory in zip(self.tensors, self._memory, strict=True):
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory


def _put_back(live: Any, saved: dict[Any, Any]) -> None:
    now = _items(live)
    if len(now) == len(saved) and all(map(operator.is_, now.values(), saved.values())):
        return
    live.clear()
    if isinstance(live, dict):
        live.update(saved | {key: now[key] for key in _IGNORED if key in now})
    else:
        (live.update if isinstance(live, set) else live.extend)(saved.values())
