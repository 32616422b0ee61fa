"""Lets a compiled backward recompute a layer's output, where only pointwise code reads it.

Inductor does so for torch's batch norm, as for the gate's gradient in a squeeze-and-excite block.
It can't see into our output stage, and would save the output as well as the input.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .._common.activations import activate
from .._common.precision import widened
from .._common.torch_compat import is_backward_node, traced_node
from .reference import masked

# Inductor fuses these, and they are continuous. A recomputed value may differ by a rounding, which
# a comparison can't bear: the gradient of amax would find no value that equals the maximum.
_CONTINUOUS = {
    *("add", "sub", "mul", "div", "neg", "reciprocal", "exp", "erf", "sigmoid", "tanh"),
    *("relu", "clamp", "clamp_min", "clamp_max", "clone", "convert_element_type"),
    *("alias", "view", "permute", "expand", "squeeze", "unsqueeze", "select", "slice"),
}


def recompute_output(mode: Any, call: dict[str, Any]) -> None:
    """`call` is a backward stage's. The backward of the output's users has been traced by now."""
    stage = _output_stage(mode, call)
    if stage is None:
        return
    output = next(each for each in stage.users if each.args[1] == 0)
    # With the output go the functions of it alone, such as a cast or an activation that follows.
    values = sorted(_reached([output], _is_function_of))
    others = {each for value in values for each in value.users if not is_backward_node(each)}
    results = _reached(others - set(values))
    uses = {value: users for value in values if (users := _replaceable_uses(value, results))}
    if not uses:
        return
    with mode, stage.graph.inserting_before(min(map(min, uses.values()))):
        copies = {output: _normalised(call, stage.kwargs)}
        for value in values[1:]:  # the partitioner drops those that nothing uses
            arguments, keywords = fx.map_arg((value.args, value.kwargs), copies.__getitem__)
            copies[value] = value.target(*arguments, **keywords)  # type: ignore[operator]
    for value, users in uses.items():
        for user in users:
            user.replace_input_with(value, traced_node(mode, copies[value]))


def _output_stage(mode: Any, call: dict[str, Any]) -> fx.Node | None:
    """The layer's node in forward, if backward keeps all that the output was computed from."""
    moments: fx.Node | None = traced_node(mode, call["moments"])
    ours = torch.ops.syncnorm
    writers = (ours.batch_norm_forward.default,), (ours.batch_norm_output.default,)
    for stage in moments.all_input_nodes if moments else ():
        kept = {name: traced_node(mode, call[name]) for name in ("input", "weight", "bias", "mask")}
        # The stage changes buffers, so it is traced as the first argument of a wrapper.
        if stage.args[:1] in writers and all(
            stage.kwargs[name] is node for name, node in (kept | {"residual": None}).items()
        ):
            return stage
    return None


def _normalised(call: dict[str, Any], options: Mapping[str, Any]) -> Tensor:
    input: Tensor = call["input"]
    shape = -1, *[1] * (input.dim() - 2)
    mean, scale, weight = call["moments"][0], call["moments"][1], call["weight"]
    if weight is not None:
        scale = scale * weight
        # as_strided makes Inductor store the scale. With a fifth tensor to read, it would store z.
        if isinstance(channels := weight.size(0), int):  # a symbol's node may come later than this
            scale = scale.as_strided([channels], [1])
    z = (widened(input) - mean.view(shape)) * scale.view(shape)
    if call["bias"] is not None:
        z = z + call["bias"].view(shape)
    activated = activate(z, options["activation"], options["slope"])
    return masked(activated, call["mask"]).to(input.dtype)


def _replaceable_uses(value: fx.Node, results: set[fx.Node]) -> list[fx.Node]:
    """Its users in backward, if all that they compute is continuous until it meets a gradient.

    Until then it must not meet the `results` that forward computed from the output as it was
    rounded, since a difference such as logsumexp's exp(value - result) would magnify that rounding.
    """
    users = [each for each in value.users if is_backward_node(each)]
    if not users or not all(map(_is_continuous, users)):
        return []
    gradients = _reached(filter(is_backward_node, value.graph.find_nodes(op="placeholder")))
    factors = _reached(set(users) - gradients, lambda node, _: node not in gradients)
    readers = (each for factor in factors for each in factor.users)
    return users if factors.isdisjoint(results) and all(map(_is_continuous, readers)) else []


def _is_function_of(node: fx.Node, values: set[fx.Node]) -> bool:
    return not is_backward_node(node) and _is_continuous(node) and {*node.all_input_nodes} <= values


def _is_continuous(node: fx.Node) -> bool:
    namespace, name, *_ = f"{node.target}.".split(".")
    is_listed = namespace in ("aten", "prims") and name in _CONTINUOUS
    return is_listed and node.meta["val"].is_floating_point() and "rounding_mode" not in node.kwargs


def _reached(
    starts: Iterable[fx.Node], admits: Callable[[fx.Node, set[fx.Node]], bool] = lambda *_: True
) -> set[fx.Node]:
    """`starts` and their users, and so on. `admits` is asked with the nodes found so far."""
    pending = list(starts)
    found = set(pending)
    while pending:
        new = [each for each in pending.pop().users if each not in found and admits(each, found)]
        found.update(new)
        pending += new
    return found
