"""The layout of tests/."""

import ast

import pytest

from tests.support.jobs import ROOT

FILES = sorted((ROOT / "tests").rglob("*.py"))


def imported_test_files(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    test_files = {file.stem for file in FILES if file.name.startswith("test_")}
    return [name for name in names if test_files.intersection(name.split("."))]


def test_no_file_imports_a_test_file():
    """What two files share belongs in a helper module beside them, or in tests/support."""
    found = {str(file.relative_to(ROOT)): imported_test_files(file.read_text()) for file in FILES}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "statement",
    [
        "import tests.row_norm.test_values",
        "from tests.row_norm import test_values",
        "from tests.row_norm.test_values import DTYPES",
        "from . import test_values",
        "def late(): from .test_values import DTYPES",
    ],
)
def test_each_way_to_import_a_test_file_is_seen(statement):
    assert imported_test_files(statement)


def test_every_folder_of_tests_is_a_package():
    """Otherwise two families' files of one name would be one module."""
    folders = {file.parent for file in FILES if file.name.startswith("test_")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
