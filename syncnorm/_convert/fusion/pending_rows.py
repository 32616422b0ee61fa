"""What a fused model runs in place of a product, an add, a row norm and its modulation.

Each step checks that nothing could tell the difference, and then stays pending, so that the next
can take it. Otherwise it runs as it was written. Only rewritten code sees a pending step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._common.precision import as_kernel_parameter
from ..._common.torch_compat import holds_or_is_unknown, is_jit_tracing, runs_forward_alone
from ..._row_norm.op import operator
from ..drop_paths import draw_factors, scales_samples
from ..fused_calls import IDENTITY_FORWARD, MAY_BE_IDENTITY, is_bare_identity
from ..fusing_row_norms import arguments_of
from ..layer_scales import factor_of
from ..recognise.trial_readings import is_stateless

# Any two of these promote to float32.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Step:
    """It has the shape and the dtype of its result, which is contiguous."""

    shape: torch.Size
    dtype: torch.dtype
    output: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def run(self) -> Any:
        raise NotImplementedError


class _Product(_Step):
    def __init__(self, input: Tensor, factor: Tensor) -> None:
        self.input, self.factor, self.shape, dtype = input, factor, input.shape, input.dtype
        self.dtype = dtype if dtype == factor.dtype else torch.float32

    def run(self) -> Any:
        self.output = self.input * self.factor
        return self.output


class _Sum(_Step):
    def __init__(self, left: Any, right: Any, shape: torch.Size) -> None:
        self.left, self.right, self.shape, dtype = left, right, shape, left.dtype
        self.dtype = dtype if dtype == right.dtype else torch.float32

    def run(self) -> Any:
        self.output = result(self.left) + result(self.right)
        self.left = self.right = None
        return self.output

    def run_with_norm(self, arguments: dict[str, Any], is_last: bool) -> Any:
        """Returns the norm's output."""
        input, residual, factor, dtype = self.left, self.right, None, self.dtype
        if type(input) is not _Product and (
            type(residual) is _Product or input.dtype == torch.float32
        ):
            input, residual = residual, input  # the kernels' residual is the wider term
        if type(input) is _Product:
            # With a factor, backward keeps the sum and not the output. It keeps the factor too,
            # which torch does only for the input's gradient, and the model may overwrite.
            is_kept = input.input.requires_grad or not torch.is_grad_enabled()
            if is_kept and input.output is None and not arguments["memory_efficient"]:
                factor, input = input.factor, input.input
            input, residual = result(input), result(residual)
        input_dtype = input.dtype
        if input_dtype != dtype:  # the operator's defaults go by its input, and not by the sum
            arguments["out_dtype"] = arguments["out_dtype"] or dtype
            arguments["round_before_weight"] = False
        _fit_parameters(arguments, input_dtype)
        arguments["residual"], arguments["input_bias"] = residual, None
        arguments["input_scale"], arguments["residual_dtype"] = factor, dtype
        if is_last and not torch.is_grad_enabled():  # the sum needn't be written
            return operator("add_row_norm")(input, post_norm=True, **arguments)[0]
        output, self.output = operator("add_row_norm")(input, **arguments)
        self.left = self.right = None
        return output


class _Norm(_Step):
    """`dtype` is that of its input."""

    def __init__(self, layer: Any, input: Any, arguments: dict[str, Any], is_last: bool) -> None:
        self.layer, self.input, self.arguments, self.is_last = layer, input, arguments, is_last
        self.shape, self.dtype = input.shape, input.dtype

    def run(self) -> Any:
        self.output = _run_norm(self.layer, self.input, self.arguments, self.is_last)
        return self.output

    def run_modulated(self, scale: Tensor, shift: Tensor) -> Any:
        input, arguments = self.input, self.arguments
        if arguments["to_autocast"]:
            arguments["to_autocast"], device = False, scale.device.type
            if device != "meta" and torch.is_autocast_enabled(device):
                arguments["out_dtype"] = torch.get_autocast_dtype(device)
        # Where autocast widens the norm, the operator does so by itself.
        if not (arguments["out_dtype"] or self.dtype) == scale.dtype == shift.dtype:
            arguments["out_dtype"] = torch.float32
        # Backward keeps these where torch's doesn't, and the model is free to overwrite them.
        if torch.is_grad_enabled():
            is_constant = type(input) is not _Sum and not input.requires_grad
            if is_constant and (scale.requires_grad or shift.requires_grad):
                input = input.clone()
            scale = scale.clone()
        arguments["scale"], arguments["shift"] = scale, shift
        return _run_norm(self.layer, input, arguments, self.is_last)


def _run_norm(layer: Any, input: Any, arguments: dict[str, Any], is_last: bool) -> Any:
    if type(input) is _Sum and input.output is None:
        output = input.run_with_norm(arguments, is_last)
    else:
        _fit_parameters(arguments, input.dtype)
        output = operator("row_norm")(result(input), **arguments)
    if arguments["memory_efficient"]:
        layer._check_weight_for(output)
    return output


def result(value: Any) -> Any:
    if not isinstance(value, _Step):
        return value
    return value.run() if value.output is None else value.output


def multiply(left: Any, right: Any) -> Any:
    if _is_dense(left) and _is_dense(right):
        if _broadcasts(right, left.shape):
            if left.is_contiguous():
                return _Product(left, right)
        elif right.is_contiguous() and _broadcasts(left, right.shape) and _is_row_major(left):
            return _Product(right, left)
    return left * right


