#include "batch_norm/staged/plan.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace syncnorm::kernels::batch_norm {
namespace {

// The part of a plan that the shape and the alignment settle.
Plan lay_out(const Problem& problem) {
  const Shape& shape = problem.shape;
  Plan plan{};
  plan.shape = shape;
  plan.samples = problem.samples;
  plan.dtype = problem.dtype;
  plan.traversal = shape.plane >= kMinPlane ? Traversal::kPlanes : Traversal::kColumns;
  plan.lanes = problem.aligned ? lanes_of(problem.dtype) : 1;
  if (shape.plane > kMaxRaggedPlane && shape.plane % plan.lanes != 0) plan.lanes = 1;
  if (problem.samples > 1 && shape.elements() % plan.lanes != 0) plan.lanes = 1;
  // Rows are folded together until they hold whole vectors, so 3 or 65 channels vectorise too.
  plan.folds = plan.lanes / std::gcd<int64_t>(shape.row_elements(), plan.lanes);
  plan.width = plan.folds * shape.row_elements();
  const int64_t largest_skew = plan.lanes - std::gcd<int64_t>(shape.plane, plan.lanes);
  plan.plane_vectors = ceil_div(largest_skew + shape.plane, plan.lanes);
  const int64_t unit = plan.traversal == Traversal::kColumns ? plan.width : plan.lanes;
  plan.covered = shape.elements() / unit * unit;
  return plan;
}

Plan tile(Plan plan, const Choice& choice) {
  plan.cluster = choice.clustered ? choice.splits : 1;
  plan.team = choice.team;
  plan.teams = choice.threads / choice.team;
  plan.sample_tiles = ceil_div(plan.width / plan.lanes, plan.team);
  plan.tiles = plan.traversal == Traversal::kColumns ? plan.samples * plan.sample_tiles
                                                     : ceil_div(plan.shape.channels, plan.teams);
  return plan;
}

Plan with_divisors(Plan plan) {
  plan.by_channels = Divisor(plan.shape.channels);
  plan.by_plane = Divisor(plan.shape.plane);
  plan.by_row = Divisor(plan.shape.row_elements());
  plan.by_plane_vectors = Divisor(plan.plane_vectors);
  plan.by_tiles = Divisor(plan.tiles);
  plan.by_sample_tiles = Divisor(plan.sample_tiles);
  plan.by_splits = Divisor(plan.splits);
  return plan;
}

// A small input's time depends on how many instructions a block runs, and not on its bytes.
bool is_small(const Plan& layout, const DeviceLimits& limits) {
  constexpr int kVectorsInMultiprocessor = 4096;
  return layout.samples * layout.covered / layout.lanes <=
         int64_t{kVectorsInMultiprocessor} * limits.multiprocessors;
}

// Tiles of equal width, up to 256 bytes. Wider ones leave more partial sums and need more constants
// a block; those under 128 bytes split cache lines between blocks.
int even_column_team(const Plan& layout, const DeviceLimits& limits) {
  const int64_t vectors = layout.width / layout.lanes;
  const int widest = layout.lanes == 1                              ? kMaxColumnTeam
                     : is_small(layout, limits) && vectors % 8 == 0 ? 8
                                                                    : 16;
  return static_cast<int>(ceil_div(vectors, ceil_div(vectors, widest)));
}

// As many splits as fill `blocks` and no more, since a second, part-filled wave costs a whole one.
Choice split_to_fill(const Plan& layout, Choice choice, int64_t blocks, int64_t most) {
  choice.splits = std::max<int64_t>(1, std::min(blocks / tile(layout, choice).tiles, most));
  return choice;
}

// A split's sums need merging, so it pays only where each thread is left with this many vectors.
constexpr int kVectorsWorthAThread = 4;

// A cluster spares the second kernel. But it has few blocks, which the GPU spreads unevenly, so it
// pays only where each has little to read.
std::optional<Choice> choose_cluster(const Plan& layout, const DeviceLimits& limits) {
  constexpr int kMostVectorsInBlock = 1792;
  if (limits.resident_clusters[kMaxCluster] == 0) return {};
  if (layout.lanes == 1 || layout.width != layout.shape.channels || layout.samples > 1) return {};
  const int clusters = limits.multiprocessors / kMaxCluster;
  const int64_t vectors = layout.width / layout.lanes;
  int team = 2;  // a whole sector
  while (team < kMaxClusteredTeam && 2 * vectors > team * clusters) team *= 2;
  const int64_t tiles = ceil_div(vectors, team);
  const int64_t in_block = ceil_div(layout.shape.rows, kMaxCluster) * team;
  if (in_block > kMostVectorsInBlock || tiles > kResidentColumnBlocks * clusters) return {};
  const int threads = kMaxColumnReductionThreads / (tiles > clusters ? 2 : 1);
  return Choice{threads, team, kMaxCluster, kMapBatch, true};
}

Choice choose_column_reduction(const Plan& layout, const DeviceLimits& limits) {
  const int64_t rows = layout.covered / layout.width;
  const int64_t blocks = kResidentColumnBlocks * limits.multiprocessors;
  const int team = even_column_team(layout, limits);
  const int64_t steps = ceil_div(rows, kMaxColumnReductionThreads / team);
  const Choice whole{kMaxColumnReductionThreads, team, 1};
  if (split_to_fill(layout, whole, blocks, steps / kVectorsWorthAThread).splits == 1) return whole;
  // Once there is a second kernel, thinner splits cost nothing more.
  return choose_cluster(layout, limits).value_or(split_to_fill(layout, whole, blocks, steps / 2));
}

Choice choose_plane_reduction(const Plan& layout, int multiprocessors, int resident_threads) {
  constexpr int kMostThreads = 1024;  // on a multiprocessor, as the rules below were tuned
  const Shape& shape = layout.shape;
  const auto gpu_threads = [&](int block) {
    return int64_t{std::min(resident_threads, kMostThreads) / block * block} * multiprocessors;
  };
  const int64_t useful = ceil_div(shape.rows * layout.plane_vectors, kVectorsWorthAThread);

  if (shape.channels <= multiprocessors && useful > kMaxThreads) {
    // Several channels a block make fewer tiles, whose splits can match the GPU more closely.
    constexpr int kThreads = 256;
    const int team = kThreads / std::gcd<int64_t>(shape.channels, 4);
    return split_to_fill(layout, {kThreads, team, 1}, gpu_threads(kThreads) / kThreads,
                         ceil_div(useful, team));
  }
  const auto fits_one_wave = [&](int team) {
    return team * shape.channels <= gpu_threads(std::max(team, kMinPlaneThreads));
  };
  int team = kWarpSize;
  while (team < std::min<int64_t>(useful, kMaxThreads) && fits_one_wave(2 * team)) team *= 2;
  // Small blocks leave every multiprocessor equally full, so the next kernel's spread evenly too.
  return {std::max(team, kMinPlaneThreads), team, 1};
}

}  // namespace

