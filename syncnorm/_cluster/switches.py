"""syncnorm's own variables, which Open MPI gives only to the ranks on mpirun's machine."""

import os
from collections.abc import Sequence

_NAMES = (
    "SYNCNORM_DEBUG",
    "SYNCNORM_DEBUG_TIMEOUT",
    "SYNCNORM_PEER_TIMEOUT",
    "SYNCNORM_GRAPH_TIMEOUT",
)


def is_debugging() -> bool:
    return os.environ.get("SYNCNORM_DEBUG", "") not in ("", "0")


def own() -> dict[str, str]:
    return {name: text for name in _NAMES if (text := os.environ.get(name))}


def refusal(of_ranks: Sequence[dict[str, str]]) -> str | None:
    """A rank that debugs waits at each exchange for all the others to do so."""
    rank_with = {
        switches["SYNCNORM_DEBUG"] != "0": rank
        for rank, switches in enumerate(of_ranks)
        if "SYNCNORM_DEBUG" in switches
    }
    if len(rank_with) < 2:
        return None
    return (
        f"SYNCNORM_DEBUG is on for rank {rank_with[True]}, but off for rank {rank_with[False]}: "
        f"set it alike on every rank."
    )


def adopt(of_ranks: Sequence[dict[str, str]]) -> None:
    """Take each variable that this rank lacks from the first rank that has it."""
    for switches in of_ranks:
        os.environ.update(switches | own())
