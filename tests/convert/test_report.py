"""What the report says, and that it fits a screen."""

import copy
import fnmatch
import itertools
import re
import string
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import syncnorm
from syncnorm._convert.reporting import rows_of
from tests.compat.models import OpaqueRMSNorm, run_opaque_rms_norm
from tests.convert.fusing import Block, Parts, reason
from tests.convert.libraries import timm_model, torchvision_model
from tests.support.twins import convert_quietly, scripted, statuses


def printed_rows(model):
    """Each row's cells and its count, of a report that is checked to fit and to miss no norm."""
    header, *lines, _ = all_lines = syncnorm.report(model).splitlines()
    assert len(all_lines) <= 40
    assert max(map(len, all_lines)) <= 120
    assert header.split() == ["layer", "class", "status", "why"]
    rows = [re.split(r"\s{2,}", line) for line in lines if not line.startswith(" ")]
    counts = Counter()
    for layer, _, status, _ in rows:
        pattern, count = re.fullmatch(r"(.*?)(?: \((\d+)\))?", layer).groups("1")
        counts[status] += int(count)
        if "," not in pattern:
            names = [name for name, each in statuses(model).items() if each == status]
            assert len(fnmatch.filter(names, pattern)) >= int(count)
    assert counts == Counter(statuses(model).values())
    return rows


def test_repeated_layers_share_a_row():
    assert syncnorm.report(on_meta(torchvision_model, "resnet18")).splitlines() == [
        "layer                      class        status     why",
        "bn1                        BatchNorm2d  fused      with ReLU",
        "layer*.*.bn1 (8)           BatchNorm2d  fused      with ReLU",
        "layer*.*.bn2 (8)           BatchNorm2d  fused      with the add and ReLU",
        "layer*.0.downsample.1 (3)  BatchNorm2d  converted  not fused: it is the residual of "
        "another norm's fused add",
        "17 fused, 3 converted",
    ]


def test_a_layer_that_differs_keeps_its_own_row():
    model = convert_quietly(nn.Sequential(*(nn.LayerNorm(4) for _ in range(9))), exclude="6")
    assert [row[::2] for row in printed_rows(model)] == [
        ["0, 1, 2, ... (8)", "converted"],
        ["6", "skipped"],
    ]


def on_meta(make, *arguments):
    with torch.device("meta"):
        return convert_quietly(make(*arguments), fuse=True)


def qwen3(layers):
    from transformers import Qwen3Config, Qwen3Model

    return Qwen3Model(Qwen3Config(num_hidden_layers=layers))


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (torchvision_model, "densenet201"),
        (torchvision_model, "efficientnet_b7"),
        (timm_model, "inception_v3"),
        (timm_model, "hrnet_w18"),
        (qwen3, 60),
    ],
)
def test_a_large_model_fits_a_screen(make, argument):
    assert len(printed_rows(on_meta(make, argument))) < 20


def words(count):
    pairs = itertools.product(string.ascii_lowercase, repeat=2)
    return ["".join(pair) for pair in itertools.islice(pairs, count)]


@pytest.mark.parametrize("length", [1, 60])
def test_names_and_classes_with_nothing_in_common_fit(length):
    classes = {word: type(word * length, (nn.LocalResponseNorm,), {}) for word in words(300)}
    printed_rows(nn.ModuleDict({f"_{word * length}": cls(1, 4) for word, cls in classes.items()}))


def test_rare_reasons_give_way_but_not_those_of_layers_that_were_left():
    activations = [type(f"{word}Mish", (nn.Mish,), {})() for word in words(100)]
    pairs = (nn.Sequential(nn.BatchNorm1d(4), each) for each in activations)
    model = convert_quietly(nn.Sequential(*pairs, nn.LocalResponseNorm(2)), fuse=True)
    *_, various, left = printed_rows(model)
    assert various[3].startswith("various")
    assert left == ["100", "LocalResponseNorm", "skipped", "syncnorm has no LocalResponseNorm"]


class Whitening(nn.Module):
    def forward(self, x):
        return F.instance_norm(x)


class AdaGroupNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)


def test_every_norm_that_is_left_has_a_row():
    from timm import layers

    no_kind = "its class isn't known as a batch norm, LayerNorm, RMSNorm, GroupNorm or InstanceNorm"
    holds_layers = "it holds other layers, so its formula isn't read: see syncnorm.register"
    norms = {
        nn.LocalResponseNorm(2): "syncnorm has no LocalResponseNorm",
        layers.EvoNorm2dB0(4): no_kind,
        layers.FilterResponseNormAct2d(4): no_kind,
        layers.GlobalResponseNormMlp(4).grn: no_kind,
        Whitening(): no_kind,
        AdaGroupNorm(): holds_layers,
        layers.RmsNormAct2d(4): holds_layers,
        scripted(nn.GroupNorm(2, 4)): "it is compiled by TorchScript",
    }
    rows = rows_of(nn.ModuleList(norms))
    assert [(row.status, row.why) for row in rows] == [("skipped", why) for why in norms.values()]


def test_layers_that_only_hold_a_norm_or_normalise_a_weight_have_no_row():
    from timm import layers

    model = nn.Sequential(
        layers.ConvNormAct(4, 4, apply_norm=False),
        layers.StdConv2d(4, 4, 1),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        layers.GlobalResponseNormMlp(4),
    )
    assert list(statuses(model)) == ["4.grn"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Mish()),
        lambda: nn.Sequential(nn.LayerNorm(4), nn.ReLU()),
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Mish()),
        nn.ReLU,
    ],
)
def test_it_says_when_fusing_was_asked_for_in_vain(make):
    note, attributes = "fuse=True fused nothing", vars(make()).keys()
    assert note not in syncnorm.report(convert_quietly(make()))
    model = convert_quietly(make(), fuse=True)
    assert note in syncnorm.report(nn.Sequential(copy.deepcopy(model))).splitlines()[-1]
    assert note not in syncnorm.report(syncnorm.revert(model))
    assert vars(model).keys() == attributes


def test_one_fused_layer_is_not_nothing():
    assert "nothing" not in syncnorm.report(convert_quietly(Block(), fuse=True))


@pytest.mark.parametrize(
    "make", [nn.LayerNorm, nn.BatchNorm1d, syncnorm.RMSNorm, syncnorm.AddLayerNorm]
)
def test_a_norms_forward_that_is_replaced_since_is_noticed(make):
    model = convert_quietly(nn.Sequential(make(4), nn.ReLU()), fuse=True)
    before = rows_of(model)
    model[0].forward = torch.tanh
    assert rows_of(model)[0][2:] == ("replaced", "its forward has been replaced since")
    del model[0].forward
    assert rows_of(model) == before


@pytest.mark.parametrize("where", ["instance", "class", "subclass", "code"])
def test_a_blocks_forward_that_is_replaced_since_is_noticed(where):
    class Model(Parts):
        def forward(self, x):
            return self.relu(self.bn(x))

    def forward(self, x):
        return self.bn(x).relu()

    model = convert_quietly(Model(), fuse=True)
    assert statuses(model)["bn"] == "fused"
    if where == "instance":
        model.forward = forward.__get__(model)
    elif where == "class":
        Model.forward = forward
    elif where == "subclass":
        model.__class__ = type("Later", (type(model),), {"forward": forward})
    else:
        Model.forward.__code__ = forward.__code__
    assert statuses(model)["bn"] == "converted"
    assert "has been replaced" in reason(model, "bn")


def test_a_registered_class_keeps_its_row_whatever_its_name():
    cls = syncnorm.register(type("Opaque", (OpaqueRMSNorm,), {}), run_opaque_rms_norm, kind="rms")
    model = convert_quietly(nn.Sequential(cls(8)))
    assert [tuple(row) for row in rows_of(model)] == [("0", "Opaque", "converted", "registered")]
    with pytest.warns(UserWarning, match="converted already, and keeps its memory_efficient"):
        syncnorm.convert(model, memory_efficient=True)
