// In a residual network, a fused norm's output goes to the next block's first layer, and along the
// shortcut to its fused norm. Autograd would add those two gradients in a kernel of its own. So the
// later norm has a second edge to the earlier one, whose kernel adds them as it reads them.
//
// Only backward knows whether anyone wants to see the whole gradient, so the usual edge stays too.
#pragma once

#include "ops/batch_norm/call.h"

namespace syncnorm::batch_norm {

// The node of `Function` that made `tensor`, or null.
template <typename Function>
torch::autograd::CppNode<Function>* node_of(const Tensor& tensor) {
  return dynamic_cast<torch::autograd::CppNode<Function>*>(tensor.grad_fn().get());
}

// An alias of `residual`, whose gradient reaches its node as a second argument of backward.
template <typename Function>
Tensor shortcut_to(torch::autograd::CppNode<Function>& node, const Tensor& residual) {
  node.ctx_.set_materialize_grads(false);  // or an unused edge would bring zeros
  return torch_compat::with_second_edge(residual);
}

// In the later norm's backward. Compiled autograd runs it with no node, and gets the usual edge.
template <typename Function>
bool takes_shortcut(const torch::autograd::AutogradContext* context) {
  const auto current = torch_compat::current_node();
  auto* const node = dynamic_cast<torch::autograd::CppNode<Function>*>(current.get());
  return node && &node->ctx_ == context && torch_compat::last_edge_is_unobserved(*node);
}

}  // namespace syncnorm::batch_norm
