"""GroupNorm and InstanceNorm beside their torch.nn twins."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.group_norm.cases import lay_out
from tests.support.twins import assert_same_function, perturb_vectors, scripted

BF16 = torch.bfloat16
TRACKING = {"affine": True, "track_running_stats": True}
# The constructor's first arguments, and the shape of an input.
LAYERS = {
    "GroupNorm": ((2, 8), (3, 8, 4, 6)),
    "InstanceNorm1d": ((8,), (3, 8, 24)),
    "InstanceNorm2d": ((8,), (3, 8, 4, 6)),
    "InstanceNorm3d": ((8,), (3, 8, 2, 3, 4)),
}
INSTANCE_NORMS = list(LAYERS)[1:]

layers = pytest.mark.parametrize("name", LAYERS)


def twins(name, device="cpu", **options):
    theirs = perturb_vectors(getattr(nn, name)(*LAYERS[name][0], device=device, **options))
    ours = getattr(syncnorm, name)(*LAYERS[name][0], device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, torch.randn(LAYERS[name][1], device=device) * 2 + 1


@pytest.mark.parametrize("name", [*LAYERS, "group_norm", "instance_norm"])
def test_the_positional_arguments_are_torch_s(name):
    def positional(owner):
        parameters = inspect.signature(getattr(owner, name)).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind != each.KEYWORD_ONLY]

    owners = (syncnorm, nn) if name in LAYERS else (syncnorm.functional, nn.functional)
    assert positional(owners[0]) == positional(owners[1])


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"affine": affine}) for name in LAYERS for affine in (False, True)]
    + [(name, TRACKING | {"momentum": m}) for name in INSTANCE_NORMS for m in (0.3, None)],
    ids=str,
)
def test_a_layer_is_its_twin(device, name, options):
    ours, theirs, x = twins(name, device, **options)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    for input in [x] if name == "GroupNorm" else [x, x[0]]:
        assert_same_function(ours, theirs, lambda layer, x=input: layer(x), rtol=1e-5, atol=1e-4)


@layers
def test_the_options_survive_copies_and_resets(name):
    options = {"affine": True, "bias": False, "out_dtype": "autocast"}
    for activation in "silu", nn.LeakyReLU(0.3):
        layer = getattr(syncnorm, name)(*LAYERS[name][0], activation=activation, **options)
        x = torch.randn(LAYERS[name][1])
        fresh = getattr(nn, name)(*LAYERS[name][0])
        expected = (nn.SiLU() if activation == "silu" else activation)(fresh(x))
        perturb_vectors(layer).reset_parameters()
        for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert list(each.state_dict()) == ["weight"]
            assert all(text in repr(each) for text in ("bias=False", "'autocast'", str(activation)))
            assert_close(each(x), expected)


@layers
@pytest.mark.parametrize("wrong", [{"activation": "tanh"}, {"out_dtype": "half"}], ids=str)
def test_a_wrong_option_is_refused_at_once(name, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        getattr(syncnorm, name)(*LAYERS[name][0], **wrong)


@layers
@pytest.mark.parametrize("wrong", ["dimensions", "channels", "one value"])
def test_a_wrong_input_raises_torch_s_error(name, wrong):
    ours, theirs, x = twins(name, affine=True)
    channels = 2 if name == "GroupNorm" else 8
    lone = torch.ones(1, channels, *[1] * (x.dim() - 2))
    input = {"dimensions": x.flatten(), "channels": x[:, :6], "one value": lone}[wrong]
    with pytest.raises((ValueError, RuntimeError)) as expected:
        theirs(input)
    with pytest.raises(expected.type):
        ours(input)


def test_instance_norm_warns_of_other_channels_if_it_has_no_parameters():
    ours, theirs, x = twins("InstanceNorm2d")
    with pytest.warns(UserWarning, match="dim=1 does not match num_features") as caught:
        assert_close(ours(x[:, :6]), theirs(x[:, :6]))
    assert len(caught) == 2


def test_instance_norm_takes_one_value_in_eval(device):
    ours, theirs, x = twins("InstanceNorm1d", device, **TRACKING)
    assert_close(ours.eval()(x[..., :1]), theirs.eval()(x[..., :1]))


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_running_statistics_need_not_have_the_input_s_dtype(device, dtypes):
    ours, theirs, x = twins("InstanceNorm1d", device, track_running_stats=True)
    ours.to(dtypes[0])
    for training in True, False:
        output, expected = ours.train(training)(x.to(dtypes[1])), theirs.train(training)(x)
        assert output.dtype == dtypes[1]
        assert_close((output.float(), ours.running_var.float()), (expected, theirs.running_var))


def test_instance_norm_refuses_an_old_checkpoint_s_statistics():
    old = dict(nn.InstanceNorm2d(8, track_running_stats=True).state_dict())
    with pytest.raises(RuntimeError, match="Unexpected running stats buffer"):
        syncnorm.InstanceNorm2d(8).load_state_dict(old)


@layers
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float64], ids=str)
def test_the_output_s_dtype_under_autocast(device, name, training, dtype):
    options = {"dtype": torch.promote_types(dtype, torch.float32)}
    ours, theirs, x = twins(name, device, **options | (TRACKING if name != "GroupNorm" else {}))
    ours.train(training)
    x, is_wide = x.to(dtype), dtype == torch.float64
    with torch.autocast(device, BF16):
        assert ours(x).dtype == theirs.train(training)(x).dtype
        ours.out_dtype = torch.float64 if is_wide else torch.float16
        assert ours(x).dtype == ours.out_dtype
    ours.out_dtype = "autocast"
    assert ours(x).dtype == dtype
    for half in BF16, torch.float16:
        with torch.autocast(device, half), torch.inference_mode():
            assert ours(x).dtype == (dtype if is_wide else half)


def strides_of(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@layers
@pytest.mark.parametrize("training", [True, False])
def test_the_layout_is_the_input_s_or_else_torch_s(device, name, training):
    ours, theirs, x = twins(name, device, **TRACKING if name != "GroupNorm" else {})
    ours.train(training), theirs.train(training)
    others = [x.flatten(2), x.unflatten(-1, (2, 3))] if name == "GroupNorm" else []
    dense = [lay_out(each, how) for each in (x, *others) for how in ("contiguous", "channels_last")]
    for input in dense:
        assert ours(input).stride() == input.stride()
    ours._keeps_layout = lambda input: False
    for input in *dense, dense[1][..., ::2], dense[1][:1], x.mT.contiguous().mT:
        assert strides_of(ours(input)) == strides_of(theirs(input))


@layers
@pytest.mark.parametrize("training", [True, False])
def test_a_fused_call_takes_a_scale_a_shift_and_a_residual(device, name, training):
    ours, theirs, x = twins(name, device, **TRACKING if name != "GroupNorm" else {})
    scale, shift = torch.randn(2, 3, 8, *[1] * (x.dim() - 2), device=device)
    ours.train(training)
    z = theirs.train(training)(x) * (1 + scale) + shift
    for residual, expected in (None, z), (x, z + x):
        output = ours._normalise(x, residual, "relu", scale=scale, shift=shift)
        assert_close(output, expected.relu())


@layers
@pytest.mark.parametrize("patched", ["forward", "function"])
def test_only_a_converted_layer_follows_a_patch(name, patched, monkeypatch):
    ours, theirs, x = twins(name)
    ours.activation, ours.out_dtype, expected = "relu", "autocast", theirs(x).relu()
    if patched == "forward":
        monkeypatch.setattr(type(theirs), "forward", lambda self, input: -input)
    else:
        function = "group_norm" if name == "GroupNorm" else "instance_norm"
        monkeypatch.setattr(nn.functional, function, lambda input, *rest: -input)
    assert_close(ours(x), expected)
    ours._converted_from = type(theirs)
    with torch.autocast("cpu", BF16):
        assert_close(ours(x), (-x).relu().to(BF16))


@layers
def test_torch_fx_keeps_a_layer_whole(name):
    ours, _, x = twins(name)
    traced = torch.fx.symbolic_trace(nn.Sequential(ours))
    ours.eps = 1.0
    assert list(traced.children()) == [ours]
    assert_close(traced(x), ours(x))


@layers
def test_torchscript_is_refused(name):
    with pytest.raises(RuntimeError, match="revert"):
        scripted(twins(name)[0])


def test_an_infinite_running_variance_stays_so(device):
    layer = syncnorm.InstanceNorm1d(3, track_running_stats=True, device=device)
    layer.running_var.fill_(torch.inf)
    layer(torch.randn(2, 3, 5, device=device))
    assert layer.running_var.tolist() == [torch.inf] * 3
