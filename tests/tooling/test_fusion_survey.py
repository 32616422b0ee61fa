"""The fusion survey: what it counts, what it sees fused, and its check."""

import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, DropPath
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

import fusion_survey
import harness
import syncnorm
from fusion_sites import ADD_ALONE, ADD_BEFORE_ACTIVATION, PAIR, find_sites
from runs import read_runs

ONE_PAIR, RESIDUAL = {PAIR: 1}, {PAIR: 1, ADD_BEFORE_ACTIVATION: 1}


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c = (nn.BatchNorm2d(4) for _ in range(3))
        self.frozen, self.holding = FrozenBatchNorm2d(4), BatchNormAct2d(4)
        self.instance = nn.InstanceNorm2d(4, track_running_stats=True)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def images():
    return (torch.randn(3, 4, 5, 5),)


def divided_first(x):
    return x.div(0.9) * torch.rand(len(x), 1, 1, 1).add(0.9).floor()


FORWARDS = {
    "function": (lambda m, x: F.relu(m.a(x)), ONE_PAIR),
    "in place": (lambda m, x: F.hardswish(m.a(x), inplace=True), ONE_PAIR),
    "prelu": (lambda m, x: nn.PReLU(4)(m.a(x)), ONE_PAIR),
    "identities": (lambda m, x: F.gelu(F.dropout(m.a(x), 0.0).clone() + 0), ONE_PAIR),
    "own swish": (lambda m, x: (y := m.a(x)) * y.sigmoid(), ONE_PAIR),
    "own hardswish": (lambda m, x: (y := m.a(x)) * F.relu6(y + 3) / 6, ONE_PAIR),
    "own gelu": (lambda m, x: (y := m.a(x)) * (1 + (y + 0.04 * y**3).tanh()), ONE_PAIR),
    "held activation": (lambda m, x: m.holding(x), ONE_PAIR),
    "frozen": (lambda m, x: m.frozen(x).relu(), ONE_PAIR),
    "shared norm": (lambda m, x: m.a(m.a(x).relu()).relu(), {PAIR: 2}),
    "residual": (lambda m, x: m.a(x).add_(x).relu_(), RESIDUAL),
    "two norms meet": (lambda m, x: (m.a(x) + m.b(x)).relu(), RESIDUAL),
    "three meet": (lambda m, x: (m.a(x) + m.b(x) + m.c(x)).relu(), RESIDUAL | {ADD_ALONE: 1}),
    "add alone": (lambda m, x: x + m.a(x), {ADD_ALONE: 1}),
    "add after the activation": (lambda m, x: m.a(x).relu_() + x, ONE_PAIR),
    "timm's drop-path": (lambda m, x: (DropPath(0.1)(m.a(x)) + x).relu(), RESIDUAL),
    "torchvision's": (lambda m, x: StochasticDepth(0.1, "row")(m.a(x)) + x, {ADD_ALONE: 1}),
    "Hugging Face's": (lambda m, x: divided_first(m.a(x)) + x, {ADD_ALONE: 1}),
    "dropout": (lambda m, x: F.dropout(m.a(x), 0.1).relu(), {}),
    "gate": (lambda m, x: (y := m.a(x)) * y.mean((2, 3), keepdim=True).sigmoid() + x, {}),
    "pooling": (lambda m, x: F.max_pool2d(m.a(x), 2).relu(), {}),
    "bias": (lambda m, x: m.a(x) + torch.ones(4, 1, 1), {}),
    "other norms": (lambda m, x: m.instance(x).relu(), {}),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_is_counted(name):
    function, expected = FORWARDS[name]
    assert Counter(site.kind for site in find_sites(Net(function), images())) == expected


def block():
    return BasicBlock(4, 4, downsample=nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))


def test_only_what_the_operator_runs_counts_as_fused():
    model = nn.Sequential(block(), block())
    model[1].bn2.register_forward_hook(lambda *arguments: None)
    findings = fusion_survey.survey("net", model, images())
    assert Counter((each.kind, each.why_unfused) for each in findings) == {
        (PAIR, None): 3,
        (ADD_BEFORE_ACTIVATION, None): 1,
        (PAIR, "not fused: it has hooks"): 1,
        (ADD_BEFORE_ACTIVATION, "not fused: it has hooks"): 1,
    }


def scale_gradient(model):
    model.bn1.bias.register_hook(lambda gradient: gradient * 1.001)


@pytest.mark.parametrize(
    "fault",
    [
        lambda model: setattr(model, "relu", nn.LeakyReLU()),
        lambda model: setattr(model.bn2, "momentum", 0.11),
        lambda model: model.bn2.running_var.fill_(torch.nan),
        scale_gradient,
    ],
)
def test_the_check_notices_a_wrong_conversion(fault, monkeypatch):
    assert fusion_survey.difference(block(), images()) < 1e-9
    monkeypatch.setattr(syncnorm, "convert", lambda model, fuse: (fault(model), model)[1])
    assert fusion_survey.difference(block(), images()) > fusion_survey.TOLERANCE


def test_the_script(tmp_path, monkeypatch, capsys):
    config = tmp_path / "survey.yaml"
    config.write_text(
        "timm: {test_resnet: {inputs: [[4, 3, 32, 32]]}}\n"
        "mmcv: {mobilenet: {options: {activation: Tanh}, inputs: [[2, 3, 32, 32]]}, unasked: }\n"
    )
    flags = ["--config", str(config), "--check", "--models", "timm", "mmcv/mobilenet"]
    monkeypatch.setattr(sys, "argv", [fusion_survey.__file__, *flags])
    fusion_survey.main()
    (run,) = read_runs(capsys.readouterr().out)
    assert [row[:2] for row in run.tables["fusion_survey/models"][1:]] == [
        ["timm/test_resnet", "12 / 12 (100.0%)"],
        ["mmcv/mobilenet", "0 / 25 (0.0%)"],
        ["all 2 models", "12 / 37 (32.4%)"],
    ]
    assert sum(int(row[1]) for row in run.tables["fusion_survey/reasons"] if row[0] == PAIR) == 25


def test_the_shipped_list_spans_the_libraries():
    listed = fusion_survey.read_architectures(harness.CONFIGS / "fusion_survey.yaml").values()
    assert len(listed) >= 50
    assert {each.library for each in listed} == {"torchvision", "timm", "transformers", "mmcv"}
