"""A run's output folder. Every rank calls these methods, and rank 0 alone touches the files."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from training import checkpoint, metrics
from training.failures import RunError, failing_together, require

CHECKPOINT, METRICS, PLOT, LOCK = "checkpoint.pt", "metrics.jsonl", "curves.png", ".lock"
FILES = {CHECKPOINT, METRICS, PLOT, LOCK}


class Output:
    """Nothing is written before `load_checkpoint`, so a run that can't start leaves no trace."""

    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        self.folder, self.run = folder, run
        self.checkpoint_path = folder / CHECKPOINT
        self.resumes = dist.get_rank() == 0 and os.path.lexists(self.checkpoint_path)
        with failing_together():
            if dist.get_rank() == 0:
                require("matplotlib", "the plot in the output folder")

    def _claim_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = (self.folder / LOCK).open("a")
        except OSError as error:
            raise RunError(f"can't use {self.folder} as the output folder: {error}") from None
        try:
            # Unlike flock's, this lock dies with us even if a loader's workers live on.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # else the file system has no locks
                raise RunError(f"another run is writing to {self.folder}") from None

    def load_checkpoint(self, accept_changed_images: bool = False) -> checkpoint.Checkpoint | None:
        """Take the folder for this run. Returns the state to resume from, if there is one."""
        saved: list[checkpoint.Checkpoint | None] = [None]
        with failing_together():
            if dist.get_rank() == 0:
                self._claim_folder()
                saved[0] = self._read(accept_changed_images)
        dist.broadcast_object_list(saved, src=0)
        return saved[0]

    def _read(self, accept_changed_images: bool) -> checkpoint.Checkpoint | None:
        if self.resumes or os.path.lexists(self.checkpoint_path):
            return checkpoint.read(self.checkpoint_path, self.run, accept_changed_images)
        if found := [name for name in (METRICS, PLOT) if os.path.lexists(self.folder / name)]:
            raise RunError(
                f"a new run would overwrite {' and '.join(found)} in {self.folder}, which has no "
                f"{CHECKPOINT} to resume from. Put that file back, or set another output folder."
            )
        return None

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with failing_together():
            if dist.get_rank() == 0:
                write_atomically(self.checkpoint_path, checkpoint.encode(self.run, state))

    def save_metrics(self, history: list[metrics.Record]) -> None:
        """Written whole and not appended to, so that no line is ever torn or repeated."""
        with failing_together():
            if dist.get_rank() == 0 and history:
                title = "{model}, norm: {norm}, {world_size} rank(s) of {batch_size} images"
                plot = metrics.plot(history, title.format_map(self.run))
                write_atomically(self.folder / METRICS, metrics.json_lines(history))
                write_atomically(self.folder / PLOT, plot)


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds either all of its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise RunError(f"can't write {path}: {error.strerror}") from None
