#include "batch_norm/on_chip/plan.h"

#include <algorithm>
#include <numeric>

namespace syncnorm::kernels::batch_norm::on_chip {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 31;
constexpr int kReservedBytes = 1024;  // of shared memory, which CUDA takes for each block
constexpr int kStaticBytes = sizeof(SharedLine);  // the kernel's own, and the gap after them

// A team's vectors must hold whole channels, and all of them where rows are folded together.
bool divide_columns(Plan& plan, int lanes) {
  const Shape& shape = plan.shape;
  const int columns = plan.team * lanes;
  plan.folds = lanes / std::gcd<int64_t>(shape.row_elements(), lanes);
  plan.width = plan.folds * shape.row_elements();
  const bool whole = plan.folds == 1 ? columns % shape.plane == 0 : columns == int64_t{plan.width};
  if (!whole || columns > int64_t{plan.width}) return false;
  plan.group_channels = columns / (plan.folds * shape.plane);
  plan.extent = shape.rows / plan.folds;
  plan.stride = plan.parts * plan.teams;
  plan.narrow = kNarrowTeam % plan.team == 0;
  plan.merge_groups = plan.narrow ? plan.threads / plan.team / (kWarpSize / kNarrowTeam)
                                  : ceil_div(plan.teams, kMergeRows);
  plan.merge_items = plan.merge_groups * plan.folds * shape.plane;
  plan.by_plane = SmallDivisor(shape.plane);
  plan.by_row = SmallDivisor(std::min<int64_t>(shape.row_elements(), columns));
  plan.by_columns = SmallDivisor(columns);
  return true;
}

bool divide_planes(Plan& plan, int lanes) {
  const Shape& shape = plan.shape;
  const bool fits_warps = plan.team % kWarpSize == 0 || kWarpSize % plan.team == 0;
  if (shape.plane < lanes || shape.plane > kMostElements / 2 || !fits_warps) return false;
  const int64_t largest_skew = lanes - std::gcd<int64_t>(shape.plane, lanes);
  const int vectors = ceil_div(largest_skew + shape.plane, lanes);
  plan.group_channels = plan.teams;
  plan.width = shape.row_elements();
  plan.plane_span = vectors * lanes;
  plan.extent = shape.rows * vectors;
  plan.stride = plan.parts * plan.team;
  plan.merge_items = ceil_div(plan.team, kWarpSize);
  plan.by_plane_vectors = SmallDivisor(vectors);
  return true;
}

int whole_vectors(int bytes) { return ceil_div(bytes, kVectorBytes) * kVectorBytes; }

// The offsets leave out the shared-memory cache, which arrange_cache then puts before the rest.
std::optional<Plan> divide(const Task& task, const Choice& choice) {
  const Shape& shape = task.problem.shape;
  const int lanes = lanes_of(task.problem.dtype);
  if (!is_eligible(task.problem) || shape.channels * choice.parts > kWorkspacePartials ||
      choice.team > choice.threads) {
    return std::nullopt;
  }
  Plan plan{};
  plan.shape = shape;
  plan.count = shape.values_per_channel();
  plan.dtype = task.problem.dtype;
  plan.traversal = choice.traversal;
  plan.threads = choice.threads;
  plan.team = choice.team;
  plan.teams = choice.teams ? choice.teams : choice.threads / choice.team;
  plan.parts = choice.parts;
  const bool columns = plan.traversal == Traversal::kColumns;
  if (!(columns ? divide_columns : divide_planes)(plan, lanes)) return std::nullopt;
  if (plan.group_channels > plan.threads) return std::nullopt;
  plan.groups = ceil_div(shape.channels, plan.group_channels);
  plan.steps = ceil_div(plan.extent, plan.stride);

  plan.tensor_bytes = plan.threads * kVectorBytes;
  plan.step_bytes = task.tensors() * plan.tensor_bytes;
  const int accumulator_bytes = (task.backward ? 2 : 3) * sizeof(float);
  const int item_bytes = 2 * (task.backward ? sizeof(float) : sizeof(double));
  const int gaps = plan.group_channels / lanes;  // see `spread`
  const int threads_sums = columns && !plan.narrow ? plan.threads * lanes * accumulator_bytes : 0;
  const int items = plan.group_channels * plan.merge_items + gaps;
  plan.table_offset = threads_sums + whole_vectors(items * item_bytes);
  plan.shared_bytes =
      plan.table_offset + whole_vectors((plan.group_channels + gaps) * kTableEntryBytes);
  return plan;
}

int room_for_steps(const Plan& divided, int resident, const DeviceLimits& limits) {
  const int block = (limits.shared_bytes + kReservedBytes) / resident - kReservedBytes;
  return std::max(block - kStaticBytes - divided.shared_bytes, 0) / divided.step_bytes;
}

void arrange_cache(Plan& plan) {
  plan.scratch_offset = plan.steps * plan.step_bytes;
  plan.table_offset += plan.scratch_offset;
  plan.shared_bytes += plan.scratch_offset;
}

void arrange_prefetch(Plan& plan, int resident_blocks) {
  const int at_once = resident_blocks / plan.parts;
  const int64_t group_elements = plan.group_channels * plan.shape.plane;
  const int full_groups = plan.shape.channels / plan.group_channels;
  if (at_once == 0 || at_once >= full_groups) return;
  plan.prefetching_groups = full_groups - at_once;
  plan.to_successor = at_once * group_elements;
}

}  // namespace

