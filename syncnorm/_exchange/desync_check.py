"""SYNCNORM_DEBUG: before each exchange, the ranks tell each other which one they have reached."""

from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._common.torch_compat import group_named
from .layer_tags import FIRST_NAMED_TAG
from .store import gather, listed, seconds_from

DEFAULT_SECONDS = 60.0


class _Place(NamedTuple):
    tag: int
    channels: int
    description: str


def check_desync(group_name: str, tag: int, channels: int, description: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # nothing is sent now, and the other ranks may be replaying theirs
    seconds = seconds_from("SYNCNORM_DEBUG_TIMEOUT") or DEFAULT_SECONDS
    own = _Place(tag, channels, description)
    try:
        places = gather(group_named(group_name), "desync_check", own, seconds)
    except dist.DistError as error:
        raise RuntimeError(
            f"syncnorm: rank {dist.get_rank()} lost the job's store before {own.description}. "
            f"The process that hosts it, rank 0 or its launcher, has ended."
        ) from error
    missing = [rank for rank, place in places.items() if place is None]
    present = {rank: _Place(*place) for rank, place in places.items() if place is not None}
    if not missing and _are_one_exchange(present.values()):
        return

    ranks_at: dict[str, list[int]] = {}
    for rank, place in present.items():
        ranks_at.setdefault(place.description, []).append(rank)
    lines = [f"{listed(ranks)}: at {description}" for description, ranks in ranks_at.items()]
    if missing:
        lines.append(
            f"{listed(missing)}: no exchange within {seconds:g} s (SYNCNORM_DEBUG_TIMEOUT)"
        )
    raise RuntimeError(
        "\n  ".join(["syncnorm: the ranks are not at the same exchange.", *lines])
        + "\nA rank may have skipped a layer or its backward, have the layer in eval mode or at "
        "another width, have run out of data, or have died."
    )


def _are_one_exchange(places: Collection[_Place]) -> bool:
    kinds = {(place.tag % 2, place.channels) for place in places}
    named = {place.tag for place in places if place.tag >= FIRST_NAMED_TAG}
    return len(kinds) == 1 and len(named) <= 1
