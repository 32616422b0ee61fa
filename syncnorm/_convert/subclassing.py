"""Making a subclass at run time without running the code that a `class` statement would."""

import abc
import contextlib
from typing import Any


class _Interruption:
    """Python calls `__set_name__` once a class is whole, just before `__init_subclass__`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner = owner
        type.__delattr__(owner, name)
        raise RuntimeError


def subclass(like: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """A class with the name and the metaclass of `like`.

    No `__init_subclass__`, `__set_name__` or constructor of the metaclass runs. They would lack the
    keywords that `like` was defined with, and might put the new class in a registry. What they did
    to `like` is inherited.
    """
    interruption = _Interruption()
    with contextlib.suppress(RuntimeError):
        type.__new__(type(like), like.__name__, bases, {"interruption": interruption})
    own: dict[str, Any] = {"__module__": like.__module__}
    if isinstance(like, abc.ABCMeta):  # it must not share its base's cache of isinstance results
        own["_abc_impl"] = vars(abc.ABCMeta("", (), {}))["_abc_impl"]
    for name, member in (own | members).items():
        type.__setattr__(interruption.owner, name, member)
    return interruption.owner
