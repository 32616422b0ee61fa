"""Reading off what a hand-written LayerNorm or RMSNorm computes, and where it rounds.

The layer runs on meta tensors, and each operator becomes algebra. It is recognised only if the
result is a norm's formula term for term. Comparing outputs instead would miss whatever the trial
values don't reach, such as a clamp, and every difference in the gradient.
"""

import itertools
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._common.torch_compat import RMS_NORM_OPERATOR
from ..._row_norm.rerouting import LAYER_NORMS, RMS_NORMS
from ..forwards import Formula
from ..refusal import CallsTorchNormError, UnconvertibleError
from . import algebra
from .algebra import ELEMENTWISE, INPUT, OTHER_FORMS
from .stand_in import stand_in_for

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MEAN = sympy.Function("mean")
_Dtypes = tuple[torch.dtype, torch.dtype | None]  # the input's and the parameters'

_NORMS = ("native_layer_norm", RMS_NORM_OPERATOR)
# Given half precision, these would depend on autocast.
_STATISTICS = {"mean", "pow", "reciprocal", "rsqrt", "sqrt", *_NORMS}


@torch.inference_mode(False)  # in which composite operators aren't taken apart
def read_formula(layer: nn.Module) -> Formula:
    parameters = dict(layer.named_parameters())
    if [*layer.children(), *layer.buffers()]:
        raise UnconvertibleError("it holds other layers or buffers")
    algebra.check_takes_only_input(layer)
    shapes = {parameter.shape for parameter in parameters.values()} or {_weightless_shape(layer)}
    shape = shapes.pop()
    if shapes or len(shape) != 1 or shape[0] < 2:
        raise UnconvertibleError("its parameters aren't vectors of one width")

    terms = _Trace(layer, shape).terms()
    roundings = {}
    for dtypes in itertools.product(_DTYPES, _DTYPES if parameters else [None]):
        try:
            roundings[dtypes] = _roundings(layer, shape, terms, dtypes)
        except UnconvertibleError:
            if dtypes[1] in (dtypes[0], torch.float32, None):  # the rare pairs may keep its forward
                raise
    return terms._replace(eps_attribute=_eps_attribute(layer, shape, terms), roundings=roundings)


def _weightless_shape(layer: nn.Module) -> torch.Size:
    shape = getattr(layer, "normalized_shape", 8)
    return torch.Size([shape] if isinstance(shape, int) else shape)


def _eps_attribute(layer: nn.Module, shape: torch.Size, terms: Formula) -> str | None:
    def follows(name: str, eps: float) -> bool:
        return _Trace(layer, shape, changes={name: eps}).terms() == terms._replace(eps=eps)

    return algebra.attribute_for_eps(layer, terms.eps, follows)


def _roundings(
    layer: nn.Module, shape: torch.Size, terms: Formula, dtypes: _Dtypes
) -> tuple[torch.dtype, bool]:
    """The output's dtype, and whether the normalised value is rounded before the weight."""
    found = set()
    for training, autocast in itertools.product((False, True), repeat=2):
        trace = _Trace(layer, shape, dtypes, autocast, {"training": training})
        if trace.terms() != terms:
            raise UnconvertibleError("its formula depends on the dtype or on the mode")
        out_dtype = trace.output.dtype
        early = trace.rounded - {(trace.value_of(trace.output), out_dtype)}
        kernels_round_to = out_dtype if dtypes[0] == torch.float32 else dtypes[0]
        normalised = _normalised(INPUT, terms.centred, sympy.Rational(terms.eps))
        if early and (terms.centred or early != {(normalised, kernels_round_to)}):
            raise UnconvertibleError("it rounds to half precision where the kernels can't")
        found.add((out_dtype, bool(early)))
    if len(found) > 1:
        raise UnconvertibleError("its dtypes depend on the mode or on autocast")
    return found.pop()


def _normalised(x: Any, centred: bool, eps: Any) -> Any:
    deviation = x - _MEAN(x) if centred else x
    return algebra.standardised(deviation, _MEAN(deviation**2), eps)


