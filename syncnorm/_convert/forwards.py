"""What other libraries' classes run once converted. Pickled models hold these names."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.proxy import Proxy

from .._batch_norm.modules import SyncBatchNorm
from .._common.known_forward import KnownForward, is_patched
from .._common.precision import OutDType, as_kernel_parameter, split_out_dtype
from .._common.torch_compat import BatchNormBase, children_of, parameter
from .._common.weight_check import Affine, ChecksWeight
from .._row_norm.modules import LayerNorm, RMSNorm
from .._row_norm.op import operator
from .._row_norm.rerouting import Rerouting, run_with_options
from .batch_norms import TorchSyncBatchNorm
from .fused_calls import activate_within
from .group_norms import GroupRerouting
from .out_dtypes import in_dtype
from .patched_batch_norms import refuse_mask, run_patched_torch_forward
from .row_forms import Dtypes, Form

Permutations = tuple[tuple[int, ...] | None, tuple[int, ...] | None]


class Formula(NamedTuple):
    """What a hand-written row norm computes. A new field comes last, and has a default."""

    centred: bool
    eps: float
    weight: str | None  # the parameters' names
    bias: str | None
    zero_centered: bool
    eps_attribute: str | None
    # For the dtypes that the kernels take: the output's dtype, and `round_before_weight`.
    roundings: dict[Dtypes, tuple[torch.dtype, bool]]
    form: Form | None = None
    rounds_less: bool = False  # whether the kernels skip roundings that the forward has
    not_under_autocast: tuple[Dtypes, ...] = ()  # which may widen the forward's output


class HasFormula(ChecksWeight):
    """Not an nn.RMSNorm: code that sets all their weights to 1 would double Gemma's gain."""

    _formula: Formula

    def _affine(self) -> Affine:
        return Affine(*_parameters_of(self), self._formula.zero_centered, _out_dtype_of(self))


