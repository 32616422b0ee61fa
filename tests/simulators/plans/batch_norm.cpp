// Checks batch norm's plans by running the real reductions and maps with a probe.
#include <climits>

#include "batch_norm/staged/map.cuh"
#include "batch_norm/staged/reduce.cuh"
#include "batch_norm_probe.h"

namespace syncnorm::kernels::batch_norm {
namespace {

using std::to_string;

template <typename Pass>
constexpr size_t kColumnConstantsBytes =
    sizeof(ColumnConstants<Pass, kVectorLanes<typename Pass::Element>>);

// What a reduction and a map both rely on.
void check_layout(const Plan& plan) {
  const int64_t uncovered = plan.shape.elements() - plan.covered;
  REQUIRE(plan.lanes == 1 || plan.lanes * element_bytes(plan.dtype) == kVectorBytes);
  if (plan.traversal == Traversal::kPlanes) {
    REQUIRE(plan.covered % plan.lanes == 0 && 0 <= uncovered && uncovered < plan.lanes);
    return;
  }
  REQUIRE(plan.covered % plan.width == 0 && 0 <= uncovered && uncovered < plan.width);
  REQUIRE(plan.width % plan.lanes == 0 && plan.width == plan.folds * plan.shape.row_elements());
  REQUIRE(plan.team <= kMaxColumnTeam);
  REQUIRE(plan.tiles == ceil_div(plan.width, plan.team * plan.lanes));
}

void check_reduction_totals(const Plan& plan) {
  check_layout(plan);
  REQUIRE(plan.cluster == 1 || (plan.cluster == plan.splits && plan.finishes_in_one_kernel()));
  REQUIRE((plan.splits > 0) == (plan.covered > 0));
  if (plan.covered == 0) return;
  if (plan.traversal == Traversal::kColumns) {
    const int64_t values_in_thread = ceil_div(plan.covered / plan.width, plan.splits * plan.teams);
    REQUIRE(values_in_thread <= INT_MAX);
    return;
  }
  REQUIRE(plan.team % kWarpSize == 0);
  REQUIRE(plan.tiles == ceil_div(plan.shape.channels, plan.teams));
  const int64_t span = plan.plane_vectors * plan.lanes, threads = plan.splits * plan.team;
  REQUIRE(span >= plan.shape.plane);
  REQUIRE(!plan.ragged() || span + threads * plan.lanes <= INT_MAX);
  const int64_t values_in_warp = ceil_div(plan.shape.rows * span, threads) * kWarpSize;
  REQUIRE(values_in_warp <= INT_MAX);
}

void check_map_totals(const Plan& plan) {
  check_layout(plan);
  if (plan.traversal == Traversal::kColumns) {
    REQUIRE(plan.splits == ceil_div(plan.covered / plan.width, plan.teams * kMapBatch));
    return;
  }
  REQUIRE(plan.teams == 1 && plan.batch <= kMapBatch);
  REQUIRE(plan.blocks() == ceil_div(plan.covered, plan.team * plan.batch * plan.lanes));
}

std::string traversal_of(const Plan& plan) {
  if (plan.traversal == Traversal::kColumns) {
    return plan.lanes == 1 ? "scalar columns" : plan.folds > 1 ? "folded columns" : "columns";
  }
  return plan.lanes == 1 ? "scalar planes" : plan.ragged() ? "ragged planes" : "planes";
}

// By a device's index: the threads that its registers allow a multiprocessor.
constexpr int kResidentThreads[] = {512, 640, 768, 1024, 2048};
int current_device;

// Only more channels than the GPU has warps for may need a second wave.
void check_one_wave(const Plan& plan, const DeviceLimits& limits) {
  if (plan.traversal != Traversal::kPlanes || (plan.splits <= 1 && plan.team == kWarpSize)) return;
  const int resident = kResidentThreads[limits.device] / plan.threads();
  REQUIRE(plan.blocks() <= int64_t{resident} * limits.multiprocessors);
}

template <typename T>
void check_reduction(const Problem& problem, Threads threads) {
  using Pass = ProbePass<T>;
  DeviceLimits limits = queue().limits;
  limits.device = current_device = random_below(std::size(kResidentThreads));
  const Plan plan = plan_reduction_of<Pass>(problem, limits);
  check_one_wave(plan, limits);
  load_reduction<Pass>();
  check_reduction_totals(plan);
  const bool by_rows =
      reduction_kernel<Pass>(plan) == reduce_planes_kernel<Pass, RowCursor<kVectorLanes<T>>>;
  reached((plan.splits > 1 ? "split " : "unsplit ") + traversal_of(plan) +
          (by_rows ? " by rows" : ""));
  if (plan.cluster > 1) reached("clustered columns");
  if (plan.covered < problem.shape.elements()) reached("uncovered elements");

  const auto bounds_of = [&](const void* kernel) -> KernelBounds {
    REQUIRE(loaded_kernels.contains(kernel));
    if (kernel == reinterpret_cast<const void*>(finish_kernel<Pass>)) {
      return {kFinishWarps * kWarpSize, 0};
    }
    if (plan.traversal == Traversal::kPlanes)
      return {kMaxThreads, kMaxThreads / kWarpSize * sizeof(double2)};
    return {kMaxColumnReductionThreads, kColumnConstantsBytes<Pass>};
  };
  Visits elements(problem.shape.elements(), threads), channels(problem.shape.channels, threads);
  const auto run = [&](double* partials, const std::vector<CheckedBuffer*>& buffers) {
    emulate({threads, bounds_of, true, buffers},
            [&] { reduce(Pass{problem, threads, &elements, &channels}, plan, partials, queue()); });
  };
  if (threads == Threads::kNone) return run(nullptr, {});

  CheckedBuffer partials(plan.partial_doubles() * sizeof(double));
  run(partials.data<double>(), {&partials});
  if (threads != Threads::kAll) return;
  REQUIRE(elements.each_once());
  REQUIRE(channels.each_once());
  partials.require_written_once();
}

template <typename T>
void check_map(const Problem& problem, Threads threads) {
  using Pass = ProbePass<T>;
  const Plan plan = plan_map(problem, choose_map(problem, queue().limits));
  check_map_totals(plan);
  if (plan.traversal == Traversal::kPlanes)
    reached(plan.batch < kMapBatch ? "short runs" : "long runs");

  load_map<Pass>();
  const auto bounds_of = [&](const void* kernel) -> KernelBounds {
    REQUIRE(loaded_kernels.contains(kernel));
    return {kMaxThreads, plan.traversal == Traversal::kColumns ? kColumnConstantsBytes<Pass> : 0};
  };
  Visits elements(problem.shape.elements(), threads), channels(problem.shape.channels, threads);
  const Pass pass{problem, threads, &elements, &channels};
  const bool has_record = pass.record_threads(problem.shape) > 0;
  reached(has_record ? "map with a record" : "map without a record");
  if (plan.covered < problem.shape.elements()) reached("map of uncovered elements");
  emulate({threads, bounds_of, true, {}, static_cast<unsigned>(plan.blocks())},
          [&] { map(pass, plan, queue()); });
  REQUIRE(elements.each_once());
  REQUIRE(!has_record || channels.each_once());
}

void check(const Problem& problem, Threads threads) {
  const Shape& shape = problem.shape;
  begin_case("rows " + to_string(shape.rows) + ", channels " + to_string(shape.channels) +
             ", plane " + to_string(shape.plane) + ", " + to_string(element_bytes(problem.dtype)) +
             "-byte elements, " + (problem.aligned ? "aligned" : "unaligned"));
  with_element_type(problem.dtype, [&](auto element) {
    check_reduction<decltype(element)>(problem, threads);
    check_map<decltype(element)>(problem, threads);
  });
}

void check_in_every_format(const Shape& shape, Threads threads) {
  for (const DType dtype : {DType::kFloat32, one_of({DType::kFloat16, DType::kBFloat16})}) {
    for (const bool aligned : {true, false}) check({shape, dtype, aligned}, threads);
  }
}

void check_random_shapes(int cases, int bits, int64_t most_elements, Threads threads) {
  while (cases > 0) {
    const auto size = [&] { return random_size(bits) * one_of({1, 1, 8}); };
    const Shape shape{size(), size(), one_in(4) ? 1 : size()};
    if (shape.row_elements() > most_elements / shape.rows) continue;
    check({shape, random_dtype(), !one_in(4)}, threads);
    --cases;
  }
}

}  // namespace
}  // namespace syncnorm::kernels::batch_norm

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

