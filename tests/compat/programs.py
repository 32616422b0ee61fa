"""The models that each release exports."""

import torch
from torch import nn

import syncnorm
from syncnorm import functional as F
from tests.compat.cases import each
from tests.compat.models import Residual, WithResidual


class RowNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = syncnorm.LayerNorm((2, 8), 0.05, zero_centered_weight=True)
        self.rms = syncnorm.RMSNorm(8, 0.03, memory_efficient=True)
        self.add_layer = syncnorm.AddLayerNorm(8, 0.02, alpha=1.5, post_norm=True)
        self.add_rms = syncnorm.AddRMSNorm(8, alpha=0.5)
        self.dual = nn.Parameter(torch.ones(4, 8))

    def forward(self, x):
        return {
            "layer": self.layer(x),
            "rms": self.rms(x),
            "add_layer": self.add_layer(x, x.flip(0), input_bias=x[0, 0, 0]),
            "add_rms": self.add_rms(x, x.flip(0)),
            "dual": F.dual_layer_norm(x, *self.dual.unbind(), 0.05),
        }


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.linspace(0.5, 1.5, 8))
        self.register_buffer("bias", torch.linspace(-1, 1, 8))

    def forward(self, x):
        layer, rms, out = (x.clone(), x.flip(0)), (x.clone(), x.flip(1)), torch.empty_like(x)
        F.add_layer_norm_(*layer, self.weight, self.bias, 0.05, alpha=1.5, post_norm=True)
        F.add_rms_norm_(*rms, self.weight, 0.03, input_bias=self.bias, zero_centered_weight=True)
        F.layer_norm(x, 8, self.weight, self.bias, 0.02, out=out)
        return {"add_layer": layer, "add_rms": rms, "out": out}


class OneBuffer(InPlace):
    def forward(self, x):
        out, stream = torch.empty_like(x), x.flip(1)
        layer = F.add_layer_norm(x, x.flip(0), self.weight, self.bias, 0.05, alpha=1.5, out=out)
        rms = F.add_rms_norm(
            x, stream, self.weight, 0.03, zero_centered_weight=True, residual_out=stream
        )
        return {"add_layer": (out, layer[1]), "add_rms": (rms[0], stream)}


class Roundings(nn.Module):
    def __init__(self):
        super().__init__()
        self.rms = syncnorm.RMSNorm(8, dtype=torch.bfloat16, round_before_weight=True)
        self.add = syncnorm.AddLayerNorm(8, residual_dtype=torch.float32, out_dtype=torch.float16)

    def forward(self, x):
        x = x.bfloat16()
        return {"rms": self.rms(x), "add": self.add(x, x.flip(0))}


def batch_norms(exchange="auto"):
    leaky = syncnorm.SyncBatchNorm(
        4, 0.05, 0.3, activation=nn.LeakyReLU(0.3), memory_efficient=True, exchange=exchange
    )
    model = each(
        leaky=WithResidual(leaky),
        silu=syncnorm.SyncBatchNorm(4, momentum=None, activation="silu", exchange=exchange),
        fused=Residual(nn.ReLU()),
    )
    return syncnorm.convert(model, fuse=True, exchange=exchange)


# All are exported in training mode.
PROGRAMS = {
    "row_norms": RowNorms,
    "in_place": InPlace,
    "one_buffer": OneBuffer,
    "roundings": Roundings,
    "batch_norms": batch_norms,
    "batch_norms_in_group": lambda: batch_norms("collective"),
}
