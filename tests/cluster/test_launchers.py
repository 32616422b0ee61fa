"""init_distributed and new_sync_group in whole jobs, under each launcher."""

import json
import sys

import pytest
import torch

from tests.support import jobs
from tests.support.jobs import ROOT

RANK = ROOT / "tests/cluster/reporting_rank.py"
TORCHRUN_SH, MPIRUN_SH = ROOT / "launch/torchrun.sh", ROOT / "launch/mpirun.sh"


def reports(folder, results, ranks, local_ranks=None, device="cpu"):
    """Each rank's report, checked for what holds under any launcher."""
    assert all(status == 0 for status, _ in results), "\n".join(text for _, text in results)
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    for rank, (report, local) in enumerate(zip(found, local_ranks or range(ranks), strict=True)):
        assert report["world"] == list(range(ranks))
        assert report["variables"] == [str(rank), str(ranks), str(local)]
        if device == "cpu":
            assert (report["device"], report["backend"]) == ("cpu", "gloo")
            assert report["listening"] == ["127.0.0.1"]
        else:
            gpu = f"cuda:{local % torch.cuda.device_count()}"
            assert (report["device"], report["backend"]) == (gpu, "nccl")
    return found


def test_torchrun_restarts_after_a_killed_rank(tmp_path, device):
    command = [TORCHRUN_SH, RANK, tmp_path, "--crash", "--late=1", "--sizes", "1", "node"]
    result = jobs.run(command, device, RANKS=2, RESTARTS=1, **jobs.on_loopback())
    found = reports(tmp_path, [result], 2, device=device)
    assert [each["restarted"] for each in found] == [True, True]
    assert [(each["1"], each["node"]) for each in found] == [([0], [0, 1]), ([1], [0, 1])]
    sharing = device == "cuda" and torch.cuda.device_count() == 1
    assert ("2 ranks share 1 GPU" in result.output) == sharing


def test_two_torchrun_nodes_restart_though_only_one_saw_the_failure(tmp_path):
    program = [RANK, tmp_path, "--crash", "--late=0", "--sizes", "node"]
    command = [TORCHRUN_SH, "--local-addr=127.0.0.1", *program]
    node = {"NODES": 2, "RANKS": 1, "RESTARTS": 1, "HEAD": f"127.0.0.1:{jobs.free_port()}"}
    results = jobs.run_together([(command, node | jobs.on_loopback())] * 2)
    found = reports(tmp_path, results, 2, local_ranks=[0, 0])
    assert [(each["restarted"], each["node"]) for each in found] == [(True, [0]), (True, [1])]
    assert sorted(each["failures counted"] for each in found) == ["0", "1"]


def test_two_torchrun_nodes_of_different_sizes(tmp_path, device):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}"]
    program = [RANK, tmp_path, "--sizes", "node"]
    nodes = [["--node-rank=0", "--nproc-per-node=1"], ["--node-rank=1", "--nproc-per-node=2"]]
    launches = [([*torchrun, *node, *program], jobs.on_loopback()) for node in nodes]
    found = reports(tmp_path, jobs.run_together(launches, device), 3, [0, 0, 1], device)
    assert [each["node"] for each in found] == [[0], [1, 2], [1, 2]]


def test_open_mpi(tmp_path, device):
    command = [MPIRUN_SH, RANK, tmp_path, "--sizes", "node", *["--again"] * (device == "cpu")]
    result = jobs.run(command, device, RANKS=2, **jobs.open_mpi())
    assert [each["node"] for each in reports(tmp_path, [result], 2, device=device)] == [[0, 1]] * 2


def test_mpich(tmp_path):
    result = jobs.run([MPIRUN_SH, RANK, tmp_path], RANKS=2, **jobs.mpich(with_its_library=True))
    assert len(reports(tmp_path, [result], 2)) == 2


def test_mpi4py_of_another_mpi_is_named(tmp_path):
    result = jobs.run([MPIRUN_SH, RANK, tmp_path], RANKS=2, **jobs.mpich(with_its_library=False))
    assert result.status != 0
    assert "mpi4py sees rank 0 of 1: it is linked to another MPI (Open MPI)" in result.output
    assert not list(tmp_path.iterdir())


