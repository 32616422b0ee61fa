"""How many of transformers' norm classes `convert` takes, and why not the others.

It runs on the CPU. A class counts if a modeling file defines it and its name says that it is a
norm, unless it is a block: it holds another norm, or holds layers and its name doesn't end in Norm.
Frozen batch norms, which only `fuse=True` converts, are left to fusion_survey.py.
"""

import argparse
import ast
import importlib
import inspect
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import transformers
from torch import nn

import syncnorm
from harness import gpu_run, print_header, print_row
from syncnorm._convert.reporting import rows_of

WIDTH = 32
NORM_NAME = re.compile(r"(?<!No)[Nn]orm(?![a-z])")
ROW_NORM_NAME = re.compile("(RMS|Layer)_?Norm", re.IGNORECASE)
# For the constructors' arguments that have no default. Any other is a width.
ARGUMENTS = {"eps": 1e-6, "group_size": 8, "num_groups": 4, "feature_dims": ()}


class Config:
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return 1e-6 if "eps" in name else "silu" if name.endswith("_act") else WIDTH


def is_block(definition: ast.ClassDef) -> bool:
    """Seen in the source, since a block can't be built without its model's config."""
    calls = (each.func for each in ast.walk(definition) if isinstance(each, ast.Call))
    parts = r"(nn\.)?[A-Z]\w*Norm\w*"
    if not definition.name.endswith("Norm"):
        parts += r"|nn\.(?!Parameter|Buffer)[A-Z]\w*"
    return any(re.fullmatch(parts, ast.unparse(each)) for each in calls)


def norm_classes(pattern: str) -> Iterator[type[nn.Module]]:
    for file in sorted(Path(transformers.__file__).parent.glob(f"models/{pattern}/modeling_*.py")):
        source = file.read_text(encoding="utf-8")
        for found in re.finditer(r"^class (\w+)\(.*?(?=^[^\s)]|\Z)", source, re.M | re.S):
            name = found[1]
            if not NORM_NAME.search(name) or "FrozenBatchNorm" in name:
                continue
            (definition,) = ast.parse(found[0]).body
            assert isinstance(definition, ast.ClassDef)
            is_layer = ast.unparse(definition.bases[0]).startswith(("nn.", "torch.nn."))
            if is_layer and not is_block(definition):
                module = f"transformers.models.{file.parent.name}.{file.stem}"
                yield getattr(importlib.import_module(module), name)


def new_layer(cls: type[nn.Module]) -> nn.Module:
    """With its default options. A weight for each head needs a pair of sizes."""
    for owner in cls.__mro__:  # a constructor may pass all its arguments on
        parameters = inspect.signature(owner).parameters.values()
        if named := [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]:
            break
    names = [p.name for p in named if p.default is p.empty or p.name == "hidden_size"]
    known = ARGUMENTS | {"config": Config()}
    try:
        return cls(**{name: known.get(name, WIDTH) for name in names})
    except TypeError:
        return cls(**{name: known.get(name, (4, WIDTH // 4)) for name in names})


def outcome(layer: nn.Module) -> tuple[bool, str]:
    """Whether it converts, and what the report says."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "syncnorm.convert left")  # the report gives the reasons
        rows = rows_of(syncnorm.convert(layer))
    return (rows[0].status == "converted", rows[0].why) if rows else (False, "it isn't listed")


def share(found: list[bool]) -> str:
    return f"{sum(found)} / {len(found)} ({sum(found) / max(len(found), 1):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="*", metavar="GLOB", help="such as 'qwen*'")
    pattern = parser.parse_args().models
    with gpu_run("transformers", device="cpu"):
        outcomes = [(cls.__name__, *outcome(new_layer(cls))) for cls in norm_classes(pattern)]
        if not outcomes:
            sys.exit(f"transformers has no norm class in models/{pattern}.")
        print_header("classes", "converted", "of those, with fewer roundings", table="classes")
        row_norms = [each for each in outcomes if ROW_NORM_NAME.search(each[0])]
        for title, chosen in ("named RMSNorm or LayerNorm", row_norms), ("all norms", outcomes):
            rounding_less = sum("fewer roundings" in why for *_, why in chosen)
            print_row(title, share([converts for _, converts, _ in chosen]), rounding_less)
        print_header("left", "the report says", "classes", table="reasons")
        left = [(name, why) for name, converts, why in outcomes if not converts]
        for reason, count in Counter(why for _, why in left).most_common():
            print_row(count, reason, ", ".join(name for name, why in left if why == reason))


if __name__ == "__main__":
    main()
