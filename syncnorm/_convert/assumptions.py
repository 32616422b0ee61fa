"""What a forward's behaviour depended on when it was read, so that each call can check it.

That is the code of the forward and of its helpers, and every attribute and global that they name.
Of torch's own functions, only the norms are watched.
"""

import copy
import dis
import inspect
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._common.known_forward import NORM_FUNCTIONS, patched_function
from .._common.torch_compat import buffers_of, children_of, parameters_of
from .bytecode import assigns_beyond_locals, codes_in, direct_names_in, names_in
from .refusal import UnconvertibleError

_ABSENT = object()
_MOST_ENTRIES = 64
_SCALARS = (int, float, str, bytes, torch.dtype, torch.device, type(None))
_CONTAINERS = (tuple, list, dict, set)
_EFFECTFUL_BUILTINS = {"delattr", "open", "print", "setattr"}

# An object, or None for the layer; the name of an attribute; and its value.
_Entry = tuple[Any, str, Any]
# A container that can't be copied whole; the name by which it was reached; and what it holds.
_Contents = tuple[Any, str, list[Any]]


class Assumptions:
    """They name no layer, so equal layers and copies share them. A pickle leaves them out."""

    def __init__(self, entries: Iterable[_Entry], contents: Iterable[_Contents]) -> None:
        self.entries, self.contents = tuple(entries), tuple(contents)

    def broken_for(self, layer: nn.Module) -> str | None:
        """What has changed, if anything has."""
        for owner, name, value in self.entries:
            found = getattr(layer if owner is None else owner, name, _ABSENT)
            if found is not value and not _is_equal(found, value):
                return name
        for container, name, items in self.contents:
            if not _holds(container, items):
                return name
        return None

    def allow_side_effects(self) -> bool:
        """Whether the forward assigns or prints, or reaches an object that it might change."""
        values = (
            value
            for owner, name, value in self.entries
            if not (name == "__code__" and _is_torchs(owner))
        )
        return bool(self.contents) or not all(map(_is_inert, values))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Assumptions":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _is_inert(value: Any) -> bool:
    if isinstance(value, types.CodeType):
        return not (assigns_beyond_locals(value) or _EFFECTFUL_BUILTINS & names_in(value))
    if isinstance(value, tuple):
        return all(map(_is_inert, value))
    is_code = isinstance(value, types.FunctionType | property | type)
    return is_code or isinstance(value, _SCALARS) or value is _ABSENT or _is_torchs_builtin(value)


def _is_torchs_builtin(value: Any) -> bool:
    return inspect.isbuiltin(value) and _is_torchs(value)


def _items_in(container: Any) -> list[Any]:
    """With tuples unpacked, since torch.compile can't tell whether two are one object."""
    is_mapping = isinstance(container, Mapping)
    items: list[Any] = []
    for item in [*container.keys(), *container.values()] if is_mapping else container:
        items += [len(item), *_items_in(item)] if isinstance(item, tuple) else [item]
    return items


def _holds(container: Any, items: list[Any]) -> bool:
    found = _items_in(container)
    return len(found) == len(items) and all(
        new is old or _is_equal(new, old) for new, old in zip(found, items, strict=True)
    )


class _Unpacked:
    """Stands for a tuple that holds objects."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.items = _items_in(value)


def _is_equal(found: Any, value: Any) -> bool:
    if isinstance(value, _Unpacked):
        return isinstance(found, tuple) and _holds(found, value.items)
    if isinstance(found, types.MethodType):
        return found.__func__ is value
    return type(found) is type(value) and _is_data(found) and bool(found == value)


def _is_data(value: Any) -> bool:
    if isinstance(value, _CONTAINERS):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALARS)


def assumptions_of(layer: nn.Module, live: Iterable[str | None]) -> Assumptions:
    """`live` are the attributes that our code reads in each call anyway."""
    search = _Search(layer, {"training", *live})
    size = -1
    while size != len(search.entries):  # a helper's names may be those of any object seen so far
        size = len(search.entries)
        if size + sum(len(items) for *_, items in search.contents.values()) > _MOST_ENTRIES:
            raise UnconvertibleError("its forward depends on too much to check in each call")
        for name in sorted(search.names):
            search.look_up(name)
    assumptions = Assumptions(search.entries.values(), search.contents.values())
    if changed := assumptions.broken_for(layer):
        raise UnconvertibleError(f"its forward reads {changed}, which differs from call to call")
    return assumptions


class Globals:
    """A function's globals, as attributes."""

    def __init__(self, function: Any) -> None:
        self.__dict__ = function.__globals__


