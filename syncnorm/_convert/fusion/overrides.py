"""The method that runs a rewritten copy, for as long as the original is what was copied."""

import copy
import functools
import inspect
import weakref
from types import CodeType, FunctionType
from typing import Any

from .decorators import assumptions_inside, seeing


class Override:
    """A method's rewritten copy. It is installed in `holder`, which derives from `owner`."""

    def __init__(self, holder: type, owner: type, name: str, rewritten: FunctionType) -> None:
        self.holder, self.owner, self.name = holder, owner, name
        self.rewritten = self.copy = rewritten
        self.original: FunctionType = vars(owner)[name]
        # IPython's autoreload replaces these in place. The copy shares the closure's cells.
        self.code: CodeType | None = self.original.__code__
        self.defaults = self.original.__defaults__
        self.keyword_defaults = self.original.__kwdefaults__
        self.inside: Any = assumptions_inside(self.original)

    def is_current(self) -> bool:
        original = self.original
        return (
            getattr(self.owner, self.name, None) is original
            and self.code is not None
            and original.__code__ is self.code
            and (
                original.__defaults__ is self.defaults
                or _same(original.__defaults__, self.defaults)
            )
            and original.__kwdefaults__ is self.keyword_defaults
            and (self.inside is None or not self.inside.broken_for(None))
        )

    def fallback(self, layer: Any) -> Any:
        """What the layer would run without the copy."""
        if self.code is not None and self.holder in type(layer).__mro__:
            if self.inside is not None and getattr(self.owner, self.name, None) is self.original:
                return functools.partial(self._as_installed(self.original), layer)
            return getattr(super(self.holder, layer), self.name)
        return functools.partial(self.original, layer)  # someone has kept the method

    def install(self) -> None:
        # It takes any arguments, since a patch or a reload may bring another signature.
        def template(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
            # A wrapper that someone has kept since a revert must find itself on the class again.
            if self.is_current() and (self.inside is None or isinstance(layer, self.holder)):
                return self.rewritten(layer, *arguments, **keywords)
            return self.fallback(layer)(*arguments, **keywords)

        # torch.compile limits the graphs of each code object, and torch.fx reads the globals.
        code = template.__code__.replace(co_name=self.original.__qualname__)
        method = FunctionType(code, self.rewritten.__globals__, closure=template.__closure__)
        functools.update_wrapper(method, self.original)
        vars(method)["__signature__"] = inspect.signature(self.original)  # for getfullargspec
        _INSTALLED[method] = self
        setattr(self.holder, self.name, method)
        if self.inside is not None:
            self.rewritten = self._as_installed(self.copy)

    def _as_installed(self, wrapper: FunctionType) -> FunctionType:
        """Hugging Face's wrapper checkpoints only if it finds itself as the class's forward."""
        return seeing(wrapper, self.original, vars(self.holder)[self.name])

    def reinstall(self) -> None:
        """A patch may then call the method that was installed, and reach what it displaces."""
        copy.copy(self).install()
        self.code = None  # so it is never current again
        self.original = getattr(self.owner, self.name, self.original)  # an earlier patch, perhaps


def _same(first: Any, second: Any) -> bool:
    """By their items, since torch.compile takes no two tuples for one object."""
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second


_INSTALLED: "weakref.WeakKeyDictionary[Any, Override]" = weakref.WeakKeyDictionary()


def override_in(member: object) -> Override | None:
    return _INSTALLED.get(member) if isinstance(member, FunctionType) else None
