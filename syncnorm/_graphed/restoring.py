"""Undoing what a warm-up does to tensors' values and to random state."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .snapshot import Snapshot


@contextlib.contextmanager
def restoring(state: Snapshot, generator: torch.Generator) -> Iterator[None]:
    """Puts back the values of the model's tensors, and all random state."""
    storages = {each.untyped_storage() for each in state.tensors}
    values = {storage: storage.clone() for storage in storages}
    generators = [generator, torch.default_generator, *state.generators]
    states = [(each.set_state, each.get_state()) for each in generators]
    states.append((random.setstate, random.getstate()))  # type: ignore[arg-type]
    if numpy := sys.modules.get("numpy"):
        states.append((numpy.random.set_state, numpy.random.get_state()))
    try:
        yield
    finally:
        for storage, saved in values.items():
            storage.copy_(saved)
        for restore, saved_state in states:
            restore(saved_state)


def host_random_state(state: Snapshot) -> list[Any]:
    generators = [torch.default_generator, *state.generators]
    states: list[Any] = [
        each.get_state().tolist() for each in generators if each.device.type == "cpu"
    ]
    if numpy := sys.modules.get("numpy"):
        _, keys, *position = numpy.random.get_state()
        states += [keys.tolist(), position]
    return [*states, random.getstate()]
