"""Small models to fuse, and ways to see what was fused."""

import contextlib
import copy
import functools
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from syncnorm._batch_norm import op
from syncnorm._common.activations import TABLE
from syncnorm._convert.fusion import pending_rows
from syncnorm._convert.reporting import rows_of
from syncnorm._group_norm import op as group_op
from tests.support.twins import assert_same_function, perturb_vectors


@contextlib.contextmanager
def recorded_calls():
    """Yields a list of what each batch norm call fused, such as "add relu", or "" for nothing."""
    calls, run = [], op.operator("sync_batch_norm")

    def record(input, *, residual, activation, **options):
        name = (TABLE[activation].name or "").replace("leaky_relu", "leaky")
        calls.append(name if residual is None else f"add {name}".strip())
        return run(input, residual=residual, activation=activation, **options)

    with mock.patch.object(op, "operator", return_value=record):
        yield calls


class GroupCall(NamedTuple):
    activation: str
    kept_layout: bool  # of an input that isn't contiguous


@contextlib.contextmanager
def recorded_group_calls():
    """Yields a list of the calls of group and instance norms."""
    calls = []

    def recorder(name):
        def record(input, **options):
            output = group_op.operator(name)(input, **options)
            activation = TABLE[options.get("activation", 0)].name or ""
            kept = options["keeps_layout"] and not output.is_contiguous()
            calls.append(GroupCall(activation, kept))
            return output

        return record

    with (
        mock.patch("syncnorm._group_norm.modules.operator", recorder),
        mock.patch("syncnorm._convert.group_norms.operator", recorder),
    ):
        yield calls


def row_calls(run):
    """What the calls of row norms in `run()` fused, such as "scaled add modulation"."""
    calls, operator = [], pending_rows.operator
    words = {"input_scale": "scaled", "residual": "add", "scale": "modulation"}

    def recorder(name):
        def record(input, **options):
            calls.append(" ".join(w for key, w in words.items() if options.get(key) is not None))
            return operator(name)(input, **options)

        return record

    with mock.patch.object(pending_rows, "operator", recorder):
        run()
    return list(filter(None, calls))


def group_calls(model, *inputs):
    with recorded_group_calls() as calls:
        model(*inputs)
    return calls


def fused_calls(model, x):
    with recorded_calls() as calls:
        copy.deepcopy(model)(x.clone())
    return list(filter(None, calls))


def counted(function):
    """A decorator that could tell a copy of the function from the function."""
    counts = {function: 0}

    @functools.wraps(function)
    def wrapper(*arguments):
        counts[function] += 1
        return function(*arguments)

    return wrapper


def reason(model, name):
    return next(row.why for row in rows_of(model) if row.layer == name)


def example(device="cpu"):
    return torch.randn(6, 4, device=device, dtype=torch.float64)


def assert_same(fused, original, device="cpu"):
    x = example(device)
    assert_same_function(fused, original, lambda model: model(x.clone()))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.bn, self.other_bn = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.down = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.relu, self.leaky, self.silu = nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.SiLU()
        self.leaky_, self.mish = nn.LeakyReLU(0.3, inplace=True), nn.Mish()
        self.nothing, self.gate, self.present = nn.Identity(), None, nn.Tanh()
        self.slope = 0.4
        perturb_vectors(self).double()


class Block(Parts):
    def forward(self, x):
        out = self.fc(x)
        out = self.bn(out)
        out = self.nothing(out)
        if self.gate is not None:
            out = self.gate(out)
        if self.down is not None:
            x = self.down(x)
        out += x
        return self.relu(out)


class Ending(nn.Module):
    """It ends in its norm."""

    def __init__(self):
        super().__init__()
        self.fc, self.bn, self.nothing = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Identity()

    def forward(self, x):
        x = self.bn(self.fc(x))
        return self.nothing(x)


class Nested(nn.Module):
    """A residual block whose norms are all in inner modules."""

    def __init__(self, has_shortcut=False):
        super().__init__()
        self.main, self.relu = nn.Sequential(nn.Tanh(), Ending()), nn.ReLU(inplace=True)
        self.shortcut = Ending() if has_shortcut else nn.Identity()
        perturb_vectors(self).double()

    def forward(self, x):
        out = self.main(x)
        x = self.shortcut(x)
        out += x
        return self.relu(out)


def stack():
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.LeakyReLU(0.2), Block()]
    return perturb_vectors(nn.Sequential(*layers, nn.BatchNorm1d(4))).double()
