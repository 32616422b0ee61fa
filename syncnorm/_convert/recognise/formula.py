"""Reading off what a hand-written LayerNorm or RMSNorm computes, and where it rounds.

The layer runs on meta tensors, and each operator becomes algebra. It is recognised only if the
result is a norm's formula term for term. Comparing outputs instead would miss whatever the trial
values don't reach, such as a clamp, and every difference in the gradient.
"""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn

from ..forwards import Formula
from ..refusal import CallsTorchNormError, UnconvertibleError
from ..row_forms import Dtypes, Form, Gate
from . import algebra
from .algebra import INPUT
from .row_input import TrialInput
from .row_trace import DTYPES, FLOOR, GATE, MEAN, SIGMOID, Call, RowTrace, normalised

# The sizes beside a row's, in two sets so that none can pass for a constant.
_OTHER_SIZES = (3, 5, 7, 11), (13, 17, 19, 23)
_COUNTS = (2, 1, 3, 4)  # how many of them an input has, the commonest first


class _Terms(NamedTuple):
    """What one call shows of the formula."""

    size: int  # of a row, or of a group
    eps: Any
    floor: Any
    centred: bool
    weight: str | None
    bias: str | None
    zero_centered: bool
    gate: Any  # the factor that it gives, or 1
    gate_first: bool

    def normalised(self) -> Any:
        x = INPUT * self.gate if self.gate_first else INPUT
        return normalised(x, self.size, self.centred, self.eps, self.floor)

    def affine(self) -> Any:
        gain = sympy.Symbol(self.weight) + int(self.zero_centered) if self.weight else 1
        return self.normalised() * gain + (sympy.Symbol(self.bias) if self.bias else 0)

    def output(self) -> Any:
        return self.affine() * (1 if self.gate_first else self.gate)


class _Rounding(NamedTuple):
    out_dtype: torch.dtype
    before_weight: bool
    before_gate: bool
    is_exact: bool  # whether the kernels have all of the layer's roundings
    depends_on_autocast: bool


@torch.inference_mode(False)  # in which composite operators aren't taken apart
def read_formula(layer: nn.Module) -> Formula:
    reader = _Reader(layer)
    roundings = {}
    for dtypes in reader.dtypes():
        input_dtype, weight_dtype, *gate_dtype = dtypes
        is_usual = weight_dtype in (input_dtype, torch.float32, None)
        try:
            rounding = reader.rounding(dtypes)
        except UnconvertibleError:  # the rare mixes may keep its forward
            if is_usual and gate_dtype == [input_dtype] * len(reader.gate_names):
                raise
        else:
            if is_usual or rounding.is_exact or gate_dtype:
                roundings[dtypes] = rounding
    terms = reader.terms
    return Formula(
        centred=terms.centred,
        eps=float(terms.eps),
        weight=terms.weight,
        bias=terms.bias,
        zero_centered=terms.zero_centered,
        eps_attribute=algebra.attribute_for_eps(layer, float(terms.eps), reader.follows_eps),
        roundings={key: (each.out_dtype, each.before_weight) for key, each in roundings.items()},
        form=reader.form(roundings),
        rounds_less=not all(each.is_exact for each in roundings.values()),
        not_under_autocast=tuple(k for k, each in roundings.items() if each.depends_on_autocast),
    )


