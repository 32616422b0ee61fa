"""What a training step does that its model's attributes don't show."""

from typing import Any

import torch
import torch.distributed as dist

from .._common import torch_compat
from .._exchange.groups import route_of
from .trees import is_plain


class Observer(torch_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator
        self.in_backward = False
        self.groups: dict[dist.ProcessGroup, None] = {}  # that run collectives, in order
        self.read_in_backward: set[int] = set()  # storages, by address
        self.backward_is_random = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled parts run as they will in the capture

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "") in ("syncnorm", "c10d", "_c10d_functional"):
            self._note_groups(
                dict(zip(torch_compat.arguments_of(func), args, strict=False)) | kwargs
            )
        if not self.in_backward:
            return func(*args, **kwargs)
        tensors = filter(is_plain, torch_compat.pytree.tree_leaves((args, kwargs)))
        self.read_in_backward.update(each.untyped_storage().data_ptr() for each in tensors)
        before = self._generator.get_state()
        result = func(*args, **kwargs)
        self.backward_is_random |= not torch.equal(before, self._generator.get_state())
        return result

    def _note_groups(self, arguments: dict[str, Any]) -> None:
        if arguments.get("route") == route_of("peer"):
            return  # its kernels don't mind whether a graph has launched them
        for name, value in arguments.items():
            if name in ("group", "group_name") and isinstance(value, str):
                self.groups[torch_compat.group_named(value)] = None
            elif (group := torch_compat.group_in(value)) is not None:
                self.groups[group] = None