int syncnorm::kernels::resident_blocks(const void*, int threads) {
  return kResidentThreads[current_device] / threads;
}

// Runs every thread of each launch.
void check_coverage() {
  for (const int64_t rows : {0, 1, 2, 9}) {
    for (const int64_t channels : {1, 3, 8, 65}) {
      for (const int64_t plane : {1, 3, kMinPlane - 1, kMinPlane, kMinPlane + 1, 49}) {
        check_in_every_format({rows, channels, plane}, Threads::kAll);
      }
    }
  }
  // Few channels with many values are split, in each traversal.
  for (const Shape& shape : {Shape{8003, 3, 1},
                             {1030, 16, 1},
                             {9000, 16, 1},
                             {700, 72, 1},
                             {5, 3, 4096},
                             {3, 2, 8191},
                             {330, 8, 49}}) {
    check_in_every_format(shape, Threads::kAll);
  }
  // Enough to keep every multiprocessor busy, which lengthens a map's runs.
  check({{queue().limits.multiprocessors, 9, 121}, DType::kFloat32, false}, Threads::kAll);
  check({{queue().limits.multiprocessors, 35, 121}, DType::kFloat32, true}, Threads::kAll);
  check_random_shapes(150, 10, 60'000, Threads::kAll);
}

// Plans and launches far more shapes, and runs no thread.
void check_limits() { check_random_shapes(30'000, 20, int64_t{1} << 36, Threads::kNone); }

// Runs the threads at the ends of each grid.
void check_huge_shapes() {
  constexpr int64_t kPast32Bits = (int64_t{1} << 32) + 1;
  for (const Shape& shape : {Shape{65'536, 1024, 49},
                             {65'536, 65, 1024},
                             {65'536, 65'537, 1},
                             {kPast32Bits, 1, 1},
                             {kPast32Bits / 3, 3, 1},
                             {kPast32Bits / 64, 65, 1},
                             {kPast32Bits / 64, 3, kMinPlane - 1},
                             {1, 3, kMaxRaggedPlane - 1},
                             {3, 1, kMaxRaggedPlane + 1},
                             {1, 1, kPast32Bits - 1},
                             {1, 1, kPast32Bits}}) {
    check_in_every_format(shape, Threads::kAtTheEnds);
  }
}

Sweeps sweeps() {
  return {{"coverage", check_coverage}, {"limits", check_limits}, {"huge", check_huge_shapes}};
}
