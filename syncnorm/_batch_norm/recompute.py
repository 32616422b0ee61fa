"""Batch norm's output from what its backward keeps, so that a compiled graph needn't save it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .._common import recompute
from .._common.activations import activate
from .._common.torch_compat import traced_node
from .reference import masked


def recompute_output(mode: Any, call: dict[str, Any]) -> None:
    """`call` is a backward stage's."""
    if stage := _output_stage(mode, call):
        recompute.recompute_output(mode, stage, lambda: _output(call, stage.kwargs))


def _output_stage(mode: Any, call: dict[str, Any]) -> fx.Node | None:
    """The layer's node in forward, if backward keeps all that the output was computed from."""
    moments: fx.Node | None = traced_node(mode, call["moments"])
    ours = torch.ops.syncnorm
    writers = (ours.batch_norm_forward.default,), (ours.batch_norm_output.default,)
    for stage in moments.all_input_nodes if moments else ():
        kept = {name: traced_node(mode, call[name]) for name in ("input", "weight", "bias", "mask")}
        # The stage changes buffers, so it is traced as the first argument of a wrapper.
        if stage.args[:1] in writers and all(
            stage.kwargs[name] is node for name, node in (kept | {"residual": None}).items()
        ):
            return stage
    return None


def _output(call: dict[str, Any], options: Mapping[str, Any]) -> Tensor:
    mean, factor = call["moments"][0], call["moments"][1]
    if call["weight"] is not None:
        factor = recompute.stored(factor * call["weight"])
    z = recompute.affine_map(call["input"], mean, factor, call["bias"])
    activated = activate(z, options["activation"], options["slope"])
    return masked(activated, call["mask"])
