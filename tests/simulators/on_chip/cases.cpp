#include "cases.h"

#include <numeric>
#include <sstream>

#include "activations.h"
#include "batch_norm/plane_cursors.cuh"
#include "checker.h"

namespace {

using Kind = Activation::Kind;

constexpr int kMostBlocks = 24;
constexpr int kPartsForTwoHopsOverPlanes = 131;

Shape random_shape(const Layer& layer, int size_bits) {
  const int64_t plane = one_in(2) ? one_of({1, 1, 1, 1, 2, 3, 4, 7, 9})
                                  : one_of<int64_t>({32, 64, 200, 49, 32 + random_below(300)});
  const int64_t row = layer.channels * plane;
  const int64_t elements = one_in(4) ? random_size(size_bits) : random_below(1 << size_bits);
  const int64_t folds = std::lcm<int64_t>(row, lanes_of(layer.dtype)) / row;
  return {ceil_div(std::max<int64_t>(elements / row, plane == 1 ? 2 : 1), folds) * folds,
          layer.channels, plane};
}

// A sample is one row, or in channels_last a row for each pixel.
Approach random_samples(const Layer& layer, int size_bits) {
  Shape shape = random_shape(layer, size_bits);
  const int64_t rows = shape.plane > 1 ? 1 : one_of<int64_t>({1, 8, 24, random_size(6)});
  const int64_t samples = std::max<int64_t>(shape.rows / rows, 2);
  shape.rows = samples * rows;
  return {.route = Route::kStagedKernels, .shape = shape, .samples = samples};
}

std::string traversal_of(const on_chip::Plan& plan) {
  if (plan.traversal == Traversal::kPlanes) {
    return plan.shape.plane % lanes_of(plan.dtype) ? "ragged planes" : "planes";
  }
  return plan.folds > 1 ? "folded columns" : plan.shape.plane > 1 ? "small planes" : "columns";
}

std::string caching_of(const on_chip::Plan& plan) {
  if (plan.prefetching_groups > 0) return "prefetching";
  return plan.steps > 8 ? "fetched in rounds" : "fetched at once";
}

std::string reduction_of(const on_chip::Plan& plan) {
  return plan.parts == 1 ? "one part" : plan.all_gather ? "all gather" : "two hops";
}

std::optional<on_chip::Plan> try_random_choice(const on_chip::Task& task) {
  const Shape& shape = task.problem.shape;
  const bool planes = shape.plane >= kMinPlane;
  const int threads = one_of({32, 32, 64, 96});
  const int team = planes ? kWarpSize * (1 + random_below(3)) : random_size(6);
  const bool crowded = planes && shape.channels == 1 && threads == kWarpSize && one_in(2);
  const int parts = crowded ? kPartsForTwoHopsOverPlanes : one_of({1, 1, 2, 2, 3, 5, 9, 19});
  const int shared_bytes = threads * kVectorBytes * (10 + random_below(one_of({14, 64})));
  const DeviceLimits limits{one_of({1, 2, 5, 64}), false, shared_bytes};
  auto plan = on_chip::plan_for(
      task, {planes ? Traversal::kPlanes : Traversal::kColumns, threads, team, parts, 1}, limits);
  if (!plan) return plan;
  REQUIRE(plan->shared_bytes <= shared_bytes);
  // Fewer polls are quicker to simulate, and make blocks give up at more awkward moments.
  if (!one_in(10)) plan->max_polls = random_size(2);
  const bool affordable = plan->workers() <= std::max<int>(kMostBlocks, shape.channels / 3);
  return crowded || affordable ? plan : std::nullopt;
}

// Left to chance, most plans would have few steps and few would take two hops.
std::optional<on_chip::Plan> random_plan(const on_chip::Task& task) {
  const std::string wish =
      one_of({"fetched at once", "fetched in rounds", "prefetching", "two hops"});
  std::optional<on_chip::Plan> first;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const auto plan = try_random_choice(task);
    if (!plan) continue;
    if (caching_of(*plan) == wish || reduction_of(*plan) == wish) return plan;
    if (!first) first = plan;
  }
  return first;
}

}  // namespace