def scale_by(layer: Any, value: Any, *waiting: Any) -> Any:
    """Calls an identity, a LayerScale or a drop-path. `waiting` are the other pending steps."""
    if type(layer) is nn.Identity and type(value) is Tensor:  # the commonest, in the fewest steps
        is_bare = runs_forward_alone(layer) and IDENTITY_FORWARD.is_unchanged()
        return value if is_bare else _call(layer, value, waiting)
    is_product = type(value) is _Product and value.output is None
    value = value if is_product else result(value)
    if not (isinstance(layer, nn.Module) and runs_forward_alone(layer)):
        return _call(layer, value, waiting)
    if type(layer) in MAY_BE_IDENTITY:
        return value if is_bare_identity(layer) else _call(layer, value, waiting)
    if is_product or (_is_dense(value) and value.is_contiguous()):
        input = value.input if is_product else value
        if is_stateless(layer):
            if scales_samples(layer, input):
                return _drop_path(layer, value, input)
        elif not is_product and _fits(factor := factor_of(layer), input.shape):
            return _Product(input, factor)
    return _call(layer, value, waiting)


def _drop_path(layer: nn.Module, value: Any, input: Tensor) -> Any:
    """It draws now, so the random numbers keep their order."""
    factors = draw_factors(layer, input, value.dtype)
    if factors is None:
        return value
    if factors.dtype not in DTYPES:
        return result(value) * factors
    return _Product(input, value.factor * factors if type(value) is _Product else factors)


def add(left: Any, right: Any) -> Any:
    # A sum has the layout of its left term.
    if (_is_dense(left) and left.is_contiguous()) or type(left) is _Product:
        shape = left.shape
        if (_is_dense(right) or type(right) is _Product) and right.shape == shape:
            return _Sum(left, right, shape)
    if type(left) is _Sum or type(left) is _Norm:
        return add(result(left), right)
    if type(right) is _Sum or type(right) is _Norm:
        return add(left, result(right))
    return result(left) + result(right)


def normalise(norm: Any, value: Any, is_last: bool, waits: bool, *waiting: Any) -> Any:
    """`is_last` says that no later code reads the value, `waits` that a modulation may follow."""
    if type(value) is not _Sum:
        value = result(value)
        if not _is_dense(value):
            return _call(norm, value, waiting)
    dtype = value.dtype
    arguments = arguments_of(norm, dtype)
    if arguments is None or arguments["out_dtype"] == torch.float64:
        return _call(norm, value, waiting)
    if "normalized_shape" not in arguments:
        arguments["normalized_shape"] = value.shape[-1:]
    rounds_to_output = arguments["round_before_weight"] and dtype == torch.float32
    if rounds_to_output and (arguments["to_autocast"] or arguments["out_dtype"] in DTYPES[1:]):
        value = result(value)  # a narrower term would decide that rounding
    return (_Norm if waits else _run_norm)(norm, value, arguments, is_last)


def modulate(value: Any, one: Any, scale: Any, shift: Any) -> Any:
    """value * (one + scale) + shift"""
    waits = type(value) is _Norm and value.output is None
    is_free = waits and not value.arguments["memory_efficient"]
    if is_free and _fits(scale, value.shape) and _fits(shift, value.shape):
        return value.run_modulated(scale, shift)
    return result(value) * (one + scale) + shift


def _call(layer: Any, value: Any, waiting: tuple[Any, ...]) -> Any:
    """Its code or its hooks could overwrite what a pending step has yet to read."""
    for each in waiting:
        result(each)
    return layer(result(value))


def _is_dense(value: Any) -> bool:
    """And a plain tensor, of a dtype that the kernels have, whose shape may be tested.

    torch.jit.trace would warn of each such test.
    """
    return (
        (type(value) is Tensor or type(value) is nn.Parameter)
        and value.dtype in DTYPES
        and value.layout == torch.strided
        and not value.is_nested
        and not (
            any(map(_depends_on_data, value.shape)) if is_dynamo_compiling() else is_jit_tracing()
        )
    )


def _depends_on_data(size: int) -> bool:
    """Then torch.compile can't decide the tests of shapes and strides."""
    return holds_or_is_unknown(size > 1) and holds_or_is_unknown(size <= 1)


def _fits(factor: Any, shape: torch.Size) -> bool:
    return _is_dense(factor) and _broadcasts(factor, shape)


def _broadcasts(factor: Tensor, shape: torch.Size) -> bool:
    """A tensor with no dimension promotes by other rules, and may be on another device."""
    dim = len(shape) - factor.ndim
    if not 0 <= dim < len(shape):
        return False
    for size in factor.shape:
        if size != 1 and size != shape[dim]:
            return False
        dim += 1
    return True


def _is_row_major(factor: Tensor) -> bool:
    """A product has the layout of its left factor."""
    strides = factor.stride()
    for dim in range(1, len(strides)):  # noqa: SIM110, since a generator costs host time
        if strides[dim - 1] < strides[dim]:
            return False
    return True


def _fit_parameters(arguments: dict[str, Any], dtype: torch.dtype) -> None:
    """To the operator's input. The layer's own call had another input, or another output."""
    for name in "weight", "bias":
        parameter = arguments[name]
        if parameter is not None and parameter.dtype != torch.float32:
            out_dtype = None if arguments["to_autocast"] else arguments["out_dtype"]
            arguments[name] = as_kernel_parameter(parameter, dtype, out_dtype)
