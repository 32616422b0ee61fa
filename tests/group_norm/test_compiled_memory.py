"""A compiled model saves no more for backward once it is converted, though nothing is fused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.batch_norm.compiling import forget_compiled_graphs
from tests.support.saved_bytes import CHANNELS, LENGTH, compiled, step
from tests.support.saved_bytes import check_against_torch as check
from tests.support.twins import perturb_vectors


@pytest.fixture(autouse=True)
def _compile_afresh():
    forget_compiled_graphs()


class Block(nn.Module):
    def __init__(self, norm, use):
        super().__init__()
        self.first, self.last = nn.Linear(LENGTH, LENGTH), nn.Linear(LENGTH, LENGTH)
        self.norm, self.use = perturb_vectors(norm), use
        self.slopes = nn.Parameter(torch.rand(CHANNELS))

    def forward(self, x):
        return self.last(self.use(self.norm(self.first(x)), x, self.slopes))


# Of the norm's output, the block's input and a parameter.
USES = {
    "in_place": lambda y, x, p: F.silu(y, inplace=True),
    "prelu": lambda y, x, p: F.prelu(y, p),
    "mish": lambda y, x, p: F.mish(y),
    "several": lambda y, x, p: F.hardswish(y) + F.elu(y) + F.gelu(y) + F.relu6(y) + p[0],
    "modulated": lambda y, x, p: F.silu(y * (1 + x[:, :, :1]) + p[:, None]),
    "shortcut": lambda y, x, p: F.silu(y + x),
    "halves": lambda y, x, p: torch.cat([(z := y.chunk(2, 1))[0] * z[1].square()] * 2, 1) + p[0],
    "gated": lambda y, x, p: (z := F.leaky_relu(y)) * z.mean(2, keepdim=True).sigmoid(),
}
NORMS = {
    "groups": lambda: nn.GroupNorm(2, CHANNELS),
    "instances": lambda: nn.InstanceNorm1d(CHANNELS, track_running_stats=True),
}


@pytest.mark.parametrize("use", USES)
def test_what_follows_a_norm_is_recomputed(device, use):
    model = Block(NORMS["groups"](), USES[use])
    model.slopes.requires_grad_(use not in ("in_place", "mish", "shortcut", "gated"))
    check(model, device)


@pytest.mark.parametrize(("norm", "backend"), [("groups", "inductor"), ("instances", None)])
def test_at_any_batch_size(device, norm, backend):
    options = {"backend": backend} if backend else {}
    check(Block(NORMS[norm](), USES["prelu"]), device, batches=(5, 7), **options)


@pytest.mark.parametrize("bias", [True, False])
def test_a_float32_output_of_a_modulated_half_input_is_not_saved(device, bias):
    """As autocast gives on a GPU."""
    options = {"bias": bias, "activation": "silu", "out_dtype": torch.float32, "device": device}
    norm = perturb_vectors(syncnorm.GroupNorm(2, CHANNELS, **options))
    x = torch.randn(5, LENGTH, CHANNELS, device=device, dtype=torch.bfloat16).mT
    scale, shift = torch.randn(5, 2 * CHANNELS, 1, device=device, dtype=x.dtype).chunk(2, dim=1)

    def forward(x):
        with torch.autocast(device, x.dtype):
            return F.mish(norm(x, scale=scale, shift=shift))

    gradients, saved = step(compiled(forward), norm, x)
    assert_close(gradients, step(forward, norm, x)[0])
    assert saved == x.nbytes


def test_a_buffer_that_forward_updates_is_not_read_again(device):
    norm = syncnorm.GroupNorm(2, CHANNELS, device=device)
    x, offset = torch.randn(5, CHANNELS, LENGTH, device=device), torch.ones(LENGTH, device=device)

    def forward(x):
        y = F.silu(norm(x) + offset.sqrt())
        offset.add_(1)
        return y

    expected = step(forward, norm, x)[0]
    offset.fill_(1)
    assert_close(step(compiled(forward), norm, x)[0], expected)


def test_sizes_may_all_be_symbols(device):
    def forward(x):
        return F.mish(syncnorm.functional.group_norm(x, 2).flatten(2)).view_as(x)

    function, nothing = compiled(forward, dynamic=True), nn.Identity()
    for shape in (3, 4, 5, 7), (5, 6, 2, 3):
        x = torch.randn(shape, device=device)
        gradients, saved = step(function, nothing, x)
        assert_close(gradients, step(forward, nothing, x)[0])
        assert saved == x.nbytes
