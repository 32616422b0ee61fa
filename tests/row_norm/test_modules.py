"""The row norms as modules: their likeness to torch's, autocast, memory and errors."""

import copy
import io
import warnings

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm import functional as F

BF16 = torch.bfloat16
twins = pytest.mark.parametrize(
    ("ours", "theirs"), [(syncnorm.LayerNorm, nn.LayerNorm), (syncnorm.RMSNorm, nn.RMSNorm)]
)


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", (8,)),
        ("LayerNorm", ((3, 8), 1e-3, True, False)),
        ("LayerNorm", ([3, 8], 1e-3, False)),
        ("RMSNorm", (8,)),
        ("RMSNorm", (torch.Size([3, 8]), 1e-2)),
        ("RMSNorm", ((3, 8), None, False)),
    ],
    ids=str,
)
@pytest.mark.parametrize("prefix", ["", "Add"])
def test_arguments_and_checkpoints_are_torchs(device, name, arguments, prefix):
    ours = getattr(syncnorm, prefix + name)(*arguments, device=device)
    theirs = getattr(nn, name)(*arguments, device=device)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == prefix + repr(theirs)
    assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(randomised(theirs).state_dict())
    theirs.load_state_dict(ours.state_dict())
    x, residual = torch.randn(2, 5, 3, 8, device=device)
    if prefix:
        assert_close(ours(x, residual), (theirs(x + residual), x + residual))
    else:
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, BF16], ids=str)
def test_the_default_eps_of_rms_norm(device, dtype):
    x = torch.full((2, 8), 2.0**-12, device=device, dtype=dtype)
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    assert_close(F.rms_norm(x, 8), torch.full_like(x, 2.0**-12 / (2.0**-24 + eps) ** 0.5))


def test_the_modules_pass_on_their_options(device):
    options = {
        "alpha": 2.0,
        "post_norm": True,
        "residual_dtype": torch.float32,
        "out_dtype": torch.float16,
        "zero_centered_weight": True,
        "round_before_weight": True,
    }
    layer = randomised(syncnorm.AddRMSNorm(8, 1e-3, device=device, **options))
    x, residual = torch.randn(2, 4, 8, device=device, dtype=BF16)
    expected = F.add_rms_norm(x, residual, layer.weight, 1e-3, input_bias=x[0], **options)
    assert_close(layer(x, residual, input_bias=x[0]), expected, rtol=0, atol=0)
    assert all(f"{name}={value}" in repr(layer) for name, value in options.items())

    saved = io.BytesIO()
    torch.save(layer, saved)
    for twin in copy.deepcopy(layer), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        assert_close(twin(x, residual, input_bias=x[0]), expected, rtol=0, atol=0)


@twins
def test_a_zero_centered_weight_starts_at_zero(ours, theirs):
    layer, x = ours(8, zero_centered_weight=True), torch.randn(3, 8)
    assert not layer.weight.any()
    assert_close(layer(x), theirs(8)(x))
    randomised(layer).reset_parameters()
    assert_close(layer(x), theirs(8)(x))


@twins
def test_a_weight_that_is_computed_or_swapped_in(ours, theirs):
    x, weight = torch.randn(3, 8), torch.randn(8)
    outputs = []
    for layer in ours(8), theirs(8):
        outputs.append([torch.func.functional_call(layer, {"weight": weight}, x)])
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Sigmoid())
        outputs[-1].append(layer(x))
    assert_close(*outputs)


def test_subclasses_modes_and_unusual_arguments_skip_the_fast_call_path():
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Marked(torch.Tensor):
        pass

    x = torch.randn(3, 8)
    expected = F.rms_norm(x, 8, eps=1.0)
    with Recorder():
        F.rms_norm(x, 8)
    assert seen == ["syncnorm.row_norm.default"]
    assert type(F.rms_norm(x.as_subclass(Marked), 8)) is Marked
    assert torch.equal(F.rms_norm(x, [torch.tensor(8)], eps=1), expected)
    with pytest.raises(RuntimeError, match="argument 'weight'"):
        F.rms_norm(x, 8, 1e-5)


@twins
def test_the_meta_device(ours, theirs):
    x = torch.empty(5, 8, device="meta", requires_grad=True)
    ours(8, device="meta", memory_efficient=True)(x).sum().backward()
    assert x.grad.shape == x.shape
    assert nn.utils.skip_init(getattr(syncnorm, f"Add{ours.__name__}"), 8).weight.shape == (8,)


