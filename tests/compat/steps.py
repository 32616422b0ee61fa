"""Running a model in the same way when its results are stored and when they are checked."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

_HALF = (torch.bfloat16, torch.float16)
_REPLACEABLE = {
    "add", "add_", "batch_norm", "layer_norm", "leaky_relu", "mean", "relu", "rms_norm", "silu",
}  # fmt: skip


def _flattened(outputs):
    flat = {}
    for name, value in outputs.items():
        parts = value if isinstance(value, tuple | list) else [value]
        flat |= {f"{name}[{place}]": part for place, part in enumerate(parts)}
    return flat


def _without_tf32():
    return torch.backends.cudnn.flags(enabled=False)


def infer(model, x):
    with torch.no_grad(), _without_tf32():
        return _flattened(model(x.clone()))


def backpropagate(model, x):
    """The outputs, and the gradients of a sum in which each value has a factor of its own."""
    x = x.clone().requires_grad_()
    with _without_tf32():
        outputs = _flattened(model(x))
        loss = 0
        for output in outputs.values():
            factors = (torch.arange(output.numel(), device=x.device) * 7 % 11 - 5) / 4
            loss = loss + (output.flatten() * factors).sum()
        loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    outputs = {name: output.detach() for name, output in outputs.items()}
    return {"outputs": outputs, "gradients": gradients | {"input": x.grad}}


def train_and_evaluate(model, x):
    results = backpropagate(model.train(), x)
    return results | {"state": model.state_dict(), "eval": infer(model.eval(), x)}


def assert_same(actual, stored):
    """Each is a dict of dicts of tensors. The margins are for other CPUs, GPUs and torches."""
    assert actual.keys() == stored.keys()
    is_half = any(each.dtype in _HALF for part in stored.values() for each in part.values())
    for part, tensors in stored.items():
        assert actual[part].keys() == tensors.keys()
        for name, expected in tensors.items():
            found, label = actual[part][name].cpu(), f"{part}, {name}"
            margin = (2e-2 if is_half else 5e-5) * max(1.0, expected.abs().max().item())
            assert_close(found, expected, rtol=0, atol=margin, msg=f"{label}: {{}}".format)
            if part == "outputs" and expected.dtype in _HALF:
                # A rounding in another place moves about a quarter of the values by one step.
                assert (found == expected).float().mean() > 0.9, label


class _CallCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_ours = "syncnorm" in str(func)
        if func.__name__ in _REPLACEABLE and not is_ours:
            self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def calls_left_to_torch(model, x):
    """A layer that falls back to its original code gets the right values, but shows here."""
    with torch.no_grad(), _CallCounter() as counter:
        model.eval()(x)
    return dict(counter.counts)
