"""What the launcher that started this process says of it, in environment variables."""

import ipaddress
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

# Set by launchers that tell too little for the ranks to meet.
_OTHER_RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID")

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")

# Slurm numbers its own steps (the batch script, salloc's shell) from here up.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0

# Below the ports that Linux hands to outgoing connections.
_SLURM_PORTS = range(20000, 32000)


class LaunchError(RuntimeError):
    """The ranks could not be brought together. The message says how to mend that."""


@dataclass(frozen=True)
class Launch:
    """This process's place in its job. None stands for what the launcher doesn't tell."""

    launcher: str
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    one_machine: bool = False
    node: str | None = None
    address: str | None = None  # where the ranks meet
    port: int | None = None
    job: str = ""  # keeps apart two jobs that chose one port
    is_mpi: bool = False
    variables_may_differ: bool = False  # other ranks may lack those that were exported here

    def __post_init__(self) -> None:
        if self.rank >= self.size:
            raise LaunchError(
                f"{self.launcher} makes this rank {self.rank} of {self.size}, "
                f"but a rank must be less than the world size"
            )


def find_launch() -> Launch:
    """Launchers nest and pass their variables on, so look for the innermost first."""
    if _is_set("TORCHELASTIC_RUN_ID"):
        return _from_torch_variables("torchrun")
    several = (_optional_number("WORLD_SIZE") or 1) > 1
    # A smaller set, or a world of one, is more likely left over from a parent process.
    if all(map(_is_set, _TORCH_VARIABLES)) and several:
        return _checked_against_launcher(_from_torch_variables("RANK and WORLD_SIZE"))
    if _is_set("OMPI_COMM_WORLD_RANK"):
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return _from_mpi("Open MPI", *(f"OMPI_COMM_WORLD_{name}" for name in names))
    if _is_hydra_rank():
        return _from_mpi("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if _is_slurm_task() and not _is_in_pty_shell():
        return _from_slurm()
    if _optional_number("RANK") or several:
        return _from_torch_variables("RANK and WORLD_SIZE")
    for name in _OTHER_RANK_VARIABLES:
        if rank := _optional_number(name):
            raise LaunchError(
                f"{name} is {rank}, but syncnorm doesn't know this launcher, so each process would "
                f"train alone. Set RANK (to ${name}), WORLD_SIZE, MASTER_ADDR and MASTER_PORT in "
                f"each process, or unset {name} to run alone."
            )
    return Launch("plain python", local_rank=0, one_machine=True)


def _checked_against_launcher(launch: Launch) -> Launch:
    """A launcher's job of another size is an outer one, such as one task a machine."""
    if _is_set("OMPI_COMM_WORLD_RANK"):
        rank, size, is_mpi = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", True
    elif _is_hydra_rank():
        rank, size, is_mpi = "PMI_RANK", "PMI_SIZE", True
    elif _is_slurm_task() and not _is_in_pty_shell():
        rank, size, is_mpi = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", False
    else:
        return launch
    if _optional_number(size) != launch.size:
        return launch
    if _number(rank) != launch.rank:
        raise LaunchError(
            f"RANK is {launch.rank}, but {rank} is {_number(rank)}, in a job of the same "
            f"{launch.size} ranks. A RANK that is exported before srun or mpirun is the same in "
            f"every process: leave it unset, or set it in each process."
        )
    return replace(launch, is_mpi=is_mpi, variables_may_differ=_open_mpi_parts_differ())


def _from_torch_variables(launcher: str) -> Launch:
    size, address = _number("WORLD_SIZE"), os.environ.get("MASTER_ADDR") or None
    return Launch(
        launcher,
        _number("RANK"),
        size,
        _optional_number("LOCAL_RANK"),
        one_machine=size in (1, _optional_number("LOCAL_WORLD_SIZE")) or _is_loopback(address),
        node=os.environ.get("GROUP_RANK"),
        address=address,
        port=_master_port(),
    )


def _from_mpi(launcher: str, rank: str, size: str, local_rank: str, local_size: str) -> Launch:
    address = os.environ.get("MASTER_ADDR") or None
    return Launch(
        launcher,
        _number(rank),
        _number(size),
        _optional_number(local_rank),
        one_machine=_number(size) in (1, _optional_number(local_size)) or _is_loopback(address),
        address=address,
        port=_master_port(),
        is_mpi=True,
        variables_may_differ=_open_mpi_parts_differ(),
    )


def _open_mpi_parts_differ() -> bool:
    """Open MPI takes no variable to other machines, and each of its commands may have its own."""
    size, local_size = (
        os.environ.get(f"OMPI_COMM_WORLD_{each}") for each in ("SIZE", "LOCAL_SIZE")
    )
    return size != local_size or os.environ.get("OMPI_NUM_APP_CTX", "1") != "1"


def _is_hydra_rank() -> bool:
    """srun may set PMI_RANK too, but only Hydra sets MPI_LOCALRANKID."""
    return _is_set("MPI_LOCALRANKID") or (_is_set("PMI_RANK") and not _is_slurm_task())


def _is_slurm_task() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, yet is one process."""
    return _is_set("SLURM_STEP_NUM_TASKS") and _number("SLURM_STEP_ID") < _SLURM_SPECIAL_STEPS


def _is_in_pty_shell() -> bool:
    """Whether the task is the shell of `srun --pty bash`, whose other tasks read /dev/null and end.

    The variables can't tell: a nested srun inherits SLURM_PTY_PORT, and `srun --pty python ...`
    runs in every task. But only task 0 of a --pty step has a terminal.
    """
    if not (_is_set("SLURM_PTY_PORT") and _is_set("SLURM_TASK_PID")) or _number("SLURM_PROCID"):
        return False
    task = Path("/proc", str(_number("SLURM_TASK_PID")))
    try:
        program, *arguments = os.fsdecode((task / "cmdline").read_bytes()).rstrip("\0").split("\0")
        has_terminal = os.readlink(task / "fd/0").startswith("/dev/pts/")
    except OSError:
        return False
    has_script = not all(argument.startswith("-") for argument in arguments)
    return has_terminal and Path(program).name.lstrip("-") in _SHELLS and not has_script


def _from_slurm() -> Launch:
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    address = os.environ.get("MASTER_ADDR") or first_host(_text("SLURM_STEP_NODELIST"))
    return Launch(
        "Slurm",
        _number("SLURM_PROCID"),
        _number("SLURM_STEP_NUM_TASKS"),
        _number("SLURM_LOCALID"),
        one_machine=_number("SLURM_STEP_NUM_NODES") == 1 or _is_loopback(address),
        node=os.environ.get("SLURM_NODEID"),
        address=address,
        # Neighbouring jobs, and steps that run side by side, each get a port of their own.
        port=_master_port() or _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)],
        job=f"{job}.{step}",
    )


def first_host(node_list: str) -> str:
    """Of a list in Slurm's compressed form: `gpu008` of `gpu[008-011,020],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _is_loopback(address: str | None) -> bool:
    """Names aren't looked up: many a machine resolves its own to 127.0.1.1."""
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def _master_port() -> int | None:
    port = _optional_number("MASTER_PORT")
    if port is not None and not 0 < port < 2**16:
        raise LaunchError(f"MASTER_PORT must be from 1 to 65535, but is {port}")
    return port


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name))


def _text(name: str) -> str:
    if not _is_set(name):
        raise LaunchError(f"the environment has some of a launcher's variables, but not {name}")
    return os.environ[name]


def _number(name: str) -> int:
    text = _text(name).strip()
    if not text.isdecimal():
        raise LaunchError(f"{name} must be a whole number, 0 or more, but is {text!r}")
    return int(text)


def _optional_number(name: str) -> int | None:
    """Some libraries write -1 for "not distributed"."""
    return None if os.environ.get(name, "") in ("", "-1") else _number(name)