@twins
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, BF16], ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_gives_torchs_dtype(device, ours, theirs, dtype, mode):
    keywords = {"device": device, "dtype": torch.promote_types(dtype, torch.float32)}
    x = torch.randn(5, 16, device=device, dtype=dtype)
    with mode(), torch.autocast(device, BF16):
        expected = theirs(16, **keywords)(x)
        assert_close(ours(16, **keywords)(x), expected)
        adding = getattr(syncnorm, f"Add{ours.__name__}")(16, **keywords)
        assert_close(adding(x, torch.zeros_like(x)), (expected, x))
        assert ours(16, **keywords, out_dtype=dtype)(x).dtype == dtype
        assert ours(16, **keywords)(x, out_dtype=dtype).dtype == dtype


@pytest.mark.gpu
def test_autocast_takes_parameters_of_any_precision_and_leaves_buffers_alone():
    x, weight = torch.randn(4, 8, device="cuda"), torch.randn(8, device="cuda", dtype=BF16)
    with torch.autocast("cuda", BF16):
        assert_close(F.layer_norm(x, 8, weight), nn.functional.layer_norm(x, (8,), weight))
        assert [y.dtype for y in F.dual_layer_norm(x.to(BF16), weight, None, None, None)] == [
            x.dtype
        ] * 2
        assert [y.dtype for y in F.add_layer_norm_(x.to(BF16), x.to(BF16))] == [BF16] * 2


def activations_kept(function, like):
    storages = set()

    def record(tensor):
        if tensor.numel() == like.numel():
            storages.add(tensor.untyped_storage().data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function()
    return len(storages)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "AddLayerNorm", "AddRMSNorm"])
