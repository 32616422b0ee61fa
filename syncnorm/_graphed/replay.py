"""A captured step, and the autograd node that replays it.

The graphs' own tensors never leave this file: results and gradients are copies.
"""

import atexit
import contextlib
import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._common import torch_compat
from .._exchange.communicators import communicators
from .._exchange.group_hooks import ENDING_METHODS, add_hook
from .branches import Masks
from .cuda import Graphs
from .gradients import Gradients
from .trees import Tree
from .watchdog import Watchdog

_FORWARD, _BACKWARD = 0, 1  # in the order of capture
_ESCAPE = "Call model.forward(...) for this step, which runs eagerly."

_with_collectives: weakref.WeakSet["Step"] = weakref.WeakSet()


@dataclasses.dataclass(kw_only=True, eq=False)
class Step:
    """The *sources* of a step are its tensor arguments, and then its `parameters`."""

    graphs: Graphs
    groups: list[dist.ProcessGroup]  # whose collectives the graphs hold
    watchdog: Watchdog | None  # if those wait for other ranks
    arguments: Tree
    parameters: list[Tensor]  # those that get a gradient
    results: Tree
    sources_of: list[set[int]]  # for each result, those that it passes a gradient to
    grad_results: list[Tensor | None]
    masks: Masks
    gradients: Gradients
    gradient_sources: list[int]  # for each of those, the source that it belongs to
    read_in_backward: dict[Tensor, str]  # of the model's tensors, with their names
    is_released: bool = False
    awaited: weakref.ref[Any] | None = None  # the node whose activations the graphs hold

    def __post_init__(self) -> None:
        if self.groups:
            _with_collectives.add(self)
            add_hook(_release_before_end)

    def awaits_backward(self) -> bool:
        return self.awaited is not None and self.awaited() is not None

    def replay(self, arguments: Tree) -> Any:
        return self.results.filled(_Replay.apply(self, *arguments.tensors, *self.parameters))

    def launch(self, index: int) -> None:
        with self.watchdog.watching() if self.watchdog else contextlib.nullcontext():
            self.graphs.replay(index)

    def release(self) -> None:
        self.is_released = True
        self.graphs.release()


def _release_before_end(method: str, group: dist.ProcessGroup, *_: Any, **__: Any) -> None:
    """NCCL doesn't end a communicator while a graph holds its collectives, but waits for good."""
    for step in list(_with_collectives) if method in ENDING_METHODS else ():
        # A group's second communicator ends first, once it has been taken off the list.
        if any(each is group or communicators.get(each, each) is None for each in step.groups):
            step.release()


@atexit.register
def _release_at_exit() -> None:
    """A group that was never destroyed ends as Python does, perhaps before the graphs."""
    for step in list(_with_collectives):
        step.release()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *sources: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(step.arguments.tensors, sources, strict=False):
            own.copy_(given)
        step.launch(_FORWARD)
        results = tuple(each.clone() for each in step.results.tensors)
        pairs = zip(results, step.grad_results, strict=True)
        ctx.mark_non_differentiable(*(result for result, grad in pairs if grad is None))
        ctx.set_materialize_grads(False)
        ctx.step, ctx.versions = step, torch_compat.versions_of(list(step.read_in_backward))
        step.awaited = weakref.ref(ctx)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _check_can_run_backward(ctx)
        step: Step = ctx.step
        ctx.step = step.awaited = None  # a loss that is kept must not keep the graphs' memory
        used: set[int] = set()
        for index, (own, given) in enumerate(zip(step.grad_results, grads, strict=True)):
            if own is not None and given is not None:
                own.copy_(given)
                used.add(index)
            elif own is not None:
                own.zero_()
        step.masks.select(used)
        step.launch(_BACKWARD)
        # What only unused results depend on gets None, and not zeros, so optimisers skip it.
        reached = set().union(*(step.sources_of[index] for index in used))
        found: list[Tensor | None] = [None] * (len(step.arguments.tensors) + len(step.parameters))
        for source, copy in zip(step.gradient_sources, step.gradients.copies(), strict=True):
            if source in reached:
                found[source] = copy
        return None, *found


def _check_can_run_backward(ctx: Any) -> None:
    step: Step | None = ctx.step
    if torch.is_grad_enabled():
        raise RuntimeError(f"syncnorm.graphed: a replay can't take create_graph=True. {_ESCAPE}")
    if step is None:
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