class _DtypeOnly(TorchFunctionMode):
    """A forward that learns nothing of its input but the dtype takes one path for every input."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.parameters = parameters

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (*LAYER_NORMS, *RMS_NORMS) and args[0].dtype != torch.float32:
            raise CallsTorchNormError
        result = func(*args, **kwargs or {})
        is_known = isinstance(result, torch.Size) and any(args[0] is p for p in self.parameters)
        if not (is_known or isinstance(result, Tensor | torch.dtype)):
            algebra.refuse_question(getattr(func, "__self__", func).__name__)
        return result


class _Trace(algebra.Trace):
    """The algebra of one call."""

    def __init__(
        self,
        layer: nn.Module,
        shape: torch.Size,
        dtypes: _Dtypes = (torch.float32, torch.float32),
        autocast: bool = False,
        changes: dict[str, Any] | None = None,
    ) -> None:
        self.parameter_names = [name for name, _ in layer.named_parameters()]
        self.rounded: set[tuple[Any, torch.dtype]] = set()  # values made in half precision
        rows = (2,) if autocast else (2, 3)  # so that no fixed dimension is always the last
        input = torch.empty(*rows, *shape, dtype=dtypes[0], device="meta")
        parameters = {
            name: torch.empty(shape, dtype=dtypes[1], device="meta")
            for name in self.parameter_names
        }
        values = {input: INPUT} | {p: sympy.Symbol(name) for name, p in parameters.items()}
        super().__init__(values, state="parameters")
        self._given = {(value, tensor.dtype) for tensor, value in values.items()}
        trial = stand_in_for(layer, parameters, changes or {}, autocast)
        with trial as stand_in, _DtypeOnly(list(parameters.values())), self:
            self.output = stand_in.forward(input)

    def terms(self) -> Formula:
        """What one call shows of the formula: neither the eps attribute nor the roundings."""
        output = self.value_of(self.output)
        eps = algebra.eps_in(output)
        for names in itertools.permutations(self.parameter_names):
            weight, bias = (*names, None, None)[:2]
            for centred, zero_centered in itertools.product((False, True), repeat=2):
                expected = _normalised(INPUT, centred, eps)
                if weight:
                    expected *= sympy.Symbol(weight) + int(zero_centered)
                if bias and centred:
                    expected += sympy.Symbol(bias)
                if output == expected:
                    bias = bias if centred else None
                    return Formula(centred, float(eps), weight, bias, zero_centered, None, {})
        raise UnconvertibleError("its formula is neither LayerNorm's nor RMSNorm's")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if not torch.is_grad_enabled():
            raise UnconvertibleError("it has a backward of its own")
        if name.endswith("_"):
            name = name[:-1]
            if self.value_of(args[0]).is_Symbol:
                raise UnconvertibleError("it overwrites its input or its parameters")
        value = self._algebra(name, args, kwargs)
        if name in _STATISTICS and args[0].dtype != torch.float32:
            raise UnconvertibleError("it takes its statistics in another dtype than float32")
        results = func(*args, **kwargs)
        result = results[0] if isinstance(results, tuple) else results
        if result.dtype not in _DTYPES:
            raise UnconvertibleError(f"it computes in {result.dtype}")
        self._values[result] = value
        if result.dtype != torch.float32 and (value, result.dtype) not in self._given:
            self.rounded.add((value, result.dtype))
        return results

    def _algebra(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ELEMENTWISE and not OTHER_FORMS & kwargs.keys():
            return ELEMENTWISE[name](*map(self.value_of, args))
        if name == "mean" and args[1:] in (([-1], True), ([args[0].dim() - 1], True)):
            return _MEAN(self.value_of(args[0]))
        if name in _NORMS and len(args[1]) == 1:
            x, _, weight, *bias, eps = args
            eps = torch.finfo(torch.float32).eps if eps is None else eps
            value = _normalised(self.value_of(x), bool(bias), self.value_of(eps))
            if weight is not None:
                value *= self.value_of(weight)
            return value + sum(self.value_of(each) for each in bias if each is not None)
        raise UnconvertibleError(
            f"its forward calls {name} as no norm over the last dimension does"
        )