class _Reader:
    """Finds the inputs for which a layer is a norm in float32, and then tries it on those."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.names = layer, [name for name, _ in layer.named_parameters()]
        self.input_name, *self.gate_names = _argument_names(layer)
        self.shape = _parameters_shape(layer)
        self.depends_on_shape = False
        refusals: list[UnconvertibleError] = []
        found: dict[TrialInput, _Terms] = {}
        for row, over_channels in _rows_for(self.shape):
            inputs = [TrialInput(row, _OTHER_SIZES[0][:count], over_channels) for count in _COUNTS]
            if len(found) < len(inputs):  # in two dimensions, the channels are also the last
                found = max(found, dict(self._norms_among(inputs, refusals)), key=len)
        if not found:
            raise refusals[0]
        self.terms = next(iter(found.values()))
        self.inputs = [input for input, terms in found.items() if terms == self.terms]

    def _norms_among(
        self, inputs: list[TrialInput], refusals: list[UnconvertibleError]
    ) -> Iterator[tuple[TrialInput, _Terms]]:
        for input in inputs:
            try:
                yield input, _terms_of(self._trace(self._float32_call(input), {}), self.names)
            except CallsTorchNormError:
                raise
            except UnconvertibleError as refusal:
                refusals.append(refusal)

    def _float32_call(self, input: TrialInput) -> Call:
        return Call(input, gate=(self.gate_names[0], torch.float32) if self.gate_names else None)

    def _trace(self, call: Call, changes: dict[str, Any]) -> RowTrace:
        trace = RowTrace(self.layer, call, changes)
        self.depends_on_shape |= trace.depends_on_shape
        return trace

    def follows_eps(self, name: str, eps: float) -> bool:
        trace = self._trace(self._float32_call(self.inputs[0]), {name: eps})
        return bool(trace.value == self.terms._replace(eps=sympy.Rational(eps)).output())

    def dtypes(self) -> Iterator[Dtypes]:
        """With a gate, only the mixes that have one sort of half precision."""
        default = inspect.signature(self.layer.forward).parameters.get("".join(self.gate_names))
        for pair in itertools.product(DTYPES, DTYPES if self.names else [None]):
            if default is None or default.default is None:
                yield pair
            for gate_dtype in DTYPES if self.gate_names else ():
                if not {torch.bfloat16, torch.float16} <= {*pair, gate_dtype}:
                    yield (*pair, gate_dtype)

    def rounding(self, dtypes: Dtypes) -> _Rounding:
        """It must be the same in each mode, whichever input that is tried on."""
        input_dtype, weight_dtype, *gate_dtype = dtypes
        gate = (self.gate_names[0], *gate_dtype) if gate_dtype else None
        terms = self.terms if gate else self.terms._replace(gate=1, gate_first=False)
        found = set()
        modes = itertools.product((False, True), repeat=2)
        for (training, autocast), input in zip(modes, itertools.cycle(self.inputs)):
            others = _OTHER_SIZES[1][: len(input.others)]
            is_channels_last = input.over_channels and training != autocast
            trial = input._replace(others=others, is_channels_last=is_channels_last)
            call = Call(trial, input_dtype, weight_dtype, gate, autocast)  # type: ignore[arg-type]
            trace = self._trace(call, {"training": training})
            if trace.value != terms.output():
                raise UnconvertibleError("its formula depends on the dtype or on the mode")
            if input.over_channels and trace.output.stride() != trace.input.stride():
                raise UnconvertibleError("its output hasn't its input's layout")
            found.add(_rounding_of(trace, terms, dtypes))
        if len(found) > 1:
            raise UnconvertibleError("its dtypes depend on the mode or on autocast")
        return found.pop()

    def form(self, roundings: dict[Dtypes, _Rounding]) -> Form | None:
        terms, (row, _, over_channels, _) = self.terms, self.inputs[0]
        gate = None
        if self.gate_names:
            if terms.gate == 1:
                raise UnconvertibleError("its forward takes more than the input and a gate")
            gate = Gate(
                name=self.gate_names[0],
                is_first=terms.gate_first,
                is_sigmoid=terms.gate == SIGMOID(GATE),
                rounds_before=tuple(key for key, each in roundings.items() if each.before_gate),
            )
        takes_any_rank = len(self.inputs) == len(_COUNTS) and not self.depends_on_shape
        if takes_any_rank and len(self.shape) == 1 and not (gate or over_channels or terms.floor):
            return None
        return Form(
            input_name=self.input_name,
            ranks=tuple(sorted(len(each.shape) for each in self.inputs)),
            over_channels=over_channels,
            row=row if self.names else None,
            parameter_shape=self.shape,
            group_size=terms.size if terms.size != math.prod(row) else None,
            variance_floor=float(terms.floor),
            gate=gate,
        )


def _argument_names(layer: nn.Module) -> list[str]:
    arguments = inspect.signature(layer.forward).parameters.values()
    takes_gate = [each.kind for each in arguments] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2
    if len(arguments) != 1 and not takes_gate:
        raise UnconvertibleError("its forward takes more than the input and a gate")
    return [each.name for each in arguments]


def _parameters_shape(layer: nn.Module) -> tuple[int, ...]:
    """Without parameters, any width will do."""
    if shapes := {tuple(each.shape) for each in layer.parameters()}:
        shape = shapes.pop()
    else:
        width = getattr(layer, "normalized_shape", 8)
        shape = (width,) if isinstance(width, int) else tuple(width)[-1:]
    if shapes or math.prod(shape) < 2:
        raise UnconvertibleError("its parameters aren't vectors of one width")
    return shape


def _rows_for(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], bool]]:
    """The rows that parameters of this shape may span, and whether they are the channels."""
    row = tuple(size for size in shape if size > 1)
    if shape[-1] > 1 or len(row) > 1:
        yield row, False
    if len(row) == 1:
        yield row, True


def _terms_of(trace: RowTrace, names: list[str]) -> _Terms:
    output = trace.value
    sizes = {int(mean.args[1]) for mean in output.atoms(MEAN)}
    floor = next((each.args[1] for each in output.atoms(FLOOR)), 0)
    eps = sympy.Rational(algebra.eps_in(output))
    gates: list[Any] = [(1, False)]
    if output.has(GATE):
        gates = list(itertools.product((GATE * SIGMOID(GATE), SIGMOID(GATE)), (False, True)))
    roles = [(*each, None, None)[:2] for each in itertools.permutations(names)]
    roles += [(weight, None) for weight, bias in roles if bias]
    flags = (False, True)
    for size, (weight, bias), centred, offset, gate in itertools.product(
        sizes, roles, flags, flags, gates
    ):
        terms = _Terms(size, eps, floor, centred, weight, bias, offset, *gate)
        has_kernel = terms.gate == 1 or not (centred or floor)
        is_in_range = eps >= 0 and not 0 < floor < torch.finfo(torch.float32).tiny
        if has_kernel and is_in_range and output == terms.output():
            return terms
    raise UnconvertibleError("its formula is neither LayerNorm's nor RMSNorm's")


def _rounding_of(trace: RowTrace, terms: _Terms, dtypes: Dtypes) -> _Rounding:
    """The kernels may skip a rounding that is only noise: one of the data, to a dtype that it has.

    A rounded `1 + weight` is another weight, with which the model may have been trained.
    """
    input_dtype, _, *gate_dtype = dtypes
    out_dtype = trace.output.dtype
    early = trace.rounded - {(trace.value, out_dtype)}
    for_weight = terms.normalised(), out_dtype if input_dtype == torch.float32 else input_dtype
    before_weight = for_weight in early and not terms.centred
    early -= {for_weight} if before_weight else set()
    for_gate = terms.affine(), input_dtype
    before_gate = for_gate in early and terms.gate != 1 and not terms.gate_first
    early -= {for_gate} if before_gate else set()
    for value, dtype in early:
        if not value.has(INPUT, GATE) or dtype not in (input_dtype, out_dtype, *gate_dtype):
            raise UnconvertibleError("it rounds to half precision where the kernels can't")
    depends_on_autocast = trace.depends_on_autocast and out_dtype != torch.float32
    return _Rounding(out_dtype, before_weight, before_gate, not early, depends_on_autocast)
