"""Reading each launcher's variables, choosing a device, and the errors for bad input."""

# ruff: noqa: C408  (environment variables read best as NAME=value)

import os
import pty
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm._cluster import devices, groups, mpi, rendezvous, waiting
from syncnorm._cluster.launchers import Launch, LaunchError, find_launch, first_host
from tests.support import jobs

SBATCH = dict(SLURM_JOB_ID=41, SLURM_PROCID=0, SLURM_LOCALID=0, SLURM_NTASKS=16, SLURM_NODEID=0)
SRUN = SBATCH | dict(
    SLURM_STEP_ID=0,
    SLURM_STEP_NUM_TASKS=16,
    SLURM_STEP_NUM_NODES=2,
    SLURM_STEP_NODELIST="gpu[08-09]",
    SLURM_PROCID=11,
    SLURM_LOCALID=3,
    SLURM_NODEID=1,
)
SALLOC_SHELL = SRUN | dict(SLURM_STEP_ID=4294967290, SLURM_PROCID=0)
OPEN_MPI = dict(
    OMPI_COMM_WORLD_RANK=5,
    OMPI_COMM_WORLD_SIZE=8,
    OMPI_COMM_WORLD_LOCAL_RANK=1,
    OMPI_COMM_WORLD_LOCAL_SIZE=4,
)
HYDRA = dict(PMI_RANK=2, PMI_SIZE=3, MPI_LOCALRANKID=2, MPI_LOCALNRANKS=3)
BY_HAND = dict(RANK=1, WORLD_SIZE=4, MASTER_ADDR="gpu08", MASTER_PORT=1234)
TORCHRUN = BY_HAND | dict(TORCHELASTIC_RUN_ID="a", LOCAL_RANK=1, LOCAL_WORLD_SIZE=2, GROUP_RANK=0)


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.setattr(mpi, "end_job_on_failure", lambda: None)  # pytest is no rank
    with mock.patch.dict(os.environ), mock.patch.dict(rendezvous._connections):
        for name in [name for name in os.environ if name.startswith(jobs.LAUNCH_PREFIXES)]:
            del os.environ[name]
        with mock.patch("sys.excepthook", sys.excepthook):  # torch wraps it for each group
            yield
    if dist.is_initialized():
        dist.destroy_process_group()


def export(variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("plain python", 0, 1, 0, True)),
        (dict(RANK=-1, LOCAL_RANK=-1, WORLD_SIZE=1), ("plain python", 0, 1, 0, True)),
        (SBATCH, ("plain python", 0, 1, 0, True)),
        (SALLOC_SHELL, ("plain python", 0, 1, 0, True)),
        (SRUN, ("Slurm", 11, 16, 3, False)),
        (SRUN | dict(SLURM_STEP_NUM_NODES=1), ("Slurm", 11, 16, 3, True)),
        (SRUN | dict(PMI_RANK=11, PMI_SIZE=16), ("Slurm", 11, 16, 3, False)),
        (SRUN | dict(WORLD_SIZE=16), ("Slurm", 11, 16, 3, False)),
        (SRUN | TORCHRUN, ("torchrun", 1, 4, 1, False)),
        (SRUN | OPEN_MPI, ("Open MPI", 5, 8, 1, False)),
        (SRUN | HYDRA, ("MPICH", 2, 3, 2, True)),
        (SRUN | BY_HAND, ("RANK and WORLD_SIZE", 1, 4, None, False)),
        (
            SRUN | BY_HAND | dict(RANK=11, WORLD_SIZE=16),
            ("RANK and WORLD_SIZE", 11, 16, None, False),
        ),
        (SRUN | TORCHRUN | dict(WORLD_SIZE=16), ("torchrun", 1, 16, 1, False)),
        (SRUN | dict(PMIX_RANK=11), ("Slurm", 11, 16, 3, False)),
        (dict(PMIX_RANK=0), ("plain python", 0, 1, 0, True)),
        (OPEN_MPI | TORCHRUN, ("torchrun", 1, 4, 1, False)),
        (OPEN_MPI | dict(RANK=0, WORLD_SIZE=1, LOCAL_RANK=0), ("Open MPI", 5, 8, 1, False)),
        (TORCHRUN | dict(MASTER_ADDR="127.0.0.1"), ("torchrun", 1, 4, 1, True)),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, expected):
    export(variables)
    found = find_launch()
    assert (found.launcher, found.rank, found.size, found.local_rank, found.one_machine) == expected


