"""A small vision transformer, in which each residual add is fused into the norm that follows it."""

import functools

import torch
from torch import Tensor, nn

import syncnorm

HEADS = 4
DEPTH = 3
PATCH = 4
PATCH_STRIDE = 2  # the patches overlap, since the images are tiny


class AddThenLayerNorm(nn.LayerNorm):
    """What `syncnorm.AddLayerNorm` does here, in torch's own operators."""

    def forward(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        stream = x.float() + stream
        return super().forward(stream), stream


class Attention(nn.Module):
    def __init__(
        self, width: int, torch_norms: bool = False, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        ours = functools.partial(syncnorm.RMSNorm, memory_efficient=memory_efficient)
        rms_norm = nn.RMSNorm if torch_norms else ours
        self.projection = nn.Linear(width, 3 * width)
        self.query_norm = rms_norm(width // HEADS)
        self.key_norm = rms_norm(width // HEADS)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # The norms read these slices of the projection where they lie.
        query, key, value = self.projection(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(
            self.query_norm(query), self.key_norm(key), value
        )
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class Transformer(nn.Module):
    """For square images of one channel."""

    def __init__(
        self,
        width: int,
        classes: int,
        image_size: int,
        torch_norms: bool = False,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        add_norm = functools.partial(
            syncnorm.AddLayerNorm, residual_dtype=torch.float32, memory_efficient=memory_efficient
        )
        tokens = ((image_size - PATCH) // PATCH_STRIDE + 1) ** 2
        self.patches = nn.Conv2d(1, width, PATCH, PATCH_STRIDE)
        self.positions = nn.Parameter(torch.randn(tokens, width) * 0.5)
        self.branches = nn.ModuleList()
        for _ in range(DEPTH):
            mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            self.branches.extend([Attention(width, torch_norms, memory_efficient), mlp])
        self.norms = nn.ModuleList(
            AddThenLayerNorm(width) if torch_norms else add_norm(width)
            for _ in range(2 * DEPTH + 1)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        first_norm, *norms = self.norms
        x, stream = first_norm(patches, self.positions.expand_as(patches))
        for branch, norm in zip(self.branches, norms, strict=True):
            x, stream = norm(branch(x), stream)
        scores: Tensor = self.head(x.mean(dim=1))
        return scores
