"""Keeping the results that a loss doesn't use out of its gradients.

Autograd skips the nodes that only such results depend on. A graph runs them on zeros, and zero
times an infinite derivative is NaN. So a mask follows them, where they join the rest of backward.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common import torch_compat

_Indices = frozenset[int]  # of results


class Masks:
    """For each set of results that a branch serves, a flag on the device: is any of them used?"""

    def __init__(self) -> None:
        self._flags: dict[_Indices, Tensor] = {}
        self._last_used: set[int] | None = None

    def flag_for(self, served: _Indices, device: torch.device) -> Tensor:
        if served not in self._flags:
            self._flags[served] = torch.ones((), dtype=torch.bool, device=device)
        return self._flags[served]

    def select(self, used: set[int]) -> None:
        if used != self._last_used:
            self._last_used = None  # in case this is interrupted
            for served, flag in self._flags.items():
                flag.fill_(not served.isdisjoint(used))
            self._last_used = used


def mask_branches(results: Sequence[Tensor]) -> tuple[Masks, list[set[Tensor]]]:
    """Hooks the masks into the results' backward. Also returns the leaves behind each result."""
    behind = list(map(_nodes_behind, results))
    served: dict[Any, _Indices] = {}
    for index, nodes in enumerate(behind):
        for node in nodes:
            served[node] = served.get(node, frozenset()) | {index}
    masks = Masks()
    for node, own in served.items():
        joins = [each is not None and served[each] != own for each, _ in node.next_functions]
        if any(joins):
            flag = masks.flag_for(own, results[min(own)].device)
            node.register_hook(functools.partial(_masked, flag, joins))
    return masks, [{node.variable for node in nodes if _is_leaf(node)} for nodes in behind]


def _masked(flag: Tensor, joins: list[bool], grads: Any, _: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        _or_zeros(grad, flag) if joins_others and grad is not None else grad
        for grad, joins_others in zip(grads, joins, strict=True)
    )


def _or_zeros(grad: Tensor, flag: Tensor) -> Tensor:
    if grad.is_sparse:
        return torch_compat.with_values(grad, lambda values: values.where(flag, 0))
    return grad.where(flag, 0)


def _is_leaf(node: Any) -> bool:
    return not node.next_functions and hasattr(node, "variable")


def _nodes_behind(result: Tensor) -> set[Any]:
    if not result.requires_grad:
        return set()
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node]
    seen = set(waiting)
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    return seen