def test_memory_efficient_keeps_one_activation_fewer(device, name):
    x, linear = (
        torch.randn(32, 8, device=device, requires_grad=True),
        nn.Linear(8, 8, device=device),
    )

    def kept(**options):
        norm = getattr(syncnorm, name)(8, device=device, **options)
        return activations_kept(lambda: linear(norm(x, x)[0] if "Add" in name else norm(x)), x)

    assert (kept(), kept(memory_efficient=True)) == (2, 1)


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("weight", 0.0, {}),
        ("weight", 1e-6, {}),
        ("weight", -1.0, {"zero_centered_weight": True}),
        ("bias", 100.0, {"out_dtype": BF16}),
    ],
)
def test_memory_efficient_warns_once_of_weights_it_cannot_invert(device, name, value, options):
    layer = syncnorm.LayerNorm(8, device=device, memory_efficient=True, **options)
    x, sound = torch.randn(4, 8, device=device), copy.deepcopy(layer.state_dict())
    getattr(layer, name).data[:2] = value
    unsound = {f"0.{key}": tensor.clone() for key, tensor in layer.state_dict().items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torch.no_grad():
            layer(x)
        with pytest.warns(UserWarning, match=r"LayerNorm\(.*2 of 8 weights are zero or tiny"):
            layer(x)
        layer(x)
        layer.load_state_dict(sound)
        layer(x)
        with pytest.warns(UserWarning, match=r"0\.weight of LayerNorm"):
            nn.Sequential(layer).load_state_dict(unsound)
        layer(x)


def test_memory_efficient_keeps_the_input_where_the_output_is_wider(device):
    x, kept = torch.randn(32, 8, device=device, dtype=BF16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        F.layer_norm(x, 8, out_dtype=torch.float32, memory_efficient=True)
    assert [tensor.dtype for tensor in kept if tensor.shape == x.shape] == [BF16]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_does_not_bypass_the_options(device, padded):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    theirs = nn.TransformerEncoder(layer, 2).eval()
    layer.norm1, layer.norm2 = (
        syncnorm.LayerNorm(16, device=device, zero_centered_weight=True) for _ in range(2)
    )
    ours = nn.TransformerEncoder(layer, 2).eval()
    x = torch.randn(2, 5, 16, device=device)
    mask = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=device) if padded else None
    with torch.no_grad():
        assert_close(*(model(x, src_key_padding_mask=mask) for model in (ours, theirs)))


@twins
def test_a_jagged_input(device, ours, theirs):
    parts = [torch.randn(rows, 8, device=device) for rows in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)
    layer, twin = ours(8, device=device), theirs(8, device=device)
    output = layer(x) + x
    assert_close(output.values(), twin(x.values()) + x.values())
    gradients = (torch.autograd.grad(f(x).values().sin().sum(), f.weight) for f in (layer, twin))
    assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("post_norm", [False, True])
def test_activation_checkpointing_and_offloading(device, reentrant, post_norm):
    layer = randomised(syncnorm.AddLayerNorm(8, device=device, post_norm=post_norm))
    x = torch.randn(2, 4, 8, device=device, requires_grad=True)

    def gradient(function):
        output, stream = function(*x)
        x.grad = None
        (output.sin() * stream).sum().backward()
        return x.grad

    expected = gradient(layer)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_close(gradient(lambda *xs: checkpoint(layer, *xs, use_reentrant=reentrant)), expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(gradient(layer), expected)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: F.layer_norm(x, 7), RuntimeError, r"normalized_shape gives rows of shape \[7\]"),
        (lambda x: F.layer_norm(x, (1, 4, 8)), RuntimeError, "normalized_shape"),
        (lambda x: F.rms_norm(x, (1, 4, 8)), ValueError, "normalized_shape"),
        (lambda x: F.rms_norm(x, ()), RuntimeError, "normalized_shape must have a dimension"),
        (lambda x: F.rms_norm(x.long(), 8), NotImplementedError, "the input has dtype Long"),
        (lambda x: F.rms_norm(x.to_sparse(), 8), RuntimeError, "the input is sparse"),
        (lambda x: F.rms_norm(x, 8, x[0, :7]), RuntimeError, r"rms_norm: weight has shape \[7\]"),
        (lambda x: F.layer_norm(x, 8, None, x), RuntimeError, "layer_norm: bias has shape"),
        (lambda x: F.rms_norm(x, 8, x[0].half()), RuntimeError, "weight has dtype Half"),
        (lambda x: F.rms_norm(x.double(), 8, x[0]), RuntimeError, "weight has dtype Float"),
        (lambda x: F.rms_norm(x, 8, x[0].to("meta")), RuntimeError, "weight is on meta"),
        (lambda x: F.rms_norm(x, 8, eps=-1.0), ValueError, "eps must be non-negative"),
        (lambda x: F.rms_norm(x, 8, out_dtype=torch.int8), RuntimeError, "out_dtype is Char"),
        (lambda x: F.add_rms_norm(x, x, alpha=x[0, 0]), TypeError, "alpha must be a number"),
        (lambda x: F.add_rms_norm(x, x, input_bias=x), RuntimeError, "input_bias has shape"),
        (lambda x: F.add_rms_norm(x, x[:1]), RuntimeError, "add_rms_norm: residual has shape"),
        (lambda x: F.add_rms_norm(x, x.double()), RuntimeError, "residual is Double"),
        (lambda x: F.add_rms_norm(x, x.to("meta")), RuntimeError, "residual is on meta"),
        (lambda x: F.add_rms_norm(x, x, x[0, :7]), RuntimeError, "weight gives rows of shape"),
        (lambda x: F.add_rms_norm(x, x, x[0], input_bias=x), RuntimeError, "input_bias has shape"),
        (lambda x: F.add_rms_norm(x, x, residual_dtype=torch.bool), RuntimeError, "residual_dtype"),
        (lambda x: F.add_rms_norm(x[0, 0], None), RuntimeError, "no dimension to normalise"),
        (lambda x: F.dual_layer_norm(x, x[0], None, x, None), RuntimeError, "weight2 has shape"),
    ],
)
def test_a_bad_argument_is_named(device, attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(torch.randn(4, 8, device=device))


@pytest.mark.parametrize("cls", [syncnorm.LayerNorm, syncnorm.RMSNorm])
def test_a_weight_that_is_a_property_is_used(device, cls):
    layer, x = cls(3, device=device), torch.randn(8, 3, device=device)
    expected = 2 * layer(x)
    doubled = property(lambda self: 2 * self._parameters["weight"])
    layer.__class__ = type("Doubled", (cls,), {"weight": doubled})
    assert_close(layer(x), expected)
