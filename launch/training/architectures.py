"""Building the model that a config names, with the norm layers that it asks for."""

import contextlib
import copy
import difflib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import syncnorm
from syncnorm._common.torch_compat import BatchNormBase
from training.config import Config, ConfigError
from training.digits import CLASSES
from training.failures import require
from training.model import residual_cnn
from training.transformer import HEADS, Transformer


def new_model(
    config: Config,
    image_size: int,
    classes: int = CLASSES,
    device: torch.device | str = "cpu",
    group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """A model with random weights, whose batch norms share their statistics within `group`."""
    model = plain_model(config, image_size, classes).to(device)
    library = config.model.rpartition("/")[0]
    if library or config.data:  # the built-in models always fit the digits
        _try_one_step(model, config, image_size, group)
    if config.norm == "syncnorm":
        model = syncnorm.convert(
            model,
            group,
            fuse=config.fuse,
            exchange=config.exchange,
            memory_efficient=config.memory_efficient,
        )
    elif config.norm == "torch":
        has_batch_norm = any(isinstance(module, BatchNormBase) for module in model.modules())
        if has_batch_norm and torch.device(device).type == "cpu":
            raise ConfigError(
                "norm: torch needs a GPU, since torch's nn.SyncBatchNorm refuses the CPU; "
                "here, use syncnorm or local"
            )
        model = to_torch_sync_batch_norm(model, library, group)
    if config.channels_last:
        for parameter in model.parameters():
            if parameter.dim() == 4:  # Module.to would fail on a parameter of five dimensions
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model


def plain_model(config: Config, image_size: int, classes: int) -> nn.Module:
    """The model as its library builds it."""
    library, _, name = config.model.partition("/")
    if library == "cnn":
        return residual_cnn(config.width, classes, channels=3 if config.data else 1)
    if library == "transformer":
        if config.width % HEADS:
            raise ConfigError(
                f"width {config.width} can't be divided among {HEADS} attention heads"
            )
        torch_norms = config.norm != "syncnorm"
        return Transformer(config.width, classes, image_size, torch_norms, config.memory_efficient)
    build = _torchvision_model if library == "torchvision" else timm_model
    with _naming_image_size(config.model, image_size):
        return build(name, classes, image_size)


def heads(output: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """The class scores, and then those of any auxiliary heads, which GoogLeNet trains with."""
    return [output] if isinstance(output, Tensor) else output


def _torchvision_model(name: str, classes: int, image_size: int) -> nn.Module:
    models = require("torchvision", f"model torchvision/{name}").models
    _check_name(name, "torchvision", models.list_models(module=models))
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options["image_size"] = image_size
    elif name.startswith("maxvit_"):
        options["input_size"] = (image_size, image_size)
    elif name in ("googlenet", "inception_v3"):
        options["init_weights"] = True  # their default, but they warn unless it is given
    model: nn.Module = models.get_model(name, num_classes=classes, **options)
    return model


def timm_model(name: str, classes: int, image_size: int, pretrained: bool = False) -> nn.Module:
    timm = require("timm", f"model timm/{name}")
    _check_name(name, "timm", timm.list_pretrained() if "." in name else timm.list_models())
    fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    options = {"img_size": image_size} if fixed_size else {}
    model: nn.Module = timm.create_model(
        name, pretrained=pretrained, num_classes=classes, **options
    )
    return model


def _check_name(name: str, library: str, names: list[str]) -> None:
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"; did you mean {library}/{close[0]}?" if close else ""
        raise ConfigError(f"model: {library} has no image classifier named {name!r}{hint}")


@contextlib.contextmanager
def _naming_image_size(model: str, image_size: int) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"model {model} fails at image_size {image_size}: {error}") from None


def _try_one_step(
    model: nn.Module, config: Config, image_size: int, group: dist.ProcessGroup | None
) -> None:
    """Find out now whether the images fit, and freeze the parameters that get no gradient.

    DistributedDataParallel would wait for those gradients.
    """
    trial = copy.deepcopy(model)  # a step changes the running statistics
    shared = config.synchronises and dist.is_initialized() and dist.get_world_size(group) > 1
    batch = 1 if config.batch_size == 1 and not shared else 2  # a batch norm may refuse one image
    images = torch.randn(batch, 3, image_size, image_size, device=next(model.parameters()).device)
    with _naming_image_size(f"{config.model} with batch_size {config.batch_size}", image_size):
        output = trial(images)
        torch.stack([scores.sum() for scores in heads(output)]).sum().backward()
    for parameter, tried in zip(model.parameters(), trial.parameters(), strict=True):
        parameter.requires_grad_(tried.grad is not None)


def to_torch_sync_batch_norm(
    model: nn.Module, library: str, group: dist.ProcessGroup | None
) -> nn.Module:
    convert: Any = nn.SyncBatchNorm.convert_sync_batchnorm
    if library == "timm":  # torch's converter would drop the activation inside BatchNormAct2d
        convert = require("timm", "a timm model").layers.convert_sync_batchnorm
    converted: nn.Module = convert(model, group)
    return converted
