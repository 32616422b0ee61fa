"""Keeping ranks in step. NCCL requires a collective to be replayed on all of them, or on none.

Ranks vote through the group's store, and only on a capture and on a call that they can't replay.
So a step that replays sends nothing.
"""

import time

import torch.distributed as dist

from .._common import torch_compat
from .._exchange.store import fresh_store, seconds_from

TIMEOUT_VARIABLE = "SYNCNORM_GRAPH_TIMEOUT"
_DEFAULT_SECONDS = 60.0
_AGREED = "agreed"


class Ranks:
    """The ranks of the groups whose collectives a graph holds. All of them construct it."""

    def __init__(self, groups: list[dist.ProcessGroup]) -> None:
        shared = [group for group in groups if group.size() > 1]
        self._timeout = min(map(torch_compat.timeout_seconds, shared), default=0.0)
        self._stores = [(fresh_store(group, self._timeout), group.size()) for group in shared]
        # Ranks that replayed wait in NCCL meanwhile, and its timeout would name no cause.
        self._patience = seconds_from(TIMEOUT_VARIABLE) or min(_DEFAULT_SECONDS, self._timeout / 2)
        self.calls = 0  # that have replayed, or that all ranks have run eagerly

    def report_failure(self, error: BaseException) -> None:
        for store, _ in self._stores:
            _decide(store, "capture", f"rank {dist.get_rank()} failed to capture: {error}")

    def await_captures(self) -> None:
        late = f"a rank didn't finish its capture within {self._timeout:g} s"
        self._vote("capture", self._timeout, if_late=late)

    def agree_to_run_eagerly(self, reason: str) -> None:
        if not self._stores:
            return
        alone = (
            f"rank {dist.get_rank()} can't replay this call, because {reason}. NCCL requires all "
            f"ranks to replay or none, and not all came to run it eagerly within "
            f"{self._patience:g} s ({TIMEOUT_VARIABLE}). Make such a call on all ranks or on none; "
            f"for an epoch's last batch, use a DistributedSampler."
        )
        self._vote(str(self.calls), self._patience, if_late=alone)
        self.calls += 1

    def _vote(self, topic: str, seconds: float, *, if_late: str) -> None:
        """Returns once all ranks have voted, or raises the first objection."""
        deadline = time.monotonic() + seconds
        for store, size in self._stores:
            if store.add(topic, 1) == size:
                _decide(store, topic, _AGREED)
        for store, _ in self._stores:
            start = time.monotonic()
            while not store.check([f"{topic}/outcome"]) and time.monotonic() < deadline:
                time.sleep(min((time.monotonic() - start) / 10, 0.1))
            if (outcome := _decide(store, topic, if_late)) != _AGREED:
                raise RuntimeError(f"syncnorm.graphed: {outcome}")


def _decide(store: dist.Store, topic: str, outcome: str) -> str:
    """The first outcome stands, so that no rank goes ahead as another gives up."""
    return store.compare_set(f"{topic}/outcome", "", outcome).decode()