// Doubling a lane group adds a round of shuffles, which costs about as much as a batch of loads.
int lane_bits_for(int values, int channels, int threads) {
  int bits = 0;
  while (kPacketBatch << bits < values && 1 << bits < kWarpSize &&
         channels << (bits + 1) <= threads) {
    ++bits;
  }
  return bits;
}

void CrossBlockPlan::arrange(int items, int resident_blocks) {
  lane_bits = lane_bits_for(std::max(items, parts), group_channels, threads);
  all_gather = parts <= kPacketBatch << lane_bits;
  share = ceil_div(group_channels, parts);
  // A small group's last blocks start when an earlier group ends. A large one's may never do so.
  max_polls = 2 * parts > resident_blocks ? 64 : 256;
}

int blocks_with_room(int shared_bytes, const DeviceLimits& limits) {
  return (limits.shared_bytes + kReservedBytes) / (shared_bytes + kStaticBytes + kReservedBytes);
}

bool is_eligible(const Problem& problem) {
  const int64_t elements = problem.shape.elements();
  return problem.aligned && elements > 0 && elements <= kMostElements &&
         elements % lanes_of(problem.dtype) == 0 && problem.shape.channels <= kWorkspaceChannels;
}

std::optional<Load> load_of(const Task& task, const Choice& choice, const DeviceLimits& limits) {
  const auto plan = divide(task, choice);
  const int room = plan ? room_for_steps(*plan, choice.resident, limits) : 0;
  if (room == 0) return std::nullopt;
  return Load{plan->groups, plan->steps, room};
}

std::optional<Plan> plan_for(const Task& task, const Choice& choice, const DeviceLimits& limits) {
  auto plan = divide(task, choice);
  if (!plan || plan->steps > room_for_steps(*plan, choice.resident, limits)) return std::nullopt;
  arrange_cache(*plan);

  const int resident_blocks = choice.resident * limits.multiprocessors;
  plan->arrange(plan->merge_items, resident_blocks);
  arrange_prefetch(*plan, resident_blocks);
  const int64_t bytes = plan->shape.elements() * element_bytes(plan->dtype);
  plan->evict_result = outgrows_l2(bytes, limits) && plan->traversal == Traversal::kPlanes;
  plan->by_parts = SmallDivisor(plan->parts);
  plan->by_team = SmallDivisor(plan->team);
  return plan;
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
