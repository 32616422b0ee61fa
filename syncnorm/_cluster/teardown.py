"""Ending gloo's threads before Python shuts down.

They need the GIL to free a finished collective's tensors, and one that asks for it during the
shutdown aborts the program. `destroy_process_group` doesn't end them: freeing the group does.
"""

import atexit
import contextlib
import gc
import importlib
from collections.abc import Iterator

import torch.distributed as dist

from . import backends

# If DDP were the group's last owner, torch 2.11 would wait for the threads while it holds the GIL.
_held: list[dist.ProcessGroup | None] = []


@contextlib.contextmanager
def freed_at_exit(backend: str) -> Iterator[None]:
    """The block starts the default group. Once destroyed, that is freed as the program ends."""
    has_threads = "gloo" in backends.names(backend)
    if has_threads:
        # Imported later, as by any optimiser, it would keep the group in its default arguments.
        importlib.import_module("torch.distributed.nn.functional")
    yield
    _held[:] = [dist.group.WORLD] if has_threads else []


@atexit.register
def _free() -> None:
    if _held:
        gc.collect()  # the other owners go first
        _held.clear()
