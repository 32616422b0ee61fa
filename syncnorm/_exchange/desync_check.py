"""SYNCNORM_DEBUG: before each exchange, the ranks tell each other which one they have reached."""

import itertools
import string
import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._common.torch_compat import group_named
from .layer_tags import FIRST_NAMED_TAG, instances
from .store import gather, listed, seconds_from

DEFAULT_SECONDS = 60.0
_SAMPLED_CHANNELS = 32
# Of a channel's mean and deviation, between ranks whose kernels round differently.
_TOLERANCE = 1e-5


class _Place(NamedTuple):
    tag: int
    channels: int
    description: str
    instance: int  # in forward: which of the rank's layers with that name, from 1; 0 if unknown
    instances: int
    moments: list[list[float]] | None  # in backward: some of its forward's, which all ranks share


# For each group and tag, the instances that have met in an exchange, by rank.
_met: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, set[tuple[int, ...]]]] = (
    weakref.WeakKeyDictionary()
)


def check_desync(
    group_name: str,
    tag: int,
    channels: int,
    description: str,
    instance: int = 0,
    moments: Tensor | None = None,
) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # nothing is sent now, and the other ranks may be replaying theirs
    seconds, group = (
        seconds_from("SYNCNORM_DEBUG_TIMEOUT") or DEFAULT_SECONDS,
        group_named(group_name),
    )
    sample = None if moments is None else moments[:, :: 1 + channels // _SAMPLED_CHANNELS].tolist()
    own = _Place(tag, channels, description, instance, instances[tag], sample)
    try:
        places = gather(group, "desync_check", own, seconds)
    except dist.DistError as error:
        raise RuntimeError(
            f"syncnorm: rank {dist.get_rank()} lost the job's store before {own.description}. "
            f"The process that hosts it, rank 0 or its launcher, has ended."
        ) from error
    missing = [rank for rank, place in places.items() if place is None]
    present = {rank: _Place(*place) for rank, place in places.items() if place is not None}
    if missing or not _are_one_layer(present.values()):
        lines = {rank: f"at {place.description}" for rank, place in present.items()}
        lines |= dict.fromkeys(
            missing, f"no exchange within {seconds:g} s (SYNCNORM_DEBUG_TIMEOUT)"
        )
        advice = (
            "A rank may have skipped a layer or its backward, have the layer in eval mode or at "
            "another width, have run out of data, lack SYNCNORM_DEBUG, or have died."
        )
    elif not _are_one_instance(present.values(), _met.setdefault(group, {}).setdefault(tag, set())):
        lines = {
            rank: f"at {place.description}, number {place.instance} of {place.instances}"
            for rank, place in present.items()
        }
        advice = (
            "Layers with equal names, or with none, are numbered as each rank made, converted, "
            "copied or loaded them. Every rank must make them in one order, and call them in one."
        )
    elif len(set((batches := _batch_letters(present)).values())) > 1:
        lines = {
            rank: f"at {present[rank].description}, for batch {letter}"
            for rank, letter in batches.items()
        }
        advice = (
            "These belong to different forward passes. Every rank must run the backward passes of "
            "its micro-batches in one order."
        )
    else:
        return
    raise RuntimeError(_explain(lines, advice))


def _explain(lines: dict[int, str], advice: str) -> str:
    ranks_at: dict[str, list[int]] = {}
    for rank, line in lines.items():
        ranks_at.setdefault(line, []).append(rank)
    places = "".join(f"  {listed(ranks)}: {line}\n" for line, ranks in ranks_at.items())
    return f"syncnorm: the ranks are not at the same exchange.\n{places}{advice}"


def _are_one_layer(places: Collection[_Place]) -> bool:
    kinds = {(place.tag % 2, place.channels) for place in places}
    named = {place.tag for place in places if place.tag >= FIRST_NAMED_TAG}
    return len(kinds) == 1 and len(named) <= 1


def _are_one_instance(places: Collection[_Place], met: set[tuple[int, ...]]) -> bool:
    numbers = tuple(place.instance for place in places)
    if 0 in numbers or numbers in met or len({place.tag for place in places}) > 1:
        return True
    # Where a rank has layers of its own the numbers differ, but their order must not. The first
    # exchange has no order to go by, but there, ranks with equally many must number them alike.
    if not met and len({place.instances for place in places}) == 1 and len(set(numbers)) > 1:
        return False
    for earlier in met:
        if len({(new > old, new < old) for new, old in zip(numbers, earlier, strict=True)}) > 1:
            return False
    met.add(numbers)
    return True


def _batch_letters(places: dict[int, _Place]) -> dict[int, str]:
    """One letter for the ranks whose forward passes had the same statistics."""
    known = {rank: place.moments for rank, place in places.items() if place.moments}
    firsts = {
        rank: next(first for first in known if _are_alike(known[first], own))
        for rank, own in known.items()
    }
    letters = dict(zip(sorted(set(firsts.values())), itertools.cycle(string.ascii_uppercase)))
    return {rank: letters[first] for rank, first in firsts.items()}


def _are_alike(first: list[list[float]], second: list[list[float]]) -> bool:
    """A NaN, which an overflow leaves on every rank, is like anything."""
    return not any(
        abs(mean - other_mean) * invstd > _TOLERANCE * (abs(mean) * invstd + 1)
        or abs(invstd - other_invstd) > _TOLERANCE * invstd
        for mean, invstd, other_mean, other_invstd in zip(*first, *second, strict=True)
    )
