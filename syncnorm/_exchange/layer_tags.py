"""A layer's identity in its messages.

A tag is a hash of the layer's name, below 2^20: even in forward, and one more in backward. A layer
with no name has 0 and 1. Each named layer adds [1, tag, tag^2] to its message, so the summed
message shows whether all of them sent the same tag.
"""

import zlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._cluster.switches import is_debugging
from .._common.torch_compat import dynamic_module_ints, run_while_tracing

TAG_VALUES = 3
FIRST_NAMED_TAG = 2

# How many layers of this process have had each tag. Other models and copies have the same names.
instances: Counter[int] = Counter()


class LayerName:
    def __init__(self, text: str) -> None:
        self.text = text  # empty for a layer that has none
        self.tag = FIRST_NAMED_TAG + 2 * (zlib.crc32(text.encode()) % (2**19 - 1)) if text else 0
        instances[self.tag] += 1
        self.instance = instances[self.tag]
        if text:  # the operators word the errors, so they need every name
            tag, quoted = self.tag, repr(text).encode()
            _native.when_loaded(lambda loaded: loaded.functions.syncnorm_name_layer(tag, quoted))

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerName, (self.text,)


def tag_of(name: LayerName | None) -> int:
    if name is None:
        return 0
    if not torch.compiler.is_dynamo_compiling():
        return name.tag
    # A module's integers are otherwise constants, and equal blocks would be compiled once each.
    with dynamic_module_ints():
        return name.tag if name.tag >= FIRST_NAMED_TAG else 0  # the branch has it read in here


def instance_of(name: LayerName | None) -> int:
    """Only the desync check reads it, and without that a second model need not be compiled anew."""
    if name is None:
        return 0
    if not torch.compiler.is_dynamo_compiling():
        return name.instance
    if not _is_debugging():
        return 0
    with dynamic_module_ints():
        return name.instance if name.instance > 0 else 0  # the branch has it read in here


@run_while_tracing
def _is_debugging() -> bool:
    return is_debugging()


def with_tag(values: Tensor, tag: int) -> Tensor:
    sent = (1, tag, tag**2) if tag >= FIRST_NAMED_TAG else (0, 0, 0)
    return torch.cat([values, *(values.new_full((1,), each) for each in sent)])
