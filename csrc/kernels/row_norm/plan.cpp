#include "row_norm/plan.h"

#include <algorithm>

namespace syncnorm::kernels::row_norm {
namespace {

int64_t chunks_in_row(const Problem& problem) {
  return problem.shape.width / lanes_of(problem.format);
}

// The smallest size of team with at least this many threads.
int team_of(int64_t threads) {
  if (threads > kWarpSize) return static_cast<int>(ceil_div(threads, kWarpSize) * kWarpSize);
  int team = 1;
  while (team < threads) team *= 2;
  return team;
}

// The smallest cluster whose blocks of `capacity` chunks hold a row, or else the GPU's largest.
int cluster_for(const Problem& problem, int64_t capacity, const DeviceLimits& limits) {
  int cluster = 1;
  while (cluster * capacity < chunks_in_row(problem) && cluster < kMaxCluster &&
         limits.resident_clusters[2 * cluster] > 0) {
    cluster *= 2;
  }
  return cluster;
}

// With few rows, the time is that of one block, so each row is spread over idle multiprocessors.
int cluster_for_few_rows(const Problem& problem, int cluster, const DeviceLimits& limits) {
  constexpr int kFewestChunksInSlice = 128, kLargestWorthwhile = 4;
  if (2 * kLargestWorthwhile * problem.shape.rows > limits.multiprocessors) return cluster;
  while (cluster < kLargestWorthwhile && limits.resident_clusters[2 * cluster] > 0 &&
         chunks_in_row(problem) >= 2 * cluster * kFewestChunksInSlice) {
    cluster *= 2;
  }
  return cluster;
}

// Backward divides the rows as forward does, and adds its tables and its ring.
Plan with_ring(const Problem& problem, const Choice& choice) {
  Plan plan = plan_forward(problem, choice);
  const int chunks = backward_chunks(problem.format), lanes = lanes_of(problem.format);
  const int slot_bytes = std::min(lanes * 4, kVectorBytes);
  const int table_bytes = chunks * lanes * 4 * std::max<int>(plan.team, kWarpSize);
  plan.tables_offset = ceil_div(plan.shared_bytes, sizeof(SharedLine)) * sizeof(SharedLine);
  plan.tables = problem.tables;
  plan.ring_offset = plan.tables_offset + problem.tables * table_bytes;
  // A thread's slots for each array, and 8 bytes for its row's statistics.
  plan.thread_stage_bytes = problem.streams * chunks * slot_bytes + 8;
  plan.stage_bytes = plan.threads() * plan.thread_stage_bytes;
  plan.stages = choice.stages;
  plan.shared_bytes = plan.ring_offset + plan.stages * plan.stage_bytes;
  return plan;
}

// A block stays within one segment. Where the segments don't divide the `resident` groups of blocks
// evenly, a few waves of shorter blocks leave fewer multiprocessors idle than one wave does.
int64_t groups_in_segment(const Plan& plan, int64_t resident) {
  constexpr int kMostWaves = 4, kTurnsToStartAndEnd = 3;
  const int64_t segments = plan.shape.segments, turns = ceil_div(plan.segment_rows, plan.teams);
  if (segments == 1) return std::min(turns, resident);
  const auto time_of = [&](int64_t groups) {
    return ceil_div(groups * segments, resident) * (ceil_div(turns, groups) + kTurnsToStartAndEnd);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t groups = std::clamp<int64_t>(waves * resident / segments, 1, turns);
    if (time_of(groups) < time_of(best)) best = groups;
  }
  return best;
}

}  // namespace

// A multiprocessor should hold several blocks, so that some load while others sum or store.
Choice choose_forward(const Problem& problem, const DeviceLimits& limits) {
  constexpr int kSmallBlock = 128, kClusterBlock = 256, kLargeBlock = 512;
  const int64_t in_row = chunks_in_row(problem);
  const int chunks = forward_chunks(problem.format);
  // Of a greedy kernel, only one large block would fit.
  const int largest = problem.greedy ? kClusterBlock : kLargeBlock;
  // The scales leave few instructions to spare, and a warp runs them all however few of its
  // registers hold values. With a chunk more, one warp takes 1152 columns in place of two.
  constexpr int kChunksOfOverhead = 3;
  const auto cost_with = [&](int each) {
    return team_of(ceil_div(in_row, each)) * (each + kChunksOfOverhead);
  };
  if (problem.may_be_long && in_row <= chunks * largest &&
      cost_with(chunks + 1) < cost_with(chunks)) {
    return {chunks + 1, std::max(team_of(ceil_div(in_row, chunks + 1)), kSmallBlock), 1};
  }
  const int cluster =
      in_row <= chunks * largest ? 1 : cluster_for(problem, chunks * kClusterBlock, limits);
  const int64_t needed = ceil_div(in_row, cluster * chunks);
  if (needed > (problem.greedy ? kMaxGreedyThreads : kMaxForwardThreads)) {
    return {chunks, kMaxLoopingThreads, cluster};
  }
  return {chunks, std::max(team_of(needed), kSmallBlock), cluster};
}

// One block a multiprocessor leaves the fewest partial sums. Its ring keeps the loads in flight;
// a deeper one takes longer to fill and to drain, and gains no bandwidth.
Choice choose_backward(const Problem& problem, const DeviceLimits& limits) {
  constexpr int kChunksInFlight = 72 * 1024 / kVectorBytes;
  Choice choice{backward_chunks(problem.format), kMaxBackwardThreads, 1, 2};
  for (;; choice.threads /= 2) {
    const int capacity = choice.chunks * choice.threads;
    choice.cluster = cluster_for_few_rows(problem, cluster_for(problem, capacity, limits), limits);
    if (choice.cluster * capacity < chunks_in_row(problem)) choice.cluster = 1;
    const Plan plan = with_ring(problem, choice);
    if (plan.shared_bytes > limits.shared_bytes) continue;
    const int room = (limits.shared_bytes - plan.ring_offset) / plan.stage_bytes;
    const int64_t chunks_in_stage =
        problem.streams * plan.teams * ceil_div(chunks_in_row(problem), plan.slices);
    const int wanted = std::clamp<int64_t>(kChunksInFlight / chunks_in_stage, 2, kMaxStages);
    choice.stages = std::min(room, wanted);
    return choice;
  }
}

Plan plan_forward(const Problem& problem, const Choice& choice) {
  const Shape& shape = problem.shape;
  const int64_t chunks = chunks_in_row(problem);
  Plan plan{};
  plan.shape = shape;
  plan.format = problem.format;
  plan.is_flat = problem.is_flat;
  plan.cluster = choice.cluster;
  while (1u << plan.cluster_bits < plan.cluster) ++plan.cluster_bits;
  plan.slices = choice.cluster * ceil_div(chunks, choice.cluster * choice.threads * choice.chunks);

  const int64_t in_slice = ceil_div(chunks, plan.slices);
  // Threads side by side should cover whole 32-byte sectors, and those of a cluster whole warps.
  const int64_t narrowest = plan.cluster > 1 ? kWarpSize : std::min<int64_t>(in_slice, 4);
  plan.team = team_of(std::max(ceil_div(in_slice, choice.chunks), narrowest));
  plan.teams = plan.slices > 1 ? 1 : choice.threads / plan.team;
  plan.span = ceil_div(in_slice, plan.team) * plan.team * lanes_of(problem.format);
  plan.filled_slices = ceil_div(shape.width, plan.span);
  plan.last_span = shape.width - int64_t{plan.filled_slices - 1} * plan.span;
  plan.groups = ceil_div(shape.rows, plan.teams);

  plan.parts = plan.cluster * ceil_div(plan.team, kWarpSize);
  plan.part_lanes = team_of(std::min<int>(plan.parts, kWarpSize));
  plan.inverse_width = static_cast<float>(1. / shape.width);
  if (shape.inner < shape.rows && shape.rows <= kMaxNestedRows) {
    plan.by_inner = SmallDivisor(shape.inner);
    plan.by_middle = SmallDivisor(shape.middle);
  }
  if (shape.segments > 1) plan.by_segments = Divisor(shape.segments);
  // Two mbarriers, and two buffers of four floats for each warp of the cluster.
  plan.shared_bytes = 16 + 32 * plan.cluster * plan.threads() / kWarpSize;
  return plan;
}

Plan plan_backward(const Problem& problem, const Choice& choice, const DeviceLimits& limits) {
  Plan plan = with_ring(problem, choice);
  const int64_t resident_blocks =
      limits.resident_clusters[plan.cluster] * plan.cluster * choice.blocks_per_multiprocessor;
  const Shape& shape = problem.shape;
  plan.segment_rows = shape.rows / shape.segments;
  plan.segment_step = shape.interleaved ? 1 : plan.segment_rows;
  plan.row_step = shape.interleaved ? shape.segments : 1;
  const int64_t groups =
      groups_in_segment(plan, std::max<int64_t>(1, resident_blocks / plan.slices));
  plan.groups = groups * shape.segments;
  const int64_t teams = groups * plan.teams;
  plan.turn_step = teams * plan.row_step;
  plan.team_rows = plan.segment_rows / teams;
  plan.longer_teams = plan.segment_rows % teams;
  return plan;
}

}  // namespace syncnorm::kernels::row_norm
