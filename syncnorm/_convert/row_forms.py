"""Running the hand-written norms that have a gate or groups, or whose rows are the channels.

Pickled models hold the names of these records.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._row_norm.op import operator

# The input's, the weight's, and in a call that has one the gate's.
Dtypes = tuple[torch.dtype | None, ...]


class Gate(NamedTuple):
    name: str  # of the forward's argument
    is_first: bool
    is_sigmoid: bool
    rounds_before: tuple[Dtypes, ...]


class Form(NamedTuple):
    """How a norm differs from one over the last dimension of any input."""

    input_name: str
    ranks: tuple[int, ...]  # the numbers of dimensions for which it was read
    over_channels: bool
    row: tuple[int, ...] | None  # without parameters, it has any width
    parameter_shape: tuple[int, ...]
    group_size: int | None
    variance_floor: float
    gate: Gate | None

    def operands(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None] | None:
        """The input and the gate, or None for a call that it wasn't read for."""
        names = (self.input_name, self.gate.name) if self.gate else (self.input_name,)
        given = arguments
        if keywords:
            given += tuple(keywords[name] for name in names[len(arguments) :] if name in keywords)
            if len(given) != len(arguments) + len(keywords):
                return None
        if not 0 < len(given) <= len(names) or not (arguments or self.input_name in keywords):
            return None
        input, gate = given[0], given[1] if len(given) == 2 else None
        if not _is_dense(input) or input.dim() not in self.ranks:
            return None
        if self.row and self._row_of(input) != self.row:
            return None
        is_gate_sound = gate is None or (_is_dense(gate) and gate.shape == input.shape)
        return (input, gate) if is_gate_sound else None

    def _row_of(self, input: Tensor) -> tuple[int, ...]:
        if self.over_channels:
            return input.shape[1:2]
        return input.shape[-len(self.row) :] if self.row else input.shape[-1:]

    def run(
        self, input: Tensor, gate: Tensor | None, dtypes: Dtypes, options: dict[str, Any]
    ) -> Tensor | None:
        """`options` are the operator's for a plain row. None if a parameter has a new shape."""
        row = self._row_of(input)
        for name in ("weight", "bias"):
            if (parameter := options[name]) is not None and parameter.shape != row:
                if parameter.shape != self.parameter_shape:
                    return None
                options[name] = parameter.reshape(row)
        if gate is None or self.gate is None:
            norm = operator("row_norm")
            options["variance_floor"] = self.variance_floor
        else:
            norm = operator("gated_row_norm")
            del options["centred"], options["memory_efficient"]
            options["gate"] = gate.movedim(1, -1) if self.over_channels else gate
            options["gate_first"] = self.gate.is_first
            options["sigmoid_gate"] = self.gate.is_sigmoid
            options["round_before_gate"] = dtypes in self.gate.rounds_before
        rows = input.movedim(1, -1) if self.over_channels else input
        output: Tensor = norm(rows, normalized_shape=row, group_size=self.group_size, **options)
        if not self.over_channels:
            return output
        output = output.movedim(-1, 1)
        if rows.is_contiguous() and not input.is_contiguous():
            return output
        # It comes from the output, which vmap may have batched where the input isn't.
        strides = torch.empty_like(input, device="meta").stride()
        return output.new_empty_strided(input.shape, strides).copy_(output)


def _is_dense(tensor: Any) -> bool:
    """Not nested or sharded, nor under torch.jit.trace, whose sizes are tensors."""
    if not isinstance(tensor, Tensor) or tensor.is_nested or hasattr(tensor, "device_mesh"):
        return False
    return not torch.jit.is_tracing()
