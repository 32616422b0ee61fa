"""Calling a layer's forward on trial, in a way that leaves the layer untouched."""

import collections
import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.torch_compat import parameters_of, set_parameters_of
from ..refusal import UnconvertibleError

_CONTAINERS = (list, dict, set, collections.deque)


def as_instance_of(cls: type[nn.Module], layer: nn.Module) -> nn.Module:
    """A shallow copy of another class."""
    other = object.__new__(cls)
    vars(other).update(vars(layer))
    return other


@contextlib.contextmanager
def stand_in_for(
    layer: nn.Module, parameters: dict[str, Tensor], changes: dict[str, Any], autocast: bool
) -> Iterator[nn.Module]:
    """A shallow copy with other parameters and attributes. It must not change in the block."""
    own = vars(layer)
    copies = {name: copy.copy(each) for name, each in own.items() if isinstance(each, _CONTAINERS)}
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(own | copies | changes)
    set_parameters_of(stand_in, parameters_of(layer) | parameters)
    state = dict(vars(stand_in))
    try:
        with torch.enable_grad(), _autocast_flags(autocast), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the unusual dtypes
            yield stand_in
    except UnconvertibleError:
        raise
    except Exception as error:
        raise UnconvertibleError("its forward can't be followed on meta tensors") from error
    assigned = any(value is not state.get(name, state) for name, value in vars(stand_in).items())
    if assigned or any(len(value) != len(own[name]) for name, value in copies.items()):
        raise UnconvertibleError("its forward changes its attributes")


@contextlib.contextmanager
def _autocast_flags(enabled: bool) -> Iterator[None]:
    """They do nothing to meta tensors, but a layer may ask for them."""
    with contextlib.ExitStack() as restore:
        for device in ("cpu", "cuda"):
            restore.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, enabled)
        yield
