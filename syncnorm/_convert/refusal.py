"""How any step of a conversion declines a layer."""

CLASS_HAS_CHANGED = "its class has changed since, as by FSDP or a parametrization"


class UnconvertibleError(Exception):
    """The message is the reason that the user reads."""


class CallsTorchNormError(UnconvertibleError):
    """No fixed formula has the dtypes that torch's norm picks, but its calls can be rerouted."""
