"""The row norms' forms that take a second array or a modulation, and torch's formulas for them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm, silu

from graph_timing import Step
from passes import Function, new_parameters
from syncnorm import functional as F

EPS = 1e-5
GROUPS = 8

Inputs = list[tuple[Tensor, Tensor]]


class Form(NamedTuple):
    """Its functions take the input, a residual or a gate, and the parameters."""

    ours: Function
    vectors: int  # parameters with a value for each column
    arrays: tuple[int, ...]  # read or written: by forward, then by forward and backward together
    modulations: int = 0  # parameters with a value for each sample and column
    torchs: Function | None = None
    section: str = "row_norm"  # of the shapes' file

    def step(self, function: Function, inputs: Inputs, extras: Inputs, backward: bool) -> Step:
        """`extras` has a second array and gradient for each input, so that none is read twice."""
        samples, *_, width = inputs[0][0].shape
        parameters = new_parameters(self.vectors, width)
        parameters += new_parameters(self.modulations, samples, 1, width)
        extras_of = {id(x): pair for (x, _), pair in zip(inputs, extras, strict=True)}

        def step(x: Tensor, grad: Tensor) -> object:
            second, second_grad = extras_of[id(x)]
            if len(self.arrays) == 1:
                with torch.no_grad():
                    return function(x.detach(), second.detach(), *parameters)
            results, leaves = function(x, second, *parameters), [x, second, *parameters]
            outputs = [results] if isinstance(results, Tensor) else results
            grads = backward and torch.autograd.grad(
                outputs, leaves, [grad, second_grad][: len(outputs)], allow_unused=True
            )
            return [output.detach() for output in outputs], grads

        return step


def modulated(x: Tensor, _: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS, scale=scale, shift=shift)


def torchs_modulated(x: Tensor, _: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def scaled_add(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> object:
    return F.add_layer_norm(x, residual, eps=EPS, input_scale=gate, scale=scale, shift=shift)


def torchs_scaled_add(x: Tensor, residual: Tensor, gate: Tensor, *modulations: Tensor) -> object:
    total = gate * x + residual
    return torchs_modulated(total, residual, *modulations), total


def torchs_gated(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], weight, EPS) * silu(gate)


def torchs_gate_first(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x * silu(gate), x.shape[-1:], weight, EPS)


def grouped(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return F.gated_rms_norm(x, gate, weight, EPS, gate_first=True, group_size=x.size(-1) // GROUPS)


def torchs_grouped(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    groups = (x * silu(gate)).unflatten(-1, (GROUPS, -1))
    return rms_norm(groups, groups.shape[-1:], eps=EPS).flatten(-2) * weight


_gated = functools.partial(F.gated_rms_norm, eps=EPS)
_gate_first = functools.partial(_gated, gate_first=True)

FUSED = {
    "add_rms_norm": Form(F.add_rms_norm, 1, (4, 8)),
    "add_layer_norm": Form(F.add_layer_norm, 2, (4, 8)),
    "dual_layer_norm": Form(lambda x, _, *affine: F.dual_layer_norm(x, *affine), 4, (3, 7)),
    "add_rms_norm_": Form(F.add_rms_norm_, 1, (4,)),
    "add_layer_norm_": Form(F.add_layer_norm_, 2, (4,)),
}
GATED = {
    "modulated LayerNorm": Form(modulated, 0, (2, 5), 2, torchs_modulated, "row_norm_modulated"),
    "scaled add, modulated": Form(
        scaled_add, 0, (4, 10), 3, torchs_scaled_add, "row_norm_modulated"
    ),
    "gated RMSNorm": Form(_gated, 1, (3, 8), 0, torchs_gated, "row_norm_gated"),
    "gate first": Form(_gate_first, 1, (3, 8), 0, torchs_gate_first, "row_norm_gate_first"),
    "gate first, in groups": Form(grouped, 1, (3, 8), 0, torchs_grouped, "row_norm_gate_first"),
}
