"""Filling torch.compile's cache on all cores, since it compiles one graph at a time."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar
from unittest import mock

MOST_WORKERS = 16  # each holds a CUDA context

Case = TypeVar("Case")


@contextlib.contextmanager
def precompiled(run_once: Callable[[Case], None], cases: Sequence[Case]) -> Iterator[None]:
    """Inside, what `run_once` compiles for each case is cached, but has yet to be autotuned."""
    workers = min(len(cases), len(os.sched_getaffinity(0)), MOST_WORKERS)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
        # Triton's own is set too, or a library's kernels would go wherever Inductor last moved it.
        mock.patch.dict(
            os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton"
        ),
    ):
        no_inner_pools = mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1")
        with no_inner_pools, ProcessPoolExecutor(workers, spawn) as pool:
            jobs = [pool.submit(run_once, case) for case in cases]
        for case, job in zip(cases, jobs, strict=True):
            if error := job.exception():
                print(f"{case} is left to be compiled later: {error!r}", file=sys.stderr)
        # The workers tuned their kernels on a shared GPU, and a bad choice would flatter us.
        for choice in list(Path(cache).rglob("*.best_config")):
            choice.unlink()
        yield
