"""Lets a compiled backward recompute a norm's output, where only pointwise code reads it.

Inductor does so for torch's norms, as for an activation that follows or for the gate's gradient in
a squeeze-and-excite block. It can't see into our stages, and would save the output as well as the
input. Each family says how its output follows from what its backward keeps anyway.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from .precision import widened
from .torch_compat import is_backward_node, pytree, traced_inputs_without_grad, traced_node

# Inductor fuses these, and they bear a recomputed value that differs by a rounding. A comparison of
# two tensors doesn't: the gradient of amax would find no value that equals the maximum.
_CONTINUOUS = {
    *("add", "sub", "mul", "div", "neg", "reciprocal", "pow", "exp", "expm1", "log1p", "erf"),
    *("sigmoid", "tanh", "sin", "cos", "relu", "clamp", "clamp_min", "clamp_max"),
    *("where", "clone", "convert_element_type", "alias", "view", "permute", "expand", "squeeze"),
    *("unsqueeze", "select", "slice", "split", "split_with_sizes"),
}
# These find the side of an activation's kink. Within a rounding of it, either side will do.
_KINKS = {
    *(f"aten.{name}.Scalar" for name in ("gt", "ge", "lt", "le")),
    *("aten.bitwise_and.Tensor", "aten.bitwise_or.Tensor", "aten.logical_and.default"),
}


def affine_map(input: Tensor, mean: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    """(input - mean) * factor + offset, whose operands have shape (C,) or (N, C)."""

    def spread(values: Tensor) -> Tensor:
        return values[(..., *[None] * (input.dim() - 2))]

    z = (widened(input) - spread(mean)) * spread(factor)
    return z if offset is None else z + spread(offset)


def stored(values: Tensor) -> Tensor:
    """Makes Inductor store a computed operand of `affine_map`. With five to read, it stores z."""
    return values.flatten().as_strided([values.numel()], [1]).view(values.shape)


def recompute_output(mode: Any, stage: fx.Node, compute: Callable[[], Tensor]) -> None:
    """`compute` gives the first result of `stage`, a node in forward, in torch's operators.

    Call this as the norm's backward is traced, when that of the output's users has been.
    """
    output = next(each for each in stage.users if each.args[1] == 0)
    uses = _replaceable_uses(output, _changeable(mode))
    if not any(uses.values()):
        return
    with mode:
        copies = {output: traced_node(mode, compute().to(output.meta["val"].dtype))}
    for value in list(uses)[1:]:
        copies[value] = _copy(value, copies, like=copies[output])
    for value, copy in copies.items():
        for user in uses[value]:
            _move_before(copy, user)
            user.replace_input_with(value, copy)


def _changeable(mode: Any) -> set[fx.Node]:
    """The graph's inputs that may be buffers, and what the partitioner may recompute from them.

    If forward updates one in place after reading it, backward would get the new value.
    """

    def is_cheap(node: fx.Node, _: set[fx.Node]) -> bool:
        return _is_pointwise(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())

    return _reached(traced_inputs_without_grad(mode), is_cheap)


def _replaceable_uses(output: fx.Node, changeable: set[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """The output and pointwise functions of it, in order, each with its users in backward.

    All that those compute must be pointwise until it meets a gradient. Until then it must not meet
    the other results that forward computed from the output as it was rounded, since a difference
    such as logsumexp's exp(value - result) would magnify that rounding.
    """
    unusable = _reached([output]) | changeable  # as the other operand of such a function

    def is_value(node: fx.Node, found: set[fx.Node]) -> bool:
        is_function = unusable.intersection(node.all_input_nodes) <= found
        return is_function and not is_backward_node(node) and _is_pointwise(node)

    values = _reached([output], is_value)
    others = {each for value in values for each in value.users if not is_backward_node(each)}
    results = _reached(others - values)
    gradients = _reached(filter(is_backward_node, output.graph.find_nodes(op="placeholder")))
    uses: dict[fx.Node, list[fx.Node]] = {}
    for value in sorted(values):
        if value is not output and uses.keys().isdisjoint(value.all_input_nodes):
            continue  # it follows from values that are saved anyway
        users = [each for each in value.users if is_backward_node(each)]
        factors = _reached(set(users) - gradients, lambda node, _: node not in gradients)
        readers = [*users, *(each for factor in factors for each in factor.users)]
        if factors.isdisjoint(results) and all(map(_is_pointwise, readers)):
            uses[value] = users
    return uses


def _copy(node: fx.Node, copies: dict[fx.Node, fx.Node], *, like: fx.Node) -> fx.Node:
    """It reads `copies` where there are any. The partitioner drops a copy that nothing uses."""
    target: Any = node.target
    call: Any = fx.map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
    copy = node.graph.call_function(target, *call)
    arguments, keywords = fx.map_arg(call, lambda each: each.meta["val"])
    copy.meta = like.meta | {"val": target(*arguments, **keywords)}
    copy.meta.pop("tensor_meta", None)
    return copy


def _move_before(node: fx.Node, user: fx.Node) -> None:
    """With all that it needs, which may include the node of a symbolic size."""
    if node > user:
        for each in node.all_input_nodes:
            _move_before(each, user)
        user.prepend(node)


def _is_pointwise(node: fx.Node) -> bool:
    if node.target is operator.getitem or str(node.target) in _KINKS:
        return True
    namespace, name, *_ = f"{node.target}.".split(".")
    is_listed = namespace in ("aten", "prims") and name in _CONTINUOUS
    if not is_listed or "rounding_mode" in node.kwargs:
        return False
    return all(each.is_floating_point() for each in pytree.tree_leaves(node.meta["val"]))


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
