"""Agreeing on an empty part of a store that may still hold the keys of a failed attempt.

torchrun's restart count can't name it, since each node counts only the failures that it saw itself.
So each other rank draws a ticket that was never drawn before, and rank 0 answers with a fresh name.
"""

import uuid
from collections.abc import Callable

import torch.distributed as dist

MissingRanks = Callable[[], list[int]]


def announce(store: dist.Store, size: int, pause: Callable[[MissingRanks], None]) -> dist.Store:
    """For rank 0. `pause` is called between polls, and raises to give up."""
    name, answered = uuid.uuid4().hex, 0
    arrivals = {rank: f"{name}/arrived/{rank}" for rank in range(1, size)}
    while not store.check(list(arrivals.values())):
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"ticket/{ticket}", name)
        answered = drawn
        pause(lambda: [rank for rank, key in arrivals.items() if not store.check([key])])
    return dist.PrefixStore(name, store)


def learn(store: dist.Store, rank: int, await_value: Callable[[str], bytes]) -> dist.Store:
    name = await_value(f"ticket/{store.add('tickets', 1)}").decode()
    store.set(f"{name}/arrived/{rank}", "")
    return dist.PrefixStore(name, store)
