"""The classes that other libraries' layers take on: subclasses, so that isinstance still holds."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx.proxy import Proxy

from .._batch_norm.modules import as_fx_leaf
from .._common.torch_compat import PRINTED_NAME_METHOD
from .fused_calls import FUSING_NORMS, PLAIN_NORMS
from .kinds import inherited_kind
from .refusal import UnconvertibleError

Forward = Callable[..., Any]


@functools.cache
def adapted_class(original: Any, base: Any, forward: Forward | None) -> type[nn.Module]:
    """`original`, with `base` between it and its torch.nn ancestor, and `forward` if given."""
    bases = (base,) if issubclass(base, original) else (original, base)
    members: dict[str, Any] = {
        "__module__": "syncnorm",
        "__doc__": original.__doc__,
        # The name stays, since transformers picks the layers to initialise by it.
        PRINTED_NAME_METHOD: lambda _: f"{original.__name__}[syncnorm]",
        "__reduce_ex__": lambda layer, _: (blank, (original, base, forward), layer.__getstate__()),
    }
    if forward:
        members["forward"] = forward
    try:
        adapted: Any = type(original)(original.__name__, bases, members)
    except TypeError as error:
        raise UnconvertibleError(f"its class can't be subclassed ({error})") from error
    is_plain = adapted.forward is base.forward and adapted.__call__ is nn.Module.__call__
    if is_plain and issubclass(base, FUSING_NORMS):
        PLAIN_NORMS.add(adapted)
    if (kind := inherited_kind(base)) and kind.is_fx_leaf:
        adapted._syncnorm_forward = adapted.forward
        adapted.forward = _opaque_to_fx(adapted.forward)
    return adapted  # type: ignore[no-any-return]


def blank(original: type, base: type, forward: Forward | None) -> nn.Module:
    """For pickle, which can't find an adapted class by name."""
    return object.__new__(adapted_class(original, base, forward))


def _opaque_to_fx(inner: Forward) -> Forward:
    def forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        for each in (*arguments, *keywords.values()) if keywords else arguments:
            if isinstance(each, Proxy):
                return as_fx_leaf(layer, *arguments, **keywords)
        return inner(layer, *arguments, **keywords)

    return forward
