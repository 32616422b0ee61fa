"""Starting MPI through mpi4py, and ending its job when a rank fails."""

import atexit
import functools
import importlib
import sys
from typing import Any

from .launchers import Launch, LaunchError

_WAY_AROUND = (
    "Or give every rank MASTER_ADDR and MASTER_PORT, and mpi4py isn't needed. Open MPI takes them "
    "to other machines only with `-x MASTER_ADDR -x MASTER_PORT`."
)


def world(launch: Launch) -> Any:
    """MPI's world communicator. MPI stays up until exit, since other libraries may use it too."""
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second, where it finds no MPI library
        raise LaunchError(
            f"under {launch.launcher} the ranks find each other through mpi4py, which could not be "
            f"imported ({error}). Run `pip install 'syncnorm[mpi]'`, with the launcher's libmpi "
            f"on the library path. {_WAY_AROUND}"
        ) from error
    if mpi.Is_finalized():
        raise LaunchError(f"MPI is finalised already: call init_distributed first. {_WAY_AROUND}")
    if not mpi.Is_initialized():  # the program turned mpi4py's own start and end off
        mpi.Init()
        atexit.register(_finalize, mpi)
    _check_same_job(mpi, launch)
    return mpi.COMM_WORLD


@functools.cache
def end_job_on_failure() -> None:
    """Otherwise a rank that raises waits in MPI_Finalize for the others, and they for it."""
    atexit.register(_abort_if_raised)


def _has_raised() -> bool:
    """Python keeps an uncaught exception here, but not a SystemExit: only a runner sees those."""
    return hasattr(sys, "last_value")


def _finalize(mpi: Any) -> None:
    if not _has_raised() and not mpi.Is_finalized():
        mpi.Finalize()


def _abort_if_raised() -> None:
    if _has_raised() and "mpi4py.MPI" in sys.modules:
        # MPI_Abort then takes MPI_Finalize's place, after all other clean-up.
        importlib.import_module("mpi4py.run").set_abort_status(1)


def _check_same_job(mpi: Any, launch: Launch) -> None:
    """Under another MPI's launcher, each process takes itself for a whole job."""
    rank, size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
    if (rank, size) != (launch.rank, launch.size):
        raise LaunchError(
            f"{launch.launcher} started this process as rank {launch.rank} of {launch.size}, but "
            f"mpi4py sees rank {rank} of {size}: it is linked to another MPI "
            f"({mpi.get_vendor()[0]}). Use that MPI's mpirun, or set MPI4PY_LIBMPI to the "
            f"launcher's libmpi, or rebuild mpi4py against it. {_WAY_AROUND}"
        )
