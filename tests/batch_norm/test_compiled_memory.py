"""What a compiled graph saves for backward, and its gradients where it recomputes an output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.support.saved_bytes import CHANNELS, LENGTH, check_against_torch, compiled, step


class Excited(nn.Module):
    """A squeeze-and-excite block. Linear layers, since a GPU's convolutions round to TF32."""

    def __init__(self, **options):
        super().__init__()
        self.first, self.last = nn.Linear(LENGTH, LENGTH), nn.Linear(LENGTH, LENGTH)
        self.norm, self.activation = nn.BatchNorm1d(CHANNELS, **options), nn.SiLU()
        self.gate = nn.Linear(CHANNELS, CHANNELS)
        for each in self.norm.parameters():
            nn.init.uniform_(each, 0.5, 1.5)

    def forward(self, x):
        y = self.activation(self.norm(self.first(x)))
        return self.last(y * self.gate(y.mean(2)).sigmoid().unsqueeze(2))


@pytest.fixture(autouse=True)
def _compile_afresh():
    forget_compiled_graphs()


def test_a_squeeze_and_excite_block_saves_no_more_than_torchs(alone_on):
    check_against_torch(Excited(), alone_on, backend="inductor", fuse=True, exchange="collective")


def test_an_unfused_activation_is_recomputed_too_at_any_batch_size(device):
    check_against_torch(Excited(affine=False), device, batches=(5, 7))


def gated(norm, x):
    return norm(x) * x


def gated_without_training(norm, x):
    """Backward then has its last stage alone."""
    mean, variance = x.new_full((CHANNELS,), 0.5), x.new_full((CHANNELS,), 2.0)
    y = syncnorm.functional.sync_batch_norm(x, mean, variance, activation="hardswish")
    return y * x


# Each with the layer's options, and how many tensors of the input's size backward needs.
USES = {
    "gated": (gated, {"activation": "relu"}, 1),
    "also_returned": (lambda norm, x: torch.cat([(y := norm(x)), y * x]), {}, 1),
    "cast": (lambda norm, x: (norm(x).double() * x).float(), {"activation": "gelu"}, 1),
    "kink": (lambda norm, x: F.prelu(norm(x), x[0, :, 0]), {}, 1),
    "shortcut": (lambda norm, x: F.silu(norm(x) + x), {}, 1),
    "checkpointed": (lambda *both: checkpoint(gated, *both, use_reentrant=False), {}, 1),
    "masked": (lambda norm, x: norm(x, mask=x[:, 0] > 0) * x, {"activation": "silu"}, 1),
    "running_statistics": (gated_without_training, {"affine": False}, 1),
    "residual": (lambda norm, x: norm(x, x.flip(0)) * x, {}, 2),
    "memory_efficient": (gated, {"memory_efficient": True}, 2),
    # These find the maximum by equality, which a value that differs by a rounding would fail.
    "amax": (lambda norm, x: (y := norm(x)) * y.amax(1, keepdim=True), {}, 2),
    "distance": (lambda norm, x: torch.dist(norm(x), x, torch.inf), {}, 2),
    # Its gradient is exp(y - result), which magnifies a rounding that only the result has had.
    "logsumexp": (lambda norm, x: norm(x).logsumexp(1), {}, 2),
    "matrix_product": (lambda norm, x: F.linear((y := norm(x)), x[0]) * y[:, :, :1], {}, 2),
}


@pytest.mark.parametrize("name", USES)
def test_an_output_is_saved_only_if_backward_cannot_recompute_it(device, name):
    use, options, tensors = USES[name]
    norm = syncnorm.SyncBatchNorm(CHANNELS, device=device, **options)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    x = torch.randn(5, CHANNELS, LENGTH, device=device)

    def forward(x):
        return use(norm, x)

    gradients, saved = step(compiled(forward), norm, x)
    assert_close(gradients, step(forward, norm, x)[0])
    assert saved == tensors * x.nbytes