@pytest.mark.parametrize(
    ("task", "has_terminal", "launcher"),
    [
        (["bash", "--norc"], True, "plain python"),
        (["bash", "--norc"], False, "Slurm"),  # a nested `srun bash < script`
        (["bash", "-c", "echo; read"], True, "Slurm"),  # every task runs the script
        (["cat"], True, "Slurm"),  # and every task a program
    ],
)
def test_only_the_shell_of_srun_pty_is_no_rank(task, has_terminal, launcher):
    export(SRUN | dict(SLURM_PTY_PORT=45418, SLURM_PROCID=0))
    assert find_launch().launcher == "Slurm"  # the variables alone can't tell
    ends = pty.openpty() if has_terminal else os.pipe()[::-1]
    os.write(ends[0], b"echo\n" * ("-c" not in task))
    options = dict(stdin=ends[1], stdout=subprocess.PIPE, start_new_session=True)
    with subprocess.Popen(task, **options) as process:
        try:
            process.stdout.readline()  # it has started
            export(dict(SLURM_TASK_PID=process.pid))
            assert find_launch().launcher == launcher
        finally:
            process.kill()
    for end in ends:
        os.close(end)


def test_slurm_tasks_meet_on_the_first_node_at_a_port_of_their_step():
    ports = set()
    for change in ({}, dict(SLURM_STEP_ID=1), dict(SLURM_JOB_ID=42), dict(SLURM_PROCID=0)):
        export(SRUN | change)
        assert find_launch().address == "gpu08"
        ports.add(find_launch().port)
    assert len(ports) == 3
    export(dict(MASTER_ADDR="gpu08-ib", MASTER_PORT=1234))
    assert (find_launch().address, find_launch().port) == ("gpu08-ib", 1234)


