// How a call of a family that has a differentiable reference gets its derivatives.
#pragma once

#include "ops/common/records.h"

namespace syncnorm {

enum class Differentiation { kNone, kByNode, kByReference };

// `operands` point to the tensors that take a gradient, or are null.
inline Differentiation differentiation_for(c10::ArrayRef<const Tensor*> operands) {
  // torch.func rejects C++ autograd nodes, and they have no forward mode.
  if (torch_compat::in_func_transform()) return Differentiation::kByReference;
  bool requires_grad = false;
  for (const Tensor* operand : operands) {
    if (!operand) continue;
    if (torch_compat::is_transformed(*operand)) return Differentiation::kByReference;
    requires_grad = requires_grad || operand->requires_grad();
  }
  const bool records = requires_grad && at::GradMode::is_enabled();
  return records ? Differentiation::kByNode : Differentiation::kNone;
}

}  // namespace syncnorm
