"""Fusing moves a norm past its shortcut, so it must not where the shortcut uses the norm."""

import functools
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.convert.fusing import Block, Parts, assert_same, example, fused_calls, reason
from tests.support.twins import convert_quietly

STATE = {}
GAIN = 0.5


def twins(make):
    """A copy would share closures and globals with the original, so each is made anew."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    return convert_quietly(models[0], fuse=True), models[1]


class Aliased(Parts):
    def __init__(self):
        super().__init__()
        self.listed, self.plain, self.later = [self.bn], self.bn.running_mean, None
        self.register_buffer("buffer", self.bn.running_mean)
        self.gain, self.number = nn.Parameter(torch.ones(4).double()), 1.0

    @property
    def mean(self):
        return self.bn.running_mean

    def get_mean(self):
        return self.bn.running_mean

    def store(self, where):
        where.append(self.bn.running_mean)


def by_property(self, x):
    return F.relu(self.bn(x) + x * self.mean)


def by_method(self, x):
    mean = self.get_mean()
    return F.relu(self.bn(x) + x * mean)


def by_attribute(self, x):
    return F.relu(self.bn(x) + x * self.plain)


def by_buffer(self, x):
    y = self.bn(self.fc(x))
    skip = x * self.buffer
    y += skip
    return self.relu(y)


def by_list(self, x):
    return F.relu(self.bn(x) + x * self.listed[0].running_mean)


def by_variable(self, x):
    norm = self.bn
    view = norm.running_mean[None]
    return F.relu(self.bn(x) + x * view)


def by_the_inputs_variable(self, x):
    y = self.fc(x)
    x = self.bn.running_mean
    y = self.bn(y)
    return F.relu(y + 2 * x.data[None][[0] * 6])


def by_loop_variable(self, x):
    for mean in [self.bn.running_mean]:
        x = F.relu(self.bn(x) + x * mean)
    return x


def by_the_round_before(self, x):
    mean = 0.0
    for _ in range(2):
        x = F.relu(self.bn(x) + x * mean)
        mean = self.bn.running_mean
    return x


def by_filled_list(self, x):
    kept = []
    kept.append(self.bn.running_mean)
    return F.relu(self.bn(x) + x * kept[0])


def by_list_that_a_method_fills(self, x):
    kept = []
    self.store(kept)
    return F.relu(self.bn(x) + x * kept[0])


def by_attribute_that_was_none(self, x):
    self.later = self.bn.running_mean
    return F.relu(self.bn(x) + x * self.later)


def by_attribute_that_was_a_number(self, x):
    self.number = self.bn.running_mean
    return F.relu(self.bn(x) + x * self.number)


def by_global(self, x):
    STATE["mean"] = self.bn.running_mean
    return F.relu(self.bn(x) + x * STATE["mean"])


def by_parameter(self, x, mean=None):
    if mean is None:
        return self.forward(x, self.bn.running_mean)
    return F.relu(self.bn(x) + x * mean)


@pytest.mark.parametrize(
    "forward",
    [each for name, each in list(globals().items()) if name.startswith("by_")],
    ids=lambda forward: forward.__name__,
)
def test_code_that_reaches_the_norm_runs_after_it(forward):
    fused, original = twins(type("Model", (Aliased,), {"forward": forward}))
    assert_same(fused, original)
    assert "may use the norm's state" in reason(fused, "bn")


def test_code_that_writes_the_statistics_runs_after_the_norm():
    def forward(self, x):
        y = self.bn(self.fc(x))
        skip = F.batch_norm(x, self.plain, self.gain.data, None, None, True, 0.5)
        return F.relu(y + skip)

    models, x = twins(type("Model", (Aliased,), {"forward": forward})), example()
    assert_close(*((model(x), model.state_dict()) for model in models))


def test_a_broadcast_of_the_statistics_is_added_as_it_is_after_the_norm():
    def forward(self, x):
        skip = self.mean.expand_as(x)
        return F.relu(self.bn(x) + skip)

    assert_same(*twins(type("Model", (Aliased,), {"forward": forward})))


class Scaled(nn.Module):
    def __init__(self, held, read=lambda held: held):
        super().__init__()
        self.held, self.read = held, read

    def forward(self, x):
        return x * self.read(self.held).clone()


def mean_of(norm):
    return norm.running_mean


def with_tied_buffer(block):
    norm = nn.BatchNorm1d(4, momentum=0.5).double()
    norm.running_mean = block.bn.running_mean
    return norm


def with_class_attribute(block):
    class Bound(nn.Module):
        norms = (block.bn,)

        def forward(self, x):
            return x * self.norms[0].running_mean.clone()

    return Bound()


def with_global(block):
    scope = {"model": block}
    return Scaled(None, eval("lambda _: model.bn.running_mean", scope))


SHORTCUTS = {
    "buffer": lambda m: Scaled(m.bn.running_mean),
    "view": lambda m: Scaled(m.bn.running_mean[1:2]),
    "detached": lambda m: Scaled(m.bn.running_var.detach()),
    "count": lambda m: Scaled(m.bn.num_batches_tracked),
    "list": lambda m: Scaled([m.bn], lambda held: held[0].running_mean),
    "parent": lambda m: Scaled(types.SimpleNamespace(up=m), lambda held: held.up.bn.running_mean),
    "closure": lambda m: Scaled(None, lambda _: m.bn.running_mean),
    "partial": lambda m: Scaled(functools.partial(mean_of, m.bn), lambda held: held()),
    "method": lambda m: Scaled(m.bn.get_buffer, lambda held: held("running_mean")),
    "weak reference": lambda m: Scaled(weakref.ref(m.bn), lambda held: held().running_mean),
    "weak proxy": lambda m: Scaled([weakref.proxy(m.bn)], lambda held: held[0].running_mean),
    "nested": lambda m: nn.Sequential(nn.Tanh(), Scaled(m.bn.running_mean)),
    "tied norm": with_tied_buffer,
    "class attribute": with_class_attribute,
    "global": with_global,
}


@pytest.mark.parametrize("shortcut", SHORTCUTS.values(), ids=SHORTCUTS)
def test_a_shortcut_that_holds_the_norm_runs_after_it(shortcut):
    def make():
        block = Block()
        block.down = shortcut(block)
        return block

    fused, original = twins(make)
    assert_same(fused, original)
    assert "may use the norm's state" in reason(fused, "bn")


def test_converting_again_follows_a_shortcut_that_has_come_to_hold_the_norm():
    fused, original = twins(Block)
    for model in fused, original:
        model.down = Scaled(model.bn.running_mean)
    assert_same(convert_quietly(fused, fuse=True), original)


def constants_and_parameters(self, x):
    return F.relu(self.bn(x) + x * self.gain * self.slope * GAIN)


def statistics_read_afterwards(self, x):
    x = F.relu(self.bn(self.fc(x)) + self.down(x))
    x = x * self.mean.clone()
    return x


def input_from_a_list_of_parts(self, x):
    parts = []
    for layer in self.leaky, self.silu:
        parts.append(layer(self.fc(x)))
    y = self.fc(parts[0] + parts[1])
    y = self.bn(y)
    return F.relu(y + self.down(x))


def input_from_a_function(self, x):
    x = torch.flip(halved(x), [0])
    return F.relu(self.bn(self.fc(x)) + self.down(x))


def halved(x):
    return x / 2


@pytest.mark.parametrize(
    "forward",
    [
        constants_and_parameters,
        statistics_read_afterwards,
        input_from_a_list_of_parts,
        input_from_a_function,
    ],
)
def test_code_that_cannot_reach_the_norm_is_moved(forward):
    fused, original = twins(type("Model", (Aliased,), {"forward": forward}))
    assert fused_calls(fused, example()) == ["add relu"]
    assert_same(fused, original)


def test_tensors_that_only_share_a_storage_are_apart():
    def make():
        block, flat = Block(), torch.zeros(8).double()
        block.bn.running_mean, block.down[1].running_mean = flat[:4], flat[4:]
        return block

    fused, original = twins(make)
    assert reason(fused, "bn") == "with the add and ReLU"
    assert_close(fused(x := example()), original(x))


def test_a_hook_that_holds_the_model_changes_no_ranks_order():
    block = Block()
    block.down.register_forward_hook(lambda *_, block=block: None)
    assert reason(convert_quietly(block, fuse=True), "bn") == "with the add and ReLU"
