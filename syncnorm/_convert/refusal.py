"""How any step of a conversion declines a layer."""

_MOST_NAMED = 5
CLASS_HAS_CHANGED = "its class has changed since, as by FSDP or a parametrization"


class UnconvertibleError(Exception):
    """The message is the reason that the user reads."""


class CallsTorchNormError(UnconvertibleError):
    """No fixed formula has the dtypes that torch's norm picks, but its calls can be rerouted."""


def a_few(texts: list[str], separator: str) -> str:
    """For a warning: the first of its layers or reasons, and a count of the rest."""
    shown, others = texts[:_MOST_NAMED], len(texts) - _MOST_NAMED
    return separator.join(shown) + (f" and {others} more" if others > 0 else "")
