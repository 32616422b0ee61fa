"""Every rank's small value, through the group's store.

A collective could neither time out by itself nor say who is missing, and might meet one of another
size.
"""

import json
import math
import os
import time
from typing import Any

import torch.distributed as dist


def seconds_from(variable: str) -> float | None:
    """The time limit that an environment variable sets, if it is set."""
    text = os.environ.get(variable)
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{variable} must be a positive number of seconds: {text!r}")
    return seconds


def gather(group: dist.ProcessGroup, topic: str, own: Any, seconds: float) -> dict[int, Any]:
    """By global rank; None for a rank that didn't come in time. Values travel as JSON."""
    # torchrun's store outlives a restart, with whatever the failed attempt left in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"syncnorm/{topic}/{attempt}", group.get_group_store())
    own_rank = dist.get_rank()
    turn = store.add(f"turns/{own_rank}", 1)
    keys = {rank: f"{turn}/{rank}" for rank in dist.get_process_group_ranks(group)}
    store.set(keys[own_rank], json.dumps(own))
    store.delete_key(f"{turn - 2}/{own_rank}")  # every rank has since come to the next

    # Polled, since a store's wait logs its timeout and holds the connection meanwhile.
    start = time.monotonic()
    while not store.check(list(keys.values())):
        waited = time.monotonic() - start
        if waited > seconds:
            break
        time.sleep(min(waited / 10, 0.1))
    else:
        return dict(zip(keys, map(json.loads, store.multi_get(list(keys.values()))), strict=True))
    return {
        rank: json.loads(store.get(key)) if store.check([key]) else None
        for rank, key in keys.items()
    }


def listed(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16]))
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"