def test_mpi_with_an_address_needs_no_mpi4py(tmp_path):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    command = [MPIRUN_SH, RANK, tmp_path, "--no-mpi4py"]
    assert (
        len(reports(tmp_path, [jobs.run(command, RANKS=2, **address, **jobs.open_mpi())], 2)) == 2
    )


def open_mpi_job(program, *environments):
    """A bare mpirun whose ranks have variables of their own, as on different machines."""
    variables = jobs.open_mpi()
    command = variables["MPIRUN"].split()
    for environment in environments:
        assignments = [f"{name}={value}" for name, value in environment.items()]
        command += ["-n", "1", "env", *assignments, sys.executable, *program, ":"]
    return jobs.run(command[:-1], **variables)


def exported():
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    return variables | {"SYNCNORM_DEBUG": 1, "SYNCNORM_DEBUG_TIMEOUT": 50}


@pytest.mark.parametrize(
    ("rank", "more"), [(0, {}), (1, {}), (0, {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0})]
)
def test_open_mpi_with_variables_that_reach_one_rank(tmp_path, rank, more):
    environments = [exported() | more if each == rank else {} for each in range(2)]
    found = reports(tmp_path, [open_mpi_job([RANK, tmp_path, "--train"], *environments)], 2)
    assert [each["switches"] for each in found] == [["1", "50"]] * 2


def test_open_mpi_without_mpi4py_names_an_address_that_reaches_one_rank(tmp_path):
    status, output = open_mpi_job([RANK, tmp_path, "--no-mpi4py"], exported(), {})
    assert status != 0
    assert "-x MASTER_ADDR -x MASTER_PORT" in output


def test_open_mpi_with_an_address_passes_over_the_mpi4py_of_another_mpi(tmp_path):
    mpich = jobs.mpich(with_its_library=True)
    variables = {name: mpich[name] for name in ("MPI4PY_LIBMPI", "LD_LIBRARY_PATH", "UCX_TLS")}
    variables |= exported()
    assert len(reports(tmp_path, [open_mpi_job([RANK, tmp_path], variables, variables)], 2)) == 2


def test_ranks_that_set_the_debug_switch_differently_all_stop(tmp_path):
    launches = jobs.by_hand([sys.executable, RANK, tmp_path, "--train"], 2)
    for (_, variables), text in zip(launches, "01", strict=True):
        variables["SYNCNORM_DEBUG"] = text
    for status, output in jobs.run_together(launches):
        assert status != 0
        assert "SYNCNORM_DEBUG is on for rank 1, but off for rank 0" in output


