"""A captured step, and the autograd node that replays it.

The graphs' own tensors never leave this file: results and gradients are copies.
"""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from .._common import torch_compat
from .cuda import Graphs
from .trees import Tree

_FORWARD, _BACKWARD = 0, 1  # in the order of capture
_ESCAPE = "Call model.forward(...) for this step, which runs eagerly."


@dataclasses.dataclass(kw_only=True)
class Step:
    """The *sources* of a step are its tensor arguments, and then its `parameters`."""

    graphs: Graphs
    arguments: Tree
    parameters: list[Tensor]  # those that get a gradient
    results: Tree
    sources_of: list[set[int]]  # for each result, those that it passes a gradient to
    grad_results: list[Tensor | None]
    grad_sources: list[dict[int, Tensor]]  # one for each dtype
    read_in_backward: dict[Tensor, str]  # of the model's tensors, with their names
    is_released: bool = False
    awaited: weakref.ref[Any] | None = None  # the node whose activations the graphs hold

    def awaits_backward(self) -> bool:
        return self.awaited is not None and self.awaited() is not None

    def replay(self, arguments: Tree) -> Any:
        return self.results.filled(_Replay.apply(self, *arguments.tensors, *self.parameters))

    def release(self) -> None:
        self.is_released = True
        self.graphs.release()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *sources: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(step.arguments.tensors, sources, strict=False):
            own.copy_(given)
        step.graphs.replay(_FORWARD)
        results = tuple(each.clone() for each in step.results.tensors)
        pairs = zip(results, step.grad_results, strict=True)
        ctx.mark_non_differentiable(*(result for result, grad in pairs if grad is None))
        ctx.set_materialize_grads(False)
        ctx.step, ctx.versions = step, torch_compat.versions_of(list(step.read_in_backward))
        step.awaited = weakref.ref(ctx)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        step: Step = ctx.step
        _check_can_run_backward(step, ctx)
        step.awaited = None
        reached: set[int] = set()
        for own, given, sources in zip(step.grad_results, grads, step.sources_of, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
                reached |= sources
            elif own is not None:
                own.zero_()
        step.graphs.replay(_BACKWARD)
        copies: dict[int, Tensor] = {}
        for alike in step.grad_sources:
            copies.update(zip(alike, torch_compat.copies_of(list(alike.values())), strict=True))
        # What only unused results depend on gets None, and not zeros, so optimisers skip it.
        count = len(step.arguments.tensors) + len(step.parameters)
        return None, *(copies.get(index) if index in reached else None for index in range(count))


def _check_can_run_backward(step: Step, ctx: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"syncnorm.graphed: a replay can't take create_graph=True. {_ESCAPE}")
    if step.awaited != weakref.ref(ctx):
        raise RuntimeError(
            f"syncnorm.graphed: a replay has one backward, even with retain_graph=True, since that "
            f"overwrites its activations. Add up the losses first. Or: {_ESCAPE}"
        )
    if step.is_released:
        raise RuntimeError("syncnorm.graphed: the process group was destroyed before this backward")
    versions = torch_compat.versions_of(list(step.read_in_backward))
    if versions != ctx.versions:
        triples = zip(step.read_in_backward.values(), versions, ctx.versions, strict=True)
        name = next(name for name, now, before in triples if now != before)
        raise RuntimeError(
            f"syncnorm.graphed: {name} was changed in place between forward and backward, which "
            f"needs its old value"
        )
