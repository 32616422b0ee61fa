"""`convert`'s out_dtype on real libraries' transformers."""

from fnmatch import fnmatch

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from syncnorm._convert.reporting import rows_of
from tests.convert.libraries import language_model
from tests.support.twins import converted_copy, output_and_gradients, perturb_vectors


def images(x):
    return x.view(2, 4, 8, 8)


def vit():
    from timm.models import VisionTransformer

    model = VisionTransformer(8, 4, 4, 3, embed_dim=16, depth=2, num_heads=2, qk_norm=True)
    return model, lambda model, x: model(images(x))


def convnext():
    from timm.models import ConvNeXt

    model = ConvNeXt(4, 3, depths=(1,) * 4, dims=(8,) * 4, patch_size=1, ls_init_value=1.0)
    return model, lambda model, x: model(images(x))


def dit():
    from diffusers import DiTTransformer2DModel

    def run(model, x):
        steps = torch.arange(2, device=x.device)
        return model(images(x), steps, steps).sample

    return DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8, num_embeds_ada_norm=4), run


def flux():
    from diffusers import FluxTransformer2DModel

    def run(model, x):
        x, places = x.view(2, -1, 16), x[:48].view(16, 3)
        return model(x, -x, x[:, 0], x[:, 0, 0].abs(), places, places).sample

    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    return FluxTransformer2DModel(num_layers=1, num_single_layers=1, **widths, **heads), run


def text(family):
    def run(model, x):
        return model(torch.arange(3, 19, device=x.device).view(2, 8)).last_hidden_state

    return lambda: (language_model(family, "Model"), run)


def clip():
    from transformers import CLIPVisionConfig, CLIPVisionModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    config = CLIPVisionConfig(num_hidden_layers=1, num_attention_heads=2, num_channels=4, **sizes)
    return CLIPVisionModel(config), lambda model, x: model(images(x)).pooler_output


def encoder(norm_first):
    def make():
        layers = [nn.TransformerEncoderLayer(16, 2, 16, norm_first=norm_first) for _ in range(2)]
        return nn.Sequential(*layers), lambda model, x: model(x.view(-1, 2, 16))

    return make


# With the norms that are the residual stream, and the others that are left out.
MODELS = {
    "ViT": (vit, [], ["norm"]),
    "ConvNeXt": (convnext, ["stem.1"], ["head.norm"]),
    "DiT": (dit, [], []),
    "Flux": (flux, [], ["*.norm*_q"]),
    "Llama": (text("Llama"), [], ["norm"]),
    "Qwen3": (text("Qwen3"), [], ["norm", "*.?_norm"]),
    "GPT-2": (text("GPT2"), [], ["ln_f"]),
    "BERT": (text("Bert"), ["embeddings.*", "*.0.*", "*.attention.*"], ["*"]),
    "OLMo 2": (text("Olmo2"), ["*.0.post_*"], ["*"]),
    "CLIP": (clip, ["*pre_layrnorm"], ["*post_layernorm"]),
    "pre-norm encoder": (encoder(True), [], []),
    "post-norm encoder": (encoder(False), ["0.*", "1.norm1"], ["1.norm2"]),
}


def joined(results):
    return torch.cat([each.float().flatten() for each in results.values() if each is not None])


@pytest.mark.parametrize("name", MODELS)
def test_a_model(device, name):
    make, streams, others = MODELS[name]
    original, run = make()
    original = perturb_vectors(original).to(device).eval()
    model = converted_copy(original, fuse=True, out_dtype="autocast")
    for row in rows_of(model):
        if any(fnmatch(row.layer, pattern) for pattern in streams):
            assert row.why.endswith("no out_dtype: it is the residual stream"), row
        else:
            is_left = any(fnmatch(row.layer, pattern) for pattern in others)
            assert ("; no out_dtype: " if is_left else "; out_dtype=autocast") in row.why, row

    x = torch.randn(512, device=device)

    def results(model, uses_autocast):
        def call(model):
            # torch 2.11's default attention gives the unconverted Flux NaN gradients on CUDA.
            autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=uses_autocast)
            with autocast, sdpa_kernel(SDPBackend.MATH):
                return run(model, x)

        return output_and_gradients(model, call)

    with torch.backends.cudnn.flags(enabled=False):  # whose convolutions round to TF32
        exact, ours = results(original, False), results(model, False)
    assert_close(ours["output"], exact["output"], atol=1e-4, rtol=1e-4)
    theirs, ours = results(original, True), results(model, True)
    assert ours["output"].dtype == theirs["output"].dtype
    errors = [(joined(each) - joined(exact)).norm() for each in (ours, theirs)]
    assert errors[0] <= 2 * errors[1]
