"""Models that a release pickled, and their state dicts."""

import copy
import pkgutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from tests.compat import cases, descriptions, files, jobs, steps
from tests.compat.cases import CASES

every_release = pytest.mark.parametrize("release", files.RELEASES)

LOAD_AND_RUN = """
import sys, torch
from tests.compat import files, models, steps
release, name, destination = sys.argv[1:]
assert "syncnorm" not in sys.modules
model = files.unpickled(files.read(release, f"models/{name}.pt"))
x = files.load_tensors(release, f"models/{name}.results.pt")["input"]
torch.save(steps.train_and_evaluate(model, x), destination)
"""


class Stored:
    def __init__(self, release, name):
        self.release, self.name = release, name
        self.entry = files.index(release)["models"].get(name)
        tensors = files.load_tensors(release, f"models/{name}.results.pt")
        self.input, self.results = tensors["input"], tensors["results"]

    def load(self):
        return files.unpickled(files.read(self.release, f"models/{self.name}.pt"))

    def check_step(self, model, device="cpu"):
        results = steps.train_and_evaluate(model.to(device), self.input.to(device))
        steps.assert_same(results, self.results)

    def check_is_as_released(self, model):
        assert descriptions.statuses(model) == self.entry["statuses"]
        assert descriptions.options(model).items() >= self.entry["options"].items()
        self.check_step(model)
        assert steps.calls_left_to_torch(model, self.input) == self.entry["calls_left_to_torch"]

    def check_eval(self, model):
        outputs = steps.infer(model.eval(), self.input)
        steps.assert_same({"eval": outputs}, {"eval": self.results["eval"]})


@pytest.fixture(params=files.listed("models"), ids="-".join)
def stored(request):
    release, name = request.param
    if library := CASES[name].library:
        pytest.importorskip(library)
    with cases.without_convert_warnings():
        yield Stored(release, name)


def unreleased_globals(value):
    """Pickles must not come to depend on a name that no test here would miss."""
    released = {name for _, name in files.listed("globals")}
    public = descriptions.public_callables().keys()
    return files.syncnorm_globals(files.pickled(value)) - released - public


def test_a_model_gives_the_stored_results(stored, device):
    stored.check_step(stored.load(), device)


def test_a_model_is_still_converted_and_fused(stored):
    stored.check_is_as_released(stored.load())


def test_a_model_can_be_copied(stored):
    model = stored.load()
    if stored.name == "lazy":  # torch can't copy a buffer that has no shape yet
        model(stored.input)
        model["batch"].reset_running_stats()
    stored.check_is_as_released(copy.deepcopy(model))


def test_a_model_can_be_pickled_again(stored):
    model = stored.load()
    assert not unreleased_globals(model)
    stored.check_is_as_released(files.unpickled(files.pickled(model)))


def test_converting_a_model_again_changes_nothing(stored):
    stored.check_is_as_released(CASES[stored.name].convert(stored.load()))


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_a_model_reverts_and_leaves_nothing_behind(stored):
    model = stored.load()
    stored.check_step(model)
    syncnorm.revert(model)
    for name, description in stored.entry["layers_after_revert"].items():
        layer = model.get_submodule(name)
        class_name, *attributes = description.split()
        assert type(layer).__name__ == class_name, name
        assert vars(layer).keys() - vars(nn.Module()) <= set(attributes), name
    left = files.syncnorm_globals(files.pickled(model))
    assert left <= {*stored.entry["globals_after_revert"], *descriptions.public_callables()}
    stored.check_eval(model)


def test_a_reverted_model_converts_again(stored):
    """Layers that were made as syncnorm's are left out, since their status would change."""
    case = CASES[stored.name]
    layers = case.make().named_modules()
    own = [name for name, layer in layers if type(layer).__module__.startswith("syncnorm")]
    model = case.convert(syncnorm.revert(stored.load()), exclude=own)
    statuses = descriptions.statuses(model)
    for name in stored.entry["statuses"].keys() - own:
        assert statuses[name].split()[-1] == stored.entry["statuses"][name].split()[-1], name
    stored.check_step(model)


def test_a_loaded_layer_is_an_instance_of_the_class_that_it_had(stored):
    model = stored.load()
    model(stored.input)  # a lazy layer changes its class
    layers = [layer for layer in model.modules() if "_converted_from" in vars(layer)]
    classes = list(map(type, layers))
    syncnorm.revert(model)
    assert all(map(issubclass, classes, map(type, layers)))


def test_a_state_dict_loads_into_a_new_model(stored):
    model = CASES[stored.name].build()
    model.load_state_dict(stored.results["state"], strict=True)
    stored.check_eval(model)


@pytest.mark.parametrize("name", CASES)
def test_a_new_pickle_names_only_released_globals(name):
    if library := CASES[name].library:
        pytest.importorskip(library)
    model = CASES[name].build()
    assert not unreleased_globals(model)
    steps.backpropagate(model, torch.randn(cases.SHAPE, dtype=CASES[name].dtype))
    assert not unreleased_globals(model)


@every_release
@pytest.mark.parametrize("name", ["hand_written", "fused"])
def test_a_process_that_has_not_imported_syncnorm_loads_a_model(release, name, tmp_path):
    jobs.run_python("-c", LOAD_AND_RUN, release, name, tmp_path / "results.pt")
    steps.assert_same(torch.load(tmp_path / "results.pt"), Stored(release, name).results)


@every_release
@pytest.mark.parametrize("name", ["batch", "leaky", "layer", "gemma", "permuted", "rerouted"])
def test_a_memory_efficient_layer_still_keeps_its_output(release, name):
    stored = Stored(release, "memory_efficient")
    output = stored.load()[name](stored.input.requires_grad_())
    output.detach().zero_()
    with pytest.raises(RuntimeError, match=r"in.?place"):
        output.sum().backward()


@every_release
def test_a_pickled_function_or_class_is_the_public_one(release):
    callables = files.unpickled(files.read(release, "models/callables.pt"))
    assert callables == {name: pkgutil.resolve_name(name) for name in callables}
    assert not unreleased_globals(descriptions.public_callables())


@pytest.fixture
def world():
    with jobs.group_of_one():
        yield dist.group.WORLD


@every_release
@pytest.mark.parametrize("name", ["own", "given", "kept"])
def test_a_layer_whose_group_is_missing_refuses_to_train(release, name):
    stored = Stored(release, "with_groups")
    model = stored.load()
    for layer in model[name], files.unpickled(files.pickled(model))[name]:
        with pytest.raises(RuntimeError, match=r"group of 2 ranks.*syncnorm\.convert\(model, gr"):
            layer(stored.input)
    model.load_state_dict(stored.results["state"])
    stored.check_eval(model)


@every_release
def test_convert_gives_a_layer_its_missing_group(release, world):
    stored, group = Stored(release, "with_groups"), dist.new_group([0])
    model = syncnorm.convert(stored.load(), group, exclude="whole")
    assert [layer.process_group for layer in model.values()] == [group, group, group, None]
    assert model["own"].exchange == "collective"
    stored.check_step(model)
    assert syncnorm.revert(model)["kept"].process_group is group


@every_release
def test_a_missing_group_can_be_set_by_hand(release, world):
    stored = Stored(release, "with_groups")
    model = stored.load()
    for layer in model.values():
        layer.process_group = None
    stored.check_step(model)


def test_a_new_pickle_with_groups_names_only_released_globals(world):
    assert not unreleased_globals(cases.with_groups(dist.new_group([0]), world))
