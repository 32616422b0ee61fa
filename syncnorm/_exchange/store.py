"""Ranks agreeing through the group's store, which may still hold an earlier job's keys.

A collective could neither time out by itself nor say who is missing, and might meet one of another
size.
"""

import itertools
import json
import math
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from .._cluster import fresh_keys

# For each group and topic: a number that no other user of the store has had, and the turns to come.
_sessions: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, tuple[int, Iterator[int]]]] = (
    weakref.WeakKeyDictionary()
)


class _Greeting(NamedTuple):
    ticket: int
    seen: int  # the latest ticket that any rank had drawn
    value: Any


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
    store = dist.PrefixStore(f"syncnorm/{topic}", group.get_group_store())
    ranks, own_rank = dist.get_process_group_ranks(group), dist.get_rank()
    sessions, start = _sessions.setdefault(group, {}), time.monotonic()
    if topic not in sessions:
        greetings = _handshake(store, ranks, own, _polls(start, seconds))
        if len(greetings) < len(ranks):
            return {rank: greetings[rank].value if rank in greetings else None for rank in ranks}
        # Go on to a turn all the same: nobody then leaves while its greeting is still needed.
        sessions[topic] = (max(each.ticket for each in greetings.values()), itertools.count())

    session, turns = sessions[topic]
    turn = next(turns)
    keys = {rank: f"{session}/{turn}/{rank}" for rank in ranks}
    store.set(keys[own_rank], json.dumps(own))
    store.delete_key(f"{session}/{turn - 2}/{own_rank}")  # every rank has since come to the next
    for is_last in _polls(start, seconds):
        if values := _read(store, keys, partly=is_last):
            break
    return {rank: values.get(rank) for rank in ranks}


def fresh_store(group: dist.ProcessGroup, seconds: float) -> dist.Store:
    """An empty part of the group's store. Unlike `gather`, this suits a group of any size."""
    store = dist.PrefixStore("syncnorm/fresh", group.get_group_store())
    ranks, polls = dist.get_process_group_ranks(group), _polls(time.monotonic(), seconds)

    def pause(missing: fresh_keys.MissingRanks) -> None:
        if next(polls):
            absent = listed([ranks[index] for index in missing()])
            raise RuntimeError(f"{absent} did not come within {seconds:g} s")

    def await_value(key: str) -> bytes:
        while not store.check([key]):
            pause(lambda: [0])
        return store.get(key)

    if group.rank() == 0:
        return fresh_keys.announce(store, len(ranks), pause)
    return fresh_keys.learn(store, group.rank(), await_value)


def _handshake(
    store: dist.Store, ranks: list[int], own: Any, polls: Iterator[bool]
) -> dict[int, _Greeting]:
    """The greetings of the ranks that are here now.

    The store may hold those of an attempt before torchrun's restart, or of a destroyed group. The
    restart count can't tell, since each node counts only the failures that it saw itself. So each
    rank draws a ticket, and writes its greeting anew whenever a later one has been drawn. A
    greeting that has seen our ticket was written after we came.
    """
    keys = {rank: f"greeting/{rank}" for rank in ranks}
    ticket = seen = store.add("tickets", 1)

    def greet() -> None:
        store.set(keys[dist.get_rank()], json.dumps(_Greeting(ticket, seen, own)))

    greet()
    for is_last in polls:
        found = _read(store, keys, partly=is_last)
        greetings = {rank: _Greeting(*fields) for rank, fields in found.items()}
        if (drawn := store.add("tickets", 0)) > seen:  # after reading, to cover all that was read
            seen = drawn
            greet()
        fresh = {rank: each for rank, each in greetings.items() if each.seen >= ticket}
        if len(fresh) == len(ranks):
            break
    return fresh


def _polls(start: float, seconds: float) -> Iterator[bool]:
    """Whether each poll is the last. A store's own wait logs its timeout, and blocks the store."""
    while (waited := time.monotonic() - start) <= seconds:
        yield False
        time.sleep(min(waited / 10, 0.1))
    yield True


def _read(store: dist.Store, keys: dict[int, str], *, partly: bool) -> dict[int, Any]:
    """Every rank's value, or none. `partly` gives whichever are there, at a request for each."""
    if partly:
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    elif not store.check(list(keys.values())):
        return {}
    return dict(zip(keys, map(json.loads, store.multi_get(list(keys.values()))), strict=True))


def listed(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16]))
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"
