"""No dtype is silently read as another: a new one doesn't compile, and an unknown one throws."""

import subprocess

import pytest

from syncnorm._build.toolchain import cxx_command
from tests.simulators.harness import FLAGS, Simulator

# The files that choose between the dtypes themselves.
DISPATCHERS = [
    *("common/pack.cuh", "common/channel_vector.cuh", "batch_norm/forward.cuh"),
    *("batch_norm/on_chip/finalizer.cuh", "row_norm/problem.cpp"),
]


@pytest.fixture
def folder(tmp_path):
    return Simulator("plans", tmp_path).folder


def compile_program(folder, text, *options):
    command = [*cxx_command(), *FLAGS, f"-I{folder}", *options, "-x", "c++", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def edit_api(folder, old, new):
    header = folder / "common/api.h"
    header.write_text(header.read_text().replace(old, new, 1))


def test_a_new_dtype_does_not_compile_until_every_dispatch_has_it(folder):
    edit_api(folder, "kBFloat16 }", "kBFloat16, kNew }")
    result = compile_program(folder, '#include "common/api.h"', "-fsyntax-only")
    assert result.returncode != 0
    assert "kNew" in result.stderr

    edit_api(folder, "case DType::kFloat16:", "case DType::kNew: case DType::kFloat16:")
    includes = "".join(f'#include "{name}"\n' for name in DISPATCHERS)
    result = compile_program(folder, includes, "-fsyntax-only")
    errors = [line for line in result.stderr.splitlines() if "error: static" in line]
    assert {name for name in DISPATCHERS if any(name in line for line in errors)} == {*DISPATCHERS}


@pytest.mark.parametrize("call", ["element_bytes(dtype)", "with_element_type(dtype, [](auto) {})"])
def test_an_unknown_dtype_throws(folder, call):
    program = f"""
        #include "common/pack.cuh"
        using namespace syncnorm::kernels;
        int main() try {{
          const auto dtype = DType{{kDTypeCount}};
          {call};
          return 1;
        }} catch (const std::invalid_argument&) {{
          return 0;
        }}
    """
    result = compile_program(folder, program, "-o", folder / "program")
    assert result.returncode == 0, result.stderr
    assert subprocess.run([folder / "program"]).returncode == 0
