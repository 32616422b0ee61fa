"""A second communicator for each group, which carries nothing but batch norm's all-reduces.

A communicator pairs the ranks' collectives by their order. On the group's own, an exchange would
wait behind DDP's buckets, and could meet one on a rank that uses other parameters.
"""

import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._common import torch_compat
from .group_hooks import ENDING_METHODS, add_hook
from .store import fresh_store

# None once the group has ended. It then takes the exchange itself, and fails as it does any other.
communicators: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None] = (
    weakref.WeakKeyDictionary()
)
_locks: weakref.WeakKeyDictionary[dist.ProcessGroup, threading.Lock] = weakref.WeakKeyDictionary()


def connect_communicator(group_name: str) -> Any:
    """The operators call this at a group's first all-reduce. None means the group, this once."""
    group = torch_compat.group_named(group_name)
    with _locks.setdefault(group, threading.Lock()):
        if group not in communicators and torch_compat.can_duplicate(group):
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return None  # NCCL can't start a communicator now
            communicators[group] = _connect(group)
    return (communicators.get(group) or group).boxed()


def _connect(group: dist.ProcessGroup) -> dist.ProcessGroup:
    add_hook(_pass_on)
    try:
        store = fresh_store(group, torch_compat.timeout_seconds(group))
        return torch_compat.duplicate_group(group, store)
    except RuntimeError as error:
        raise RuntimeError(
            f"syncnorm: the group's first exchange failed to connect its ranks: {error}\n"
            f"If a rank has died or left, its own output says why; SYNCNORM_DEBUG=1 names it."
        ) from error


def _pass_on(method: str, group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> None:
    if (communicator := communicators.get(group)) is None:
        return
    if method in ENDING_METHODS:
        communicators[group] = None
    if method == "abort":  # NCCL's may wait for a kernel that only the group's own abort will end
        threading.Thread(target=communicator.abort).start()
    else:
        getattr(communicator, method)(*arguments, **keywords)
