"""The training program's YAML files."""

import dataclasses
import difflib
import math
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml


class ConfigError(ValueError):
    """A config file can't be used. The message names the file and the key."""


@dataclasses.dataclass(frozen=True)
class Config:
    epochs: int = 8
    batch_size: int = 16  # images a rank
    lr: float = 0.1  # the peak of a one-cycle schedule
    weight_decay: float = 5e-4
    width: int = 32  # channels in the CNN's first stage, or in the transformer's tokens
    precision: Literal["float32", "bfloat16"] = "float32"
    channels_last: bool = False
    seed: int = 0
    model: Literal["cnn", "transformer"] = "cnn"


_MAY_BE_ZERO = {"weight_decay", "seed"}


def read_config(path: Path) -> Config:
    types = {field.name: field.type for field in dataclasses.fields(Config)}
    settings = {}
    for key, value in _read_mapping(path).items():
        if key not in types:
            close = difflib.get_close_matches(str(key).lower(), types, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(types)}"
            raise ConfigError(f"{path}: unknown key {key!r}; {hint}")
        try:
            settings[key] = _parse(value, types[key], key in _MAY_BE_ZERO)
        except ValueError as error:
            raise ConfigError(f"{path}: {key} must be {error}, but is {value!r}") from None
    return Config(**settings)


def _read_mapping(path: Path) -> dict[Any, Any]:
    try:
        # Given bytes, the parser honours a UTF-8 or UTF-16 byte-order mark.
        text = path.read_bytes()
        node, mapping = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if node is None or not isinstance(mapping, dict):
        raise ConfigError(f"{path}: expected lines of `key: value`")
    keys = [key.value for key, _ in node.value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{path}: {repeated[0]} is set more than once")
    return mapping


def _parse(value: Any, kind: Any, may_be_zero: bool) -> Any:
    """`value` as a `kind`, or a ValueError that says what was expected."""
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(" or ".join(get_args(kind)))
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    sign = "non-negative" if may_be_zero else "positive"
    expected = ValueError(f"a {sign} {'whole ' if kind is int else ''}number")
    try:
        number = kind(str(value))  # through text: YAML 1.1 takes 1e-3 for a string
    except ValueError:
        raise expected from None
    if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
        raise expected
    return number
