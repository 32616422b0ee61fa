"""Store what a release writes, in a folder that the tests beside this script then find.

To add a release, give cases.py and programs.py an entry for each new thing that a file can hold.
Then, from the repository's root and with the `test` extra installed, run

    PYTHONPATH=RELEASE:. python tests/compat/write.py COMMIT

where RELEASE is a checkout of that commit, and may be this one. Commit the new folder.
Never write an earlier release's folder again: it stands for the files that users have.
"""

import argparse
import gzip
import io
import json
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import syncnorm
from tests.compat import cases, descriptions, files, jobs, steps
from tests.compat.programs import PROGRAMS

RELEASE_ROOT = Path(syncnorm.__file__).resolve().parents[1]

# Those that an exported or compiled graph can hold.
OPERATORS = (
    "batch_norm", "batch_norm_statistics", "batch_norm_output", "batch_norm_parameter_gradients",
    "batch_norm_data_gradient", "batch_norm_joint_statistics", "batch_norm_joint_gradients",
    "batch_norm_exchange", "snapshot", "copy_after", "row_norm", "add_row_norm", "dual_layer_norm",
    "row_norm_into", "row_norm_forward", "row_norm_backward", "row_norm_write",
)  # fmt: skip

# By config. An epoch has 22 steps, so the checkpoint of step 30 is inside the second.
RUNS = {"digits": ["width=4"], "digits_transformer": ["width=12"]}
EVERY_RUN = ["epochs=2", "batch_size=64", "checkpoint_every=30", "device=cpu"]
OTHER_CONFIGS = ("digits_bf16", "image_folder")

# Runs the trainer, and keeps each checkpoint that the next would replace.
KEEP_CHECKPOINTS = """
import itertools, runpy, shutil, sys
numbers = itertools.count()
def keep(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoint.pt"):
        shutil.copy(arguments[0], f"{arguments[1]}.{next(numbers)}")
sys.addaudithook(keep)
sys.path.insert(0, "launch")
runpy.run_path("launch/train.py", run_name="__main__")
"""


def store(path, content):
    path.parent.mkdir(exist_ok=True)
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(content, mtime=0))


def new_input(dtype=torch.float32):
    return (torch.randn(cases.SHAPE) * 0.8 + 0.3).to(dtype)


def perturbed(model):
    """Weights of 1 and biases of 0 would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.rand_like(parameter) * 0.6 - 0.3
    return model


def used(model, dtype):
    """With all the state that training leaves in a layer."""
    model(new_input(dtype))
    # As a checkpoint wrapper that keeps its first pass out of the running statistics does.
    norms = [layer for layer in model.modules() if getattr(layer, "momentum", None) == 0.3]
    for layer in norms:
        layer.momentum = 0
    with torch.no_grad():
        model(new_input(dtype))
    for layer in norms:
        layer.momentum = 0.3
    return perturbed(model)


def store_results(path, model, x):
    results = steps.train_and_evaluate(model, x)
    store(path, files.pickled({"input": x, "results": results}))


def write_model(folder, name, case):
    model = case.build()
    content = files.pickled(model if name == "lazy" else used(model, case.dtype))
    store(folder / f"models/{name}.pt", content)
    entry = {
        "globals": sorted(files.syncnorm_globals(content)),
        "statuses": descriptions.statuses(model),
        "options": descriptions.options(model),
    }
    x = new_input(case.dtype)
    store_results(folder / f"models/{name}.results.pt", model, x)
    entry["calls_left_to_torch"] = steps.calls_left_to_torch(model, x)
    with cases.without_convert_warnings():
        syncnorm.revert(model)
    entry["globals_after_revert"] = sorted(files.syncnorm_globals(files.pickled(model)))
    entry["layers_after_revert"] = {
        name: " ".join([type(layer).__name__, *sorted(vars(layer).keys() - vars(nn.Module()))])
        for name, layer in model.named_modules()
        if name in entry["statuses"] and not type(layer).__module__.startswith("syncnorm")
    }
    return entry


def write_model_with_groups(folder):
    """As rank 0 of four would, in a group of two."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    content = files.pickled(perturbed(cases.with_groups(dist.new_group([0, 1]), dist.group.WORLD)))
    dist.destroy_process_group()
    store(folder / "models/with_groups.pt", content)
    with jobs.group_of_one():
        model = syncnorm.convert(files.unpickled(content), dist.group.WORLD, exclude="whole")
        store_results(folder / "models/with_groups.results.pt", model, new_input())
    return files.syncnorm_globals(content)


def write_program(folder, name, decompose):
    """Returns the operators that it names."""
    x, file = new_input(), io.BytesIO()
    model = perturbed(PROGRAMS[name.removesuffix(".decomposed")]())
    program = torch.export.export(model, (x,))
    program = program.run_decompositions() if decompose else program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, file)
    store(folder / f"programs/{name}.pt2", file.getvalue())
    # The model gives the results, so they don't depend on the export being right.
    if decompose or name == "one_buffer":
        results = {"outputs": steps.infer(model, x)}
    else:
        results = steps.backpropagate(model, x)
    results["buffers"] = dict(model.named_buffers())
    store(folder / f"programs/{name}.results.pt", files.pickled({"input": x, "results": results}))
    named = (str(each) for node in program.graph.nodes for each in (node.target, *node.args))
    return sorted({each for each in named if each.startswith("syncnorm.")})


def write_programs(folder):
    torch.manual_seed(0)
    programs = {}
    for name in PROGRAMS:
        for stored_as in (name, f"{name}.decomposed"):
            if stored_as == "in_place":
                continue  # torch.export.load fails on a call that returns an empty list
            with jobs.group_of_one():
                programs[stored_as] = write_program(folder, stored_as, stored_as != name)
    return programs


def write_run(folder, name, overrides):
    """The outcome is that of a run that was never interrupted."""
    with tempfile.TemporaryDirectory() as temporary:
        output = Path(temporary)
        arguments = (folder / f"configs/{name}.yaml", *overrides, f"output={output}")
        jobs.run_python("-c", KEEP_CHECKPOINTS, *arguments, root=RELEASE_ROOT)
        store(folder / f"runs/{name}.checkpoint.pt", (output / "checkpoint.pt.1").read_bytes())
        store(folder / f"runs/{name}.results.pt", files.pickled(jobs.outcome_of_run(output)))
    return overrides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release's short hash, which names the folder")
    folder = files.FOLDER / parser.parse_args().commit
    folder.mkdir()
    print(f"Writing {folder} with the syncnorm in {RELEASE_ROOT}")
    torch.manual_seed(0)

    models = {name: write_model(folder, name, case) for name, case in cases.CASES.items()}
    names = write_model_with_groups(folder).union(*(each["globals"] for each in models.values()))
    callables = files.pickled(descriptions.public_callables())
    store(folder / "models/callables.pt", callables)

    (folder / "configs").mkdir()
    for name in (*RUNS, *OTHER_CONFIGS):
        shutil.copy(RELEASE_ROOT / f"configs/{name}.yaml", folder / "configs")

    index = {
        "torch": str(torch.__version__),
        "globals": sorted(names | files.syncnorm_globals(callables)),
        "models": models,
        "programs": write_programs(folder),
        "schemas": {
            name: str(getattr(torch.ops.syncnorm, name).default._schema) for name in OPERATORS
        },
        "runs": {name: write_run(folder, name, own + EVERY_RUN) for name, own in RUNS.items()},
        "other_configs": OTHER_CONFIGS,
        "signatures": descriptions.signatures(),
        "commands": descriptions.command_line(),
    }
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    main()
