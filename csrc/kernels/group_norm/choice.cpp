// Which one-launch plan is fastest, if any. benchmarks/sweep_group_norm.cu times the alternatives.
#include <algorithm>

#include "group_norm/plan.h"

namespace syncnorm::kernels::group_norm {

std::optional<OnChipPlan> choose_on_chip(const Problem& problem, bool backward,
                                         const DeviceLimits& limits) {
  const int64_t lanes = lanes_of(problem.kernel_dtype());
  if (problem.group_channels() > kMaxThreads) return std::nullopt;
  Choice choice{1, 1, 1};
  int64_t steps;
  if (problem.channels_last) {
    const int64_t least = least_column_team(problem);
    if (least > kMaxThreads / 2) return std::nullopt;
    choice.team = std::max(least, std::min(ceil_div(8, least) * least, problem.channels / lanes));
    choice.teams = 256 / choice.team;
    steps = ceil_div(problem.plane, choice.teams);
  } else {
    const int64_t vectors = ceil_div(problem.plane, lanes);
    choice.teams = problem.group_channels();
    while (2 * choice.team * choice.teams <= 320 && 4 * choice.team <= vectors) choice.team *= 2;
    while (choice.team * choice.teams < 96 && 2 * choice.teams <= problem.channels) {
      choice.teams *= 2;
    }
    steps = ceil_div(vectors, choice.team);
  }
  const int64_t parts = ceil_div(steps * (1 + backward), problem.channels_last ? 20 : 12);
  if (parts > (problem.channels_last ? 32 : 256)) return std::nullopt;
  choice.parts = parts;
  return plan_on_chip(problem, backward, choice, limits);
}

}  // namespace syncnorm::kernels::group_norm
