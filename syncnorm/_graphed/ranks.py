"""Keeping ranks in step. NCCL requires a collective to be replayed on all of them, or on none.

Ranks vote through the group's store, and only on a capture and on a call that they can't replay.
So a step that replays sends nothing.
"""

import time
from typing import NamedTuple

import torch.distributed as dist

from .._common import torch_compat
from .._exchange.store import fresh_store, seconds_from

TIMEOUT_VARIABLE = "SYNCNORM_GRAPH_TIMEOUT"
_DEFAULT_SECONDS = 60.0
_AGREED = "agreed"


class _Voters(NamedTuple):
    store: dist.Store
    size: int


class Ranks:
    """The ranks that a graph communicates with. All of them construct it."""

    def __init__(self, groups: dict[dist.ProcessGroup, bool]) -> None:
        """`groups` says of each whether its ranks must all replay or none."""
        shared = [group for group in groups if group.size() > 1]
        self._timeout = min(map(torch_compat.timeout_seconds, shared), default=0.0)
        voters = {each: _Voters(fresh_store(each, self._timeout), each.size()) for each in shared}
        self._all = list(voters.values())
        self._in_step = [voters[each] for each in shared if groups[each]]
        # Ranks that replayed wait in NCCL meanwhile, and its timeout would name no cause.
        self._patience = seconds_from(TIMEOUT_VARIABLE) or min(_DEFAULT_SECONDS, self._timeout / 2)
        self._last_topic = "none"
        self.calls = 0  # that have replayed, or that all ranks have run eagerly

    def report_failure(self, error: BaseException) -> None:
        for store, _ in self._all:
            _decide(store, "capture", f"rank {dist.get_rank()} failed: {error}")

    def await_captures(self) -> None:
        late = f"a rank didn't finish its capture within {self._timeout:g} s"
        _vote(self._all, "capture", self._timeout, if_late=late)

    def agree_to_run_eagerly(self, reason: str) -> None:
        if not self._in_step:
            return
        alone = (
            f"rank {dist.get_rank()} can't replay this call, because {reason}. All ranks must "
            f"replay or none, and not all came to run it eagerly within {self._patience:g} s "
            f"({TIMEOUT_VARIABLE}). Make such a call on all ranks or on none; for an epoch's last "
            f"batch, use a DistributedSampler."
        )
        topic = str(self.calls)
        for store in _vote(self._in_step, topic, self._patience, if_late=alone):
            store.delete_key(self._last_topic)  # every rank is past it
            store.delete_key(f"{self._last_topic}/outcome")
        self._last_topic = topic
        self.calls += 1


def _vote(groups: list[_Voters], topic: str, seconds: float, *, if_late: str) -> list[dist.Store]:
    """Waits for all votes, or raises the first objection. Returns where this rank's came last."""
    start = time.monotonic()
    completed = [store for store, size in groups if store.add(topic, 1) == size]
    for store in completed:
        _decide(store, topic, _AGREED)
    for store, _ in groups:
        while not store.check([f"{topic}/outcome"]) and time.monotonic() - start < seconds:
            time.sleep(min((time.monotonic() - start) / 10, 0.1))
        if (outcome := _decide(store, topic, if_late)) != _AGREED:
            raise RuntimeError(f"syncnorm.graphed: {outcome}")
    return completed


def _decide(store: dist.Store, topic: str, outcome: str) -> str:
    """The first outcome stands, so that no rank goes ahead as another gives up."""
    return store.compare_set(f"{topic}/outcome", "", outcome).decode()
