"""One training step, and the state that it changes."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training import checkpoint
from training.batches import seed_for
from training.config import Config
from training.digits import Examples
from training.failures import RunError, failing_together
from training.forward import losses
from training.metrics import Record
from training.parallel import in_parallel

_SMALLEST_LOSS_SCALE = 2.0**-16  # it starts at 2^16, and each skipped step halves it


@dataclasses.dataclass
class Progress:
    step: int = 0
    loss_sum: float = 0.0  # over this epoch's steps so far, of the mean over the ranks
    history: list[Record] = dataclasses.field(default_factory=list)


def new_optimiser(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [{"params": []}]
    if not config.decay_norms_and_biases:
        groups.append({"params": [], "weight_decay": 0.0})
    for name, parameter in model.named_parameters():
        is_norm_or_bias = parameter.dim() <= 1 or name.endswith("bias")
        groups[-1 if is_norm_or_bias else 0]["params"].append(parameter)
    if config.optimiser == "adamw" or (config.optimiser, config.model) == ("auto", "transformer"):
        return torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay)
    return torch.optim.SGD(groups, config.lr, momentum=0.9, weight_decay=config.weight_decay)


def _non_finite(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    finite = torch.stack([tensor.isfinite().all() for _, tensor in tensors]).tolist()
    return [name for (name, _), is_finite in zip(tensors, finite, strict=True) if not is_finite]


class Trainer:
    """Everything that a step changes, and so everything that a checkpoint holds."""

    def __init__(
        self, model: nn.Module, config: Config, steps: int, any_batch: Examples | None = None
    ) -> None:
        self.config = config
        self.device = next(model.parameters()).device
        self.parallel, self.forward = in_parallel(model, config, any_batch)
        self.optimiser = new_optimiser(model, config)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimiser, config.lr, steps)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.precision == "float16")
        self.parts: dict[str, Any] = {
            "model": model,
            "optimiser": self.optimiser,
            "schedule": self.schedule,
            "scaler": self.scaler,
        }
        self.progress = Progress()
        self._own_loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)
        self._masks = set(_non_finite(model))  # an attention mask may hold -inf by design

    def step(self, batch: Examples) -> None:
        self._own_loss_sum += self._backward(batch)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.schedule.step()
        self.progress.step += 1

    def _backward(self, batch: Examples) -> Tensor:
        seed = seed_for("dropout", self.config.seed, self.progress.step, dist.get_rank())
        torch.manual_seed(seed)
        loss, main_loss = losses(self.forward, batch, self.config, self.device)
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        return main_loss

    def collect_loss(self) -> None:
        """Bring `progress.loss_sum` up to date. This waits for the device, so do it rarely."""
        dist.all_reduce(self._own_loss_sum)
        self.progress.loss_sum += self._own_loss_sum.item() / dist.get_world_size()
        self._own_loss_sum.zero_()

    def stop_if_diverged(self) -> None:
        """A collective. Rank 0 decides: the others' buffers give way to its own at each step."""
        found = [[name for name in _non_finite(self.parts["model"]) if name not in self._masks]]
        dist.broadcast_object_list(found, src=0)
        if names := found[0]:
            raise RunError(
                f"the run diverged: at step {self.progress.step}, {len(names)} of the model's "
                f"tensors hold NaN or infinity, such as {names[0]}. Any earlier checkpoint is left "
                f"as it is. Try a lower lr, in another output folder."
            )
        # Where every step overflows, the skipped steps leave the model finite.
        if self.scaler.get_scale() < _SMALLEST_LOSS_SCALE:
            raise RunError(
                f"the run diverged: by step {self.progress.step}, float16 overflowed at every loss "
                f"scale. Any earlier checkpoint is left as it is. Try a lower lr, or bfloat16."
            )

    def state(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        return state | {"progress": dataclasses.asdict(self.progress)}

    def resume(self, saved: checkpoint.Checkpoint, path: Path, any_batch: Examples) -> None:
        # After its first backward DDP regroups the gradients, which changes the order that they
        # are summed in. An unbroken run is past that, so get past it too.
        self._backward(any_batch)
        with failing_together():
            try:
                for name, part in self.parts.items():
                    part.load_state_dict(saved[name])
                self.progress = Progress(**saved["progress"])
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                raise checkpoint.refusal(path, f"it doesn't fit this model: {error}") from None