Layer random_layer() {
  Layer layer{};
  layer.channels = one_in(3) ? 8 * random_size(4) : random_size(one_of({2, 5}));
  layer.dtype = random_dtype();
  layer.parameter_dtype = one_in(4) ? layer.dtype : DType::kFloat32;
  layer.activation = random_activation();
  const Kind kind = layer.activation.kind;
  layer.has_residual = one_in(2);
  layer.affine = !one_in(8);
  layer.tracks = !one_in(4);
  layer.cumulative = layer.tracks && one_in(3);
  if ((kind == Kind::kNone || kind == Kind::kLeakyRelu) && one_in(2)) {
    layer.saved = Saved::kOutput;
  } else if (layer.has_grad_residual()) {
    const bool sign_suffices = layer.activation.output_keeps_sign() && !one_in(3);
    layer.saved = sign_suffices ? Saved::kInputAndOutput : Saved::kInputAndResidual;
  }
  return layer;
}

Layer random_scaled_layer() {
  while (true) {
    Layer layer = random_layer();
    layer.scale_dtype = random_dtype();
    const bool is_extended = layer.activation.fusion() == Fusion::kExtended;
    if (layer.has_residual && layer.saved != Saved::kOutput && !is_extended) return layer;
  }
}

Layer random_masked_layer() {
  Layer layer = random_layer();
  layer.masked = true;
  return layer;
}

Approach random_approach(const Layer& layer, Route route, int size_bits) {
  if (layer.scale_dtype) return random_samples(layer, size_bits);
  if (route == Route::kEmpty) return {route, {0, layer.channels, 1}};
  if (route == Route::kStagedKernels) {
    Shape shape = random_shape(layer, size_bits);
    shape.rows += random_below(3);  // which may leave elements after the last vector
    return {route, shape};
  }
  const bool has_side = layer.backward_reads_residual() || layer.saved == Saved::kInputAndOutput;
  while (true) {
    const Problem problem{random_shape(layer, size_bits), layer.dtype, true};
    const auto forward = random_plan({problem, false, layer.has_residual});
    const auto backward = random_plan({problem, true, has_side});
    if (forward && backward) return {route, problem.shape, *forward, *backward};
  }
}

std::string describe(const Layer& layer) {
  std::ostringstream text;
  text << "dtype " << int(layer.dtype) << ", activation " << int(layer.activation.kind)
       << ", residual " << layer.has_residual << ", saved " << int(layer.saved) << ", tracks "
       << layer.tracks;
  return text.str();
}

std::string describe(const Approach& approach) {
  std::ostringstream text;
  const Shape& shape = approach.shape;
  text << "\n  route " << int(approach.route) << ", shape " << shape.rows << " x " << shape.channels
       << " x " << shape.plane << " in " << approach.samples << " samples";
  for (const on_chip::Plan& plan : {approach.forward, approach.backward}) {
    text << "; " << plan.threads << " threads, team " << plan.team << ", " << plan.groups << " x "
         << plan.parts << " blocks, " << plan.steps << " steps";
  }
  return text.str();
}

void count_traversal(const Plan& reduction) {
  reached(reduction.finishes_in_one_kernel() ? "one kernel" : "two kernels");
  if (reduction.covered < reduction.shape.elements()) reached("uncovered elements");
  const bool planes = reduction.traversal == Traversal::kPlanes;
  if (reduction.lanes == 1) return reached(planes ? "scalar planes" : "scalar columns");
  if (!planes && reduction.shape.plane > 1) reached("small planes");
  if (!planes) return reached(reduction.folds > 1 ? "folded columns" : "vector columns");
  if (!reduction.ragged()) return reached("vector planes");
  reached(RowCursor<1>::suits(reduction) ? "ragged planes by rows" : "ragged planes");
}

void count_paths(const Layer& layer, const Approach& approach) {
  if (approach.route == Route::kEmpty) return reached("empty rank");
  if (approach.route == Route::kStaged) return reached("staged rank");
  const char* const saved[] = {"input", "input and residual", "input and output", "output"};
  reached(std::string("from ") + saved[int(layer.saved)]);
  reached(name_of(layer.activation) + (layer.has_residual ? " with" : " without") + " a residual");
  if (approach.route == Route::kStagedKernels) {
    return reached(approach.shape.plane < kMinPlane ? "columns" : "planes");
  }
  for (const bool backward : {false, true}) {
    const on_chip::Plan& plan = backward ? approach.backward : approach.forward;
    const std::string direction = backward ? "backward " : "forward ";
    reached(direction + traversal_of(plan) + ", " + caching_of(plan));
    reached(direction + caching_of(plan));
    reached(traversal_of(plan) + ", " + reduction_of(plan));
    reached(reduction_of(plan));
    reached(traversal_of(plan) + (plan.narrow ? ", merged in warps" : ", merged in memory"));
    if (layer.channels % plan.group_channels) reached(traversal_of(plan) + ", partial last group");
  }
}
