"""A call's arguments and results: tensors and constants, in nested containers."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.torch_compat import pytree

CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum),
    *(torch.dtype, torch.device, torch.Size),
)
_TENSOR = object()  # a tensor's place among the leaves


def is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and value.layout is torch.strided and not value.is_nested


class Tree:
    """`layout` is all that a graph fixes: everything but the tensors' values and strides."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(value)
        self.tensors: list[Tensor] = list(filter(is_plain, leaves))
        self._leaves = [_TENSOR if is_plain(leaf) else leaf for leaf in leaves]
        self.layout = self._structure, list(map(_describe, leaves))

    def check(self, root: str, device: torch.device) -> None:
        for name, leaf in self._named(root, self.filled(self.tensors)):
            if not is_plain(leaf) and not isinstance(leaf, CONSTANTS):
                raise TypeError(
                    f"syncnorm.graphed: {name} is a {type(leaf).__name__}, but a graph takes and "
                    f"gives only dense tensors, numbers, strings and None, in tuples, lists and "
                    f"dicts"
                )
            if is_plain(leaf) and leaf.device != device:
                raise ValueError(f"syncnorm.graphed: {name} is on {leaf.device}, not on {device}")

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """New containers with the same constants, and these tensors."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def difference_from(self, sample: "Tree") -> str:
        if self._structure != sample._structure:
            return "the arguments differ from the sample's in their number, keywords or nesting"
        names = (name for name, _ in self._named("", self.filled(self.tensors)))
        triples = zip(names, self.layout[1], sample.layout[1], strict=True)
        name, own, other = next(each for each in triples if each[1] != each[2])
        return f"{name} differs from the sample's: it is {own}, and not {other}"

    @staticmethod
    def _named(root: str, value: Any) -> list[tuple[str, Any]]:
        found, _ = pytree.tree_flatten_with_path(value)
        return [((root + pytree.keystr(path)).lstrip("."), leaf) for path, leaf in found]


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def arguments_tree(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    return Tree(_Arguments(args, {name: kwargs[name] for name in sorted(kwargs)}))


def _describe(leaf: Any) -> str:
    if is_plain(leaf):
        needs_grad = " that requires grad" if leaf.requires_grad else ""
        return f"a {leaf.dtype} tensor of shape {tuple(leaf.shape)} on {leaf.device}{needs_grad}"
    return repr(leaf) if isinstance(leaf, CONSTANTS) else f"a {type(leaf).__name__}"
