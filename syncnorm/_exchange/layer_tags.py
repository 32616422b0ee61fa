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
from torch.compiler import is_dynamo_compiling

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


def tag_and_instance(name: LayerName | None) -> tuple[int, int]:
    if name is None:
        return 0, 0
    if not is_dynamo_compiling():
        return name.tag, name.instance
    # A module's integers are otherwise constants, and equal blocks would be compiled once each.
    with dynamic_module_ints():  # the branches have them read in here
        tag = name.tag if name.tag >= FIRST_NAMED_TAG else 0
        # Only the desync check reads this, and without it a second model needn't be compiled anew.
        return tag, name.instance if _is_debugging() and name.instance > 0 else 0


@run_while_tracing
def _is_debugging() -> bool:
    return is_debugging()


def with_tag(values: Tensor, tag: int) -> Tensor:
    sent = (1, tag, tag**2) if tag >= FIRST_NAMED_TAG else (0, 0, 0)
    return torch.cat([values, *(values.new_full((1,), each) for each in sent)])
