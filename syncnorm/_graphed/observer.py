"""What a training step does that its model's attributes don't show."""

from typing import Any

import torch
import torch.distributed as dist

from .._common import torch_compat
from .._exchange.groups import route_of
from .trees import is_plain

_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Observer(torch_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator
        self.in_backward = False
        # Those that it communicates over, in order, and whether by collectives, or only by peer.
        self.groups: dict[dist.ProcessGroup, bool] = {}
        self.exchanges = False  # in a batch norm of ours
        self.copies_across_devices = False
        self.read_in_backward: set[int] = set()  # storages, by address
        self.backward_is_random = False
        self.may_read_values = False  # on the host
        self.may_draw = False  # random numbers, from any generator

    def collective_groups(self) -> list[dist.ProcessGroup]:
        return [group for group, is_collective in self.groups.items() if is_collective]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled parts run as they will in the capture

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        namespace = getattr(func, "namespace", "")
        if namespace in ("syncnorm", "c10d", "_c10d_functional"):
            names = torch_compat.arguments_of(func)
            self._note_groups(namespace, dict(zip(names, args, strict=False)) | kwargs)
        tags = getattr(func, "tags", ())
        self.may_read_values |= not _READ_BY_HOST.isdisjoint(tags)
        self.may_draw |= torch.Tag.nondeterministic_seeded in tags
        before = self._generator.get_state()
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "").partition(".")[0] in ("copy_", torch_compat.CAST_OPERATOR):
            self.copies_across_devices |= len({t.device for t in _tensors_in(args, result)}) > 1
        if self.in_backward:
            storages = (each.untyped_storage() for each in _tensors_in(args, kwargs))
            self.read_in_backward.update(each.data_ptr() for each in storages)
            self.backward_is_random |= not torch.equal(before, self._generator.get_state())
        return result

    def _note_groups(self, namespace: str, arguments: dict[str, Any]) -> None:
        is_collective = arguments.get("route") != route_of("peer")
        for name, value in arguments.items():
            is_name = name in ("group", "group_name") and isinstance(value, str)
            group = torch_compat.group_named(value) if is_name else torch_compat.group_in(value)
            if group is not None:
                self.groups[group] = self.groups.get(group, False) or is_collective
                self.exchanges |= namespace == "syncnorm"


def _tensors_in(*values: Any) -> list[torch.Tensor]:
    return list(filter(is_plain, torch_compat.pytree.tree_leaves(values)))
