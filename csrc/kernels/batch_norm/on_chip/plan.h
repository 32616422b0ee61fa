// How one launch sums a tensor and then maps it, keeping it in shared memory in between.
//
// Channels are independent, so they are taken in *groups*, in order, and only the groups under way
// need to fit on chip. A group is divided into `parts`, one for each *worker* block. In a block,
// each channel has a *lane group*: a few threads of one warp, which add up its sums.
#pragma once

#include <optional>

#include "batch_norm/comm/workspace.h"
#include "batch_norm/problem.h"

namespace syncnorm::kernels::batch_norm::on_chip {

constexpr int kResidentThreads = 512;  // their registers leave no room for more on a multiprocessor
constexpr int kTableEntryBytes = 40;   // for each channel of a group
constexpr int kMergeRows = 8;          // threads' sums are merged in float32 this many at a time
constexpr int kNarrowTeam = 8;         // columns: teams that divide it are merged by shuffles
constexpr int kRoundVectors = 4;       // of the main tensors, which a thread handles together
constexpr int kRoundsAhead = 2;        // in flight beside the one that is awaited

struct Task {
  Problem problem;
  bool backward;
  bool has_side;  // a further tensor is read: the residual or the output

  int tensors() const { return 1 + backward + has_side; }
};

// What tuning may vary. Every choice that gives a plan gives a correct one.
struct Choice {
  Traversal traversal;
  int threads;  // a multiple of the warp's
  int team;     // threads side by side: across a group's columns, or along one channel's planes
  int parts;
  int resident;   // blocks that are to share a multiprocessor's shared memory
  int teams = 0;  // or as many as the threads make
};

// The part of a plan that the cross-block reduction follows.
struct CrossBlockPlan {
  Shape shape;
  double count;  // of a channel's values
  int threads;
  int group_channels, groups, parts;

  int lane_bits;    // a lane group has 2^this threads
  bool all_gather;  // each block adds up all of its group's parts, which saves a hop
  int share;        // otherwise, the channels that one block adds up, from the last block on
  int max_polls;    // of a missing packet, before a block takes the slow path

  // Sets those four, for lane groups that each add up `items` of their own block's sums too.
  void arrange(int items, int resident_blocks);

  SYNCNORM_HOST_DEVICE int workers() const { return groups * parts; }
  SYNCNORM_HOST_DEVICE int channels_in(int group) const {
    const int left = static_cast<int>(shape.channels) - group * group_channels;
    return left < group_channels ? left : group_channels;
  }
};

struct Plan : CrossBlockPlan {
  DType dtype;
  Traversal traversal;
  int team, teams;

  int extent;  // what a group's parts divide: the matrix's rows, or a channel's vectors
  int stride;  // how many of those in one step
  int steps;   // vectors of each tensor in a thread; some threads have one fewer

  uint32_t width;  // elements in a row; for kColumns, one of the matrix, which is whole vectors
  int folds;       // kColumns: rows of the shape in one row of the matrix
  int plane_span;  // kPlanes: the elements of the most vectors that one plane touches

  int prefetching_groups;  // the first groups, whose blocks' places are taken by later ones
  uint32_t to_successor;   // elements from such a group to that later one
  bool evict_result;       // the result is too large for L2, so it shouldn't displace other data

  bool narrow;       // kColumns: the team divides kNarrowTeam
  int merge_groups;  // kColumns: a block's sums for each column, for the lane groups to add up
  int merge_items;   // the same for each channel

  int tensor_bytes, step_bytes;                    // of the shared-memory cache
  int scratch_offset, table_offset, shared_bytes;  // the cache comes first
  SmallDivisor by_parts, by_team, by_plane_vectors, by_plane, by_row, by_columns;
};

// For a block's lane groups, one for each of `channels`, that each add up this many values.
int lane_bits_for(int values, int channels, int threads);

// How many blocks that each take this much dynamic shared memory fit a multiprocessor.
int blocks_with_room(int shared_bytes, const DeviceLimits& limits);

// L2 keeps about as much as the shared memories do.
inline bool outgrows_l2(int64_t bytes, const DeviceLimits& limits) {
  return bytes > int64_t{limits.shared_bytes} * limits.multiprocessors;
}

// Whether there can be any plan. The staged kernels take the rest: an array that is empty,
// misaligned, not whole vectors, beyond 32-bit offsets or over kWorkspaceChannels channels.
bool is_eligible(const Problem& problem);

// How much work a choice gives each thread, whether or not it fits on chip.
struct Load {
  int groups, steps;
  int room;  // the most steps that fit, at least one
};

SYNCNORM_API std::optional<Load> load_of(const Task& task, const Choice& choice,
                                         const DeviceLimits& limits);

SYNCNORM_API std::optional<Plan> plan_for(const Task& task, const Choice& choice,
                                          const DeviceLimits& limits);
// None where the staged kernels are faster.
SYNCNORM_API std::optional<Choice> choose(const Task& task, const DeviceLimits& limits);

}  // namespace syncnorm::kernels::batch_norm::on_chip
