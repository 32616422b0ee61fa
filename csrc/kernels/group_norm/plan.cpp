#include "group_norm/plan.h"

#include <algorithm>
#include <numeric>

namespace syncnorm::kernels::group_norm {
namespace {

constexpr int kMostResidentBlocks = 16;  // on a multiprocessor, for any architecture

batch_norm::Problem one_sample(const Problem& problem) {
  const auto shape = problem.channels_last ? batch_norm::Shape{problem.plane, problem.channels, 1}
                                           : batch_norm::Shape{1, problem.channels, problem.plane};
  return {shape, problem.kernel_dtype(), problem.aligned};
}

on_chip::Choice for_one_sample(const Problem& problem, const Choice& choice, int resident) {
  const int threads = ceil_div(choice.team * choice.teams, kWarpSize) * kWarpSize;
  const auto traversal = problem.channels_last ? Traversal::kColumns : Traversal::kPlanes;
  return {traversal, threads, choice.team, choice.parts, resident, choice.teams};
}

int resident_blocks(const on_chip::Plan& tiles, const DeviceLimits& limits) {
  const int warps = resident_full_blocks(tiles.traversal) * kMaxThreads / kWarpSize;
  return std::min({warps / (tiles.threads / kWarpSize),
                   on_chip::blocks_with_room(tiles.shared_bytes, limits), kMostResidentBlocks});
}

bool fits_workspace(const on_chip::CrossBlockPlan& pooled) {
  return pooled.shape.channels * pooled.parts <= batch_norm::kWorkspacePartials &&
         (pooled.all_gather || pooled.shape.channels <= batch_norm::kWorkspaceChannels);
}

// Unless the sums don't fit the workspace, or the last blocks would take longer than a launch.
void share_parameter_gradients(OnChipPlan& plan, const Problem& problem) {
  const on_chip::Plan& tiles = plan.tiles;
  const int64_t packets = problem.samples * tiles.parts;  // of one channel
  if (plan.pooled.shape.channels * tiles.parts + problem.channels * packets >
      batch_norm::kWorkspacePartials) {
    return;
  }
  const int share = ceil_div(tiles.group_channels, tiles.parts);
  plan.share_lane_bits = on_chip::lane_bits_for(packets, share, tiles.threads);
  if (packets <= kMostPacketsInThread << plan.share_lane_bits) plan.share = share;
}

Plan with_scratch(Plan plan, bool backward, int64_t partial_sums) {
  const Problem& problem = plan.problem;
  const int64_t pair_bytes = backward ? 2 * sizeof(float) : 0;
  plan.pooled_offset = partial_sums * 2 * sizeof(double);
  const int64_t kept_groups = plan.on_chip ? 0 : problem.samples * problem.groups;
  plan.channel_sums_offset = plan.pooled_offset + kept_groups * pair_bytes;
  plan.scratch_bytes = plan.channel_sums_offset +
                       problem.channels * plan.kept_samples * plan.kept_parts * pair_bytes;
  return plan;
}

}  // namespace

int64_t least_column_team(const Problem& problem) {
  const int64_t lanes = lanes_of(problem.kernel_dtype());
  // Rows that aren't whole vectors are folded together, and a team then takes all their columns.
  const bool folded = problem.channels % lanes != 0;
  return std::lcm(folded ? problem.channels : problem.group_channels(), lanes) / lanes;
}

std::optional<on_chip::Load> load_of(const Problem& problem, bool backward, const Choice& choice,
                                     int resident, const DeviceLimits& limits) {
  return on_chip::load_of({one_sample(problem), backward, false},
                          for_one_sample(problem, choice, resident), limits);
}

std::optional<OnChipPlan> plan_on_chip(const Problem& problem, bool backward, const Choice& choice,
                                       const DeviceLimits& limits) {
  if (int64_t{choice.team} * choice.teams > kMaxThreads) return std::nullopt;
  const auto tiles = on_chip::plan_for({one_sample(problem), backward, false},
                                       for_one_sample(problem, choice, 1), limits);
  if (!tiles || tiles->group_channels % problem.group_channels() != 0) return std::nullopt;

  OnChipPlan plan{*tiles};
  // A channel's sums aren't added up over the parts.
  plan.tiles.lane_bits =
      on_chip::lane_bits_for(tiles->merge_items, tiles->group_channels, tiles->threads);
  plan.group_channels = problem.group_channels();
  plan.resident = resident_blocks(*tiles, limits);
  const int blocks = plan.resident * limits.multiprocessors;
  plan.tiles_at_once = blocks / choice.parts;
  plan.by_sample_tiles = SmallDivisor(tiles->groups);
  plan.by_group_channels = SmallDivisor(plan.group_channels);
  const int64_t bytes =
      problem.samples * problem.channels * problem.plane * element_bytes(problem.kernel_dtype());
  plan.tiles.evict_result = on_chip::outgrows_l2(bytes, limits);

  const int tile_groups = tiles->group_channels / plan.group_channels;
  const int64_t all_tiles = problem.samples * tiles->groups;
  if (plan.tiles_at_once == 0 || all_tiles * tile_groups * choice.parts > 1 << 30) {
    return std::nullopt;
  }
  // A sample's last tile may have fewer groups. Those that it lacks add up to nothing.
  plan.pooled = {{1, all_tiles * tile_groups, 1},
                 1. * plan.group_channels * problem.plane,
                 tiles->threads,
                 tile_groups,
                 static_cast<int>(all_tiles),
                 choice.parts};
  plan.pooled.arrange(plan.group_channels, blocks);
  if (choice.parts > 1 && !fits_workspace(plan.pooled)) return std::nullopt;
  if (backward && !problem.modulated) share_parameter_gradients(plan, problem);
  return plan;
}

batch_norm::Problem staged_problem(const Problem& problem, bool whole_groups) {
  batch_norm::Problem staged = one_sample(problem);
  if (problem.channels_last) {
    staged.samples = problem.samples;
  } else {
    const int64_t joined = whole_groups ? problem.group_channels() : 1;
    staged.shape = {1, problem.samples * problem.channels / joined, problem.plane * joined};
  }
  // Then no element lies past the last vector.
  staged.aligned &= staged.shape.elements() % lanes_of(staged.dtype) == 0;
  return staged;
}

Plan plan_small_planes(const Problem& problem, bool backward, const DeviceLimits& limits) {
  constexpr int64_t kLongestRun = 32, kBusyThreads = 4096;  // the latter on a multiprocessor
  const int64_t filling =
      problem.samples * problem.channels / (kBusyThreads * limits.multiprocessors);
  // A run's samples share their parameters.
  const int run = problem.modulated ? 1 : std::clamp<int64_t>(filling, 1, kLongestRun);
  const int64_t runs = ceil_div(problem.samples, run);
  return with_scratch({problem, {}, {}, run, run > 1 ? 1 : runs, run > 1 ? runs : 1}, backward, 0);
}

Plan plan_of(const Problem& problem, bool backward, const OnChipPlan& on_chip) {
  const int64_t kept_samples = on_chip.share > 0 ? 0 : problem.samples;
  return with_scratch({problem, on_chip, {}, 0, kept_samples, on_chip.tiles.parts}, backward, 0);
}

Plan plan_of(const Problem& problem, bool backward, const batch_norm::Plan& reduction,
             const DeviceLimits& limits) {
  constexpr int kMostSamplesInThread = 16;
  const batch_norm::Problem mapped = staged_problem(problem);
  const int64_t channels = reduction.samples * reduction.shape.channels;
  const StagedPlan staged{
      reduction, plan_map(mapped, choose_map(mapped, limits)),
      channels / (problem.samples * problem.groups),
      backward && !problem.modulated && problem.samples <= kMostSamplesInThread};
  return with_scratch({problem, {}, staged, 0, problem.samples, 1}, backward,
                      channels * reduction.partials_per_channel());
}

}  // namespace syncnorm::kernels::group_norm
