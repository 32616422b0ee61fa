"""docs/api.md, against the package. test_docs.py runs its examples and follows its links."""

import inspect
import re
import runpy

import pytest

import syncnorm
import syncnorm.lightning
from tests.support.jobs import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
ENTRIES = dict(re.findall(r"^#+ `([\w.]+)`\n(.*?)(?=^#+ `|\Z)", PAGE, re.MULTILINE | re.DOTALL))


def public_callables():
    """Each under its heading. Only torch calls `extra_repr`, to print a layer."""
    for module in syncnorm, syncnorm.functional, syncnorm.lightning:
        for name in module.__all__:
            if not inspect.ismodule(member := getattr(module, name)):
                yield f"{module.__name__}.{name}", member
                for key, method in inspect.getmembers(member, inspect.isfunction):
                    is_ours = method.__module__.startswith("syncnorm")
                    if is_ours and not key.startswith("_") and key != "extra_repr":
                        yield f"{name}.{key}", method


PUBLIC = dict(public_callables())
LAYERS = [name for name, member in PUBLIC.items() if hasattr(member, "forward")]


def explained(name, column):
    """The names in one table of an entry, where the last cell is a sentence."""
    table = "".join(re.findall(rf"^\| {column} \|.*\n((?:\|.*\n)+)", ENTRIES[name], re.MULTILINE))
    return re.findall(r"^\| `\**(\w+)` \| .*\. \|$", table, re.MULTILINE)


def test_the_page_is_current():
    page = runpy.run_path(ROOT / "scripts/api_reference.py")["page"]
    assert page() == PAGE, "run `make docs`"


def test_the_page_has_every_public_name_and_no_other():
    assert ENTRIES.keys() == PUBLIC.keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_arguments_and_the_result_are_explained(name):
    signature = inspect.signature(PUBLIC[name])
    assert explained(name, "argument") == [each for each in signature.parameters if each != "self"]
    assert ("**Returns:**" in ENTRIES[name]) == (signature.return_annotation is not None)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_attributes_are_real_and_include_its_state(name):
    layer = PUBLIC[name](2, 2) if name.endswith("GroupNorm") else PUBLIC[name](2)
    attributes = explained(name, "attribute")
    assert set(attributes) >= layer.state_dict().keys()
    assert [each for each in attributes if not hasattr(layer, each)] == []
