"""What a graph has fixed of a model: its modules' classes and attributes, and its tensors' memory.

A replay runs none of the model's Python, so it is right only while all of these are as they were.
"""

import collections
import contextlib
import itertools
import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common import torch_compat
from .trees import CONSTANTS, is_plain

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set)
# No result depends on these attributes.
_IGNORED = {*torch_compat.STATE_DICT_ATTRIBUTES, "_weight_is_checked"}
_ABSENT = object()
_requires_grad = operator.attrgetter("requires_grad")


class _Entry(NamedTuple):
    name: str
    live: Any  # a module's attributes, or a container among them
    saved: dict[Any, Any]
    has_attributes: bool  # as opposed to items


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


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
        self._modules = {
            module: f"model.{name}".rstrip(".") for name, module in model.named_modules()
        }
        for module, name in self._modules.items():
            self._add(name, vars(module), has_attributes=True)
        self._classes = list(map(type, self._modules))
        self._memory = [tensor.data for tensor in self.tensors]  # the graphs read it, come what may
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._need_grad = list(map(_requires_grad, self.tensors))
        self._on_host: list[Tensor] = []
        self._versions: list[int] = []
        self._containers = [entry.live for entry in self._entries]
        self._note_contents()

    def _add(self, name: str, value: Any, *, has_attributes: bool = False) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if is_plain(value):
            self.tensors[value] = name
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif type(value) in (*_CONTAINERS, tuple):
            entry = _Entry(name, value, _items(value), has_attributes)
            self._entries.append(entry)
            for key, item in entry.saved.items():
                if has_attributes and key in torch_compat.MEMBER_ATTRIBUTES:
                    self._add(name, item, has_attributes=True)
                elif key not in _IGNORED:
                    self._add(self._name_of(entry, key), item)

    @staticmethod
    def _name_of(entry: _Entry, key: Any) -> str:
        return f"{entry.name}.{key}" if entry.has_attributes else f"{entry.name}[{key!r}]"

    def fix_values_outside(self, device: torch.device) -> None:
        """A kernel gets a CPU tensor's value, and not its address."""
        self._on_host = [t for t in self.tensors if t.device != device and not t.is_inference()]
        self._versions = torch_compat.versions_of(self._on_host)

    def _note_contents(self) -> None:
        self._lengths = list(map(len, self._containers))
        filled = filter(None, self._containers)
        self._views = [each.values() if isinstance(each, dict) else each for each in filled]
        self._contents = list(itertools.chain.from_iterable(self._views))

    def change(self) -> str | None:
        """What has changed, if anything. Every step asks, so the usual answer takes no Python loop."""
        contents = itertools.chain.from_iterable(self._views)
        if list(map(len, self._containers)) != self._lengths or not all(
            map(operator.is_, contents, self._contents)
        ):
            if name := next(self._changed_attributes(), None):
                return f"{name} has changed"
            self._note_contents()  # equal values have been assigned
        checks: list[tuple[Any, list[Any], list[Any], str]] = [
            (self._modules, list(map(type, self._modules)), self._classes, "has another class"),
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
                is_equal = _are_equal(now.get(key, _ABSENT), entry.saved.get(key, _ABSENT))
                if not is_equal and key not in _IGNORED:
                    yield self._name_of(entry, key)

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
            for _, live, saved, _ in self._entries:
                if isinstance(live, dict):
                    kept = {key: live[key] for key in _IGNORED if key in live}
                    live.clear()
                    live.update(saved | kept)
                elif not isinstance(live, tuple):
                    live.clear()
                    (live.extend if isinstance(live, list) else live.update)(saved.values())
