"""How near to float64 a result must be, in every family."""

import torch


def assert_within(name, ours, expected, allowed, torch_error):
    errors = (ours - expected).abs()
    assert (errors <= allowed).all(), (
        f"{name}: error {errors.max():.3g}, up to {(errors / allowed).max():.3g} times what is "
        f"allowed; torch's {torch_error:.3g}"
    )


def error_floor(dtype):
    """Relative to the largest value. Half results are rounded once, from float32."""
    roundings = {torch.float64: 4096, torch.float32: 16}.get(dtype, 0.5)
    return roundings * torch.finfo(dtype).eps
