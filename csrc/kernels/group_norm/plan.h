// How a direction of group norm is divided among launches, blocks and threads.
//
// In one launch, a *tile* is one or more whole groups of one sample. It is what batch norm's
// on-chip kernel calls a group, and is likewise divided into parts, one for each block.
#pragma once

#include <optional>

#include "batch_norm/on_chip/plan.h"
#include "batch_norm/staged/plan.h"
#include "group_norm/problem.h"

namespace syncnorm::kernels::group_norm {

namespace on_chip = batch_norm::on_chip;
using batch_norm::Traversal;

constexpr int kMaxThreads = on_chip::kResidentThreads;
constexpr int kMostPacketsInThread = 8;  // of the parameters' sums

// Blocks of kMaxThreads that fit a multiprocessor's registers. Over columns, each lane of a thread
// has sums and constants of its own.
constexpr int resident_full_blocks(Traversal traversal) {
  return traversal == Traversal::kPlanes ? 2 : 1;
}

// What tuning may vary. Every choice that gives a plan gives a correct one.
struct Choice {
  int team;   // threads side by side: across a tile's columns, or along one channel's plane
  int teams;  // the rows that a block reads at once, or a tile's channels
  int parts;
};

struct OnChipPlan {
  on_chip::Plan tiles;  // of one sample
  // Its channels are the norm's groups, and its groups are all samples' tiles.
  on_chip::CrossBlockPlan pooled;
  int group_channels;
  int resident;       // blocks on a multiprocessor
  int tiles_at_once;  // on the GPU
  SmallDivisor by_sample_tiles, by_group_channels;

  // In backward, the last sample's blocks may add up the parameters' gradients, which spares a
  // launch. Each takes `share` of its tile's channels. With 0, a second kernel does it.
  int share, share_lane_bits;

  SYNCNORM_HOST_DEVICE bool uses_workspace() const { return tiles.parts > 1 || share > 0; }
};

struct StagedPlan {
  batch_norm::Plan reduction, map;
  int64_t pooled;     // the reduction's channels in one group
  bool adds_samples;  // in backward, the map's tail blocks add up the parameters' gradients
};

struct Plan {
  Problem problem;
  // With neither, the planes are small.
  std::optional<OnChipPlan> on_chip;
  std::optional<StagedPlan> staged;
  int run;  // with small planes, the samples that a thread maps

  // Backward leaves each channel `kept_parts` sums for each of `kept_samples`, for the parameters'
  // gradients. Runs of several samples count as the parts of one.
  int64_t kept_samples, kept_parts;

  // The scratch memory begins with the reduction's partial sums. Backward then has two floats for
  // each group, except in one launch, and those sums.
  int64_t pooled_offset, channel_sums_offset, scratch_bytes;
};

SYNCNORM_API std::optional<OnChipPlan> plan_on_chip(const Problem& problem, bool backward,
                                                    const Choice& choice,
                                                    const DeviceLimits& limits);

// A choice's steps in one part, the tiles of a sample, and the room with `resident` blocks on a
// multiprocessor.
std::optional<on_chip::Load> load_of(const Problem& problem, bool backward, const Choice& choice,
                                     int resident, const DeviceLimits& limits);

// The vectors of a row of a channels_last sample that hold the fewest whole groups.
SYNCNORM_API int64_t least_column_team(const Problem& problem);

// None where the stages are faster.
std::optional<OnChipPlan> choose_on_chip(const Problem& problem, bool backward,
                                         const DeviceLimits& limits);

// The problem as batch norm's stages see it, with a channel for each sample and channel. With
// `whole_groups`, there is one for each group instead, if its elements lie together.
batch_norm::Problem staged_problem(const Problem& problem, bool whole_groups = false);

Plan plan_small_planes(const Problem& problem, bool backward, const DeviceLimits& limits);
SYNCNORM_API Plan plan_of(const Problem& problem, bool backward, const OnChipPlan& on_chip);
Plan plan_of(const Problem& problem, bool backward, const batch_norm::Plan& reduction,
             const DeviceLimits& limits);

}  // namespace syncnorm::kernels::group_norm
