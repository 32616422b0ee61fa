"""Programs that a release exported, and the operators that its graphs could hold."""

import io

import pytest
import torch
from torch.torch_version import TorchVersion

import syncnorm
from tests.compat import files, jobs, steps


@pytest.fixture(autouse=True)
def _operators():
    syncnorm.LayerNorm(1)  # a process has the operators once it has made a layer


def load_program(release, name):
    content, writer = files.read(release, f"programs/{name}.pt2"), files.index(release)["torch"]
    try:
        return torch.export.load(io.BytesIO(content))
    except Exception as error:
        if torch.__version__ < TorchVersion(writer.partition("+")[0]):
            pytest.skip(f"torch {torch.__version__} can't read torch {writer}'s archive: {error}")
        raise


@pytest.mark.parametrize(("release", "name"), files.listed("programs"))
def test_a_program_gives_the_stored_results(release, name):
    stored = files.load_tensors(release, f"programs/{name}.results.pt")
    with jobs.group_of_one():  # a graph holds its group's name, which for the first is "0"
        module = load_program(release, name).module()
        if "gradients" in stored["results"]:
            results = steps.backpropagate(module, stored["input"])
        else:
            results = {"outputs": steps.infer(module, stored["input"])}
    steps.assert_same(results | {"buffers": dict(module.named_buffers())}, stored["results"])


@pytest.mark.parametrize(("release", "name"), files.listed("schemas"))
def test_an_operator_takes_the_released_calls(release, name):
    released = torch._C.parse_schema(files.index(release)["schemas"][name])
    schema = getattr(torch.ops.syncnorm, name).default._schema
    assert schema.is_backward_compatible_with(released), f"{schema} was {released}"
