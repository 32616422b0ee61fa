"""Copying a step's gradients out of the graph's memory, with few allocations.

Each allocation takes the host's time, and most of a CNN's parameters are short vectors: biases, and
the norms' weights. So the graph joins those gradients into blocks, and a block is copied whole.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._common import torch_compat

# Small, since a gradient that is kept or saved takes its whole block with it.
_BLOCK_BYTES = 64 * 1024
_ALIGNMENT = 16  # in bytes: optimisers' kernels and compiled code read this much at once


class Gradients:
    def __init__(self, grads: dict[Tensor, Tensor]) -> None:
        """`grads` are by leaf. Call this in the capture, so that the graph fills the blocks."""
        self.leaves: list[Tensor] = []  # in the order of `copies`
        self._by_dtype: list[tuple[list[Tensor], list[list[int]]]] = []
        for dtype in dict.fromkeys(grad.dtype for grad in grads.values()):
            alike = {leaf: grad for leaf, grad in grads.items() if grad.dtype == dtype}
            blocks = list(_blocks_of(alike))
            for block in blocks:
                self.leaves += block
            joined = [torch.cat([alike.pop(leaf) for leaf in block]) for block in blocks]
            self.leaves += alike
            lengths = [[len(leaf) for leaf in block] for block in blocks]
            self._by_dtype.append(([*joined, *alike.values()], lengths))

    def copies(self) -> list[Tensor]:
        found: list[Tensor] = []
        for tensors, lengths_in_blocks in self._by_dtype:
            copies = torch_compat.copies_of(tensors)
            for block, lengths in zip(copies, lengths_in_blocks, strict=False):
                # Unlike views, these parts have version counters of their own. None overlap.
                found += block.unsafe_split_with_sizes(lengths)
            found += copies[len(lengths_in_blocks) :]
        return found


def _blocks_of(grads: dict[Tensor, Tensor]) -> Iterator[list[Tensor]]:
    """The leaves whose gradients go together."""
    block: list[Tensor] = []
    room = _BLOCK_BYTES
    for leaf, grad in grads.items():
        is_vector = not grad.is_sparse and grad.stride() == (1,)
        if not is_vector or grad.nbytes % _ALIGNMENT or not 0 < grad.nbytes <= _BLOCK_BYTES // 2:
            continue
        if grad.nbytes > room:
            yield block
            block, room = [], _BLOCK_BYTES
        block.append(leaf)
        room -= grad.nbytes
    if block:
        yield block
