"""The two-stage build: architectures, the cache, progress, and the errors for a missing tool."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from syncnorm import _native
from syncnorm._build import cache, kernels, operators, sources, toolchain
from syncnorm._build.toolchain import BuildError
from tests.support.jobs import ROOT
from tests.tooling import fake_cuda

# Another worker may be building in the cache, and these files then vanish while they are copied.
OTHERS_BUILDS = ("*.build-*", "*.lock")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(
    ("architectures", "codes"),
    [
        ("9.0", ["sm_90"]),
        ("8.0;8.6 9.0a", ["sm_80", "sm_86", "sm_90a"]),
        ("12.0+PTX", ["sm_120", "compute_120"]),
        ("Hopper;9.0", ["sm_90", "compute_90"]),
    ],
)
def test_architecture_lists(architectures, codes):
    assert [flag.split(",code=")[1] for flag in kernels.gencode_flags(architectures)] == codes


def test_old_architectures_are_skipped_and_bad_ones_named():
    with pytest.warns(UserWarning, match="skips 7.5"):
        assert kernels.gencode_flags("7.5 8.0") == ["-gencode=arch=compute_80,code=sm_80"]
    with pytest.warns(UserWarning, match="skips"), pytest.raises(BuildError, match="names no GPU"):
        kernels.gencode_flags("7.0")
    with pytest.raises(BuildError, match="holds 'sm_90'"):
        kernels.gencode_flags("sm_90")


def test_the_digest_follows_content_and_not_place(tmp_path):
    moved = shutil.copytree(sources.CSRC, tmp_path / "moved")
    assert sources.digest(moved, "torch 1") == sources.digest(sources.CSRC, "torch 1")
    assert sources.digest(moved, "torch 2") != sources.digest(sources.CSRC, "torch 1")
    with (moved / "kernels/common/api.h").open("a") as header:
        header.write("\n")
    assert sources.digest(moved, "torch 1") != sources.digest(sources.CSRC, "torch 1")


def write_library(folder):
    (folder / "out").write_text("whole")
    return folder / "out"


def test_many_callers_build_once_and_one_says_so(empty_cache, capsys):
    builds = []

    def slow_build(folder):
        builds.append(folder)
        time.sleep(0.3)
        return write_library(folder)

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda _: cache.cached("lib.so", slow_build).read_text(), range(6)))
    assert texts == ["whole"] * 6
    assert len(builds) == 1
    assert capsys.readouterr().err.count("building") == 1


def test_a_killed_build_leaves_nothing_in_the_way(empty_cache):
    killed = python(
        "-c",
        "import os; from syncnorm._build.cache import cached; "
        "cached('lib.so', lambda folder: os.kill(os.getpid(), 9))",
    )
    assert killed.returncode == -9
    assert list(empty_cache.glob("*.build-*"))
    assert cache.cached("lib.so", write_library).read_text() == "whole"
    assert not list(empty_cache.glob("*.build-*"))


def test_a_cache_that_cannot_be_made_is_named(empty_cache):
    empty_cache.write_text("a file is in the way")
    with pytest.raises(BuildError, match="Set SYNCNORM_CACHE_DIR"):
        cache.cached("lib.so", write_library)


def test_a_compiler_error_is_shown(tmp_path):
    source = tmp_path / "a folder" / "broken.cpp"
    source.parent.mkdir()
    source.write_text("#error the reason\n")
    compiler = toolchain.cxx_command()
    with pytest.raises(BuildError, match="the reason"):
        toolchain.build_library(
            tmp_path / "build", "lib.so", [source], compiler, compiler, title=""
        )


def test_a_missing_cxx_compiler_says_how_to_mend_it(empty_cache):
    result = python("-c", "import syncnorm; syncnorm.SyncBatchNorm(1)", CXX="no-such-compiler")
    assert "came with no compiled operators" in result.stderr
    assert "'no-such-compiler' was not found. Install g++" in result.stderr


def test_a_missing_nvcc_says_how_to_mend_it(empty_cache, monkeypatch):
    monkeypatch.setattr(_native, "find_nvcc", lambda: None)
    with pytest.raises(BuildError, match=r"nvcc was not found\. Install the CUDA toolkit"):
        _native.build_kernels()


@pytest.mark.parametrize(
    ("version", "architectures", "message"),
    [
        ("11.8", "8.0", r"is version 11\.8, .* need nvcc 12\.1 or newer\..* at it\.$"),
        ("12.0", "", r"is version 12\.0, .* need nvcc 12\.1 .*TORCH_CUDA_ARCH_LIST=8\.0"),
        ("12.0", "8.6 9.0", "need nvcc 12.1"),
        ("12.0", "8.0 8.9+PTX", "the compiler ran"),
        ("12.1", "", "the compiler ran"),
        ("12.10", "9.0", "the compiler ran"),
        ("unknown", "9.0", "the compiler ran"),
    ],
)
def test_an_old_nvcc_is_named_before_it_compiles(
    version, architectures, message, tmp_path, monkeypatch
):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"""#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {version}, V{version}.76" ;;
  --list-gpu-arch) echo compute_80 compute_90 ;;
  *) echo "the compiler" ran; exit 1 ;;
