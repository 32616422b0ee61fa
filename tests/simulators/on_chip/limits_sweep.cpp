#include "limits_sweep.h"

#include "batch_norm/on_chip/cross_block.cuh"
#include "batch_norm/on_chip/traversals.cuh"
#include "checker.h"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, by CUDA for each block

Shape random_shape() {
  while (true) {
    const int64_t channels = one_in(2) ? 8 * random_size(11) : random_size(14);
    const int64_t plane = one_in(3) ? 1 : random_size(one_of({6, 14, 32}));
    const int64_t rows = one_in(100) ? 0 : one_of({1, 8}) * random_size(one_of({8, 20, 34}));
    if (rows <= kMostElements / channels / plane) return {rows, channels, plane};
  }
}

// The first and last steps of the grid's corners, where an index would overflow.
template <typename Traverser>
void check_corners(const on_chip::Plan& plan) {
  for (const int block : {0, plan.workers() - 1}) {
    for (const int thread : {0, plan.threads - 1}) {
      threadIdx = thread;
      const Traverser traverser(plan, block / plan.parts, block % plan.parts);
      for (const int step : {0, plan.steps - 1, plan.steps, plan.steps + 12}) {
        const VectorAccess access = traverser.at(step);
        if (!access.wanted) continue;
        REQUIRE(step < plan.steps && access.offset % Traverser::kLanes == 0);
        REQUIRE(access.offset + Traverser::kLanes <= plan.shape.elements());
      }
    }
  }
}

template <int Lanes>
void check_traversal(const on_chip::Plan& plan) {
  const bool columns = plan.traversal == Traversal::kColumns;
  const int64_t at_once = int64_t{plan.parts} * (columns ? plan.teams : plan.team);
  const int64_t covered = plan.steps * at_once * (columns ? plan.folds * plan.shape.plane : Lanes);
  REQUIRE(covered >= plan.shape.values_per_channel());
  if (columns) return check_corners<on_chip::ColumnTraverser<Lanes>>(plan);
  if (plan.shape.plane % Lanes) return check_corners<on_chip::PlaneTraverser<Lanes, true>>(plan);
  check_corners<on_chip::PlaneTraverser<Lanes, false>>(plan);
}

}  // namespace

void check_tiles(const on_chip::Plan& plan, int resident, int most_threads) {
  REQUIRE(plan.threads > 0 && plan.threads % kWarpSize == 0);
  REQUIRE(resident * plan.threads <= most_threads);
  const int64_t block_bytes = plan.shared_bytes + sizeof(on_chip::BlockState) + kReservedBytes;
  REQUIRE(resident * block_bytes <= queue().limits.shared_bytes + kReservedBytes);
  REQUIRE(plan.shared_bytes % kVectorBytes == 0);
  REQUIRE(plan.group_channels << plan.lane_bits <= plan.threads);
  REQUIRE(plan.scratch_offset % kVectorBytes == 0 && plan.table_offset % kVectorBytes == 0);

  const int64_t channels = plan.shape.channels;
  REQUIRE(plan.parts > 0 && plan.groups == ceil_div(channels, plan.group_channels));
  REQUIRE(channels <= kWorkspaceChannels && channels * plan.parts <= kWorkspacePartials);
  REQUIRE(int64_t{plan.share} * plan.parts >= plan.group_channels);
  plan.dtype == DType::kFloat32 ? check_traversal<4>(plan) : check_traversal<8>(plan);
}

void check_limits() {
  for (int round = 0; round < 100'000; ++round) {
    const Shape shape = random_shape();
    const on_chip::Task task{{shape, random_dtype(), !one_in(50)}, one_in(2), one_in(2)};
    begin_case(std::to_string(shape.rows) + " x " + std::to_string(shape.channels) + " x " +
               std::to_string(shape.plane) + ", dtype " + std::to_string(int(task.problem.dtype)));
    const auto choice = on_chip::choose(task, queue().limits);
    const auto plan = choice ? on_chip::plan_for(task, *choice, queue().limits) : std::nullopt;
    REQUIRE(plan.has_value() == choice.has_value());
    if (!plan) {
      reached("no choice");
      continue;
    }
    REQUIRE(task.problem.aligned);
    check_tiles(*plan, choice->resident, on_chip::kResidentThreads);
    reached(plan->traversal == Traversal::kColumns ? "columns" : "planes");
    if (shape.elements() > int64_t{1} << 30) reached("huge");
  }
}
