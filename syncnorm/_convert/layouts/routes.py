"""The layers that a norm's output meets until its layout no longer shows. Each call checks them."""

import weakref
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..._common.torch_compat import (
    all_modules_have_hooks,
    children_of,
    has_hooks_or_own_forward,
    parameter,
)
from ..following.values import Path

Method: TypeAlias = tuple[type, str, Any]  # a class, a name, and the function that was read

ROUTE = "_route"  # the attribute of a norm
_APART = "it was loaded or copied apart from its model: convert again"
_CHANGED = "the model has changed since convert"


class Stop(NamedTuple):
    """What must be at a path."""

    path: Path
    expected: Any  # its class, or a function itself
    methods: tuple[Method, ...] = ()
    length: int | None = None  # of a container
    is_crossed: bool = False  # whether its hooks would get the output
    is_convolution: bool = False  # whose weight must make its result channels_last in any case
    is_dropout: bool = False  # which must draw nothing


class Route:
    """With a `refusal`, the layout may show. The paths begin at `start`, which holds the norm."""

    def __init__(
        self, refusal: str | None, start: nn.Module | None = None, stops: tuple[Stop, ...] = ()
    ) -> None:
        self.refusal, self.stops = refusal, stops
        # Weak, or a model would stay in memory until Python looks for cycles.
        self.start: Any = None if start is None else weakref.ref(start)

    def obstacle(self) -> str | None:
        """Why the output must have torch's layout now. None if nothing could tell."""
        if self.refusal is not None:
            return self.refusal
        start = self.start()
        if start is None:
            return _APART
        if all_modules_have_hooks():
            return "there are global module hooks"
        for path, expected, methods, length, is_crossed, is_convolution, is_dropout in self.stops:
            found = at_path(start, path)
            if type(found) is not expected and found is not expected:
                is_lazy = isinstance(found, LazyModuleMixin)
                return f"a {type(found).__name__} hasn't run yet" if is_lazy else _CHANGED
            if is_crossed and has_hooks_or_own_forward(found):
                return f"hooks or a replaced forward of {expected.__name__} may see it"
            for cls, name, function in methods:
                if getattr(cls, name, None) is not function or name in getattr(
                    found, "__dict__", ()
                ):
                    return _CHANGED
            if length is not None and len(children_of(found)) != length:
                return _CHANGED
            if is_convolution and not _is_channels_last(parameter(found, "weight")):
                return f"the weight of the next {expected.__name__} isn't channels_last"
            if is_dropout and found.training and found.p:
                return f"{expected.__name__} would drop other elements in training"
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Route":
        if self.refusal is not None:
            return self
        start = memo.get(id(self.start()))  # a module's copy exists before those of its layers
        return Route(_APART) if start is None else Route(None, start, self.stops)

    def __reduce__(self) -> tuple[Any, ...]:
        """The code that was read may be another by the time that a pickle is loaded."""
        return type(None), ()


def obstacle_of(norm: Any) -> str | None:
    route: Route | None = norm._route
    return _APART if route is None else route.obstacle()


def at_path(owner: Any, path: Path) -> Any:
    for name in path:
        if isinstance(owner, nn.Module) and name in children_of(owner):  # quicker than getattr
            owner = children_of(owner)[name]
        else:
            owner = getattr(owner, name, None)
    return owner


def _is_channels_last(weight: Tensor) -> bool:
    """As a convolution tells it: by the strides, even those of a kernel of one pixel."""
    strides = weight.stride()
    return strides[1] == 1 and strides[-1] == weight.shape[1] and strides[0] > 1
