// The autograd node of group norm and instance norm, for every device.
#pragma once

#include "ops/group_norm/call.h"
#include "ops/group_norm/layout.h"

namespace syncnorm::group_norm {

// Leaves the moments in the call.
inline Tensor run_forward(Call& call, bool by_reference) {
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (!by_reference) below_autograd.emplace();
  Tensor output;
  std::tie(output, call.moments) = by_reference ? ops::reference_forward(call) : ops::forward(call);
  return output;
}

struct GroupNorm : torch::autograd::Function<GroupNorm> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;
  static constexpr bool is_traceable = true;

  static const SavedFields<Call>& saved_fields() {
    static const auto& fields =
        *new SavedFields<Call>({"input", "moments", "weight", "bias", "scale", "shift"},
                               {"groups", "eps", "activation", "slope", "channels_last"});
    return fields;
  }

  static Tensor start(Call& call) {
    return apply(call.input, call.weight, call.bias, call.scale, call.shift, call);
  }

  // Before the call come its operands, which autograd must see.
  static Tensor forward(Context* context, const Tensor&, const MaybeTensor&, const MaybeTensor&,
                        const MaybeTensor&, const MaybeTensor&, Call& call) {
    Tensor output = run_forward(call, /*by_reference=*/false);
    saved_fields().save(context, call);
    return output;
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    Call call;
    saved_fields().load_options(context, call);
    saved_fields().load_tensors(context, call);
    call.grad_output = grads[0];
    const auto operands = call.operands();
    for (int operand = 0, edge = 0; operand < kOperands; ++operand) {
      // An absent operand has no edge.
      if (operands[operand] && context->needs_input_grad(edge++)) call.wanted |= 1 << operand;
    }
    const auto as_edges = [](const auto&... each) {
      return Tensors{each.value_or(Tensor())..., Tensor()};
    };
    if (at::GradMode::is_enabled() || torch_compat::is_transformed(call.grad_output)) {
      return std::apply(as_edges, ops::reference_backward(call));
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    // Here the compiler sees the copy, and can fuse it with what computes the gradient.
    put_in_layout(call.grad_output, call.channels_last);
    return std::apply(as_edges, ops::backward(call));
  }
};

}  // namespace syncnorm::group_norm
