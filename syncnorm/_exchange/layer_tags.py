"""A layer's identity in its messages, and the words for it in errors.

A tag is a hash of the layer's name, below 2^20: even in forward, and one more in backward. A layer
with no name has 0 and 1. Each named layer adds [1, tag, tag^2] to its message, so the summed
message shows whether all of them sent the same tag.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

TAG_VALUES = 3
FIRST_NAMED_TAG = 2

_names: dict[int, set[str]] = {}


class LayerName:
    """Pickled models hold this class by name."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tag = FIRST_NAMED_TAG + 2 * (zlib.crc32(text.encode()) % (2**19 - 1))
        _names.setdefault(self.tag, set()).add(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerName, (self.text,)


def tag_of(name: LayerName | None) -> int:
    if name is None:
        return 0
    if not torch.compiler.is_dynamo_compiling():
        return name.tag
    # A module's integers are otherwise constants, and equal blocks would be compiled once each.
    with torch._dynamo.patch_dynamo_config(allow_unspec_int_on_nn_module=True):
        return name.tag if name.tag >= FIRST_NAMED_TAG else 0  # the branch has it read in here


def with_tag(values: Tensor, tag: int) -> Tensor:
    sent = (1, tag, tag**2) if tag >= FIRST_NAMED_TAG else (0, 0, 0)
    return torch.cat([values, *(values.new_full((1,), each) for each in sent)])


def check_tags(message: Tensor, tag: int) -> None:
    """On a GPU a kernel does this, and leaves the error to a later call."""
    ranks, tags, squares = message[-TAG_VALUES:].tolist()
    is_exact = squares < 2**53  # as it is for up to 8,192 ranks
    if tag >= FIRST_NAMED_TAG and is_exact and ranks * squares != tags * tags:
        raise RuntimeError(explain_mismatch(tag, ranks, tags, squares))


def describe(tag: int, channels: int | None = None) -> str:
    names = " or ".join(map(repr, sorted(_names.get(tag - tag % 2, ()))))
    layer = f"layer {names}" if names else "an unnamed layer"
    width = "" if channels is None else f" ({channels} channels)"
    return f"the {'backward' if tag % 2 else 'forward'} of {layer}{width}"


def explain_mismatch(tag: int, ranks: float, tags: float, squares: float) -> str:
    # If k ranks sent one other tag, at a distance d from ours, these are k * d and k * d^2.
    first = int(tags) - int(ranks) * tag
    second = int(squares) - 2 * tag * int(tags) + int(ranks) * tag**2
    others = "other ranks were elsewhere"
    if first and second and second % first == 0 and first**2 % second == 0:
        other, count = tag + second // first, first**2 // second
        if other - other % 2 in _names:
            others = f"{count} of the group's {int(ranks)} ranks ran {describe(other)}"
    return (
        f"syncnorm: ranks mixed the statistics of different layers. This rank ran {describe(tag)} "
        f"while {others}. No running statistics took them in. Every rank must call the same "
        f"training layers in the same order, forward and backward. SYNCNORM_DEBUG=1 says more."
    )
