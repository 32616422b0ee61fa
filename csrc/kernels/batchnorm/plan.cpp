#include "batchnorm/plan.h"

#include <algorithm>
#include <numeric>

namespace syncnorm::kernels::batchnorm {
namespace {

// The part of a plan that the shape and the alignment settle.
Plan lay_out(const Problem& problem) {
  const Shape& shape = problem.shape;
  Plan plan{};
  plan.shape = shape;
  plan.dtype = problem.dtype;
  plan.walk = shape.plane >= kMinPlane ? Walk::kPlanes : Walk::kColumns;
  plan.lanes = problem.aligned ? kVectorBytes / element_bytes(problem.dtype) : 1;
  if (shape.plane > kMaxRaggedPlane && shape.plane % plan.lanes != 0) plan.lanes = 1;
  // Rows are folded together until they hold whole vectors, so 3 or 65 channels vectorise too.
  plan.width = std::lcm<int64_t>(std::max<int64_t>(shape.row_elements(), 1), plan.lanes);
  const int64_t unit = plan.walk == Walk::kColumns ? plan.width : plan.lanes;
  plan.covered = shape.elements() / unit * unit;
  return plan;
}

Plan tile(const Problem& problem, const Choice& choice) {
  Plan plan = lay_out(problem);
  plan.team = choice.team;
  plan.teams = choice.threads / choice.team;
  plan.tiles = plan.walk == Walk::kColumns ? ceil_div(plan.width / plan.lanes, plan.team)
                                           : ceil_div(plan.shape.channels, plan.teams);
  plan.splits = plan.covered > 0 ? choice.splits : 0;
  plan.evict_first = choice.evict_first;
  return plan;
}

int column_team(const Plan& layout, int wanted) {
  return static_cast<int>(std::min<int64_t>(layout.width / layout.lanes, wanted));
}

}  // namespace

Choice choose_reduction(const Problem& problem, const DeviceLimits& limits) {
  const Plan layout = lay_out(problem);
  Choice choice{256, 256, 1, false};
  int64_t steps;
  if (layout.walk == Walk::kColumns) {
    choice.team = column_team(layout, 8);
    steps = ceil_div(layout.covered / layout.width, choice.threads / choice.team);
  } else {
    const int64_t vectors = ceil_div(layout.shape.values_per_channel(), layout.lanes);
    while (choice.team > kWarpSize && vectors < choice.team * 8) choice.team /= 2;
    steps = ceil_div(vectors, choice.team);
  }
  const int64_t tiles = tile(problem, choice).tiles;
  choice.splits = std::max<int64_t>(1, std::min(2 * limits.multiprocessors / tiles, steps / 4));
  return choice;
}

Choice choose_map(const Problem& problem, const DeviceLimits&) {
  const Plan layout = lay_out(problem);
  if (layout.walk == Walk::kPlanes) return {256, 256, 1, false};
  const int team = column_team(layout, 16);
  const int64_t batches = ceil_div(layout.covered / layout.width, 256 / team * kMapBatch);
  return {256, team, std::max<int64_t>(1, batches), false};
}

Plan plan_reduction(const Problem& problem, const Choice& choice) { return tile(problem, choice); }

Plan plan_map(const Problem& problem, const Choice& choice) {
  Plan plan = tile(problem, choice);
  if (plan.walk == Walk::kPlanes) {
    // A map needs no team a channel: each block takes one run of consecutive elements.
    plan.team = choice.threads;
    plan.teams = 1;
    plan.tiles = ceil_div(plan.covered, plan.team * kMapBatch * plan.lanes);
    plan.splits = 1;
  }
  return plan;
}

}  // namespace syncnorm::kernels::batchnorm
