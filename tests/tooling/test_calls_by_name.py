"""Arguments reach the operators by name, and the usual calls take the fast call path."""

import re

import pytest
import torch
from torch import nn

import syncnorm
from syncnorm import _native
from syncnorm import functional as F
from syncnorm._build.sources import CSRC
from syncnorm._common import activations, operators
from syncnorm._exchange.groups import ROUTES


class HandWrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


def converted(layer):
    model = syncnorm.convert(nn.Sequential(layer))
    assert type(layer).__module__.partition(".")[0] == "syncnorm"
    return model


CALLS = {
    "SyncBatchNorm": lambda x: syncnorm.SyncBatchNorm(4, activation="relu")(x, x),
    "SyncBatchNorm in eval": lambda x: syncnorm.SyncBatchNorm(4, momentum=None).eval()(x),
    "LayerNorm": lambda x: syncnorm.LayerNorm(4, out_dtype=torch.bfloat16)(x),
    "RMSNorm": lambda x: syncnorm.RMSNorm(4)(x),
    "AddLayerNorm": lambda x: syncnorm.AddLayerNorm(4)(x, x),
    "AddRMSNorm": lambda x: syncnorm.AddRMSNorm(4)(x, None),
    "modulated": lambda x: syncnorm.LayerNorm(4, out_dtype="autocast")(x, scale=x[0], shift=x),
    "scaled add": lambda x: syncnorm.AddRMSNorm(4)(x, x, input_scale=x[0], scale=x, shift=x),
    "GatedRMSNorm": lambda x: syncnorm.GatedRMSNorm(4, group_size=2)(x, x),
    "GroupNorm": lambda x: syncnorm.GroupNorm(2, 4, out_dtype="autocast")(x, scale=x, shift=x),
    "InstanceNorm": lambda x: syncnorm.InstanceNorm1d(3, activation="silu")(x),
    "InstanceNorm in eval": lambda x: syncnorm.InstanceNorm1d(3, 0.1, None, True, True).eval()(x),
    "converted batch norm": lambda x: converted(nn.BatchNorm1d(4))(x),
    "hand-written": lambda x: converted(HandWrittenRMSNorm())(x),
    "sync_batch_norm": lambda x: F.sync_batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2, x[0], out_dtype=torch.bfloat16),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "layer_norm": lambda x: F.layer_norm(x, 4),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
    "rms_norm into a buffer": lambda x: F.rms_norm(x, [4], out=x),
    "rms_norm in groups": lambda x: F.rms_norm(x, 4, bias=x[0], group_size=2),
    "gated_rms_norm": lambda x: F.gated_rms_norm(x, x, gate_first=True),
    "add_layer_norm": lambda x: F.add_layer_norm(x, x),
    "add_rms_norm into a buffer": lambda x: F.add_rms_norm(x, x, out=x),
    "add_layer_norm_": lambda x: F.add_layer_norm_(x, x.clone()),
    "add_rms_norm_": lambda x: F.add_rms_norm_(x, x.clone()),
    "dual_layer_norm": lambda x: F.dual_layer_norm(x, x[0], None, x[1], None),
}


@pytest.fixture(autouse=True)
def _fast_call_path():
    if _native.build_fast_call() is None:
        pytest.skip("the fast call path needs Python.h")
    operators.load()


@pytest.mark.parametrize("name", CALLS)
def test_a_usual_call_takes_the_fast_path(name, monkeypatch):
    class Subclass(torch.Tensor):
        pass

    slow_calls, overload = [], operators.overload
    monkeypatch.setattr(operators, "overload", lambda op: slow_calls.append(op) or overload(op))
    CALLS[name](torch.randn(3, 4))
    assert not slow_calls
    CALLS[name](torch.randn(3, 4).as_subclass(Subclass))
    assert len(slow_calls) == 1


@pytest.fixture(scope="module")
def received():
    """What an operator with a default of each type, as a later release's might be, has received."""
    operators.load()
    library, calls = torch.library.Library("syncnorm", "FRAGMENT"), []
    library.define(
        "probe(Tensor input, float eps, Tensor? mask=None, int count=3, SymInt size=4, "
        "str mode='a', ScalarType? dtype=None, SymInt[] shape=[1, 2], *, bool flag=True) -> Tensor"
    )
    library.define("probe_device(Tensor input, Device? where=None) -> Tensor")

    def kernel(call):
        calls.append(vars(call))
        return vars(call).pop("input").clone()

    operators.add_kernel(library, "probe", "CPU", kernel)
    yield calls  # noqa: PT022, since the operators last only as long as this frame


def refuse(name, *arguments, **keywords):
    raise LookupError("the general function was called")


DEFAULTS = {"mask": None, "count": 3, "size": 4, "mode": "a", "dtype": None, "shape": [1, 2]}


@pytest.mark.parametrize(
    "given",
    [{}, {"flag": False, "count": -1}, {"shape": [5], "dtype": torch.half, "mode": "é", "size": 9}],
)
def test_defaults_and_any_order_stay_on_the_fast_path(received, given):
    operators.callers(refuse)("probe")(torch.ones(1), **given, eps=0.5)
    assert received.pop() == DEFAULTS | {"flag": True, "eps": 0.5} | given


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"eps": None},
        {"eps": 0.5, "cuont": 1},
        {"eps": 0.5, "count": 2**70},
        {"eps": 0.5, "flag": 1},
        {"eps": 0.5, "shape": [1.0]},
        {"eps": 0.5, "input": torch.ones(1)},
    ],
)
def test_any_other_call_is_left_to_the_general_function(received, given):
    with pytest.raises(LookupError):
        operators.callers(refuse)("probe")(torch.ones(1), **given)


def test_an_argument_that_the_fast_path_cannot_convert_is_an_error(received):
    with pytest.raises(RuntimeError, match="no converter for Device where"):
        operators.callers(refuse)("probe_device")


def enumerators(path, name):
    (listed,) = re.findall(rf"enum class {name} {{(.*?)}}", (CSRC / path).read_text(), re.DOTALL)
    return [each.lower() for each in re.findall(r"\bk(\w+)", listed)]


def test_both_languages_number_the_activations_and_routes_alike():
    names = [str(entry.name).replace("_", "").lower() for entry in activations.TABLE]
    assert enumerators("kernels/common/activation.h", "Kind") == names
    assert enumerators("ops/batch_norm/call.h", "Route") == list(ROUTES)
