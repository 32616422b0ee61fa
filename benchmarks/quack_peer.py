"""quack's LayerNorm as an autograd function. quack-kernels 0.6.5 has only its two halves."""

from typing import Any

import torch
from quack.rmsnorm import layernorm_bwd, layernorm_fwd
from torch import Tensor


class LayerNorm(torch.autograd.Function):
    """Of a matrix. The vectors are float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        y, rstd, mean = layernorm_fwd(x, weight, bias, eps, return_rstd=True, return_mean=True)
        ctx.save_for_backward(x, weight, rstd, mean)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd, mean = ctx.saved_tensors
        return *layernorm_bwd(x, weight, grad.contiguous(), rstd, mean), None