esac""")
    nvcc.chmod(0o755)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
    with pytest.raises(BuildError, match=message):
        kernels.build(nvcc, tmp_path / "build")


def test_a_moved_cache_needs_no_compiler(tmp_path):
    _native.load()
    without = shutil.ignore_patterns(*OTHERS_BUILDS)
    moved = shutil.copytree(cache.cache_folder(), tmp_path / "moved", ignore=without)
    code = "import syncnorm, torch; print(syncnorm.SyncBatchNorm(1)(torch.ones(2, 1)).tolist())"
    result = python("-c", code, CXX="no-such-compiler", SYNCNORM_CACHE_DIR=str(moved))
    assert result.stdout == "[[0.0], [0.0]]\n", result.stderr


@pytest.mark.parametrize("has_headers", [False, True])
def test_the_row_norms_run_without_the_fast_call_path(tmp_path, has_headers):
    _native.load()
    without = shutil.ignore_patterns("libsyncnorm_call-*", *OTHERS_BUILDS)
    moved = shutil.copytree(cache.cache_folder(), tmp_path / "moved", ignore=without)
    code = (
        f"import syncnorm, torch; "
        f"syncnorm._build.operators.has_python_headers = lambda: {has_headers}; "
        f"print(syncnorm.RMSNorm(1, 0.0)(torch.tensor([-4.0])).tolist())"
    )
    result = python("-c", code, CXX="no-such-compiler", SYNCNORM_CACHE_DIR=str(moved))
    assert result.stdout == "[-1.0]\n", result.stderr
    assert ("a few µs longer" in result.stderr) == has_headers


def test_the_first_call_of_a_process_may_be_compiled():
    _native.load()
    code = (
        "import torch; from syncnorm import functional as F; "
        "f = torch.compile(lambda x: F.rms_norm(x, 2, eps=0.0), fullgraph=True, "
        "backend='aot_eager'); "
        "print(f(torch.full((2,), 4.0)).tolist())"
    )
    result = python("-c", code)
    assert result.stdout == "[1.0, 1.0]\n", result.stderr


def test_the_operators_call_the_kernel_library():
    if _native.find_kernels() is None:
        pytest.skip("needs the kernel library: `python -m syncnorm build --kernels`")
    _native.load()
    for name in ("batch_norm_statistics", "group_norm_forward", "row_norm_forward"):
        assert "CUDA: registered at " in (table := torch._C._dispatch_dump(f"syncnorm::{name}"))
        assert "/cuda.cpp" in table


def test_a_long_build_shows_its_progress_in_whole_lines(tmp_path, monkeypatch):
    """Each step ends only once the build has said that it got that far."""
    script = f"""for output; do :; done
case $output in *.o) done=0 ;; *) done=1 ;; esac
timeout 60 sh -c "until grep -q '$done of 2' '{tmp_path}/log'; do sleep 0.01; done"
: > "$output\""""
    compiler = [str(fake_cuda.write_program(tmp_path / "slow", script))]
    (tmp_path / "one.cpp").touch()
    monkeypatch.setattr(toolchain, "PROGRESS_SECONDS", 0.05)
    monkeypatch.setenv("NINJA_STATUS", "the user's own ")
    with (tmp_path / "log").open("w") as log, contextlib.redirect_stderr(log):
        toolchain.build_library(
            tmp_path, "lib.so", [tmp_path / "one.cpp"], compiler, compiler, title="work"
        )
    lines = re.sub(r"\d+ s$", "N s", (tmp_path / "log").read_text(), flags=re.M).splitlines()
    assert lines[0] == "syncnorm: work: 0 of 2 steps done after N s"
    assert "syncnorm: work: 1 of 2 steps done after N s" in lines
    assert lines[-1] == "syncnorm: work: built in N s"


@pytest.mark.parametrize("max_jobs", ["", "1"])
def test_the_fast_call_path_builds_beside_the_operators(max_jobs, empty_cache, monkeypatch):
    both = threading.Barrier(1 if max_jobs else 2, timeout=60)

    def build(*arguments):
        both.wait()
        return write_library(arguments[-1])

    monkeypatch.setenv("MAX_JOBS", max_jobs)
    monkeypatch.setattr(operators, "has_python_headers", lambda: True)
    for name in ("build", "build_fast_call"):
        monkeypatch.setattr(operators, name, build)
    assert _native.build_operators(None).read_text() == "whole"
    assert bool(_native.find_fast_call()) == (not max_jobs)
