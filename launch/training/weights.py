"""The weights that a run starts from, unless they are random: another run's, or pretrained ones."""

from pathlib import Path

from torch import nn

from syncnorm._common.torch_compat import BatchNormBase
from training import checkpoint
from training.architectures import plain_model, timm_model
from training.config import Config
from training.failures import RunError
from training.output import CHECKPOINT


def load_first_weights(
    model: nn.Module, config: Config, image_size: int, classes: list[str]
) -> None:
    """For rank 0 alone: DistributedDataParallel hands its weights to the others."""
    if config.start_from:
        path = config.start_from / CHECKPOINT if config.start_from.is_dir() else config.start_from
        _load_from_run(model, path, config, image_size, classes)
    elif name := config.pretrained_name:
        try:
            pretrained = timm_model(name, len(classes), image_size, pretrained=True)
        except Exception as error:  # the hub, its HTTP client and the file's reader have their own
            raise RunError(
                f"can't get the pretrained weights of {config.model}, which are downloaded from "
                f"the Hugging Face hub at their first use: {error}"
            ) from None
        # timm builds a few models with another eps when it loads their weights.
        if eps := _batch_norm_eps(pretrained) - _batch_norm_eps(model):
            raise RunError(
                f"the weights of {config.model} need batch norms with eps {eps.pop()}, and this "
                f"program builds the model with another: choose another model"
            )
        model.load_state_dict(pretrained.state_dict())
        print(f"Starting from the pretrained weights of {config.model}.", flush=True)


def _batch_norm_eps(model: nn.Module) -> set[float]:
    return {layer.eps for layer in model.modules() if isinstance(layer, BatchNormBase)}


def _load_from_run(
    model: nn.Module, path: Path, config: Config, image_size: int, classes: list[str]
) -> None:
    if not path.exists():
        raise _refusal(path, "there is no such file")
    saved = checkpoint.load(path, _refusal)
    # Equal shapes aren't enough: two models may differ in an activation, or in their pixels' mean.
    if (theirs := saved["run"]["model"]) != config.model:
        raise _refusal(path, f"its model is {theirs}, and this run's is {config.model}")
    weights, own = saved["model"], model.state_dict()
    new_head = saved["run"]["classes"] != classes
    if new_head:  # the head is whatever changes shape with the number of classes
        other = plain_model(config, image_size, len(classes) + 1).state_dict()
        weights.update({name: own[name] for name in own if own[name].shape != other[name].shape})
    for name in own | weights:
        there, here = (list(each[name].shape) if name in each else None for each in (weights, own))
        if there != here:
            raise _refusal(
                path,
                f"{name} has shape {there} there and {here} here. Check width, image_size and data",
            )
    model.load_state_dict(weights)
    head = ", with a new head for other classes" if new_head else ""
    print(f"Starting from the weights in {path}{head}.", flush=True)


def _refusal(path: Path, reason: str) -> RunError:
    return RunError(f"can't start from {path}: {reason}.")
