"""Real transformers, with their adds and modulations fused into their row norms."""

import copy
import functools
import io
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import syncnorm
from tests.convert.fusing import reason, row_calls
from tests.support.twins import converted_copy, output_and_gradients, perturb_vectors

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def drawn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(device)


def text_model(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(**SIZES, **TOKENS, **options)
    config.use_cache, config._attn_implementation = False, "eager"
    tokens = torch.arange(3, 15).view(2, 6)
    model = getattr(transformers, f"{family}Model")(config)
    return model, lambda model, device: model(tokens.to(device)).last_hidden_state


def llama():
    return text_model("Llama", intermediate_size=48)


def qwen3_next():
    heads = {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    widths = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    layers = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    return text_model("Qwen3Next", intermediate_size=48, **heads, **widths, **layers)


def vit(**options):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(8, 4, embed_dim=32, depth=2, num_heads=2, num_classes=10, **options)
    return model, lambda model, device: model(drawn(device, 6, 3, 8, 8))


def dit():
    from diffusers import DiTTransformer2DModel

    def run(model, device):
        numbers = torch.tensor([1, 7], device=device)
        return model(drawn(device, 2, 4, 4, 4), numbers, numbers).sample

    return DiTTransformer2DModel(2, 16, num_layers=2, sample_size=4, num_embeds_ada_norm=10), run


def pixart_block():
    from diffusers.models.attention import BasicTransformerBlock

    def run(model, device):
        text, time = drawn(device, 2, 3, 32), drawn(device, 2, 6 * 32)
        return model(drawn(device, 2, 5, 32), encoder_hidden_states=text, timestep=time)

    return BasicTransformerBlock(
        32, 2, 16, cross_attention_dim=32, norm_type="ada_norm_single"
    ), run


def flux():
    from diffusers import FluxTransformer2DModel

    def run(model, device):
        shapes = (2, 5, 4), (2, 3, 8), (2, 8), (2,), (5, 3), (3, 3)
        return model(*(drawn(device, *shape) for shape in shapes)).sample

    layers = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    widths = {"attention_head_dim": 16, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    return FluxTransformer2DModel(in_channels=4, axes_dims_rope=(4, 4, 8), **layers, **widths), run


def torchs_layer():
    model = nn.TransformerEncoderLayer(32, 2, 48)
    return model, lambda model, device: model(drawn(device, 5, 2, 32))


MODELS = {
    "llama": (llama, {"add": 2}),
    "qwen3_next": (qwen3_next, {"add": 2}),
    "gpt2": (lambda: text_model("GPT2"), {"add": 2}),
    "clip": (lambda: text_model("CLIPText", intermediate_size=48), {"add": 2}),
    "bert": (lambda: text_model("Bert", intermediate_size=48), {"add": 4}),
    "vit": (lambda: vit(drop_path_rate=0.5), {"add": 1, "scaled add": 1}),
    "vit_with_layer_scale": (lambda: vit(init_values=0.5, drop_path_rate=0.5), {"scaled add": 2}),
    "dit": (dit, {"modulation": 3, "scaled add modulation": 2}),
    "pixart_block": (pixart_block, {"modulation": 1, "add modulation": 1}),
    "flux": (flux, {"modulation": 4, "scaled add modulation": 2}),
    "torchs_layer": (torchs_layer, {"add": 2}),
}


def built(make, device, **options):
    model, run = make()
    original = perturb_vectors(model).to(device).train()
    fused = syncnorm.convert(copy.deepcopy(original), fuse=True, **options)
    return original, fused, lambda model: run(model, device)


def distance(results, exact):
    pairs = [(results[name], each) for name, each in exact.items() if each is not None]
    return torch.cat([(result.float() - each).flatten() for result, each in pairs]).norm()


@pytest.fixture(autouse=True)
def _plain_kernels():
    """No TF32; and torch 2.11's default attention gives the unconverted Flux NaN gradients."""
    with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.filterwarnings("ignore:syncnorm.convert left")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_what_it_gave(device, name):
    make, expected = MODELS[name]
    original, fused, run = built(make, device)
    assert Counter(row_calls(lambda: run(fused))) == expected
    for training in False, True:
        results = [output_and_gradients(m.train(training), run) for m in (fused, original)]
        assert_close(*results, rtol=1e-4, atol=1e-4)

    def in_autocast(model):
        with torch.autocast(device, torch.bfloat16):
            return run(model)

    assert Counter(row_calls(lambda: in_autocast(fused))) == expected
    ours, torchs = (output_and_gradients(m, in_autocast) for m in (fused, original))
    assert ours["output"].dtype == torchs["output"].dtype
    # Dropout draws other numbers in another dtype, so the two are held against each other.
    scale = distance({key: torch.zeros(()).to(device) for key in torchs}, torchs)
    assert distance(ours, torchs) < 8 * torch.finfo(torch.bfloat16).eps * scale


@pytest.mark.parametrize("name", ["llama", "vit_with_layer_scale", "dit"])
def test_norms_that_write_autocasts_dtype_stay_fused(device, name):
    make, expected = MODELS[name]
    original, fused, run = built(make, device)
    apart = converted_copy(original)
    for layer in *fused.modules(), *apart.modules():
        if hasattr(layer, "memory_efficient"):
            layer.out_dtype = "autocast"

    def linear_inputs(model):
        dtypes = []
        for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
            layer.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
        with torch.autocast(device, torch.bfloat16):
            return row_calls(lambda: run(model)), dtypes

    (calls, dtypes), (_, expected_dtypes) = linear_inputs(fused), linear_inputs(apart)
    assert (Counter(calls), dtypes) == (expected, expected_dtypes)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("reentrant", "subclassed"), [(False, False), (True, False), (False, True)]
)
def test_checkpoints_and_captured_hidden_states(device, reentrant, subclassed):
    original, fused, _ = built(llama, device)
    for layer in fused.layers if subclassed else ():  # as FSDP2 does
        layer.__class__ = type("Sharded", (type(layer),), {})
    tokens, results = torch.arange(3, 15, device=device).view(2, 6), []

    def step(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        output = model(tokens, output_hidden_states=True)
        (output.last_hidden_state * drawn(device, 2, 6, 32)).sum().backward()
        results.append((output.hidden_states, [each.grad for each in model.parameters()]))

    assert row_calls(lambda: step(fused)) == ["add"] * 4  # two of them in backward
    assert reason(fused, "layers.0.post_attention_layernorm") == "with the add"
    step(original)
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("steps", ["wrap convert", "convert wrap", "convert wrap revert"])
def test_a_layer_with_a_wrapped_forward_still_checkpoints(steps):
    (model, run), calls = llama(), []
    layer = model.layers[0]
    actions = {
        "wrap": lambda: setattr(layer, "forward", functools.partial(layer.forward)),
        "convert": lambda: syncnorm.convert(model, fuse=True),
        "revert": lambda: syncnorm.revert(model),
    }
    for step in steps.split():
        actions[step]()
    model.train().gradient_checkpointing_enable()
    layer.mlp.register_forward_pre_hook(lambda *_: calls.append("mlp"))
    run(model, "cpu").sum().backward()
    assert calls == ["mlp", "mlp"]
    if "revert" not in steps:
        assert "has been replaced" in reason(model, "layers.0.post_attention_layernorm")


def test_diffusers_finds_a_fused_block_in_its_table_of_classes():
    from diffusers.hooks import FirstBlockCacheConfig

    original, fused, run = built(flux, "cpu")
    outputs = []
    for model in fused, original:
        model.enable_cache(FirstBlockCacheConfig())
        with torch.no_grad(), model.cache_context("step"):
            outputs.append([run(model), run(model)])
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


def test_a_decorated_layer_is_copied_pickled_and_reverted():
    original, fused, run = built(llama, "cpu")
    assert reason(fused, "layers.0.post_attention_layernorm") == "with the add"
    torch.save(fused, file := io.BytesIO())
    for each in copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert row_calls(lambda each=each: run(each)) == ["add", "add"]
    syncnorm.revert(fused)
    for ours, theirs in zip(fused.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_the_report_follows_the_branches_that_a_block_takes():
    from diffusers.models.attention import BasicTransformerBlock

    block = syncnorm.convert(BasicTransformerBlock(32, 2, 16, cross_attention_dim=32), fuse=True)
    notes = [reason(block, f"norm{number}") for number in (1, 2, 3)]
    assert notes == ["torch's own", "with the add", "with the add"]
    x = drawn("cpu", 2, 5, 32)
    assert row_calls(lambda: block(x, encoder_hidden_states=x)) == ["add", "add"]
    _, fused, _ = built(dit, "cpu")
    assert reason(fused, "transformer_blocks.0.norm3") == "with the scaled add and the modulation"


@pytest.mark.parametrize("name", ["llama", "vit_with_layer_scale", "dit"])
def test_a_fused_model_compiles_whole(name):
    make, expected = MODELS[name]
    original, fused, run = built(make, "cpu")
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    results = []
    for model in compiled, original:
        torch.manual_seed(1)
        results.append(run(model))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    (graph,) = graphs
    adds = [node for node in graph.graph.nodes if "add_row_norm" in str(node.target)]
    assert len(adds) == sum(count for call, count in expected.items() if "add" in call)
