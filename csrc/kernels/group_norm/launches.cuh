// Chooses among one launch, the stages and the kernels for small planes, for either direction.
#pragma once

#include "group_norm/on_chip.cuh"
#include "group_norm/small_planes.cuh"
#include "group_norm/staged.cuh"

namespace syncnorm::kernels::group_norm {

template <template <typename> typename Direction>
Plan plan_direction(const Problem& problem, const DeviceLimits& limits) {
  constexpr bool kBackward = Direction<float>::kIsBackward;
  if (const auto on_chip = choose_on_chip(problem, kBackward, limits)) {
    return plan_of(problem, kBackward, *on_chip);
  }
  if (problem.plane < batch_norm::kMinPlane) return plan_small_planes(problem, kBackward, limits);
  Plan plan;
  with_element_type(problem.kernel_dtype(), [&](auto element) {
    plan = plan_stages<Direction<decltype(element)>>(problem, limits);
  });
  return plan;
}

template <template <typename> typename Direction, typename Args>
void run_direction(const Args& args, const Plan& plan, const Queue& queue) {
  with_element_type(plan.problem.kernel_dtype(), [&](auto element) {
    const Direction<decltype(element)> direction(args, plan);
    if (plan.on_chip) return run_on_chip(direction, *plan.on_chip, queue);
    if (plan.staged) return run_stages(direction, *plan.staged, args.scratch, queue);
    run_small_planes(direction, plan, queue);
  });
}

}  // namespace syncnorm::kernels::group_norm
