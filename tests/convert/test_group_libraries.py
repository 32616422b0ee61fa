"""Real libraries' models whose norms are group and instance norms."""

from collections import Counter

import pytest
import torch
from torch import nn

from tests.convert.fusing import group_calls
from tests.support.twins import assert_same_function, converted_copy, perturb_vectors, statuses

_DIFFUSION = {"block_out_channels": (4, 8), "layers_per_block": 1, "norm_num_groups": 2}


def vae(part):
    import diffusers

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return getattr(diffusers.AutoencoderKL(4, 4, **blocks, **_DIFFUSION), part)


class Calling(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def unet(**options):
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(8, 4, 4, attention_head_dim=4, **blocks, **_DIFFUSION, **options)
    return Calling(model, lambda model, x: model(x, 3).sample)


def resnet_v2(standardises):
    from timm.layers import GroupNormAct, StdConv2d, create_conv2d
    from timm.models.resnetv2 import ResNetV2

    layers = {
        "conv_layer": StdConv2d if standardises else create_conv2d,
        "norm_layer": lambda channels, **options: GroupNormAct(channels, 2, **options),
    }
    return ResNetV2([2], [32], 3, 4, stem_chs=8, zero_init_last=False, **layers)


def detection_head(name):
    from torchvision.models.detection import fcos, retinanet

    def norm(channels):
        return nn.GroupNorm(2, channels)

    if name == "fcos":
        head = fcos.FCOSClassificationHead(4, 1, 3, norm_layer=norm)
    else:
        head = retinanet.RetinaNetRegressionHead(4, 1, norm_layer=norm)
    return Calling(head, lambda head, x: head([x]))


def monai_model(name, *arguments, **options):
    from monai.networks import nets

    return getattr(nets, name)(*arguments, **options)


# With the number of calls of each activation, and of those that don't keep channels_last.
MODELS = {
    "VAE decoder": (lambda: vae("decoder"), {"silu": 13, "": 1}, 0),
    "VAE encoder": (lambda: vae("encoder"), {"silu": 9, "": 1}, 0),
    "UNet2DModel": (unet, {"silu": 17, "": 2}, 0),
    "scale and shift": (
        lambda: unet(resnet_time_scale_shift="scale_shift"),
        {"silu": 17, "": 1},
        0,
    ),
    "ResNetV2": (lambda: resnet_v2(False), {"relu": 7}, 1),
    "BiT": (lambda: resnet_v2(True), {"relu": 7}, None),
    "FCOS": (lambda: detection_head("fcos"), {"relu": 4}, 0),
    "RetinaNet": (lambda: detection_head("retinanet"), {"relu": 4}, 0),
    "UNet": (lambda: monai_model("UNet", 2, 4, 3, (4, 8), (2,), act="relu"), {"relu": 2}, 0),
    "UNet, PReLU": (lambda: monai_model("UNet", 2, 4, 3, (4, 8), (2,)), {"": 2}, 0),
    "DynUNet": (
        lambda: monai_model("DynUNet", 2, 4, 3, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3),
        {"leaky_relu": 10},
        0,
    ),
    "SegResNet": (
        lambda: monai_model("SegResNet", 2, 8, 4, blocks_down=(1, 1), blocks_up=(1,)),
        {"relu": 7},
        0,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    make, activations, copies = MODELS[name]
    original = perturb_vectors(make()).double().to(memory_format=torch.channels_last)
    model = converted_copy(original, fuse=True, out_dtype="autocast")
    x = torch.randn(2, 4, 8, 8, dtype=torch.float64).to(memory_format=torch.channels_last)
    assert_same_function(model, original, lambda model: model(x))
    with torch.autocast("cpu", torch.bfloat16):
        calls = group_calls(model.float().train(), x.float())
    assert Counter(call.activation for call in calls) == activations
    assert [*statuses(model).values()].count("fused") == len(calls) - activations.get("", 0)
    if copies is not None:
        assert sum(not call.kept_layout for call in calls) == copies
