"""Which GPUs the kernels are compiled for, and what the make targets ask for."""

import os
import subprocess
import sys

import pytest
import torch

from syncnorm import _native
from syncnorm._build import fatbin, gpus, kernels
from syncnorm._build.toolchain import BuildError
from syncnorm._cli import build, check, info
from tests.support.jobs import ROOT
from tests.tooling import fake_cuda

DEFAULTS = "sm_80 sm_90 compute_90 sm_100 sm_120"
T4, A100, L4, H100 = (7, 5), (8, 0), (8, 9), (9, 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with an nvcc, these GPUs, and kernel libraries for these targets."""

    def set_up(present=(), listed="", cached=None, installed=None, **nvcc):
        fake_cuda.write_nvcc(tmp_path / "cuda", **nvcc)
        fake_cuda.write_nvidia_smi(tmp_path / "bin", *(f"{a}.{b}" for a, b in present))
        monkeypatch.setattr(_native, "visible_gpus", lambda: list(present))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        for folder, targets in (("cache", cached), ("lib", installed)):
            if targets:
                fake_cuda.write_library(tmp_path / folder / kernels.library_name(), targets)

    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(_native, "INSTALLED", tmp_path / "lib")
    monkeypatch.setattr(_native, "build_operators", lambda kernel_library: None)
    monkeypatch.setattr(_native, "build_fast_call", lambda: None)
    return set_up


def run_build(flag=""):
    build.run(rebuild_kernels=flag == "--kernels", for_this_machine=flag == "--for-this-machine")


def targets_in_use():
    library = _native.find_kernels()
    return library and " ".join(map(str, fatbin.targets(library)))


MAKE = "--for-this-machine"
BUILDS = {
    "make with no GPU": (MAKE, {}, None),
    "make with a list but no GPU": (MAKE, {"listed": "9.0"}, None),
    "a container build": ("", {}, DEFAULTS),
    "a container build with a list": ("", {"listed": "8.6+PTX"}, "sm_86 compute_86"),
    "an nvcc that lacks some defaults": ("", {"knows": (80, 90)}, "sm_80 sm_90 compute_90"),
    "one kind of GPU": (MAKE, {"present": [H100, H100]}, "sm_90"),
    "several kinds, one too old": ("", {"present": [H100, T4, L4]}, "sm_89 sm_90"),
    "a list and a GPU": (MAKE, {"present": [H100], "listed": "8.0 9.0"}, "sm_80 sm_90"),
    "a GPU newer than nvcc": (MAKE, {"present": [(12, 0)], "knows": (80, 90)}, "compute_90"),
    "a newer GPU of a known generation": (MAKE, {"present": [(12, 1)]}, "sm_120"),
    "nvcc knows a sibling": (MAKE, {"present": [(10, 3)], "knows": (90, 100, 101)}, "sm_100"),
    "another machine's cache": (MAKE, {"present": [A100], "cached": "sm_90"}, "sm_80 sm_90"),
    "another machine's wheel": ("", {"present": [H100], "installed": "sm_80"}, "sm_80 sm_90"),
    "a forced build": ("--kernels", {"listed": "8.0", "cached": "sm_90"}, "sm_80 sm_90"),
    "a forced build over a wheel": (
        "--kernels",
        {"present": [H100], "installed": DEFAULTS},
        DEFAULTS,
    ),
}


@pytest.mark.parametrize(("flag", "setting", "targets"), BUILDS.values(), ids=BUILDS)
def test_what_a_build_compiles(machine, flag, setting, targets, capsys):
    machine(**setting)
    run_build(flag)
    assert targets_in_use() == targets
    assert ("building" in capsys.readouterr().err) == bool(targets)
    run_build(MAKE)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("setting", "targets"),
    [
        ({"present": [L4], "cached": "sm_80"}, "sm_80"),
        ({"present": [(12, 0)], "installed": "compute_90"}, "compute_90"),
        ({"cached": "sm_90"}, "sm_90"),
        ({"present": [A100], "cached": "sm_90", "installed": DEFAULTS}, DEFAULTS),
        ({"present": [H100], "cached": "sm_90", "installed": DEFAULTS}, "sm_90"),
    ],
)
def test_a_library_that_runs_here_is_used_as_it_is(machine, setting, targets, capsys):
    machine(**setting)
    run_build()
    assert targets_in_use() == targets
    assert capsys.readouterr().err == ""


def test_a_list_that_leaves_out_this_gpu_is_named_and_built_once(machine, capsys):
    machine([H100], listed="8.0")
    for builds in (True, False):
        run_build(MAKE)
        messages = capsys.readouterr().err
        assert "won't run on this machine's sm_90, which TORCH_CUDA_ARCH_LIST" in messages
        assert ("building" in messages) == builds


@pytest.mark.parametrize("nvcc", [{"knows": (80, 86)}, {"version": "12.0"}])
def test_a_gpu_that_a_rebuild_cannot_keep_is_named(machine, nvcc):
    machine([A100], cached="sm_90", **nvcc)
    with pytest.warns(UserWarning, match="has code for sm_90, which .*nvcc can't compile"):
        run_build()
    assert targets_in_use() == "sm_80"


def test_another_gpus_library_is_named_where_there_is_no_nvcc(machine, monkeypatch, capsys):
    machine([A100], cached="sm_90")
    for module in (_native, info):
        monkeypatch.setattr(module, "find_nvcc", lambda: None)
    with pytest.raises(BuildError, match="nvcc was not found"):
        run_build(MAKE)
    assert "has no code for this machine's sm_80" in capsys.readouterr().err
    assert targets_in_use() == "sm_90"

    monkeypatch.setattr(info, "_LINES", {"kernels": info._kernels})
    assert not info.run()
    assert "don't run on this machine's sm_80. Install the CUDA" in capsys.readouterr().out
    for gpu in (A100, H100):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, gpu=gpu: gpu)
        assert check._lacks_kernels(torch.device("cuda")) == (gpu == A100)


def test_make_names_a_gpu_that_is_too_old(machine):
    machine([T4])
    with pytest.raises(BuildError, match="sm_80 or newer, but this machine has sm_75"):
        run_build(MAKE)


@pytest.mark.parametrize(
    ("lines", "visible", "found"),
    [
        (["9.0", "12.1"], "0,1", [(9, 0), (12, 1)]),
        (["9.0"], "", []),
        (["NVIDIA-SMI has failed: version 570.1"], "0", []),
    ],
)
def test_the_drivers_answer_is_read(machine, lines, visible, found, tmp_path, monkeypatch):
    fake_cuda.write_nvidia_smi(tmp_path / "bin", *lines)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.from_driver() == found


@pytest.mark.gpu
def test_the_driver_names_the_gpus_that_torch_sees():
    assert set(gpus.from_driver()) >= set(_native.visible_gpus()) != set()


@pytest.mark.parametrize(
    ("target", "has_gpu", "cores", "workers"),
    [
        ("train", False, 2, None),
        ("test-quick", False, 2, None),
        ("test", False, 2, 2),
        ("test", False, 64, 4),
        ("test", False, 1, None),
        ("test", True, 8, None),
    ],
)
def test_what_a_make_target_runs(target, has_gpu, cores, workers, tmp_path):
    (tmp_path / "torch.py").write_text(
        f"import os, types; os.sched_getaffinity = lambda pid: range({cores})\n"
        f"cuda = types.SimpleNamespace(is_available=lambda: {has_gpu}, device_count=int)"
    )
    script = f"""case $1 in
  scripts/environment.py) echo "$0" ;;
  -c) PYTHONPATH="{tmp_path}" "{sys.executable}" -S "$@" ;;
  *) echo "$* | $OMP_NUM_THREADS $PYTEST_XDIST_AUTO_NUM_WORKERS" ;;
esac"""
    python = fake_cuda.write_program(tmp_path / "python", script)
    command = ["make", target, f"PYTHON={python}", "ARGS=-x"]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    building, running = output.splitlines()
    assert building.startswith("-m syncnorm build --for-this-machine |")
    if workers:
        assert running == f"-m pytest -n auto --dist loadfile -x | 1 {workers}"
    else:
        assert "-n auto" not in running


def test_make_wheel_ignores_this_machines_gpus_and_cache(tmp_path):
    script = """case $* in
  scripts/environment.py*) echo "$0" ;;
  *"pip wheel"*) echo "[$CUDA_VISIBLE_DEVICES] $SYNCNORM_CACHE_DIR" ;;
esac"""
    python = fake_cuda.write_program(tmp_path / "python", script)
    command = ["make", "-f", ROOT / "Makefile", "wheel", f"PYTHON={python}"]
    variables = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "0", "SYNCNORM_CACHE_DIR": "/"}
    output = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert output == f"[] {tmp_path.resolve()}/build/cache\n"
