"""Which process group, if any, a call exchanges its statistics over."""

import dataclasses
import types
import uuid
from typing import Any, Literal, TypeAlias, get_args

import torch
import torch.distributed as dist

from .._common.torch_compat import default_group, is_alive, run_while_tracing
from .group_hooks import ENDING_METHODS, add_hook

Exchange: TypeAlias = Literal["auto", "collective", "peer", "local"]
# The operators take a place here: a value of Route in csrc/ops/batch_norm/call.h.
ROUTES = get_args(Exchange)

# Its name changes as a default group ends, which has torch.compile check the groups again.
_job = types.SimpleNamespace(name="first")


@dataclasses.dataclass(frozen=True)
class MissingGroup:
    """A loaded layer's `process_group`: a group belongs to one job. Pickles hold this name."""

    size: int


class _GroupHolder:
    """A group in a layer's state: a copy shares it, and a pickle leaves it out."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_GroupHolder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group is dist.group.WORLD:
            return type(None), ()
        return MissingGroup, (self.group.size(),)


def holder_of(value: Any) -> Any:
    return _GroupHolder(value) if isinstance(value, dist.ProcessGroup) else value


def held_by(value: Any) -> Any:
    return value.group if isinstance(value, _GroupHolder) else value


def route_of(exchange: Exchange) -> int:
    if exchange not in ROUTES:
        raise ValueError(
            f"exchange must be 'auto', 'collective', 'peer' or 'local', but got {exchange!r}"
        )
    return ROUTES.index(exchange)


def group_name(process_group: dist.ProcessGroup | None, exchange: Exchange) -> str | None:
    """The name that the operators know the group by, or None where nothing is to be exchanged."""
    if exchange == "local":
        return None
    group = default_group() if process_group is None else process_group
    if group is None:
        if exchange == "auto":
            return None
        raise RuntimeError(
            f"exchange={exchange!r} needs a process group: "
            f"call torch.distributed.init_process_group first, or use exchange='auto'"
        )
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, MissingGroup):
            raise RuntimeError(
                f"this layer was saved with a process group of {group.size} ranks, which a file "
                f"can't hold. Before training, call syncnorm.convert(model, group), or set each "
                f"layer's process_group; None means all ranks."
            )
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of the layer's process_group")
        raise TypeError(f"process_group must be a ProcessGroup or None, but got {group!r}")
    if process_group is not None and not _is_alive(group):
        default = default_group()
        if default is not None and default.group_name == group.group_name:
            group = default  # as in a pickle, a default group stands for all ranks
        elif exchange == "auto" and group.size() == 1:
            return None
        else:
            raise RuntimeError(
                "this layer's process_group has been destroyed. Set each layer's process_group "
                "to a new one; None means all ranks."
            )
    # A compiled graph may outlive its group, and later meet a larger one of that name.
    if exchange == "auto" and not torch.compiler.is_dynamo_compiling() and group.size() == 1:
        return None
    return group.group_name


def _is_alive(group: dist.ProcessGroup) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return _is_alive_in_job(group, _job.name)
    return is_alive(group)


@run_while_tracing
def _is_alive_in_job(group: dist.ProcessGroup, job_name: str) -> bool:
    add_hook(_note_end)
    return is_alive(group)


def _note_end(method: str, group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> None:
    if method in ENDING_METHODS and group is default_group():
        _job.name = uuid.uuid4().hex