@pytest.mark.parametrize(
    ("node_list", "host"),
    [
        ("gpu1", "gpu1"),
        ("a,b[1-2]", "a"),
        ("gpu[008-011,020],login1", "gpu008"),
        ("gpu[7,9-12]", "gpu7"),
        ("rack[1-2]-n[01,04].ib", "rack1-n01.ib"),
    ],
)
def test_compressed_node_lists(node_list, host):
    assert first_host(node_list) == host


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (dict(RANK=1), "not WORLD_SIZE"),
        (SBATCH | dict(WORLD_SIZE=16), "not RANK"),
        (dict(RANK="one", WORLD_SIZE=2), "RANK must be a whole number, 0 or more, but is 'one'"),
        (dict(RANK=2, WORLD_SIZE=2), "rank 2 of 2"),
        (dict(RANK=1, WORLD_SIZE=2), "MASTER_ADDR is not set"),
        (dict(RANK=1, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1"), "MASTER_PORT is not set"),
        (BY_HAND | dict(MASTER_PORT=70000), "MASTER_PORT must be from 1 to 65535"),
        (SRUN | BY_HAND | dict(RANK=0, WORLD_SIZE=16), "RANK is 0, but SLURM_PROCID is 11"),
        (OPEN_MPI | BY_HAND | dict(WORLD_SIZE=8), "RANK is 1, but OMPI_COMM_WORLD_RANK is 5"),
        (HYDRA | BY_HAND | dict(WORLD_SIZE=3), "RANK is 1, but PMI_RANK is 2"),
        (dict(PMIX_RANK=1), "PMIX_RANK is 1.*WORLD_SIZE, MASTER_ADDR and MASTER_PORT"),
        (dict(PALS_RANKID=2), "PALS_RANKID is 2.*Set RANK"),
        (OPEN_MPI, r"pip install 'syncnorm\[mpi\]'.*Or give every rank MASTER_ADDR"),
    ],
)
def test_a_broken_launch_is_named(variables, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    export(variables)
    with pytest.raises(LaunchError, match=message):
        syncnorm.init_distributed(device="cpu")
    assert not dist.is_initialized()


def test_a_port_in_use_and_ranks_that_never_come_are_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        export(dict(RANK=0, WORLD_SIZE=3, MASTER_ADDR="127.0.0.1", MASTER_PORT=port))
        with pytest.raises(LaunchError, match=f"could not serve at 127.0.0.1:{port}"):
            syncnorm.init_distributed(device="cpu")
    with pytest.raises(LaunchError, match=r"\[1, 2\] did not call init_distributed within 0.2 s"):
        syncnorm.init_distributed(device="cpu", timeout=0.2)


def test_a_long_wait_is_explained_once(monkeypatch, capfd):
    monkeypatch.setattr(waiting, "QUIET_SECONDS", 0.1)
    export(SRUN | dict(SLURM_STEP_NUM_TASKS=3, SLURM_STEP_NUM_NODES=1, SLURM_PTY_PORT=45418))
    export(dict(MASTER_PORT=jobs.free_port()))
    for rank, awaited in ((0, "rank(s) [1, 2]"), (1, "rank 0")):  # rank 0's store stays, unattended
        export(dict(SLURM_PROCID=rank))
        with pytest.raises(LaunchError, match="did not call init_distributed"):
            syncnorm.init_distributed(device="cpu", timeout=3)
        said = capfd.readouterr().err
        assert said.count(f"rank {rank} is waiting for {awaited}: Slurm announced 3 ranks") == 1
        assert "unset SLURM_STEP_NUM_TASKS" in said


def test_a_later_attempt_sees_nothing_of_an_earlier_one():
    port, timeout = jobs.free_port(), timedelta(seconds=60)

    def attempt(rank, word):
        launch = Launch("test", rank, 3, one_machine=True, port=port)
        return rendezvous.gather(rendezvous.meet(launch, timeout), launch, "words", word)

    with ThreadPoolExecutor(3) as pool:
        for words in ("abc", "def"):
            assert list(pool.map(attempt, (2, 1, 0), reversed(words))) == [list(words)] * 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(device="meta"), ValueError, "the CPU or a CUDA device"),
        (dict(device="cuda:99"), ValueError, "this process sees"),
        (dict(device="cpu", backend="nccl"), ValueError, "needs a GPU"),
        (dict(backend="glue"), ValueError, "no backend 'glue'"),
        (dict(backend=1), TypeError, "backend must be a name"),
        (dict(timeout=0), ValueError, "timeout must be positive"),
        (dict(timeout="5"), TypeError, "timeout must be a timedelta or a number"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    before = dict(os.environ)
    with pytest.raises(error, match=message):
        syncnorm.init_distributed(**options)
    assert not dist.is_initialized()
    assert os.environ == before


def test_plain_python_is_a_group_of_one():
    with pytest.raises(RuntimeError, match="call init_distributed first"):
        syncnorm.new_sync_group(1)
    assert syncnorm.init_distributed(device="cpu") == torch.device("cpu")
    world = dist.group.WORLD
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["0", "1", "0"]
    assert syncnorm.init_distributed(backend="gloo") == torch.device("cpu")
    assert syncnorm.new_sync_group("node") is syncnorm.new_sync_group(1) is world
    with pytest.raises(ValueError, match="exists already, on gloo"):
        syncnorm.init_distributed(backend="nccl")
    for size, error in ((0, ValueError), ("rack", ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="size must be"):
            syncnorm.new_sync_group(size)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())


@pytest.fixture
def later_backends(monkeypatch):
    """As torch registers them, for the versions that lack some."""
    for name in ("nccl2", "nccl-legacy", "unheard-of"):
        monkeypatch.setitem(dist.Backend.backend_capability, name, ["cuda"])
    monkeypatch.setattr(dist, "is_backend_available", lambda name: True)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("cuda:nccl", "cuda:0"),
        ("cuda:nccl2", "cuda:0"),
        ("cuda:nccl-legacy", "cuda:0"),
        ("cpu:gloo,cuda:nccl2", "cuda:0"),
        ("cpu:gloo,cuda:unheard-of", "cuda:0"),
        ("cuda:gloo", "cuda:0"),
        ("cpu:gloo,cuda:gloo", "cpu"),
        ("cpu:gloo", "cpu"),
    ],
)
@pytest.mark.usefixtures("two_gpus", "later_backends")
def test_the_device_of_an_adopted_group(config, expected, monkeypatch):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    assert syncnorm.init_distributed() == torch.device(expected)


