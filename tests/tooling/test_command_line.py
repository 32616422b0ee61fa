"""`python -m syncnorm info` and `check`, and the Python that `make train` chooses."""

import importlib.metadata
import re
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

from syncnorm import _native
from syncnorm._build import cache, fatbin, kernels
from syncnorm._cli import info
from tests.support import jobs
from tests.support.jobs import ROOT

OPTIONAL = ("numpy", "mpi4py", "yaml", "tqdm", "sklearn", "torchvision", "timm", "transformers")
CHECK = "from syncnorm.__main__ import main; sys.argv[1:] = ['check', '--timeout=120']; main()"


@pytest.fixture(autouse=True)
def _built():
    _native.load()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, and the path of the real one."""
    real = cache.cache_folder()
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache", real


SHARING = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": 1}


def test_check_passes_under_torchrun(device):
    torchrun = [*jobs.TORCHRUN, "--nproc-per-node=2"]
    status, output = jobs.run([*torchrun, "-m", "syncnorm", "check"], device, **SHARING)
    assert status == 0, output
    assert output.count("The check passed.") == 1
    assert "2 rank(s) on 1 machine(s), started by torchrun" in output
    assert len(re.findall(r"e-\d\d  ok\n", output)) == (10 if device == "cuda" else 5)
    assert bool(re.search(r"one exchange +\d+ us\n", output)) == (device == "cuda")
    assert re.search(r"all ranks +\d+ us\n", output)
    peers = re.findall(r"\d us +\d+ us +[\d.]+x  (.*)", output)
    batch_norm = (
        "nn.BatchNorm2d, which exchanges nothing" if device == "cpu" else "nn.SyncBatchNorm"
    )
    assert peers == [batch_norm, "nn.GroupNorm", "nn.LayerNorm", "nn.RMSNorm"]
    sharing = device == "cuda" and torch.cuda.device_count() == 1
    assert ("these times say nothing about speed" in output) == sharing


def test_check_under_plain_python_needs_no_optional_library(device):
    code = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL})); {CHECK}"
    status, output = jobs.run([sys.executable, "-c", code], device)
    assert status == 0, output
    assert "one rank: nothing travels" in output
    assert ("made to exchange on one rank" in output) == (device == "cuda")


FAULTS = {
    # Each rank normalises by its own statistics.
    "no exchange": (
        "import syncnorm._batch_norm.modules as m; m.group_name = lambda *arguments: None",
        "outputs, input gradients, parameter gradients, trained parameters, running statistics",
    ),
    # Only rank 1 can see this one, and a NaN compares as less than nothing.
    "a NaN on one rank": (
        "import os, syncnorm; forward = syncnorm.SyncBatchNorm.forward; "
        "factor = float('nan' if os.environ['RANK'] == '1' else 1); "
        "syncnorm.SyncBatchNorm.forward = "
        "lambda layer, x: (layer.running_var.data.mul_(factor), forward(layer, x))[1]",
        "running statistics",
    ),
    "a wrong GroupNorm": (
        "import syncnorm; forward = syncnorm.GroupNorm.forward; "
        "syncnorm.GroupNorm.forward = lambda layer, x: forward(layer, x) * 1.1",
        "outputs, input gradients, parameter gradients, trained parameters, running statistics",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_fails_on_every_rank(fault):
    damage, wrong = FAULTS[fault]
    command = [sys.executable, "-c", f"import sys; {damage}; {CHECK}"]
    for status, output in jobs.run_together(jobs.by_hand(command, 2)):
        assert status == 1, output
        assert f"the check FAILED: the {wrong} differ" in output
        assert "passed" not in output


def test_check_names_a_bad_launch_without_a_traceback():
    status, output = jobs.run([sys.executable, "-m", "syncnorm", "check"], RANK=1, WORLD_SIZE=2)
    assert status == 1
    assert "MASTER_ADDR is not set" in output
    assert "Traceback" not in output


def test_info_on_a_sound_install(device):
    status, output = jobs.run([sys.executable, "-m", "syncnorm", "info"], device)
    assert status == 0, output
    assert f"torch:     {torch.__version__}" in output
    assert f"operators: {cache.cache_folder()}/libsyncnorm_ops-" in output
    assert f"a layer loads and runs on {'cpu' if device == 'cpu' else 'cpu, cuda:0'}" in output


def test_info_builds_nothing_and_says_how_to_mend(own_cache, monkeypatch, capsys):
    info.run()
    assert "operators: not built for this torch" in capsys.readouterr().out
    assert not own_cache[0].exists()

    own_cache[0].write_text("a file is in the way")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("WORLD_SIZE", "many")
    assert not info.run()
    remedies = capsys.readouterr().out.partition("To mend:")[2]
    assert "'no-such-compiler' was not found. Install g++" in remedies
    assert "set SYNCNORM_CACHE_DIR" in remedies
    assert "WORLD_SIZE must be a whole number" in remedies


def test_info_needs_no_access_to_the_cache_beside_a_wheel(own_cache, monkeypatch, capsys):
    # Root may enter any folder, but a name that is too long fails in the same way.
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(own_cache[0].with_name("x" * 300)))
    monkeypatch.setattr(info, "_operator_library", lambda: "the wheel's")
    monkeypatch.setattr(info, "_LINES", {"cache": info._cache})
    assert info.run(), capsys.readouterr().out


def test_info_names_an_old_nvcc_where_kernels_are_needed(monkeypatch, capsys):
    monkeypatch.setattr(info, "_LINES", {"nvcc": info._nvcc})
    monkeypatch.setattr(info, "find_nvcc", lambda: "nvcc")
    for module in (info, kernels):
        monkeypatch.setattr(module, "nvcc_version", lambda nvcc: (11, 8))
    monkeypatch.setattr(_native, "find_kernels", lambda: None)
    for gpus in ([], [(9, 0)]):
        monkeypatch.setattr(_native, "visible_gpus", gpus.copy)
        assert info.run() == (not gpus)
        assert ("need nvcc 12.1 or newer" in capsys.readouterr().out) == bool(gpus)


def test_info_survives_a_damaged_library(own_cache, capsys):
    shutil.copytree(
        own_cache[1], own_cache[0], ignore=shutil.ignore_patterns("*.build-*", "*.lock")
    )
    library = _native.build_operators(_native.find_kernels())
    library.write_bytes(library.read_bytes()[:5000])
    assert not info.run()
    assert f"delete the libsyncnorm files in {own_cache[0]}" in capsys.readouterr().out


def test_info_reads_the_gpus_from_the_library(own_cache, monkeypatch, capsys):
    has_kernels = (own_cache[1] / kernels.library_name()).is_file()
    if not has_kernels or (nvcc := _native.find_nvcc()) is None:
        pytest.skip("runs nvcc, so only where it built the kernels: `syncnorm build --kernels`")
    own_cache[0].mkdir()
    source, library = own_cache[0] / "one.cu", own_cache[0] / kernels.library_name()
    source.write_text("__global__ void kernel() {}")
    flags = [*kernels.gencode_flags("8.6 9.0+PTX"), "-Xfatbin=-compress-all"]
    subprocess.run([nvcc, *flags, "-c", source, "-o", library], check=True)
    assert list(map(str, fatbin.targets(library))) == ["sm_86", "sm_90", "compute_90"]

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a GPU")
    for capability, runs in (((8, 0), False), ((8, 9), True), ((12, 0), True)):
        monkeypatch.setattr(_native, "visible_gpus", lambda gpu=capability: [gpu])
        assert info.run() == runs
        remedy = "they don't run on this machine's sm_80. "
        assert (remedy in capsys.readouterr().out) != runs


@pytest.mark.parametrize("has_tqdm", [True, False])
def test_make_train_demands_only_what_the_digits_need(has_tqdm, monkeypatch, capsys):
    absent = ["matplotlib", "pillow>=10.1", "timm", "torchvision", *["tqdm"] * (not has_tqdm)]
    recipe = re.search(r"^train:\n.*environment.py (.*)\)", (ROOT / "Makefile").read_text(), re.M)
    main, install = runpy.run_path(ROOT / "scripts/environment.py")["main"], mock.Mock()
    main.__globals__.update(is_installed=lambda name: name not in absent, complete_own_venv=install)
    monkeypatch.setattr(sys, "argv", ["environment.py", *recipe[1].split()])
    monkeypatch.setattr(sys, "prefix", "/usr" if has_tqdm else str(ROOT / ".venv"))
    monkeypatch.setattr("venv.create", mock.Mock(side_effect=AssertionError("made a .venv")))
    main()
    assert capsys.readouterr() == (f"{sys.executable}\n", "")
    assert install.call_args_list == ([] if has_tqdm else [mock.call(absent)])


def test_importing_syncnorm_loads_no_optional_library():
    code = (
        "import sys, torch; before = set(sys.modules); import syncnorm; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before}, "
        "'torch._dynamo' in sys.modules)"
    )
    status, output = jobs.run([sys.executable, "-c", code])
    assert status == 0, output
    *loaded, has_dynamo = output.split()
    libraries = set(loaded) & set(importlib.metadata.packages_distributions())
    assert "syncnorm" in loaded
    assert libraries <= {"syncnorm", "filelock", "torch"}
    assert has_dynamo == "False"