def _parameters_of(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    weight, bias = layer._formula.weight, layer._formula.bias
    return parameter(layer, weight) if weight else None, parameter(layer, bias) if bias else None


def _out_dtype_of(layer: Any) -> OutDType:
    """A class may have an attribute of that name for a purpose of its own."""
    return layer.out_dtype if layer._own_options else None


class LayerNormWithFormula(LayerNorm, HasFormula):
    """For a subclass of torch's layer that only casts around torch's function."""


class RMSNormWithFormula(RMSNorm, HasFormula):
    """As LayerNormWithFormula."""


def _run_own_forward(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(layer, (LayerNorm, RMSNorm)):
        return run_rerouted(layer, *arguments, **keywords)
    output = layer._converted_from.forward(layer, *arguments, **keywords)
    return in_dtype(output, _out_dtype_of(layer))


def formula_arguments(
    layer: Any, dtype: torch.dtype, *, with_form: tuple[torch.dtype, ...] | None = None
) -> dict[str, Any] | None:
    """The operator's for an input of that dtype, or None if the layer's own forward must run.

    It is None too for a formula that has a `form`, unless the caller applies that and says so by
    `with_form`, which holds the gate's dtype if the call has a gate.
    """
    assumptions = layer._assumptions
    if assumptions is None:
        return None
    formula: Formula = layer._formula
    if (formula.form is not None and with_form is None) or assumptions.broken_for(layer):
        return None
    weight = parameter(layer, formula.weight) if formula.weight else None
    bias = parameter(layer, formula.bias) if formula.bias else None
    weight_dtype = None if weight is None else weight.dtype
    dtypes = (dtype, weight_dtype, *with_form) if with_form else (dtype, weight_dtype)
    eps = getattr(layer, formula.eps_attribute) if formula.eps_attribute else formula.eps
    rounding = formula.roundings.get(dtypes)
    if rounding is None or not isinstance(eps, (float, int)):
        return None  # float64, above all
    if formula.not_under_autocast and dtypes in formula.not_under_autocast and _is_autocasting():
        return None
    if bias is not None and bias.dtype != weight_dtype:
        return None
    options = layer._own_options
    if len(options) > 1 and (layer.zero_centered_weight or layer.round_before_weight):
        return None
    out_dtype, round_before_weight = rounding
    chosen, to_autocast = split_out_dtype(layer.out_dtype if options else None)
    out_dtype = chosen or out_dtype
    if weight_dtype != dtype:
        known_dtype = None if to_autocast else out_dtype
        weight = as_kernel_parameter(weight, dtype, known_dtype)
        bias = as_kernel_parameter(bias, dtype, known_dtype)
    return {
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "centred": formula.centred,
        "out_dtype": out_dtype,
        "to_autocast": to_autocast,
        "zero_centered_weight": formula.zero_centered,
        "round_before_weight": round_before_weight,
        "memory_efficient": layer.memory_efficient,
    }


def _is_autocasting() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def run_formula(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) + len(keywords) != 1:
        return _run_form(layer, arguments, keywords)
    input: Any = arguments[0] if arguments else next(iter(keywords.values()))
    options = formula_arguments(layer, input.dtype) if isinstance(input, Tensor) else None
    if options is None:
        return _run_form(layer, arguments, keywords)
    shape = input.shape[-1:]
    if shape and type(shape[0]) is Tensor:  # under torch.jit.trace
        return _run_own_forward(layer, input)
    if options["weight"] is None and isinstance(layer, (LayerNorm, RMSNorm)):
        shape = layer.normalized_shape  # so that another width still raises
    output = operator("row_norm")(input, normalized_shape=shape, **options)
    if layer.memory_efficient:
        layer._check_weight_for(output)
    return output


def _run_form(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    form = None if layer._assumptions is None else layer._formula.form
    operands = None if form is None else form.operands(arguments, keywords)
    if form is not None and operands is not None:
        input, gate = operands
        gate_dtype = () if gate is None else (gate.dtype,)
        options = formula_arguments(layer, input.dtype, with_form=gate_dtype)
        if options is not None:
            weight, _ = _parameters_of(layer)
            dtypes = (input.dtype, None if weight is None else weight.dtype, *gate_dtype)
            output = form.run(input, gate, dtypes, options)
            if output is not None:
                if layer.memory_efficient and gate is None:
                    layer._check_weight_for(output)
                return output
    return _run_own_forward(layer, *arguments, **keywords)


class IsRerouted(ChecksWeight):
    """For a class that calls torch's row norm functions without being one of torch's layers."""

    def _affine(self) -> Affine:
        weight, bias = getattr(self, "weight", None), getattr(self, "bias", None)
        return Affine(weight, bias, False, _out_dtype_of(self))


def run_rerouted(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    forward, options = layer._converted_from.forward, {}
    for name in layer._own_options:
        if value := getattr(layer, name):
            options[name] = value
    if arguments and isinstance(arguments[0], Proxy) and not options:
        return forward(layer, *arguments, **keywords)  # feature extractors go by the nodes' names
    if not (is_patched("layer_norm") or is_patched("rms_norm")):
        with Rerouting(layer, options):
            output = forward(layer, *arguments, **keywords)
    elif options.keys() - {"out_dtype"}:
        call = functools.partial(forward, layer, *arguments, **keywords)
        patched = "F.layer_norm" if is_patched("layer_norm") else "F.rms_norm"
        output = run_with_options(call, layer, options, patched=patched)
    else:
        output = forward(layer, *arguments, **keywords)
    return in_dtype(output, options.get("out_dtype"))


def run_permuted(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    assumptions = layer._assumptions
    is_usual = len(arguments) == 1 and not keywords and not isinstance(arguments[0], Proxy)
    if not is_usual or assumptions is None or assumptions.broken_for(layer):
        return run_rerouted(layer, *arguments, **keywords)
    before, after = layer._permutations
    output = layer._run_operator(arguments[0].permute(before) if before else arguments[0], None)
    return output.permute(after) if after else output


class InnerBatchNorm(SyncBatchNorm):
    """What `super().forward` reaches in a subclass, whose `activation`, if any, is its own."""

    _torch_forward: KnownForward

    def forward(self, input: Tensor, *, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if self._torch_forward.is_unchanged():
            return self._normalise(input, None, None, mask=mask)
        refuse_mask(self._torch_forward, mask)
        return run_patched_torch_forward(self, input)

    def extra_repr(self) -> str:
        return str(BatchNormBase.extra_repr(self))


class InnerSyncBatchNorm(InnerBatchNorm, TorchSyncBatchNorm):
    """Comes between a subclass of nn.SyncBatchNorm and that class's forward."""


def run_timm_norm_act(layer: Any, x: Tensor) -> Tensor:
    parts = children_of(layer)  # a module's attributes are slower to read
    try:
        activation, drop = parts["act"], parts["drop"]
    except KeyError:  # one has been replaced by a function
        activation, drop = layer.act, layer.drop
    output: Tensor = activate_within(activation, layer, x, (drop,))
    return output


def run_timm_sync_norm_act(layer: Any, x: Tensor) -> Tensor:
    """That class may lack either layer."""
    parts = children_of(layer)
    if "act" in parts and "drop" in parts and layer._torch_forward.is_unchanged():
        return run_timm_norm_act(layer, x)
    output: Tensor = layer._converted_from.forward(layer, x)
    return output


def run_group_rerouted(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    forward = layer._converted_from.forward
    is_traced = arguments and isinstance(arguments[0], Proxy)
    if is_traced or is_patched("group_norm") or is_patched("instance_norm"):
        return in_dtype(forward(layer, *arguments, **keywords), layer.out_dtype)
    with GroupRerouting(layer):
        output = forward(layer, *arguments, **keywords)
    return in_dtype(output, layer.out_dtype)


def run_timm_group_norm_act(layer: Any, x: Tensor) -> Any:
    """With `_fast_norm`, the class's own forward chooses the dtype under autocast."""
    if isinstance(x, Proxy) or (layer._fast_norm and torch.is_autocast_enabled(x.device.type)):
        return run_group_rerouted(layer, x)
    return run_timm_norm_act(layer, x)


def run_frozen(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) == 1 and not keywords and _is_as_read(layer):
        return layer._normalise(arguments[0], None, None)
    return layer._converted_from.forward(layer, *arguments, **keywords)


def run_frozen_act(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """For a frozen norm that holds its activation."""
    parts = children_of(layer)
    has_parts = parts.get("act") is not None and parts.get("drop") is not None
    is_usual = has_parts and len(arguments) == 1 and not keywords and _is_as_read(layer)
    if is_usual and layer._out_dtype_for(arguments[0]):
        return run_timm_norm_act(layer, arguments[0])
    return layer._converted_from.forward(layer, *arguments, **keywords)


def _is_as_read(layer: Any) -> bool:
    """A compiler gets a frozen norm's own forward either way, and is spared the check's guards."""
    if torch.compiler.is_compiling():
        return False
    return layer._assumptions is not None and not layer._assumptions.broken_for(layer)


FROZEN_FORWARDS = (run_frozen, run_frozen_act)
TIMM_NORM_ACTS = (run_timm_norm_act, run_timm_sync_norm_act, run_timm_group_norm_act)
