"""Libraries' models with random weights, and their inputs, from entries of a config file."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

INTEGERS_BELOW = 1000  # so that they serve as tokens, as time steps and as class labels


def _torchvision(name: str, **options: Any) -> Any:
    from torchvision import models

    if name in models.list_models():
        return models.get_model(name, **options)
    return getattr(models.detection.backbone_utils, name)(**options)


def _timm(name: str, **options: Any) -> Any:
    import timm

    return timm.create_model(name, **options)


def _transformers(name: str, **options: Any) -> Any:
    import transformers

    cls = getattr(transformers, name)
    return cls(cls.config_class(**options))


def _diffusers(name: str, **options: Any) -> Any:
    import diffusers

    return getattr(diffusers, name)(**options)


def _mmcv(name: str, **options: Any) -> Any:
    import mmcv_networks

    return getattr(mmcv_networks, name)(**options)


BUILDERS: dict[str, Callable[..., Any]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "transformers": _transformers,
    "diffusers": _diffusers,
    "mmcv": _mmcv,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    library: str  # a key of BUILDERS
    name: str
    # The shapes of forward's arguments. One of three or more axes holds floats, any other integers.
    inputs: Sequence[Sequence[int]]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    part: str = ""  # the submodule to keep; by default, the whole model
    dtype: str = "float32"  # of the weights

    def __post_init__(self) -> None:
        if self.library not in BUILDERS:
            raise ValueError(f"library must be one of {list(BUILDERS)}, but got {self.library!r}")

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    def new_model(self, device: torch.device) -> nn.Module:
        """In training mode, with the same weights each time."""
        torch.manual_seed(0)
        with device:
            whole = BUILDERS[self.library](self.name, **self.options)
        model: nn.Module = whole.get_submodule(self.part)
        return nn.Module.to(model, device, getattr(torch, self.dtype)).train()

    def new_inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(
            torch.randn(tuple(shape), device=device)
            if len(shape) > 2
            else torch.randint(INTEGERS_BELOW, tuple(shape), device=device)
            for shape in self.inputs
        )


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those of a model's output or of an operator's arguments, however they are nested."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
