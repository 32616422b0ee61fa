"""The SyncBatchNorm module."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.fx.proxy import Proxy, TraceError

from .._common import operators, torch_compat
from .._common.activations import (
    TABLE,
    Activation,
    activate,
    is_invertible,
    kind_and_slope,
)
from .._common.exporters import refuse_scripting
from .._common.precision import as_kernel_parameter
from .._common.torch_compat import buffer, parameter
from .._common.weight_check import Affine, ChecksWeight
from .._exchange.groups import Exchange, group_name, held_by, holder_of
from .._exchange.layer_tags import LayerName, tag_and_instance
from . import op, reference

# Attributes that make torch.fx keep a layer whole, hooks and all, as it does torch's own. It asks
# the instance for its module, so pickles, which ask the class, are unaffected.
FX_LEAF = {"__module__": "torch.nn"}


# Not an nn.SyncBatchNorm, so that DistributedDataParallel takes it on the CPU unaided.
class SyncBatchNorm(ChecksWeight, torch_compat.BatchNormBase):
    """Batch norm over all ranks' batches, with an optional residual add and activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias + residual)

    In training, each channel's mean and variance are those of all ranks' inputs together, as if one
    device held them. Every rank of the group must make the same training calls in the same order,
    or the job can hang. In eval mode the layer uses its running statistics, and never communicates.

    The positional arguments and the state dict are those of `torch.nn.SyncBatchNorm`. `eps`,
    `momentum`, `activation`, `memory_efficient` and `exchange` can be read and set as attributes of
    the same names. See docs/batch-norm.md for the details, and docs/troubleshooting.md if a job
    hangs.

    Args:
        num_features: The number of channels, `C`.
        eps: A positive number that is added to the variance, so that nothing is divided by zero.
        momentum: How far each training batch moves the running statistics:
            `running = (1 - momentum) * running + momentum * batch`. None gives the plain average of
            all batches so far.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics for eval mode. Without them, eval
            mode uses the statistics of this rank's own batch.
        process_group: The ranks whose batches are normalised together, such as a group from
            `new_sync_group`. None means all ranks.
        device: Where to make the parameters and buffers. None means torch's default device.
        dtype: The dtype of the parameters and the running statistics. None means torch's default
            dtype.
        bias: False learns a weight alone. It matters only with `affine`.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and a
            weight of zero gets none. The activation must be None or a leaky ReLU of positive slope.
            The output and the residual must not be changed in place.
        exchange: How the ranks add up their statistics. "auto" uses an all-reduce, unless there is
            only one rank or no process group. "collective" uses it even on one rank. "peer" writes
            straight into the other GPUs' memory, within one machine. "local" never communicates, so
            each rank uses its own statistics.

    Attributes:
        weight: The learned factors, of shape `(C,)`. None without `affine`.
        bias: The learned offsets, of shape `(C,)`. None if the layer learns no bias.
        running_mean: The running mean, of shape `(C,)`. None without `track_running_stats`.
        running_var: The running unbiased variance, of shape `(C,)`. None without
            `track_running_stats`.
        num_batches_tracked: An int64 tensor that counts the batches in the running statistics. None
            without `track_running_stats`.
        process_group: The layer's group, or None for all ranks. It can be set. A copy of the layer
            shares the group. A pickle can't hold a sub-group, so set this again after loading one.

    Raises:
        ValueError: `activation` or `exchange` is unknown, or `memory_efficient` can't be used with
            the activation.

    Example:
        norm = syncnorm.SyncBatchNorm(8, activation="relu")
        images, shortcut = torch.randn(4, 8, 5, 5), torch.randn(4, 8, 5, 5)
        expected = torch.relu(nn.BatchNorm2d(8)(images) + shortcut)  # on one rank
        torch.testing.assert_close(norm(images, shortcut), expected)
    """

    # What the other ranks know this layer by, once `convert` has named it.
    _sync_name: LayerName | None = None
    _sync_group: Any = None
    _tracks_repeats = False

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        memory_efficient: bool = False,
        exchange: Exchange = "auto",
    ) -> None:
        op.check_options(activation, memory_efficient, exchange)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)  # torch 2.11's base class has no such argument
        self._sync_name = LayerName("")
        self.process_group = process_group
        self.activation = activation
        self.memory_efficient = memory_efficient
        self.exchange = exchange
        vars(self).update(FX_LEAF)
        operators.load()

    @property
    def process_group(self) -> Any:
        """The ranks whose batches are normalised together, or None for all ranks."""
        group = self._sync_group
        return None if group is None else held_by(group)

    @process_group.setter
    def process_group(self, group: ProcessGroup | None) -> None:
        self._sync_group = holder_of(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "process_group" in vars(self):  # pickled before it was a property
            self.process_group = vars(self).pop("process_group")

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0, and reset the running statistics."""
        self.reset_running_stats()
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Normalise a batch. In training, also update the running statistics.

        Args:
            input: This rank's batch, of shape `(N, C, ...)`, in float32, float16, bfloat16 or
                float64. Ranks may differ in every size but `C`, and `N` may be 0. The layer's
                parameters must have the input's dtype, or float32 if the input has 16 bits.
            residual: A float tensor of the input's shape, which is added before the activation.
            mask: For a padded batch, a bool tensor that is True at the positions that count. It has
                the input's shape without the channels, such as `(N, L)` for `(N, C, L)`. Where it
                is False, the output and the gradients of the input and the residual are 0.

        Returns:
            A tensor of the input's shape. It has the input's dtype, or that of `input + residual`
            if there is a residual.

        Raises:
            RuntimeError: A tensor's shape, dtype or device doesn't fit; `exchange` is "collective"
                or "peer", and there is no process group; or ranks have mixed the statistics of
                different layers, which is noticed only after `convert`.
            ValueError: The input has fewer than two dimensions; or a channel has only one value to
                take statistics from, and no other rank takes part.
        """
        if isinstance(input, Proxy):
            keywords = {} if mask is None else {"mask": mask}
            return as_fx_leaf(self, input, *(() if residual is None else (residual,)), **keywords)
        return self._normalise(input, residual, self.activation, mask=mask)

    def _normalise(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: Activation,
        sample_scale: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """activation(sample_scale[n] * norm(input) + residual)

        `sample_scale` has shape (N,), needs a residual, and takes no gradient. Its dtype has no
        part in the output's.
        """
        if sample_scale is not None and not TABLE[kind_and_slope(activation)[0]].is_basic:
            added = self._normalise(input, residual, None, sample_scale, mask)
            return activate(added, *kind_and_slope(activation))
        training = self.training
        if (
            not training
            and torch.compiler.is_compiling()
            and self._torch_can(input, residual, mask)
        ):
            return self._in_torch_operators(input, residual, activation, sample_scale, mask)
        if training and (self._tracks_repeats or not torch.is_grad_enabled()):
            self._note_which_pass_tracks()
        # A scale of zero leaves nothing of the input in the output.
        from_output = self.memory_efficient and sample_scale is None
        # `convert` has fused this call. A converted subclass may have no `activation`.
        if from_output and activation is not getattr(self, "activation", None):
            from_output = is_invertible(*kind_and_slope(activation))
        exchange = self.exchange
        kind, slope, route = op.check_options(activation, from_output, exchange)
        if type(input) is not Tensor:
            op.refuse_dtensor(input)

        tracks = training and self.track_running_stats
        running_mean = running_var = None
        if tracks or not training:
            running_mean, running_var = buffer(self, "running_mean"), buffer(self, "running_var")
        tag, instance = tag_and_instance(self._sync_name)
        output: Tensor = op.operator("sync_batch_norm")(
            input,
            residual=residual,
            weight=parameter(self, "weight"),
            bias=parameter(self, "bias"),
            running_mean=running_mean,
            running_var=running_var,
            batches_tracked=buffer(self, "num_batches_tracked") if tracks else None,
            training=training or running_mean is None,
            momentum=self.momentum,
            eps=self.eps,
            activation=kind,
            slope=slope,
            group=group_name(self.process_group, exchange) if training else None,
            route=route,
            from_output=from_output,
            tag=tag,
            tracks_repeats=self._tracks_repeats,
            instance=instance,
            sample_scale=sample_scale,
            mask=mask,
        )
        if from_output:
            self._check_weight_for(output)
        return output

    def _torch_can(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> bool:
        """Not if batch statistics must leave the padding out, or the operator has an error."""
        # torch would broadcast a residual, and add a mask that was passed in its place.
        if residual is not None and (
            residual.shape != input.shape or not residual.is_floating_point()
        ):
            return False
        if not isinstance(mask, Tensor):
            return mask is None
        fits = mask.dtype == torch.bool and mask.shape == (input.size(0), *input.shape[2:])
        return fits and mask.device == input.device and self.running_mean is not None

    def _in_torch_operators(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: Activation,
        sample_scale: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        """Eval exchanges nothing, so a compiler or an exporter can have these."""
        state = [self.running_mean, self.running_var, self.weight, self.bias]
        if residual is not None:
            input = input.to(torch.promote_types(input.dtype, residual.dtype))
        mean, variance, weight, bias = (as_kernel_parameter(each, input.dtype) for each in state)
        if mean is not None and torch.is_grad_enabled() and not torch_compat.is_exporting():
            # Backward must not keep the buffers, which DDP overwrites before each forward.
            operators.load()
            mean, variance = torch.ops.syncnorm.snapshot([mean, variance])
        output = torch.nn.functional.batch_norm(
            reference.masked(input, mask), mean, variance, weight, bias, mean is None, 0.0, self.eps
        )
        if residual is not None:
            output = reference.scaled(output, sample_scale) + reference.masked(residual, mask)
        return reference.masked(activate(output, *kind_and_slope(activation)), mask)

    def _affine(self) -> Affine:
        return Affine(self.weight, self.bias, False, None)

    def _own_name(self) -> str:
        return f"{self._sync_name.text}, a" if self._sync_name and self._sync_name.text else ""

    def _note_which_pass_tracks(self) -> None:
        """Some checkpoint wrappers, such as fairscale's, keep the first pass from tracking."""
        if not self.track_running_stats or self.momentum == 0:
            if not torch.is_grad_enabled() and self.running_mean is not None:
                self._tracks_repeats = True
        elif self._tracks_repeats and not torch.compiler.is_compiling():
            self._tracks_repeats = torch_compat.in_backward()

    def extra_repr(self) -> str:
        text = (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )
        if isinstance(self.activation, str):
            text += f", activation={self.activation!r}"
        if self.memory_efficient:
            text += ", memory_efficient=True"
        if self.exchange != "auto":
            text += f", exchange={self.exchange!r}"
        return text


def as_fx_leaf(layer: torch.nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
    """For a tracer that ignores FX_LEAF: tracing on would freeze the mode and the group."""
    proxies = [each for each in (*arguments, *keywords.values()) if isinstance(each, Proxy)]
    tracer: Any = proxies[0].tracer
    path = tracer.path_of_module(layer)
    if not path:
        raise TraceError(
            f"torch.fx can trace a model that holds this {type(layer).__name__}, but not it alone"
        )
    if torch_compat.has_forward_hooks(layer):  # traced already, they would run twice
        raise TraceError(f"{path} has hooks, so the tracer must treat it as a leaf module")
    output: Tensor = tracer.create_proxy("call_module", path, arguments, keywords)
    return output