class _Item:
    """One entry of a table, as an attribute."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        self.table, self.key = table, key

    @property
    def entry(self) -> Any:
        return self.table.get(self.key)


class _Search:
    def __init__(self, layer: nn.Module, live: set[str | None]) -> None:
        self.layer, self.live = layer, live
        self.classes = [cls for cls in type(layer).__mro__ if not _is_torchs(cls)]
        self.entries: dict[tuple[int, str], _Entry] = {}
        self.contents: dict[int, _Contents] = {}
        self.names = {"forward"}
        self.optional: set[str] = set()  # those that the code may ask for with getattr or hasattr
        self.holders: dict[int, Any] = {}  # the objects that it reads from, such as a config
        self.globals: dict[int, Globals] = {}

    def look_up(self, name: str) -> None:
        layer, cls = self.layer, type(self.layer)
        if name in NORM_FUNCTIONS:
            if patched := patched_function([name]):
                raise UnconvertibleError(f"{patched} has been patched")
            self.entries[id(nn.functional), name] = nn.functional, name, NORM_FUNCTIONS[name]
        for holder in list(self.holders.values()):
            if name in self.optional or hasattr(holder, name):
                self._note(holder, name)
        if name in self.live or parameters_of(layer).get(name) is not None:
            return
        owners = [each for each in self.classes if name in vars(each)]
        parts = {*vars(layer), *parameters_of(layer), *buffers_of(layer), *children_of(layer)}
        if name == "forward" or isinstance(inspect.getattr_static(cls, name, None), property):
            self._note(cls, name)
        elif owners or name in parts or name in self.optional:
            self._note(None, name)
        if "super" in self.names:
            for owner in owners[1:]:
                self._note(owner, name)
            for torchs in (nn.LayerNorm, nn.RMSNorm):
                if name == "forward" and isinstance(layer, torchs):
                    self._note(torchs, name)
                    self.names.update(direct_names_in(torchs.forward))

    def _note(self, owner: Any, name: str) -> None:
        if (id(owner), name) in self.entries:
            return
        value = getattr(self.layer if owner is None else owner, name, _ABSENT)
        if isinstance(value, types.MethodType):
            value = value.__func__
        is_bound_anew = inspect.isbuiltin(value) and id(owner) in self.holders
        if is_bound_anew or (inspect.ismodule(value) and _is_torchs(value)):
            return
        is_mutable = isinstance(value, list | dict | set) and _is_data(value)
        kept = copy.deepcopy(value) if is_mutable else value
        if isinstance(value, tuple) and not _is_data(value):
            kept = _Unpacked(value)
        self.entries[id(owner), name] = owner, name, kept
        # A global function of another module is watched, but not all that it calls in turn.
        is_global = isinstance(owner, Globals)
        if is_global and inspect.isfunction(value) and value.__globals__ is not vars(owner):
            self._note_code(value)
        elif not is_mutable:
            self._follow(value.fget if isinstance(value, property) else value, name)

    def _note_code(self, function: Any) -> None:
        self.entries[id(function), "__code__"] = function, "__code__", function.__code__

    def _follow(self, value: Any, name: str) -> None:
        if isinstance(value, (*_CONTAINERS, Mapping, deque)) and id(value) not in self.contents:
            items = _items_in(value)
            if not isinstance(value, tuple):
                self.contents[id(value)] = value, name, items
            for item in items:
                self._follow(item, name)
        if not inspect.isfunction(value):
            if not (value is _ABSENT or _is_data(value) or _is_torchs(value)):
                self.holders[id(value)] = value
        elif (id(value), "__code__") not in self.entries:
            self._note_code(value)
            for free, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if free != "__class__":  # a decorator holds the function that it wraps in one
                    self._follow(_contents_of(cell), free)
            if not _is_torchs(value):
                self._read(value)

    def _read(self, function: Any) -> None:
        scope = self.globals.setdefault(id(function.__globals__), Globals(function))
        for code in codes_in(function.__code__):
            if {"getattr", "hasattr"} & set(code.co_names):
                strings = {each for each in code.co_consts if isinstance(each, str)}
                self.optional.update(filter(str.isidentifier, strings))
            self.names.update(code.co_names, self.optional)
            is_method = code is function.__code__ and self._is_method(function)
            for name, attribute in _globals_in(code):
                if name in vars(scope) and not (
                    is_method and self._note_item(scope, name, attribute)
                ):
                    self._note(scope, name)

    def _is_method(self, function: Any) -> bool:
        return any(vars(cls).get(function.__name__) is function for cls in self.classes)

    def _note_item(self, scope: Globals, name: str, attribute: str | None) -> bool:
        """For `TABLE[self.attribute]`, since a table of activations is too long to check whole."""
        table, key = vars(scope)[name], vars(self.layer).get(attribute or "")
        if not (isinstance(table, dict) and isinstance(key, str) and key in table):
            return False
        self.entries[id(scope), f"{name}[]"] = scope, name, table
        self._note(_Item(table, key), "entry")
        if inspect.isfunction(type(table).__getitem__):
            self._note(type(table), "__getitem__")
        return True


def _globals_in(code: types.CodeType) -> Iterator[tuple[str, str | None]]:
    """Each use of a global, with the attribute's name if the use is `GLOBAL[self.attribute]`."""
    steps = list(dis.get_instructions(code))
    for place, step in enumerate(steps):
        if step.opname != "LOAD_GLOBAL":
            continue
        owner, attribute, index = (steps[place + 1 : place + 4] + [step] * 3)[:3]
        is_own = owner.opname.startswith("LOAD_FAST") and (owner.argval,) == code.co_varnames[:1]
        is_indexed = index.opname == "BINARY_SUBSCR" or index.argrepr == "[]"
        is_item = is_own and attribute.opname == "LOAD_ATTR" and is_indexed
        yield step.argval, attribute.argval if is_item else None


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_torchs(value: Any) -> bool:
    if inspect.isfunction(value):
        module = value.__globals__.get("__name__")
    else:
        module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return value is object or str(module).partition(".")[0] == "torch"
