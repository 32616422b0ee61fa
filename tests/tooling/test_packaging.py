"""Wheels and sdists, outside the checkout. Their libraries come from the cache, ready built."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

from syncnorm import _native
from syncnorm._build import fatbin, kernels, operators
from tests.support import jobs
from tests.tooling import fake_cuda

LAYER = "import syncnorm; print(syncnorm.SyncBatchNorm(1)(torch.ones(2, 1)).tolist())"
# What pip's isolated build sees, and a machine without nvcc.
NO_TORCH = "sys.modules['torch'] = None"
NO_NVCC = "sys.modules['nvidia'] = None; os.environ['CUDA_HOME'] = '/no/toolkit'"


def run_setuptools(folder, product, prelude="pass", **variables):
    code = (
        f"import os, sys; os.chdir({str(folder)!r}); {prelude}; "
        f"from setuptools import build_meta; build_meta.build_{product}('dist')"
    )
    return jobs.run([sys.executable, "-c", code], **variables)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    for name in ("syncnorm", "csrc"):
        shutil.copytree(jobs.ROOT / name, checkout / name, ignore=shutil.ignore_patterns("lib"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(jobs.ROOT / name, checkout)
    status, output = run_setuptools(checkout, "sdist", NO_TORCH)
    assert status == 0, output
    (archive,) = checkout.glob("dist/*.tar.gz")
    return archive


def unpack(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (source,) = folder.glob("syncnorm-*")
    return source


class Install:
    """A wheel that is built from the sdist, and unpacked on a machine that has no compilers."""

    def __init__(self, sdist, folder, prelude, **variables):
        source = unpack(sdist, folder)
        self.status, self.log = run_setuptools(source, "wheel", prelude, **variables)
        self.folder, self.lib = folder, folder / "site/syncnorm/lib"
        self.wheel = next(source.glob("dist/*.whl"), None)
        if self.wheel:
            zipfile.ZipFile(self.wheel).extractall(folder / "site")

    def run(self, code, device="cpu", **variables):
        """Returns all that it prints."""
        paths = [str(self.folder / "site"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        variables = {
            "PATH": self.folder,
            "CXX": "",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "SYNCNORM_CACHE_DIR": self.folder / "cache",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        } | variables
        return subprocess.run(
            [sys.executable, "-c", f"import os, sys, torch; {NO_NVCC}\n{code}"],
            cwd=self.folder,
            env=jobs.environment(device, variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=jobs.TIMEOUT_SECONDS,
        ).stdout


def command(name):
    return f"sys.argv[1:] = [{name!r}]; from syncnorm.__main__ import main; main()"


@pytest.fixture(scope="module")
def without_kernels(sdist, tmp_path_factory):
    install = Install(sdist, tmp_path_factory.mktemp("wheel"), NO_NVCC)
    assert "CPU only" in install.log
    assert install.status == 0, install.log
    return install


def assert_check_passes(install, device):
    output = install.run(command("check"), device)
    assert "The check passed." in output, output
    assert "µs longer" not in output
    assert not (install.folder / "cache").exists()


def test_a_wheel_built_beside_torch_needs_no_compiler(without_kernels):
    assert "-py3-none-linux_" in without_kernels.wheel.name
    (entry_points,) = without_kernels.folder.glob("site/*.dist-info/entry_points.txt")
    assert "syncnorm = syncnorm.__main__:main" in entry_points.read_text()
    assert_check_passes(without_kernels, "cpu")

    report = without_kernels.run(command("info"))
    assert "compiler:  not found, and not needed" in report
    assert f"operators: {without_kernels.lib}/libsyncnorm_ops-" in report
    assert (f"call: {without_kernels.lib}/" in report) == bool(_native.build_fast_call())
    assert "a layer loads and runs on cpu" in report
    assert "Nothing to mend" in report


def test_a_wheel_with_kernels_needs_neither_compiler(sdist, tmp_path, device):
    if (library := _native.find_kernels()) is None:
        pytest.skip("needs the kernel library: `python -m syncnorm build --kernels`")
    fake_cuda.write_nvcc(tmp_path / "cuda", links=library)
    install = Install(sdist, tmp_path, "pass", CUDA_HOME=tmp_path / "cuda")
    assert install.status == 0, install.log
    assert (install.lib / operators.library_name(library)).is_file()
    assert_check_passes(install, device)


@pytest.mark.gpu
def test_a_wheel_without_kernels_refuses_cuda(without_kernels):
    assert "CUDA tensors will be refused" in without_kernels.run(command("info"), "cuda")
    code = "import syncnorm; syncnorm.SyncBatchNorm(1).cuda()(torch.ones(2, 1).cuda())"
    error = without_kernels.run(code, "cuda")
    assert "its CUDA kernels are not built. Install the CUDA toolkit" in error


def test_with_another_torch_the_wheel_says_why_it_must_compile(without_kernels):
    other = "torch.__version__ = type(torch.__version__)('2.99.0')"
    cause = f"compiled for torch {torch.__version__}, but here it is 2.99.0"
    code = f"{other}\ntry: {command('info')}\nexcept SystemExit: print('END'); {LAYER}"
    report, error = without_kernels.run(code).split("END\n")
    for text in (report.partition("To mend:")[2], error):
        assert cause in text
        assert "'c++' was not found. Install g++" in text
        assert "pip install --force-reinstall --no-deps" in text

    compiler = fake_cuda.write_program(without_kernels.folder / "failing", "exit 1")
    cache = without_kernels.folder / "another cache"
    error = without_kernels.run(
        f"{other}; {LAYER}", CXX=compiler, PATH=os.environ["PATH"], SYNCNORM_CACHE_DIR=cache
    )
    assert f"-I{without_kernels.lib.with_name('csrc')} " in error
    assert "building libsyncnorm_ops-" in error


def test_with_another_python_only_the_fast_call_path_is_lost(without_kernels):
    if not operators.has_python_headers():
        pytest.skip("the fast call path needs Python.h")
    other = "import sysconfig; sysconfig.get_config_vars()['SOABI'] = 'cpython-399'"
    output = without_kernels.run(f"{other}; {LAYER}")
    assert "[[0.0], [0.0]]" in output
    assert (
        "µs longer, because syncnorm's wheel has its fast call path compiled for Python" in output
    )
    assert "but here it is cpython-399" in output


def test_kernels_that_the_wheels_operators_cannot_call_are_named(without_kernels, monkeypatch):
    monkeypatch.setattr(operators, "INSTALLED", without_kernels.lib)
    library = without_kernels.folder / kernels.library_name()
    assert f"without CUDA kernels, so they can't call {library}" in operators.why_not_installed(
        library
    )


def test_an_isolated_build_ships_sources_and_this_machines_kernels(sdist, tmp_path):
    fake_cuda.write_nvcc(tmp_path / "cuda")
    fake_cuda.write_nvidia_smi(tmp_path / "bin", "8.6")
    install = Install(
        sdist,
        tmp_path,
        f"{NO_TORCH}; del os.environ['CUDA_VISIBLE_DEVICES']",
        CUDA_HOME=tmp_path / "cuda",
        PATH=f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
        TORCH_CUDA_ARCH_LIST="",
    )
    (library,) = install.lib.iterdir()
    assert list(map(str, fatbin.targets(library))) == ["sm_86"]
    assert (install.lib.with_name("csrc") / "ops/library.cpp").is_file()


@pytest.mark.parametrize("nvcc_version", ["13.0", "11.8"])
def test_an_editable_install_replaces_the_kernels_or_fails(sdist, tmp_path, nvcc_version):
    source = unpack(sdist, tmp_path)
    fake_cuda.write_library(source / "syncnorm/lib/earlier.so", "sm_80")
    fake_cuda.write_nvcc(tmp_path / "cuda", nvcc_version)
    status, log = run_setuptools(source, "editable", NO_TORCH, CUDA_HOME=tmp_path / "cuda")
    (library,) = (source / "syncnorm/lib").iterdir()
    if nvcc_version == "13.0":
        assert (status, library.name) == (0, kernels.library_name()), log
    else:
        assert (status, library.name) == (1, "earlier.so")
        assert "need nvcc 12.1 or newer" in log


@pytest.mark.parametrize("is_required", [0, 1])
def test_only_make_wheel_fails_without_a_compiler(sdist, tmp_path, is_required):
    variables = {"SYNCNORM_CACHE_DIR": tmp_path / "cache", "CXX": "no-such-compiler"}
    install = Install(sdist, tmp_path, NO_NVCC, SYNCNORM_REQUIRE_OPERATORS=is_required, **variables)
    assert "'no-such-compiler' was not found" in install.log
    assert install.status == is_required
    assert bool(install.wheel) != is_required
