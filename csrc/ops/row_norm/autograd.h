// The row norms' autograd node, for every form and device.
#pragma once

#include "ops/common/overwrite_guard.h"
#include "ops/row_norm/call.h"

namespace syncnorm::row_norm {

// Returns the output, the form's second result, and with `for_backward` what backward needs.
inline Tensors run_forward(Call& call, bool for_backward, bool by_reference) {
  call.keep_statistics = for_backward;
  call.keep_sum = call.post_norm ? for_backward && !call.from_output : call.add;
  // Post-norm's next residual is its output. It is written again only for another dtype.
  const bool is_view = call.post_norm && call.next_dtype == call.output_dtype;
  if (call.has_second_output() && !is_view) {
    call.second_dtype = call.next_dtype;
    if (call.post_norm) call.repeat_parameters();
  }
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (!by_reference) below_autograd.emplace();
  Tensors results = by_reference ? ops::reference_forward(call) : ops::forward(call);
  below_autograd.reset();
  if (is_view) results.insert(results.begin() + 1, results[0].view_as(results[0]));
  return results;
}

// The sum is an output of the node even where no caller sees it: a second derivative reaches the
// input through it. So are the statistics, but only where the input isn't kept to compute them anew
// from, since each output costs a small call about a microsecond.
struct RowNorm : torch::autograd::Function<RowNorm> {
  using Context = torch::autograd::AutogradContext;
  using Maybe = const MaybeTensor&;
  static constexpr int kDTypeBits = 4;  // in `operand_dtypes`, where 0 is an absent operand
  static_assert(static_cast<int>(at::kBFloat16) < 1 << kDTypeBits);
  static constexpr bool is_traceable = true;

  static const SavedFields<Call>& saved_fields() {
    static const auto& fields =
        *new SavedFields<Call>({"source", "statistics", "weight", "bias", "second_weight",
                                "input_scale", "scale", "shift", "gate", "unscaled", "input_bias"},
                               {"operand_dtypes", "post_norm", "dual", "keep_sum", "dims",
                                "centred", "alpha", "zero_centered", "from_output", "eps",
                                "group_size", "gate_first", "sigmoid_gate", "variance_floor"});
    return fields;
  }

  static Tensors start(Call& call) {
    return apply(call.input, call.residual, call.input_bias, call.weight, call.bias,
                 call.second_weight, call.second_bias, call.input_scale, call.scale, call.shift,
                 call.gate, call);
  }

  // Before the call come its operands, which autograd must see.
  static Tensors forward(Context* context, const Tensor&, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe,
                         Maybe, Maybe, Maybe, Maybe, Call& call) {
    const auto operands = call.operands();
    for (int operand = 0; operand < kOperands; ++operand) {
      if (!operands[operand]) continue;
      const auto dtype = static_cast<int64_t>(operands[operand]->scalar_type());
      call.operand_dtypes |= dtype << operand * kDTypeBits;
    }
    const auto needs_grad = [&](int operand) {
      return operands[operand] && operands[operand]->requires_grad();
    };
    const bool sum_needs_grad =
        std::ranges::any_of(std::array{kInput, kResidual, kInputBias, kInputScale}, needs_grad);
    Tensors results = run_forward(call, /*for_backward=*/true, /*by_reference=*/false);

    context->set_materialize_grads(false);
    if (call.keep_sum && !sum_needs_grad) context->mark_non_differentiable({sum_of(results, call)});
    call.source = call.from_output ? results[0]
                  : call.keep_sum  ? sum_of(results, call)
                                   : call.input;
    call.statistics = results.back();
    if (!call.dual) call.second_weight.reset();
    if (call.shift) call.shift = shape_of(*call.shift);
    if (needs_grad(kInputScale)) {
      call.unscaled = call.input;
    } else {
      call.input_bias.reset();
    }
    if (call.from_output) {
      guard_against_overwrites(context, "output", call.source);
    } else {
      if (!call.scale && !call.gate) call.bias.reset();
      results.pop_back();
    }
    saved_fields().save(context, call);
    return results;
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    Call call;
    saved_fields().load_options(context, call);
    saved_fields().load_tensors(context, call);
    check_not_overwritten(context, "output", call.source);

    Tensor grad_second = call.has_second_output() ? grads[1] : Tensor();
    call.grad_output = grads[0];
    if (!call.dual && !call.grad_output.defined()) std::swap(call.grad_output, grad_second);
    call.grad_second = if_defined(grad_second);
    if (call.keep_sum) call.grad_sum = if_defined(sum_of(grads, call));
    if (call.from_output) call.grad_statistics = if_defined(grads.back());

    auto& wanted = call.gradient_dtypes;
    wanted.resize(kOperands);
    for (int operand = 0, edge = 0; operand < kOperands; ++operand) {
      const int64_t dtype = (call.operand_dtypes >> operand * kDTypeBits) % (1 << kDTypeBits);
      // An absent operand has no edge.
      wanted[operand] = dtype && context->needs_input_grad(edge++) ? dtype : kUnwanted;
    }
    // The parameters of an output that nothing used get no gradient, as in torch.
    if (!call.grad_output.defined()) {
      wanted[kWeight] = wanted[kBias] = wanted[kScale] = wanted[kShift] = kUnwanted;
      call.grad_output = zero_rows(call.source, call.dims);
    }
    if (call.dual && !call.grad_second) {
      wanted[kSecondWeight] = wanted[kSecondBias] = kUnwanted;
      call.grad_second = zero_rows(call.source, call.dims);
    }
    const bool shared = call.alpha == 1. && !call.input_scale && wanted[kResidual] != kUnwanted &&
                        wanted[kResidual] == wanted[kInput];
    if (shared) wanted[kResidual] = kUnwanted;

    const bool recording = at::GradMode::is_enabled();
    if (recording && !call.from_output) call.statistics = differentiable_statistics(call);
    const bool by_reference = recording || call.grad_statistics ||
                              std::ranges::any_of(grads, torch_compat::is_transformed);
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!by_reference) below_autograd.emplace();
    const Tensors computed = by_reference ? ops::reference_backward(call) : ops::backward(call);

    Tensors gradients(kOperands + 1);
    for (int operand = 0, next = 0; operand < kOperands; ++operand) {
      if (wanted[operand] != kUnwanted) gradients[operand] = computed[next++];
    }
    if (shared) gradients[kResidual] = gradients[kInput];
    return gradients;
  }

  // Among the node's outputs, or their gradients.
  static const Tensor& sum_of(const Tensors& outputs, const Call& call) {
    return outputs[1 + call.has_second_output()];
  }

  static Tensor differentiable_statistics(const Call& call) {
    return ops::reference_forward({.input = call.source,
                                   .gate = call.gate_first ? call.gate : std::nullopt,
                                   .group_size = call.group_size,
                                   .centred = call.centred,
                                   .eps = call.eps,
                                   .variance_floor = call.variance_floor,
                                   .gate_first = call.gate_first,
                                   .sigmoid_gate = call.sigmoid_gate,
                                   .dims = call.dims,
                                   .sum_dtype = call.source.scalar_type(),
                                   .output_dtype = call.source.scalar_type(),
                                   .keep_statistics = true})
        .back();
  }

  // Stands for a tensor whose values backward never reads.
  static Tensor shape_of(const Tensor& tensor) {
    return tensor.new_empty({}).expand_symint(tensor.sym_sizes());
  }

  static Tensor zero_rows(const Tensor& like, int64_t dims) {
    return like.new_zeros_symint(like.sym_sizes().slice(like.dim() - dims)).expand_as(like);
  }
};

}  // namespace syncnorm::row_norm
