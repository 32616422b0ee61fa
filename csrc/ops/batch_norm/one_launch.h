// Each direction of training in one kernel launch, for the calls that allow it.
#pragma once

#include "batch_norm/on_chip/launches.h"
#include "ops/batch_norm/kernel_args.h"
#include "ops/batch_norm/peers.h"

namespace syncnorm::batch_norm::one_launch {

inline native::Lease lease(const Call& call, const CudaScope& scope) {
  return call.group ? peer_workspace(*call.group, call.input, scope, call.process_group())
                    : native::local_workspace(call.input.get_device(), scope.queue);
}

// Returns nothing if the call needs the stages, and otherwise what `launch` does.
template <typename Results, typename Launch>
std::optional<Results> run(const Call& call, Launch launch) {
  if (!is_plain_cuda(call) || is_float64(call.input)) return std::nullopt;
  const CudaScope scope(call.input);
  const bool backward = call.grad_output.defined(), has_side = call.residual || call.output;
  const native::on_chip::Task task{problem_of(call), backward, has_side};
  const auto choice = native::on_chip::choose(task, scope.queue.limits);
  const auto plan = choice ? plan_for(task, *choice, scope.queue.limits) : std::nullopt;
  if (!plan) return std::nullopt;

  const auto flag = native::mismatch_flag_of(call.input.get_device());
  raise_earlier_mismatch(flag, scope);
  // This and the peers' set-up both wait for other ranks, so they keep their order in the stages.
  if (call.group) check_desync_if_debugging(call, call.input.size(1));
  return launch(*plan, flag, scope);
}

inline std::optional<Output> forward(const Call& call) {
  return run<Output>(call, [&](auto& plan, auto& flag, auto& scope) {
    if (call.group) native::preload_backward_stages(plan.dtype, scope.queue);
    const BoundOutput bound = bind_output(call, flag, scope);
    native::on_chip::forward(bound.args, plan, lease(call, scope).workspace, scope.queue);
    return Output{bound.output, bound.moments};
  });
}

inline std::optional<Gradients> backward(Call& call) {
  return run<Gradients>(call, [&](auto& plan, auto& flag, auto& scope) {
    call.add_shortcut();
    const BoundGradients bound = bind_gradients(call, scope);
    const Tensor result = scope.empty_like(call.input);
    native::on_chip::backward({bound.args, flag, result.data_ptr()}, plan,
                              lease(call, scope).workspace, scope.queue);
    return Gradients{result, bound.grad_weight, bound.grad_bias, bound.grad_residual};
  });
}

}  // namespace syncnorm::batch_norm::one_launch
