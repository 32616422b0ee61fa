"""A second communicator for each group, which carries nothing but batch norm's all-reduces.

A communicator pairs the ranks' collectives by their order. On the group's own, an exchange would
wait behind DDP's buckets, and could meet one on a rank that uses other parameters.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._common import torch_compat
from .group_hooks import ENDING_METHODS, before_method
from .store import fresh_store

communicators: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = (
    weakref.WeakKeyDictionary()
)


def connect_communicator(group_name: str) -> Any:
    """The operators call this at a group's first all-reduce. None means the group, this once."""
    group = torch_compat.group_named(group_name)
    if not torch_compat.can_duplicate(group):
        return group.boxed()
    if group not in communicators:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None  # NCCL can't start a communicator now
        for method in (*ENDING_METHODS, "set_timeout"):
            before_method(method, _pass_on)
        try:
            store = fresh_store(group, torch_compat.timeout_seconds(group))
            communicators[group] = torch_compat.duplicate_group(group, store)
        except RuntimeError as error:
            raise RuntimeError(
                f"syncnorm: the group's first exchange failed to connect its ranks: {error}\n"
                f"If a rank has died or left, its own output says why; SYNCNORM_DEBUG=1 names it."
            ) from error
    return communicators[group].boxed()


def _pass_on(method: str, group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> None:
    find = communicators.pop if method in ENDING_METHODS else communicators.get
    if communicator := find(group, None):
        getattr(communicator, method)(*arguments, **keywords)
