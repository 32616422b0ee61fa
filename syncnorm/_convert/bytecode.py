"""What a function's compiled code names."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

_ASSIGNMENTS = {
    f"{verb}_{target}" for verb in ("STORE", "DELETE") for target in ("ATTR", "DEREF", "GLOBAL")
}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Itself, and then its inner functions and classes."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> set[str]:
    """The attributes and globals that it uses, in its inner functions too."""
    return {name for each in codes_in(code) for name in each.co_names}


def strings_in(code: CodeType) -> set[str]:
    """Any of them may be a name for getattr."""
    return {text for each in codes_in(code) for text in each.co_consts if isinstance(text, str)}


def assigns_beyond_locals(code: CodeType) -> bool:
    """Whether it sets or deletes an attribute, a global or a variable of a closure."""
    instructions = (each for inner in codes_in(code) for each in dis.get_instructions(inner))
    return any(each.opname in _ASSIGNMENTS for each in instructions)


def direct_names_in(method: Any) -> set[str]:
    """Those of its own body, beneath any decorators."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return set(code.co_names if code else ())


def calls_super_forward(method: Any) -> bool:
    return {"super", "forward"} <= direct_names_in(method)
