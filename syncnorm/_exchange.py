"""Which process group, if any, a call exchanges its statistics over."""

from typing import Literal, TypeAlias

import torch.distributed as dist

Exchange: TypeAlias = Literal["auto", "collective", "peer"]


def check_exchange(exchange: Exchange) -> None:
    if exchange == "peer":
        raise NotImplementedError("exchange='peer' is not implemented; use 'auto' or 'collective'")
    if exchange not in ("auto", "collective"):
        raise ValueError(f"exchange must be 'auto', 'collective' or 'peer', but got {exchange!r}")


def group_name(process_group: dist.ProcessGroup | None, exchange: Exchange) -> str | None:
    """The name that the operators know the group by, or None where nothing is to be exchanged."""
    group = dist.group.WORLD if process_group is None else process_group
    if group is None:
        if exchange == "auto":
            return None
        raise RuntimeError(
            f"exchange={exchange!r} needs a process group: "
            f"call torch.distributed.init_process_group first, or use exchange='auto'"
        )
    if not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of the layer's process_group")
        raise TypeError(f"process_group must be a ProcessGroup or None, but got {group!r}")
    return None if exchange == "auto" and group.size() == 1 else group.group_name