@pytest.mark.parametrize("backend", ["nccl2", "nccl-legacy", "cpu:gloo,cuda:unheard-of"])
@pytest.mark.usefixtures("later_backends")
def test_any_backend_for_gpus_alone_refuses_the_cpu(backend):
    with pytest.raises(ValueError, match=f"'{backend.split(':')[-1]}' needs a GPU"):
        syncnorm.init_distributed(device="cpu", backend=backend)


def test_torch_is_asked_about_a_backend_that_it_registers_at_first_use():
    if torch.__version__ < "2.14":
        pytest.skip("needs nccl2")
    with pytest.raises(ValueError, match="'nccl2' needs a GPU"):
        syncnorm.init_distributed(device="cpu", backend="nccl2")


@pytest.mark.parametrize("value", [None, "1"])
@pytest.mark.usefixtures("two_gpus", "later_backends")
def test_nccl_s_launch_order_is_left_to_the_user(value, monkeypatch):
    """On, it deadlocks ranks that launch two buckets and an exchange in different orders."""
    monkeypatch.setattr(devices, "identity", lambda device: "A")
    monkeypatch.setattr(dist, "init_process_group", started := mock.Mock())
    monkeypatch.setattr(groups, "_memberships", {})
    monkeypatch.setattr(groups, "_export", mock.Mock())
    os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    export(dict(NCCL_LAUNCH_ORDER_IMPLICIT=value) if value else {})
    assert syncnorm.init_distributed(backend="unheard-of") == started.call_args.kwargs["device_id"]
    assert os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == value


def test_a_rank_s_own_switches_stay(monkeypatch):
    first = dict(SYNCNORM_DEBUG="yes", SYNCNORM_DEBUG_TIMEOUT="5", SYNCNORM_PEER_TIMEOUT="7")
    own = dict(SYNCNORM_DEBUG="1", SYNCNORM_DEBUG_TIMEOUT="9", SYNCNORM_PEER_TIMEOUT="")
    export(own)
    gather = rendezvous.gather
    monkeypatch.setattr(
        rendezvous,
        "gather",
        lambda store, launch, topic, value: (
            [first] * (topic == "switches") + gather(store, launch, topic, value)
        ),
    )
    syncnorm.init_distributed(device="cpu")
    assert {name: os.environ[name] for name in own} == own | dict(SYNCNORM_PEER_TIMEOUT="7")


def test_a_loopback_address_on_another_machine_is_named(monkeypatch):
    world = mock.Mock(bcast=lambda answer: ("127.0.0.1", jobs.free_port(), "another", ""))
    monkeypatch.setattr(mpi, "world", lambda launch: world)
    export(OPEN_MPI)
    with pytest.raises(LaunchError, match=r"rank 0 runs on another, .* only on loopback"):
        syncnorm.init_distributed(device="cpu", timeout=1)


