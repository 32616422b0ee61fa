"""torch's private interfaces are in one file a language, and one that is missing is named."""

import ast
import re
import subprocess
import sys

import pytest
import torch

from syncnorm._build import operators
from syncnorm._build.sources import CSRC, PACKAGE, files_in
from syncnorm._build.toolchain import BuildError
from syncnorm._common import torch_compat

ROOT = PACKAGE.parent
SOURCES = [
    path
    for folder in (PACKAGE, ROOT / "launch", ROOT / "benchmarks")
    for path in files_in(folder, ".py")
    if path.name != "torch_compat.py"
]
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make"}
TESTED = "tested with torch 2.11"


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and name not in NAMED_TUPLE_METHODS


def private_names_of_torch(source):
    """Private parts of imports from torch and of names under it, and nn.Module's private state."""
    module_state = set(filter(is_private, dir(torch.nn.Module())))
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            is_override = paths[0].startswith("super().")  # torch_compat checks that it exists
            yield from () if is_override else {node.attr} & module_state
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from {node.value} & module_state
        for root, *parts in (path.split(".") for path in paths):
            if root in ("torch", "nn", "dist", "fx", "F"):
                yield from filter(is_private, parts)


@pytest.mark.parametrize(
    "source",
    [
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "import torch._dynamo",
        "dist.distributed_c10d._world",
        "layer._modules",
        "vars(layer)['_forward_hooks']",
    ],
)
def test_the_search_finds_private_names(source):
    assert list(private_names_of_torch(source))


def test_python_uses_them_in_one_file():
    found = {path: set(private_names_of_torch(path.read_text())) for path in SOURCES}
    assert not {path: names for path, names in found.items() if names}


def test_cpp_uses_them_in_one_file():
    private = re.compile(r"\b(detail|impl)::\w+|unsafe\w+|(?:\.|->)_\w+\(|THP(Variable|Dtype)")
    paths = files_in(CSRC / "ops", ".h", ".cpp") + files_in(CSRC / "python", ".cpp")
    users = [path.name for path in paths if private.search(path.read_text())]
    assert users == ["torch_compat.h"]


def test_one_that_every_call_needs_is_named_on_import():
    code = "import torch; del torch._C._current_graph_task_id; import syncnorm"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert re.search(f"RuntimeError: .*_current_graph_task_id.*{TESTED}", last_line)


def test_any_other_is_named_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_resolve_process_group")
    with pytest.raises(RuntimeError, match=f"_resolve_process_group.*{TESTED}"):
        torch_compat.group_named("0")


def test_one_that_the_operators_need_is_named_by_the_build(tmp_path, monkeypatch):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/torch_compat.h").write_text("namespace c10 {}\nauto x = c10::gone();\n")
    (tmp_path / "ops/op.cpp").write_text('#include "ops/torch_compat.h"\n')
    monkeypatch.setattr(operators, "CSRC", tmp_path)
    with pytest.raises(BuildError, match=f"lacks: .*gone.*{TESTED}"):
        operators.build(None, tmp_path / "build")