def test_the_script_brings_its_variables_to_other_machines(tmp_path):
    mpirun = tmp_path / "mpirun"  # starts one rank, in an empty environment
    mpirun.write_text('while [ "$1" != none ]; do shift; done; shift; exec env -i "$@"')
    names = ("MASTER_ADDR", "MASTER_PORT", "SYNCNORM_DEBUG", "NCCL_DEBUG", "CUDA_MODULE_LOADING")
    wanted = dict.fromkeys(names, "two words") | {"OMP_NUM_THREADS": "1"}
    left = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "NCCL_HOSTID", "NCCL_ALGO", "OTHER"), "0")
    command = [MPIRUN_SH, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    result = jobs.run(command, RANKS=1, MPIRUN=f"sh {mpirun} -x NCCL_ALGO=Ring", **wanted, **left)
    found = json.loads(result.output)
    assert {name: found.get(name) for name in wanted} == wanted
    assert str(ROOT) in found["PYTHONPATH"]
    assert not found.keys() & left.keys()


def mpi_variables(name):
    return jobs.open_mpi() if name == "Open MPI" else jobs.mpich(with_its_library=True)


FAILING_RANK = """
import os, sys, time, syncnorm
def main():
    syncnorm.init_distributed()
    if os.environ["RANK"] == "1":
        print("last words")
        return {failure}
    time.sleep(10_000)
sys.exit(main())
"""


@pytest.mark.parametrize("mpi", ["Open MPI", "MPICH"])
@pytest.mark.parametrize(("failure", "status"), [("1 / 0", 1), ("7", 7)])
def test_any_failure_ends_an_mpi_job(mpi, failure, status):
    variables, code = mpi_variables(mpi), FAILING_RANK.format(failure=failure)
    # An exception needs no help from the script.
    plain = [*variables["MPIRUN"].split(), "-n", "2", sys.executable]
    result = jobs.run([*(plain if status == 1 else [MPIRUN_SH]), "-c", code], RANKS=2, **variables)
    assert result.status == status, result.output
    assert "last words" in result.output
    assert ("ZeroDivisionError" in result.output) == (status == 1)


def test_open_mpi_ranks_that_all_have_the_address_leave_mpi_alone():
    """Or a rank that calls sys.exit would wait for the others in MPI_Finalize."""
    variables, code = jobs.open_mpi() | exported(), FAILING_RANK.format(failure=7)
    command = [*variables["MPIRUN"].split(), "-n", "2", sys.executable, "-c", code]
    assert jobs.run(command, **variables).status == 7


UNHURRIED_RANKS = """
import contextlib, os, pathlib, sys, time, syncnorm
syncnorm._cluster.waiting.QUIET_SECONDS = 0.1
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "1":
    while "waiting for other ranks to start MPI" not in pathlib.Path(sys.argv[1]).read_text():
        time.sleep(0.1)
else:
    os.dup2(os.open(sys.argv[1], os.O_WRONLY), 2)
syncnorm.init_distributed()
from mpi4py import MPI
assert MPI.COMM_WORLD.allreduce(1) == 2  # Lightning, for one, asks MPI for its size
with contextlib.suppress(SystemExit):
    sys.exit(3)
if os.environ["RANK"] == "1":
    sys.exit(0)
time.sleep(2)
print("rank 0 finished")
"""


@pytest.mark.parametrize("mpi", ["Open MPI", "MPICH"])
def test_mpi_names_a_wait_stays_up_and_lets_the_last_rank_finish(mpi, tmp_path):
    (log := tmp_path / "stderr").touch()
    result = jobs.run([MPIRUN_SH, "-c", UNHURRIED_RANKS, log], RANKS=2, **mpi_variables(mpi))
    assert result.status == 0, result.output + log.read_text()
    assert "rank 0 finished" in result.output


def slurm_tasks(folder, places, *options, **step):
    """The variables that srun sets, for tasks at these (node, local rank) places."""
    step |= {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": len(places)}
    step |= {"SLURM_STEP_NUM_NODES": len({node for node, _ in places})}
    step |= {"MASTER_PORT": jobs.free_port()}
    return [
        (
            [sys.executable, RANK, folder, *options],
            step | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local},
        )
        for rank, (node, local) in enumerate(places)
    ]


def test_slurm_tasks_placed_round_robin(tmp_path):
    places = [(0, 0), (1, 0), (0, 1), (1, 1)]
    tasks = slurm_tasks(tmp_path, places, "--sizes", "node", "2", SLURM_STEP_NODELIST="localhost,b")
    found = reports(tmp_path, jobs.run_together(tasks), 4, local_ranks=[0, 0, 1, 1])
    assert [each["node"] for each in found] == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert [each["2"] for each in found] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_ranks_started_by_hand_work_out_their_local_rank(tmp_path):
    launches = jobs.by_hand([sys.executable, RANK, tmp_path, "--again", "--sizes", "node"], 2)
    found = reports(tmp_path, jobs.run_together(launches), 2)
    assert [each["node"] for each in found] == [[0, 1]] * 2


def test_a_group_that_the_program_started_is_kept(tmp_path):
    torchrun = [*jobs.TORCHRUN, "--nproc-per-node=2"]
    command = [*torchrun, RANK, tmp_path, "--own-group", "--sizes", "1", "node"]
    found = reports(tmp_path, [jobs.run(command, GLOO_SOCKET_IFNAME="lo")], 2)
    assert [(each["1"], each["node"]) for each in found] == [([0], [0, 1]), ([1], [0, 1])]


@pytest.mark.gpu
def test_plain_python_takes_the_first_gpu(tmp_path):
    result = jobs.run([sys.executable, RANK, tmp_path, "--sizes", "node"], "cuda")
    assert reports(tmp_path, [result], 1, device="cuda")[0]["node"] == [0]
