"""Warming a model up and capturing its forward and backward, without leaving a trace in it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common import torch_compat
from . import cuda
from .branches import mask_branches
from .gradients import Gradients
from .observer import Observer
from .ranks import Ranks
from .replay import Step
from .restoring import host_random_state, restoring
from .snapshot import Snapshot
from .trees import Tree, arguments_tree
from .watchdog import Watchdog


def capture(
    model: nn.Module, call: Callable[..., Any], sample: Tree, device: torch.device
) -> tuple[Step, Ranks, Observer]:
    """`call` runs the model eagerly."""
    graphs, state = cuda.Graphs(device), Snapshot(model)
    # The step runs on aliases of the parameters. Their own autograd nodes belong to another stream
    # if DDP or an old loss holds them, which fails a capture, and their hooks must not run now.
    aliases = {each: _alias(each) for each in state.tensors if each.requires_grad and each.is_leaf}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        restoring(state, graphs.generator),
        state.substituted(aliases),
    ):
        trial = _Trial(model, call, sample, aliases, graphs, device)
        with graphs.side_stream():
            observer, results_differ = trial.warm_up()
            # The peer exchange doesn't mind which ranks replay. But an eager backward leaves out
            # the layers that only an unused result depends on, and a replay doesn't.
            ranks = Ranks(
                {group: each or results_differ for group, each in observer.groups.items()}
            )
            try:
                step = trial.capture(observer, state)
                ranks.await_captures()
            except BaseException as error:
                graphs.release()
                ranks.report_failure(error)
                raise
    return step, ranks, observer


def _alias(tensor: Tensor) -> Tensor:
    alias = nn.Parameter(tensor.data) if isinstance(tensor, nn.Parameter) else tensor.data
    vars(alias).update(vars(tensor))
    return alias.requires_grad_()


class _Trial:
    """Runs the model's step on the tensors that the graphs will read."""

    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        sample: Tree,
        aliases: dict[Tensor, Tensor],
        graphs: cuda.Graphs,
        device: torch.device,
    ) -> None:
        self._call, self._aliases, self._graphs, self._device = call, aliases, graphs, device
        self._state = Snapshot(model)
        self._state.fix_values_outside(device)
        inputs = [
            each.detach().clone().requires_grad_(each.requires_grad) for each in sample.tensors
        ]
        self._arguments = Tree(sample.filled(inputs))
        self._leaves = [each for each in (*inputs, *aliases.values()) if each.requires_grad]

    def warm_up(self) -> tuple[Observer, bool]:
        """Also returns whether the results depend on different parameters and arguments.

        The first pass makes communicators and picks kernels, which a capture can't do.
        """
        observer = Observer(self._graphs.generator)
        for mode in (contextlib.nullcontext(), observer, contextlib.nullcontext()):
            with mode:
                observer.in_backward = False
                results, _ = self._forward()
                _, leaves_of = mask_branches(results.tensors)
                grads = _zero_grads(results)
                observer.in_backward = True
                self._backward(results, grads)
        return observer, len({frozenset(each) for each in leaves_of if each}) > 1

    def _forward(self) -> tuple[Tree, Tree]:
        """The results, and the arguments as the model has left them."""
        args, kwargs = self._arguments.filled(self._arguments.tensors)
        # A cast that autocast kept from an earlier pass would be missing from the graph.
        torch.clear_autocast_cache()
        try:
            return Tree(self._call(*args, **kwargs)), arguments_tree(args, kwargs)
        finally:
            torch.clear_autocast_cache()

    def _backward(self, results: Tree, grads: list[Tensor | None]) -> Gradients:
        outputs = [each for each in results.tensors if each.requires_grad]
        if not outputs or not self._leaves:
            return Gradients({})
        given = [each for each in grads if each is not None]
        with torch.autocast(self._device.type, enabled=False):
            found = torch.autograd.grad(outputs, self._leaves, given, allow_unused=True)
            pairs = zip(self._leaves, found, strict=True)
            return Gradients(
                {leaf: _laid_out_as(leaf, grad) for leaf, grad in pairs if grad is not None}
            )

    def capture(self, observer: Observer, model_state: Snapshot) -> Step:
        self._check_warm_up(observer)
        inputs, host_random = self._arguments.tensors, host_random_state(self._state)
        results, arguments = self._captured("forward", self._forward, observer)
        results.check("the result", self._device)
        if arguments.layout != self._arguments.layout or not _are_same(arguments.tensors, inputs):
            raise _refusal("its forward changes a list or a dict among its arguments")
        masks, leaves_of = mask_branches(results.tensors)
        if set().union(*leaves_of) - set(self._leaves):
            raise _refusal(
                "it uses a tensor that requires grad, but is neither an argument nor an attribute"
            )
        grad_results, grads = _zero_grads(results), Gradients({})
        if any(leaves_of):
            grads = self._captured(
                "backward", lambda: self._backward(results, grad_results), observer
            )
        if host_random_state(self._state) != host_random:
            raise _refusal("it draws random numbers on the CPU, and every replay would repeat them")

        reached = set(grads.leaves)
        trained = {own: alias for own, alias in self._aliases.items() if alias in reached}
        places = {leaf: index for index, leaf in enumerate([*inputs, *trained.values()])}
        awaited = [group for group in observer.collective_groups() if group.size() > 1]
        return Step(
            graphs=self._graphs,
            groups=observer.collective_groups(),
            watchdog=Watchdog(awaited, self._device) if awaited else None,
            arguments=self._arguments,
            parameters=list(trained),
            results=Tree(results.filled([each.detach() for each in results.tensors])),
            sources_of=[{places[leaf] for leaf in each & reached} for each in leaves_of],
            grad_results=grad_results,
            masks=masks,
            gradients=grads,
            gradient_sources=[places[leaf] for leaf in grads.leaves],
            read_in_backward={
                tensor: name
                for tensor, name in model_state.tensors.items()
                if tensor.untyped_storage().data_ptr() in observer.read_in_backward
                and tensor.numel() > 0
                and not tensor.is_inference()
            },
        )

    def _check_warm_up(self, observer: Observer) -> None:
        if change := self._state.change():
            raise _refusal(
                f"{change} in its forward, which a replay wouldn't do. Update tensors in place; if "
                f"only the first call does this, make one call before graphed"
            )
        if any(torch_compat.versions_of(self._arguments.tensors)):
            raise _refusal("its forward changes an argument in place")
        if observer.backward_is_random:
            raise _refusal(
                "its backward draws random numbers, as a checkpoint around dropout does, and a "
                "replay couldn't repeat those of forward"
            )
        if observer.copies_across_devices:
            raise _refusal(
                "it copies a tensor between devices, as torch.tensor(...).cuda() does. Keep that "
                "tensor in a buffer"
            )
        collective = observer.collective_groups()
        if self._device.type == "cuda" and any(map(torch_compat.uses_gloo_for_cuda, collective)):
            raise _refusal("it communicates over gloo, and only NCCL can be captured")

    def _captured(self, name: str, work: Callable[[], Any], observer: Observer) -> Any:
        # torch 2.14 synchronises another stream at a capture's first random draw, which is allowed.
        checks_waits = observer.may_read_values and not observer.may_draw
        try:
            return self._graphs.capture(work, checks_waits=checks_waits)
        except RuntimeError as error:
            raise _refusal(
                f"the capture of its {name} failed. A graph can't wait for the GPU, as .item(), "
                f"`if tensor:` and masked indexing do. The error was: {error}"
            ) from error


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"syncnorm.graphed can't capture this model: {reason}")


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _zero_grads(results: Tree) -> list[Tensor | None]:
    return [torch.zeros_like(each) if each.requires_grad else None for each in results.tensors]


def _laid_out_as(leaf: Tensor, grad: Tensor) -> Tensor:
    """Otherwise autograd would copy it in each step, outside the graph."""
    if grad.is_sparse or grad.stride() == leaf.stride():
        return grad
    return torch.empty_like(leaf).copy_(grad)
