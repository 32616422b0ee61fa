"""Any placement of a tensor in memory: permuted, sliced, offset or expanded."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Strides:
    order: tuple  # the dimensions, from the outermost in memory
    offset: int = 0
    step: int = 1  # of the innermost dimension
    gaps: tuple = ()  # elements skipped after each run of a dimension, from the innermost
    expanded: bool = False  # along the first dimension

    def values_of(self, tensor):
        """An expanded tensor can hold only the first slice."""
        return tensor[:1].expand_as(tensor) if self.expanded else tensor

    def apply(self, tensor):
        """`values_of(tensor)`, in a buffer whose other elements are NaN."""
        stored = tensor[:1] if self.expanded else tensor
        strides, extent = [0] * tensor.dim(), self.step
        for level, dim in enumerate(reversed(self.order)):
            strides[dim] = extent
            extent = extent * max(stored.size(dim), 1) + sum(self.gaps[level : level + 1])
        buffer = tensor.new_full((self.offset + extent,), math.nan)
        view = buffer.as_strided(stored.shape, strides, self.offset).copy_(stored)
        return view.expand_as(tensor) if self.expanded else view