def group_or_error(rank, sizes):
    try:
        return dist.get_process_group_ranks(syncnorm.new_sync_group(sizes[rank.index]))
    except ValueError as error:
        return str(error)


def test_groups_in_a_world_that_syncnorm_did_not_start(ranks):
    assert ranks.run(group_or_error, [2] * 4) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert ranks.run(group_or_error, ["node"] * 4) == [[0, 1, 2, 3]] * 4
    indivisible = "4 rank(s) can't be divided into groups of 3; use one of [1, 2, 4]"
    assert ranks.run(group_or_error, [3] * 4) == [indivisible] * 4
    unequal = "every rank must ask for the same size, but they asked for (2, 2, 2, 4)"
    assert ranks.run(group_or_error, [2, 2, 2, 4]) == [unequal] * 4


@pytest.mark.parametrize(
    ("visible", "gpus_of_ranks", "index", "is_shared"),
    [
        (2, ["A", "B"], 1, False),
        (1, ["A", "B"], 0, False),  # Slurm's --gpus-per-task=1
        (1, ["A", "A"], 0, True),
    ],
)
def test_the_gpu_of_the_second_rank(visible, gpus_of_ranks, index, is_shared, monkeypatch):
    """CUDA and the other rank are mocked, since no test machine need have two GPUs."""
    made_current, started = mock.Mock(), mock.Mock()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", made_current)
    monkeypatch.setattr(devices, "identity", lambda device: gpus_of_ranks[1])
    monkeypatch.setattr(dist, "is_backend_available", lambda name: True)
    monkeypatch.setattr(dist, "init_process_group", started)
    monkeypatch.setattr(groups, "_memberships", {})
    monkeypatch.setattr(groups, "_export", mock.Mock())
    monkeypatch.setattr(rendezvous, "meet", lambda launch, timeout: dist.HashStore())
    monkeypatch.setattr(
        rendezvous,
        "gather",
        lambda store, launch, topic, own: gpus_of_ranks if topic == "devices" else [own, own],
    )
    export(SRUN | dict(SLURM_PROCID=1, SLURM_LOCALID=1, SLURM_STEP_NUM_TASKS=2))

    device = syncnorm.init_distributed()
    assert device == torch.device("cuda", index)
    made_current.assert_called_once_with(device)
    assert (started.call_args.args, started.call_args.kwargs["device_id"]) == (("nccl",), device)
    assert ("NCCL_HOSTID" in os.environ) == is_shared
    assert "NCCL_SOCKET_IFNAME" not in os.environ  # the job spans two machines


@pytest.mark.parametrize("rank", range(3))
def test_a_shared_gpu_in_a_job_on_two_hosts_stops_every_rank(rank, monkeypatch):
    answers = {"places": [(host, host, "nccl") for host in "abb"], "devices": "ABB", "refused": []}
    monkeypatch.setattr(devices, "wanted_device", lambda device: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(devices, "identity", mock.Mock())
    monkeypatch.setattr(rendezvous, "meet", mock.Mock())
    monkeypatch.setattr(rendezvous, "gather", lambda store, launch, topic, own: answers[topic])
    export(BY_HAND | dict(RANK=rank, WORLD_SIZE=3))
    before = dict(os.environ)
    with pytest.raises(LaunchError, match=r"^2 ranks share 1 GPU\(s\) on b, .*slots=8"):
        syncnorm.init_distributed()
    assert os.environ == before
    assert devices.sharing_refusal("ABC", "abb") is None


def test_ranks_with_and_without_a_gpu_are_named(monkeypatch):
    places = [("a", "a", "gloo"), ("b", "b", "nccl")]
    monkeypatch.setattr(rendezvous, "gather", lambda *arguments: places)
    with pytest.raises(LaunchError, match="rank 0 would use gloo, but rank 1 nccl"):
        syncnorm.init_distributed(device="cpu")
