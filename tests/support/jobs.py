"""Starting whole jobs under real launchers, confined to loopback."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from syncnorm._build.toolchain import cxx_command

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 600
TORCHRUN = (sys.executable, ROOT / "tests/support/loopback_torchrun.py")

# What a launcher, or an earlier init_distributed, may have left in this process's environment.
LAUNCH_PREFIXES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_RANK", "MASTER_", "TORCHELASTIC_"),
    *("OMPI_COMM_", "PMI_", "PMIX_RANK", "PALS_", "MPI_LOCAL", "SLURM_"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_HOSTID"),
)


class Result(NamedTuple):
    status: int
    output: str


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def on_loopback():
    """Variables under which a program that listens on every interface gets loopback instead."""
    library = Path(_scratch().name, "loopback_only.so")
    source = ROOT / "tests/support/loopback_only.cpp"
    subprocess.run([*cxx_command(), "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}


def open_mpi():
    """Variables for launch/mpirun.sh."""
    program = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if not program or "open-mpi.org" not in subprocess.getoutput(f"{program} --version"):
        pytest.skip("needs Open MPI")
    return on_loopback() | {
        "MPIRUN": f"{program} --allow-run-as-root --oversubscribe",
        "MPI4PY_LIBMPI": "libmpi.so.40",  # with both installed, libmpi.so may be MPICH's
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",  # shared memory
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid the others
    }


def mpich(*, with_its_library):
    """Variables for launch/mpirun.sh. Debian installs MPICH beside Open MPI, under other names."""
    libraries = list(Path("/usr/lib").glob("*/libmpich.so.12"))
    if not shutil.which("mpirun.mpich") or not libraries:
        pytest.skip("needs Debian's mpich")
    variables = open_mpi() | {"MPIRUN": "mpirun.mpich -iface lo", "UCX_TLS": "self,sm"}
    if with_its_library:
        link = Path(_scratch().name, "libmpi.so.12")
        if not link.exists():
            link.symlink_to(libraries[0])
        variables |= {"MPI4PY_LIBMPI": link, "LD_LIBRARY_PATH": link.parent}
    return variables


def environment(device, variables):
    kept = {name: text for name, text in os.environ.items() if not name.startswith(LAUNCH_PREFIXES)}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    kept |= {"PYTHONPATH": path, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        kept["CUDA_VISIBLE_DEVICES"] = ""
    return kept | {name: str(value) for name, value in variables.items()}


def importing_train():
    """Variables under which a job can import the training program."""
    return {"PYTHONPATH": f"{environment('cpu', {})['PYTHONPATH']}:{ROOT / 'launch'}"}


def run_together(launches, device="cpu"):
    """Start every (command, variables) at once, and return their results."""
    with contextlib.ExitStack() as stack:
        started = []
        for command, variables in launches:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                command,
                env=environment(device, variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            stack.callback(process.terminate)  # unlike a kill, a launcher passes this on
            started.append((process, log))
        results = []
        for process, log in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            log.seek(0)
            results.append(Result(process.returncode, log.read()))
            assert process.returncode is not None, f"the job hangs:\n{results[-1].output}"
        return results


def run(command, device="cpu", **variables):
    return run_together([(command, variables)], device)[0]


def by_hand(command, ranks):
    """What `run_together` needs to start ranks with no launcher, as a container platform does."""
    job = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [(command, job | {"RANK": rank}) for rank in range(ranks)]
