"""The two-stage build: architectures, the cache, packaging, and the errors for a missing tool."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from syncnorm import _native
from syncnorm._build import cache, kernels, sources, toolchain
from syncnorm._build.toolchain import BuildError
from tests.support.jobs import ROOT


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


def test_many_callers_build_once(empty_cache):
    builds = []

    def slow_build(folder):
        builds.append(folder)
        time.sleep(0.3)
        return write_library(folder)

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda _: cache.cached("lib.so", slow_build).read_text(), range(6)))
    assert texts == ["whole"] * 6
    assert len(builds) == 1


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
        toolchain.build_library(tmp_path / "build", "lib.so", [source], compiler, compiler)


def test_a_missing_cxx_compiler_says_how_to_mend_it(empty_cache):
    result = python("-c", "import syncnorm; syncnorm.SyncBatchNorm(1)", CXX="no-such-compiler")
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
    moved = shutil.copytree(cache.cache_folder(), tmp_path / "moved")
    code = "import syncnorm, torch; print(syncnorm.SyncBatchNorm(1)(torch.ones(2, 1)).tolist())"
    result = python("-c", code, CXX="no-such-compiler", SYNCNORM_CACHE_DIR=str(moved))
    assert result.stdout == "[[0.0], [0.0]]\n", result.stderr


@pytest.mark.parametrize("has_headers", [False, True])
def test_the_row_norms_run_without_the_fast_call_path(tmp_path, has_headers):
    _native.load()
    without = shutil.ignore_patterns("libsyncnorm_call-*")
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


def test_a_wheel_built_without_nvcc_runs_on_the_cpu_and_refuses_cuda(tmp_path, device, empty_cache):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "lib", "*.egg*"))
    (tmp_path / "hidden/nvidia").mkdir(parents=True)
    (tmp_path / "hidden/nvidia/__init__.py").touch()  # shadows an nvcc from pip
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    built = python(
        "-c", code, cwd=checkout, CUDA_HOME=str(tmp_path), PYTHONPATH=str(tmp_path / "hidden")
    )
    assert "CPU only" in built.stderr, built.stderr
    (wheel,) = checkout.glob("dist/syncnorm-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (entry_points,) = tmp_path.glob("site/syncnorm-*.dist-info/entry_points.txt")
    assert "syncnorm = syncnorm.__main__:main" in entry_points.read_text()
    info = python("-m", "syncnorm", "info", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert f"in {tmp_path / 'site/syncnorm'}\n" in info.stdout, info.stderr
    assert ("CUDA tensors will be refused" in info.stdout) == torch.cuda.is_available()

    code = (
        f"import syncnorm, torch; print(syncnorm.__file__); "
        f"print(syncnorm.SyncBatchNorm(1).to('{device}')(torch.ones(2, 1).to('{device}')).tolist())"
    )
    result = python("-c", code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert str(tmp_path / "site") in result.stdout, result.stderr
    if device == "cpu":
        assert "[[0.0], [0.0]]" in result.stdout, result.stderr
    else:
        assert "its CUDA kernels are not built. Install the CUDA toolkit" in result.stderr
