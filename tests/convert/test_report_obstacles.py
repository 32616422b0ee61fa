"""The reason that the report gives for each norm that isn't fused."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from syncnorm._convert.reporting import rows_of
from tests.convert.fusing import Parts, reason, recorded_calls
from tests.convert.libraries import timm_model, torchvision_model
from tests.support.twins import convert_quietly


class Swish(nn.Module):
    def forward(self, x):
        return x * (2 * x).sigmoid()


class Model(Parts):
    def __init__(self):
        super().__init__()
        self.swish, self.drop, self.prelu = Swish(), nn.Dropout(), nn.PReLU()
        self.own_relu, self.function = type("ReLU", (Swish,), {})(), F.mish
        self.is_residual = False

    def normalise(self, x):
        return self.bn(x)

    def activate(self, x):
        return self.relu(x)

    @torch.no_grad()
    def fold(self):
        return self.bn.weight


CASES = []
RESIDUAL = "it is the residual of another norm's fused add"


def case(why):
    def add(forward):
        CASES.append(pytest.param(forward, why, id=forward.__name__))

    return add


@case("the kernels lack the activation PReLU")
def torchs_class(self, x):
    return self.prelu(self.bn(x))


@case("the kernels lack the activation Swish")
def a_librarys_class(self, x):
    x = self.bn(x)
    x = self.nothing(x)
    return self.swish(x)


@case("the kernels lack the activation tests.ReLU")
def a_namesake(self, x):
    return self.own_relu(self.bn(x))


@case("the kernels lack the activation hardsigmoid()")
def a_function(self, x):
    return F.hardsigmoid(self.bn(x))


@case("the kernels lack the activation mish()")
def a_function_in_an_attribute(self, x):
    return self.function(self.bn(x))


@case("convert doesn't rewrite the code between it and relu_()")
def a_tensors_method(self, x):
    return self.bn(x).relu_()


@case("Dropout runs between it and the add")
def dropout(self, x):
    y = self.bn(x)
    y = self.drop(y)
    y += x
    return self.relu(y)


@case("max_pool1d() runs between it and relu()")
def pooling(self, x):
    return F.relu(F.max_pool1d(self.bn(x), 2))


@case(RESIDUAL)
def the_other_term(self, x):
    return self.relu(self.bn(x) + self.other_bn(x))


@case("it is added in place to a tensor that other code may hold")
def added_in_place_to_another(self, x):
    x += self.bn(x)
    return self.relu(x)


@case("convert doesn't rewrite the code between it and the add")
def another_method(self, x):
    return self.relu(self.normalise(x) + x)


@case("convert doesn't rewrite the code between it and ReLU")
def a_test_of_a_tensor_between(self, x):
    y = self.bn(x)
    if x.sum() > 0:
        return self.relu(y)
    return y


@case("convert doesn't rewrite the code between it and ReLU")
def inside_a_try(self, x):
    try:
        y = self.bn(x)
        return self.relu(y)
    finally:
        pass


@case("its output goes to Linear")
def a_branch_that_is_not_taken(self, x):
    x = self.bn(x)
    if self.is_residual:
        return self.relu(x)
    return self.down(x)


@case("its output leaves Case.forward")
def returned_among_others(self, x):
    y = self.bn(x)
    return y.shape, y


@case("its output goes to activate()")
def a_method_that_is_not_followed(self, x):
    return self.mish(self.activate(self.bn(x)))


@case("its output goes to layer()")
def layers_in_a_loop(self, x):
    x = self.bn(x)
    for layer in self.relu, self.fc:
        x = layer(x)
    return x


@case("convert can't tell where Case calls it, or what takes its output")
def called_by_another_name(self, x):
    norm = self.bn
    return self.relu(norm(x))


@pytest.mark.parametrize(("forward", "why"), CASES)
def test_a_forward(forward, why):
    model = convert_quietly(type("Case", (Model,), {"forward": forward})(), fuse=True)
    assert reason(model, "bn") == f"not fused: {why}"


def test_norms_in_containers():
    model = nn.Sequential(
        *(nn.Sequential(nn.BatchNorm1d(4)), nn.Identity(), nn.Sequential(nn.Mish())),
        *(nn.ModuleList([nn.BatchNorm1d(4)]), nn.BatchNorm1d(4)),
    )
    assert [
        row.why.removeprefix("not fused: ") for row in rows_of(convert_quietly(model, fuse=True))
    ] == [
        "the kernels lack the activation Mish",
        "it is in a ModuleList, and convert can't tell what takes its output",
        "its output leaves a Sequential",
    ]


def test_an_activation_that_could_now_be_fused():
    class Later(Parts):
        def forward(self, x):
            return self.relu(self.other_bn(self.mish(self.bn(x))))

    model = convert_quietly(Later(), fuse=True)
    model.mish = nn.ReLU()
    assert reason(model, "bn") == "not fused: the model has changed since convert"


def test_a_method_that_a_sequential_never_calls_is_not_blamed():
    class Foldable(nn.Sequential):
        def __init__(self):
            super().__init__()
            self.bn = nn.BatchNorm1d(4)

        @torch.no_grad()
        def fold(self):
            return self.bn.weight

    model = convert_quietly(nn.Sequential(Foldable(), nn.Dropout(), nn.ReLU()), fuse=True)
    assert reason(model, "0.bn") == "not fused: Dropout runs between it and ReLU"


def test_a_librarys_own_form_of_a_known_activation_is_named_with_the_library():
    activation = type("SiLUActivation", (Swish,), {"__module__": "library.activations"})()
    model = convert_quietly(nn.Sequential(nn.BatchNorm1d(4), activation), fuse=True)
    assert reason(model, "0") == "not fused: the kernels lack the activation library.SiLUActivation"


def hugging_face_resnet(_):
    from transformers import ResNetConfig, ResNetModel

    return ResNetModel(ResNetConfig(depths=[1, 1, 1, 1]))


def timm_block_with_drop_path(_):
    from timm.models._efficientnet_blocks import InvertedResidual

    return InvertedResidual(8, 8, drop_path_rate=0.1)


@pytest.mark.parametrize(
    ("make", "name", "expected"),
    [
        (
            hugging_face_resnet,
            "",
            {RESIDUAL: 4},
        ),
        (
            torchvision_model,
            "efficientnet_b0",
            {
                "its output goes to MBConv": 6,
                "its output goes to Conv2dNormActivation": 1,
            },
        ),
        (timm_model, "regnetx_002", {RESIDUAL: 4}),
        (timm_block_with_drop_path, "", {}),
    ],
)
def test_a_model(make, name, expected):
    rows = rows_of(convert_quietly(make(name), fuse=True))
    unfused = [row.why.removeprefix("not fused: ") for row in rows if row.status != "fused"]
    assert Counter(unfused) == expected


class Cubic(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3))))


class AfterAdd(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.bn, self.activation = norm, activation

    def forward(self, x):
        return self.activation(self.bn(x) + x)


@pytest.mark.parametrize(
    ("holder", "activation", "why", "calls"),
    [
        (nn.Sequential, nn.ReLU(), "with ReLU", ["relu", "relu"]),
        (nn.Sequential, nn.Hardswish(), "with Hardswish only in calls", ["hardswish", ""]),
        (AfterAdd, nn.ReLU(), "with the add and ReLU", ["add relu", "add relu"]),
        (
            AfterAdd,
            nn.LeakyReLU(inplace=True),
            "with the add, and with LeakyReLU only in calls",
            ["add leaky", "add"],
        ),
    ],
)
def test_a_frozen_norm_that_fuses_only_without_gradients(holder, activation, why, calls):
    from torchvision.ops import FrozenBatchNorm2d

    model = convert_quietly(holder(FrozenBatchNorm2d(3), activation), fuse=True)
    assert rows_of(model)[0].why.removesuffix(" that need no gradient") == why
    with recorded_calls() as made:
        for needs_gradient in False, True:
            model(torch.randn(4, 3, 2, 2, requires_grad=needs_gradient))
    assert made == calls


@pytest.mark.parametrize("in_autocast", [False, True])
def test_an_activation_that_autocast_keeps_apart(in_autocast):
    model = convert_quietly(nn.Sequential(nn.BatchNorm1d(4), Cubic()), fuse=True)
    torch.set_autocast_enabled("cuda", in_autocast)  # which needs no GPU
    try:
        assert reason(model, "0") == "with Cubic only outside CUDA's autocast"
        with recorded_calls() as calls:
            model(torch.randn(6, 4))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert calls == ["" if in_autocast else "gelu_tanh"]


def test_a_hook_inside_an_activation():
    activation = type("Wrapper", (nn.Module,), {"forward": lambda self, x: self.relu(x)})()
    activation.relu = nn.ReLU()
    model = convert_quietly(nn.Sequential(nn.BatchNorm1d(4), activation), fuse=True)
    activation.relu.register_forward_hook(lambda *_: None)
    assert reason(model, "0").startswith("not fused: a layer inside the activation has hooks")
