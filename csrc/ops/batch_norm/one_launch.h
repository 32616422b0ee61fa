// Each direction of training in one kernel launch, for the calls that allow it.
#pragma once

#include "batch_norm/on_chip/launches.h"
#include "ops/batch_norm/kernel_args.h"
#include "ops/batch_norm/peers.h"

namespace syncnorm::batch_norm::one_launch {

// These launches don't go through the dispatcher, so a tensor subclass or a dispatch mode would
// miss them. Such calls, torch.compile's among them, are left to the stages.
inline bool is_plain(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain(
      {Key::CUDA, Key::AutogradCUDA, Key::ADInplaceOrView, Key::AutocastCUDA});
  return (tensor.key_set() | kPlain) == kPlain;  // an undefined tensor has no keys
}

inline bool is_plain(const MaybeTensor& tensor) { return !tensor || is_plain(*tensor); }

inline bool is_plain(const auto& /*option*/) { return true; }

inline bool takes(const Call& call) {
  return call.input.is_cuda() && !is_float64(call.input) && !torch_compat::in_dispatch_mode() &&
         std::apply([](const auto&... each) { return (is_plain(each) && ...); }, call.fields());
}

inline std::optional<native::on_chip::Plan> plan_of(const Call& call, const CudaScope& scope) {
  const bool backward = call.grad_output.defined(), has_side = call.residual || call.output;
  const native::on_chip::Task task{problem_of(call), backward, has_side};
  const auto choice = native::on_chip::choose(task, scope.queue.limits);
  if (!choice) return std::nullopt;
  return native::on_chip::plan_for(task, *choice, scope.queue.limits);
}

inline native::Workspace workspace_of(const Call& call, const CudaScope& scope) {
  if (!call.group) return native::local_workspace(call.input.get_device(), scope.queue);
  // Both may wait for the other ranks, so they come in the order that they have between stages.
  check_desync_if_debugging(call, call.input.size(1));
  return peer_workspace(*call.group, call.input, scope);
}

inline std::optional<Output> forward(const Call& call) {
  if (!takes(call)) return std::nullopt;
  const CudaScope scope(call.input);
  const auto plan = plan_of(call, scope);
  if (!plan) return std::nullopt;

  const auto flag = native::mismatch_flag_of(call.input.get_device());
  raise_earlier_mismatch(flag, scope);
  const auto workspace = workspace_of(call, scope);
  const BoundOutput bound = bind_output(call, flag, scope);
  native::on_chip::forward(bound.args, *plan, workspace, scope.queue);
  return Output{bound.output, bound.moments};
}

inline std::optional<Gradients> backward(const Call& call) {
  if (!takes(call)) return std::nullopt;
  const CudaScope scope(call.input);
  const auto plan = plan_of(call, scope);
  if (!plan) return std::nullopt;

  const auto flag = native::mismatch_flag_of(call.input.get_device());
  raise_earlier_mismatch(flag, scope);
  const auto workspace = workspace_of(call, scope);
  const BoundGradients bound = bind_gradients(call, scope);
  const Tensor grad_input = scope.empty_like(call.input);
  native::on_chip::backward({bound.args, flag, grad_input.data_ptr()}, *plan, workspace,
                            scope.queue);
  return Gradients{grad_input, bound.grad_weight, bound.grad_bias, bound.grad_residual};
}

}  // namespace syncnorm::batch_norm::one_launch
