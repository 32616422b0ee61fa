"""The training program's settings: a YAML file, and `key=value` overrides."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml


class ConfigError(ValueError):
    """A setting can't be used. The message names the key, and where it was set."""


@dataclasses.dataclass(frozen=True)
class Config:
    epochs: int = 8
    batch_size: int = 16  # images a rank
    lr: float = 0.1  # the peak of a one-cycle schedule
    weight_decay: float = 5e-4
    width: int = 32  # channels in the CNN's first stage, or in the transformer's tokens
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    channels_last: bool = False
    seed: int = 0
    model: str = "cnn"  # or transformer, torchvision/NAME, timm/NAME, timm/NAME.TAG
    optimiser: Literal["auto", "sgd", "adamw"] = "auto"
    norm: Literal["syncnorm", "torch", "local"] = "syncnorm"
    group_size: int | Literal["all", "node"] = "all"  # ranks that share their statistics
    compile: bool = False
    data: Path | None = None  # a folder with a sub-folder for each class; without it, the digits
    validation_data: Path | None = None
    held_out: float = 0.2  # the share of `data` to validate on, without `validation_data`
    image_size: int = 224
    workers: int = 4  # processes a rank that read images
    output: Path | None = None  # the folder for the checkpoint, the metrics and the plot
    checkpoint_every: int = 0  # steps; the end of an epoch is always saved
    accept_changed_images: bool = False  # resume though files were replaced under the same names
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout: float | None = None  # seconds for the ranks to meet, and for each collective
    # A new key's default must give the run that a file without it has always given.
    start_from: Path | None = None  # another run's output folder or checkpoint, for its weights
    decay_norms_and_biases: bool = True
    fuse: bool = False  # this and the next two are syncnorm.convert's
    exchange: Literal["auto", "collective", "peer", "local"] = "auto"
    memory_efficient: bool = False
    cuda_graphs: bool = False

    @property
    def pretrained_name(self) -> str | None:
        """timm's name for the weights, if the model's has a tag, as timm/resnet18.a1_in1k does."""
        library, _, name = self.model.partition("/")
        return name if library == "timm" and "." in name else None

    @property
    def synchronises(self) -> bool:
        return self.norm == "torch" or (self.norm == "syncnorm" and self.exchange != "local")


_TYPES = {field.name: field.type for field in dataclasses.fields(Config)}
_PATHS = {key for key, kind in _TYPES.items() if Path in get_args(kind)}
_MAY_BE_ZERO = {"weight_decay", "seed", "workers", "checkpoint_every"}
_YAML_TAG = "tag:yaml.org,2002:"


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The file's settings, with each `key=value` of `overrides` taking the place of the file's."""
    config = Config(
        **_settings(_file_node(path), source=str(path))
        | _settings(_overrides_node(overrides), source="command line")
    )
    if config.data is None and config.validation_data is not None:
        raise ConfigError("validation_data is set, but data, the folder to train on, is not")
    if config.data is None and "/" in config.model:
        raise ConfigError(f"model {config.model} needs an image folder: set data")
    if config.data is not None and config.model == "transformer":
        raise ConfigError("model transformer is made for the digits, and can't be used with data")
    return config


def _file_node(path: Path) -> yaml.MappingNode:
    try:
        # Given bytes, the parser honours a UTF-8 or UTF-16 byte-order mark.
        node = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: save the file as UTF-8 text ({error.reason})") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}: {_syntax_problem(error)}") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(f"{path}: expected lines of `key: value`")
    return node


def _syntax_problem(error: yaml.MarkedYAMLError) -> str:
    text = error.problem_mark.buffer if error.problem_mark else None
    # These look like spaces, and the parser often trips over them a line later.
    for number, line in enumerate((text or "").splitlines(), start=1):
        if re.match(r"(\w+: *)?[\t\xa0]", line):
            return f"line {number} has a tab or a no-break space where YAML needs a plain space"
    return str(error).replace('in "<byte string>", ', "at ")


def _overrides_node(overrides: Iterable[str]) -> yaml.MappingNode:
    """What the parser would give for the same settings in a file."""
    resolver: Any = yaml.resolver.Resolver()

    def scalar(text: str) -> yaml.ScalarNode:
        return yaml.ScalarNode(resolver.resolve(yaml.ScalarNode, text, (True, False)), text)

    pairs = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise ConfigError(f"command line: expected key=value, but got {override!r}")
        pairs.append((scalar(key), scalar(value)))
    return yaml.MappingNode(_YAML_TAG + "map", pairs)


def _settings(node: yaml.MappingNode, source: str) -> dict[str, Any]:
    keys = [key.value for key, _ in node.value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{source}: {repeated[0]} is set more than once")
    for key, value in node.value:
        # Keep the text where YAML 1.1 would change it: 010 to 8, 1:30 to 90, a folder 1.10 to 1.1.
        if isinstance(value, yaml.ScalarNode) and value.tag != _YAML_TAG + "null":
            odd_number = re.fullmatch(r"\+?0\d+|\d+[-:]\d.*|=|<<", value.value)
            if odd_number or str(key.value) in _PATHS:
                value.tag = _YAML_TAG + "str"
    try:
        mapping = yaml.constructor.SafeConstructor().construct_document(node)
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{source}: {error}") from None

    settings = {}
    for key, value in mapping.items():
        if key not in _TYPES:
            close = difflib.get_close_matches(str(key).lower(), _TYPES, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_TYPES)}"
            raise ConfigError(f"{source}: unknown key {key!r}; {hint}")
        try:
            settings[key] = _parse(key, value)
        except ValueError as error:
            raise ConfigError(f"{source}: {key} must be {error}, but is {value!r}") from None
    return settings


def _parse(key: str, value: Any) -> Any:
    """`value` as the type of `key`, or a ValueError that says what was expected."""
    kind = _TYPES[key]
    if key == "model":
        if not re.fullmatch(r"cnn|transformer|(torchvision|timm)/\S+", str(value)):
            raise ValueError("cnn or transformer, or torchvision/NAME or timm/NAME")
        return value
    if key == "group_size":
        if value in ("all", "node"):
            return value
        return _number(value, int, "all, node or a positive whole number")
    if key == "held_out":
        return _number(value, float, "a number between 0 and 1", below=1)
    if key == "timeout":
        expected = "a positive number of seconds, below 1e9"  # torch's clocks overflow soon after
        return None if value is None else _number(value, float, expected, below=10**9)
    if key in _PATHS:
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise ValueError("the path of a folder")
        return None if value is None else Path(os.path.expanduser(value))
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(" or ".join(get_args(kind)))
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    sign = "non-negative" if key in _MAY_BE_ZERO else "positive"
    expected = f"a {sign} {'whole ' if kind is int else ''}number"
    return _number(value, kind, expected, may_be_zero=key in _MAY_BE_ZERO)


def _number(
    value: Any, kind: Any, expected: str, may_be_zero: bool = False, below: int = 2**64
) -> Any:
    try:
        number = kind(str(value))  # through text: YAML 1.1 takes 1e-3 for a string
    except ValueError:
        raise ValueError(expected) from None
    if not 0 <= number < below or (number == 0 and not may_be_zero):
        raise ValueError(expected)
    return number