Choice choose_reduction(const Problem& problem, const DeviceLimits& limits,
                        ResidentThreads resident_threads) {
  const Plan layout = lay_out(problem);
  return layout.traversal == Traversal::kColumns
             ? choose_column_reduction(layout, limits)
             : choose_plane_reduction(layout, limits.multiprocessors,
                                      resident_threads(layout, limits.device));
}

// The end of an input is in L2 when the layer before has written it, and the map starts there. So
// the rest must not displace it. A line that both of L2's partitions read takes room in both.
double streamed_share(const Problem& problem, const DeviceLimits& limits, int tensors) {
  const double bytes =
      1. * tensors * problem.samples * problem.shape.elements() * element_bytes(problem.dtype);
  const double kept = limits.l2_bytes / 2;
  return bytes > kept ? 1. - kept / bytes : 0.;
}

// Small blocks that do one batch each beat large or persistent ones: they free their registers, and
// new loads start, a little at a time.
Choice choose_map(const Problem& problem, const DeviceLimits& limits) {
  constexpr int kThreads = 128;
  const Plan layout = lay_out(problem);
  if (layout.traversal == Traversal::kColumns) {
    // A small input is done sooner with fewer constants for each thread to work out.
    const int threads = is_small(layout, limits) ? 2 * kThreads : kThreads;
    return {threads, even_column_team(layout, limits), 1};
  }
  // An input that leaves the GPU mostly idle is done sooner by more threads with less to do.
  const int64_t threads = layout.covered / (layout.lanes * kMapBatch);
  const bool idle = threads < int64_t{2} * kThreads * limits.multiprocessors;
  return {kThreads, kThreads, 1, idle ? kMapBatch / 2 : kMapBatch};
}

Plan plan_reduction(const Problem& problem, const Choice& choice) {
  Plan plan = tile(lay_out(problem), choice);
  plan.splits = plan.covered > 0 ? choice.splits : 0;
  plan.sums = choice.counts ? 3 : 2;
  const double steps = 1. * plan.covered / plan.width / (choice.splits * plan.teams);
  plan.streamed = choice.streamed;
  plan.streamed_steps = static_cast<int>(std::min(choice.streamed * steps, 0x1p30));
  return with_divisors(plan);
}

Plan plan_map(const Problem& problem, const Choice& choice) {
  Plan plan = tile(lay_out(problem), choice);
  plan.batch = choice.batch;
  if (plan.traversal == Traversal::kColumns) {
    plan.splits = ceil_div(plan.covered / plan.width, plan.teams * kMapBatch);
  } else {
    // A map needs no team a channel: each block takes one run of consecutive elements.
    plan.team = choice.threads;
    plan.teams = 1;
    plan.tiles = ceil_div(plan.covered, plan.team * plan.batch * plan.lanes);
    plan.splits = 1;
  }
  return with_divisors(plan);
}

}  // namespace syncnorm::kernels::batch_norm
