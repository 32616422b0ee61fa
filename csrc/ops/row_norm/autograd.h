// The row norms' autograd node, for every form and device.
#pragma once

#include <bit>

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
  using DTypeBytes = std::array<int8_t, sizeof(int64_t)>;
  static constexpr bool is_traceable = true;

  static const SavedFields<Call>& saved_fields() {
    static const auto& fields =
        *new SavedFields<Call>({"source", "statistics", "weight", "bias", "second_weight"},
                               {"operand_dtypes", "post_norm", "dual", "keep_sum", "dims",
                                "centred", "alpha", "zero_centered", "from_output", "eps"});
    return fields;
  }

  static Tensors start(Call& call) {
    return apply(call.input, call.residual, call.input_bias, call.weight, call.bias,
                 call.second_weight, call.second_bias, call);
  }

  // Before the call come its operands, which autograd must see.
  static Tensors forward(Context* context, const Tensor&, const MaybeTensor&, const MaybeTensor&,
                         const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                         const MaybeTensor&, Call& call) {
    const auto operands = call.operands();
    DTypeBytes dtypes{};
    std::ranges::transform(operands, dtypes.begin(), [](const Tensor* each) {
      return each ? static_cast<int64_t>(each->scalar_type()) : kUnwanted;
    });
    call.operand_dtypes = std::bit_cast<int64_t>(dtypes);
    const bool sum_needs_grad =
        std::any_of(operands.begin(), operands.begin() + kWeight,
                    [](const Tensor* each) { return each && each->requires_grad(); });
    Tensors results = run_forward(call, /*for_backward=*/true, /*by_reference=*/false);

    context->set_materialize_grads(false);
    if (call.keep_sum && !sum_needs_grad) context->mark_non_differentiable({sum_of(results, call)});
    call.source = call.from_output ? results[0]
                  : call.keep_sum  ? sum_of(results, call)
                                   : call.input;
    call.statistics = results.back();
    if (!call.dual) call.second_weight.reset();
    if (call.from_output) {
      guard_against_overwrites(context, "output", call.source);
    } else {
      call.bias.reset();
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
    const auto dtypes = std::bit_cast<DTypeBytes>(call.operand_dtypes);
    for (int operand = 0, edge = 0; operand < kOperands; ++operand) {
      // An absent operand has no edge.
      const bool is_wanted = dtypes[operand] != kUnwanted && context->needs_input_grad(edge++);
      wanted[operand] = is_wanted ? dtypes[operand] : kUnwanted;
    }
    // The parameters of an output that nothing used get no gradient, as in torch.
    if (!call.grad_output.defined()) {
      wanted[kWeight] = wanted[kBias] = kUnwanted;
      call.grad_output = zero_rows(call.source, call.dims);
    }
    if (call.dual && !call.grad_second) {
      wanted[kSecondWeight] = wanted[kSecondBias] = kUnwanted;
      call.grad_second = zero_rows(call.source, call.dims);
    }
    const bool shared =
        call.alpha == 1. && wanted[kResidual] != kUnwanted && wanted[kResidual] == wanted[kInput];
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
                                   .centred = call.centred,
                                   .eps = call.eps,
                                   .dims = call.dims,
                                   .sum_dtype = call.source.scalar_type(),
                                   .output_dtype = call.source.scalar_type(),
                                   .keep_statistics = true})
        .back();
  }

  static Tensor zero_rows(const Tensor& like, int64_t dims) {
    return like.new_zeros_symint(like.sym_sizes().slice(like.dim() - dims)).expand_as(like);
  }
};

}  // namespace syncnorm::row_norm
