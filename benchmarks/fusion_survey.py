"""How many of real models' batch norms `convert(fuse=True)` fuses, and why not the others.

It runs on the CPU. fusion_sites.py says what is counted. A cell is fused / found.
"""

import argparse
import copy
import math
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch import Tensor, nn

import syncnorm
from architectures import BUILDERS, Architecture, tensors_in
from fusion_sites import ADD_ALONE, ADD_BEFORE_ACTIVATION, PAIR, FusedCalls, batch_norms, find_sites
from harness import CONFIGS, gpu_run, print_header, print_row
from syncnorm._convert.reporting import rows_of

KINDS = PAIR, ADD_BEFORE_ACTIVATION, ADD_ALONE
INPUTS = [[4, 3, 64, 64]]
# float64's rounding, which a deep net on a small batch amplifies. A wrong fusion gives about 1.
TOLERANCE = 1e-6
# A gradient that should be zero, as a bias's before a norm, is held to this share of the largest.
NEGLIGIBLE = 1e-5


class Finding(NamedTuple):
    model: str
    kind: str
    why_unfused: str | None


def read_architectures(file: Path) -> dict[str, Architecture]:
    """By `library/label`. A label is the model's name too, unless its entry gives one."""
    return {
        f"{library}/{label}": Architecture(
            library, **{"name": label, "inputs": INPUTS, **(fields or {})}
        )
        for library, models in yaml.safe_load(file.read_bytes()).items()
        for label, fields in models.items()
    }


def converted(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "syncnorm.convert left")  # the report gives the reasons
        return syncnorm.convert(model, fuse=True)


def survey(name: str, model: nn.Module, inputs: tuple[Tensor, ...]) -> list[Finding]:
    """Converts the model."""
    sites = find_sites(model, inputs)
    with FusedCalls(converted(model)) as calls:
        model(*inputs)
    whys = {row.layer: row.why for row in rows_of(model)}
    return [
        Finding(name, site.kind, None if calls.has_fused(site) else whys[site.norms[0].name])
        for site in sites
    ]


def _results(model: nn.Module, inputs: tuple[Tensor, ...]) -> list[list[Tensor]]:
    """The outputs, the gradients and the buffers."""
    torch.manual_seed(0)  # for dropout and drop-path
    leaves = [each.clone().requires_grad_() for each in inputs]
    outputs = [each for each in tensors_in(model(*leaves)) if each.requires_grad]
    leaves += [each for each in model.parameters() if each.requires_grad]
    weights = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [[each.detach() for each in outputs], list(gradients), list(model.buffers())]


def _largest(values: Iterable[float]) -> float:
    """`max` may pass over a NaN."""
    return max((math.inf if math.isnan(value) else value for value in values), default=0.0)


def _relative_error(got: list[Tensor], expected: list[Tensor]) -> float:
    pairs = [(a.double(), b.double()) for a, b in zip(got, expected, strict=True) if b.numel()]
    floor = NEGLIGIBLE * _largest(float(b.abs().max()) for _, b in pairs) + sys.float_info.min
    return _largest(float((a - b).abs().max() / (b.abs().max() + floor)) for a, b in pairs)


def difference(model: nn.Module, inputs: tuple[Tensor, ...]) -> float:
    """The largest relative one that converting makes to an output, a gradient or a buffer."""
    model, inputs = model.double(), tuple(each.double() for each in inputs)
    # As they start, a zero weight would hide a whole branch, and a frozen norm would do nothing.
    for norm in batch_norms(model).values():
        for name, tensor in norm.state_dict().items():
            if name in ("weight", "running_var"):
                tensor.uniform_(0.5, 1.5)
            elif name in ("bias", "running_mean"):
                tensor.normal_(std=0.2)
    expected = _results(copy.deepcopy(model), inputs)
    return _largest(map(_relative_error, _results(converted(model), inputs), expected))


def counts(findings: list[Finding]) -> list[str]:
    cells = []
    for kind in KINDS:
        found = [each.why_unfused is None for each in findings if each.kind == kind]
        fused = sum(found)
        cells.append(f"{fused} / {len(found)} ({fused / len(found):.1%})" if found else "")
    return cells


def print_reasons(findings: list[Finding]) -> None:
    print_header("unfused", "count", "the report says", "most of them in", table="reasons")
    for kind in KINDS:
        models: dict[str, Counter[str]] = {}
        for each in findings:
            if each.kind == kind and each.why_unfused is not None:
                models.setdefault(each.why_unfused, Counter())[each.model] += 1
        for why, found in sorted(models.items(), key=lambda item: -item[1].total()):
            examples = ", ".join(f"{model} ({count})" for model, count in found.most_common(3))
            print_row(kind, found.total(), why.removeprefix("not fused: "), examples)


def survey_all(architectures: dict[str, Architecture], *, check: bool) -> list[str]:
    """Prints the tables. Returns the models that failed."""
    findings: list[Finding] = []
    failed = []
    cpu = torch.device("cpu")  # on the meta device, a layer may not call the operator at all
    print_header("model", *KINDS, *["difference"] * check, table="models")
    for name, architecture in architectures.items():
        try:
            inputs = architecture.new_inputs(cpu)
            found, checked = survey(name, architecture.new_model(cpu), inputs), []
            if check:
                error = difference(architecture.new_model(cpu), inputs)
                checked = [f"{error:.0e}"]
                failed += [name] if error > TOLERANCE else []
        except Exception:
            print(f"{name}:\n{traceback.format_exc()}", file=sys.stderr)
            failed.append(name)
            continue
        print_row(name, *counts(found), *checked)
        findings += found
    total = f"all {len({each.model for each in findings})} models"
    print_row(total, *counts(findings), *[""] * check)
    print_reasons(findings)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[], metavar="NAME", help="such as timm, or timm/resnet50"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compare outputs, gradients and running statistics with the unconverted model's",
    )
    parser.add_argument(
        "--config", type=Path, default=CONFIGS / "fusion_survey.yaml", help="lists the models"
    )
    arguments = parser.parse_args()
    architectures, asked = read_architectures(arguments.config), set(arguments.models)
    if unknown := asked - architectures.keys() - BUILDERS.keys():
        parser.error(f"{arguments.config} has no {', '.join(sorted(unknown))}")
    chosen = {}
    for name, architecture in architectures.items():
        if asked and not {name, architecture.library} & asked:
            continue
        if architecture.is_installed():
            chosen[name] = architecture
        else:
            print(f"{name} is left out: it needs {architecture.library}", file=sys.stderr)
    with gpu_run("torchvision", "timm", "transformers", "mmcv-lite", device="cpu"):
        if failed := survey_all(chosen, check=arguments.check):
            sys.exit(f"These failed, or differ by more than {TOLERANCE:g}: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
