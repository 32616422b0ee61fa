#include "row_passes.h"

#include <bit>
#include <deque>

#include "row_kernels.h"

namespace syncnorm::kernels::row_norm {
namespace {

using std::to_string;

// Gives a case's arrays out, with the odd placement to one of the first `row_arrays`.
class Operands {
 public:
  Operands(const Case& of, Threads threads, int row_arrays)
      : arrays(of.shape, threads), case_(of), until_odd_(random_below(row_arrays)) {}

  Rows input(DType dtype) {
    ++inputs;
    return arrays.add_rows(dtype, next_placement(), Use::kRead);
  }
  Rows output(DType dtype, Use use = Use::kWritten) {
    return arrays.add_rows(dtype, next_placement(), use);
  }
  Gate gate() { return {input(case_.odd_dtype), case_.form == Form::kGateFirst}; }

  SegmentVectors parameter() {
    return arrays.add_vectors(case_.parameter_dtype, {case_.parameter_offset},
                              case_.parameter_stride, case_.grouped);
  }

  SegmentVectors scale(const std::optional<Scale>& scale) {
    if (!scale) return {};
    return arrays.add_vectors(scale->odd ? case_.odd_dtype : case_.parameter_dtype,
                              scale->odd ? case_.odd_scale_placement : Placement{}, !scale->uniform,
                              scale->varies);
  }

  // The same as forward takes it, with a row for each of the input's.
  Rows broadcast(const std::optional<Scale>& given) {
    const SegmentVectors vectors = scale(given);
    const Shape& shape = case_.shape;
    const int64_t stride = shape.interleaved ? vectors.step : 0;
    const int64_t jump = shape.interleaved ? -shape.inner * stride : vectors.step;
    const bool nested = jump != 0 && shape.inner < shape.rows;
    return {vectors.data, vectors.dtype, nested, stride, nested ? jump : 0, 0, vectors.stride == 0};
  }

  RowArrays arrays;
  int inputs = 0;

 private:
  Placement next_placement() { return until_odd_-- == 0 ? case_.odd_placement : Placement{}; }

  const Case& case_;
  int until_odd_;
};

// What forward and backward both rely on. Returns the bytes that TeamSum uses.
int check_division(const Plan& plan, int chunks) {
  const int lanes = lanes_of(plan.format);
  REQUIRE(plan.team < kWarpSize ? std::has_single_bit(plan.team) : plan.team % kWarpSize == 0);
  REQUIRE(plan.threads() % kWarpSize == 0);  // shuffles name every lane
  REQUIRE(plan.cluster == 1u << plan.cluster_bits && plan.slices % plan.cluster == 0);
  REQUIRE(plan.slices == 1 || (plan.teams == 1 && plan.team >= kWarpSize));

  REQUIRE(plan.span <= plan.team * chunks * lanes && plan.span % lanes == 0);
  REQUIRE(0 < plan.last_span && plan.last_span <= plan.span && plan.last_span % lanes == 0);
  REQUIRE(plan.filled_slices <= plan.slices);
  REQUIRE(int64_t{plan.filled_slices - 1} * plan.span + plan.last_span == plan.shape.width);

  REQUIRE(plan.parts == plan.cluster * ceil_div(plan.team, kWarpSize));
  REQUIRE(plan.part_lanes == min<unsigned>(std::bit_ceil(plan.parts), kWarpSize));
  const int buffer_bytes = plan.parts > 1 ? plan.teams * plan.parts * sizeof(float4) : 0;
  return 2 * (sizeof(uint64_t) + buffer_bytes);
}

void count_paths(const std::string& pass, const Case& of, const Plan& plan) {
  if (of.has_gate()) reached(pass + " with a gate");
  if (of.grouped && of.shape.segments > 1) reached(pass + " with groups");
  if (of.input_scale) reached(pass + " with a scaled add");
  if (of.scale) reached(pass + (of.scale->uniform ? " with a uniform scale" : " with a scale"));
  if (of.shape.segments > 1) {
    reached(pass + " in " + (of.shape.interleaved ? "interleaved" : "consecutive") + " segments");
  }
  reached(pass + " in chunks of " + to_string(lanes_of(plan.format)));
  if (!plan.fits_on_chip()) return reached(pass + " reading twice");
  if (plan.cluster > 1) return reached(pass + " in a cluster of " + to_string(plan.cluster));
  reached(pass + (plan.team < kWarpSize ? " within a warp" : " within a block"));
}

int64_t statistics_bytes(const Case& of) {
  return of.shape.rows * (of.centred ? 2 : 1) * sizeof(float);
}

ForwardArgs forward_operands(const Case& of, Operands& operands) {
  const auto output = [&] {
    return Output{operands.output(of.dtype), operands.parameter(),
                  of.has_bias ? operands.parameter() : ChannelVector{}};
  };
  ForwardArgs args{};
  args.input = operands.input(of.dtype);
  args.output = output();
  args.centred = of.centred;
  args.sum_dtype = of.adds() ? of.sum_dtype : of.dtype;
  args.eps = 1.f;
  if (of.adds()) {
    args.residual = operands.input(of.sum_dtype);
    args.sum = operands.output(of.sum_dtype);
    args.input_bias = operands.parameter();
  }
  if (of.has_gate()) args.gate = operands.gate();
  args.input_scale = operands.broadcast(of.input_scale);
  args.scale = operands.broadcast(of.scale);
  args.shift = operands.broadcast(of.shift);
  if (of.has_second()) {
    args.dual = of.form == Form::kDual && of.centred;
    args.second = args.dual
                      ? output()
                      : Output{operands.output(of.dtype), args.output.weight, args.output.bias};
  }
  return args;
}

bool wants_gradient(const std::optional<Scale>& scale) { return scale && scale->wants_gradient; }

BackwardArgs backward_operands(const Case& of, Operands& operands) {
  BackwardArgs args{};
  args.source = operands.input(of.adds() ? of.sum_dtype : of.dtype);
  args.grad_input = operands.output(of.dtype);
  args.grad_output = operands.input(of.dtype);
  args.weight = operands.parameter();
  args.centred = of.centred;
  args.dual = of.form == Form::kDual;
  args.from_output = of.form == Form::kFromOutput;
  if (of.has_second()) args.grad_second_output = operands.input(of.dtype);
  if (args.dual) args.second_weight = operands.parameter();
  if (of.has_bias && (args.from_output || of.has_gate() || wants_gradient(of.scale))) {
    args.bias = operands.parameter();
  }
  if (of.adds()) {
    args.grad_sum = operands.input(of.sum_dtype);
    args.grad_residual = operands.output(of.sum_dtype);
  }
  if (of.has_gate()) {
    args.gate = operands.gate();
    // The gradient of a gate that comes last needs none of the row's sums.
    args.grad_gate =
        operands.output(of.odd_dtype, args.gate.first ? Use::kWritten : Use::kWrittenInAnyPass);
  }
  args.input_scale = operands.scale(of.input_scale);
  args.scale = operands.scale(of.scale);
  if (wants_gradient(of.input_scale)) {
    args.unscaled = operands.input(of.dtype);
    args.input_bias = operands.parameter();
  }
  return args;
}

// The wanted ones. They have their steps, but no memory yet.
std::vector<SegmentVectors*> column_gradients(const Case& of, BackwardArgs& args) {
  std::vector<SegmentVectors*> gradients;
  const auto want = [&](SegmentVectors& gradient, bool by_segment) {
    gradient.step = by_segment ? of.shape.width : 0;
    gradients.push_back(&gradient);
  };
  const auto want_for = [&](const std::optional<Scale>& scale, SegmentVectors& gradient) {
    // The operator sums a uniform scale's gradient from whole vectors, one for each segment.
    if (wants_gradient(scale)) want(gradient, scale->varies || scale->uniform);
  };
  want(args.grad_weight, of.grouped);
  if (of.has_bias) want(args.grad_bias, of.grouped);
  if (of.adds()) want(args.grad_input_bias, false);
  if (args.dual) want(args.grad_second_weight, false);
  if (args.dual && of.has_bias) want(args.grad_second_bias, false);
  want_for(of.input_scale, args.grad_input_scale);
  want_for(of.scale, args.grad_scale);
  want_for(of.shift, args.grad_shift);
  return gradients;
}

void check_ring(const Plan& plan) {
  REQUIRE(2 <= plan.stages && plan.stages <= kMaxStages);
  REQUIRE((plan.tables_offset | plan.ring_offset | plan.stage_bytes) % sizeof(SharedLine) == 0);
  REQUIRE(plan.ring_offset + plan.stages * plan.stage_bytes <= plan.shared_bytes);
  // The teams add up their column sums where the ring was.
  REQUIRE(plan.ring_offset + plan.teams * plan.span * int64_t{sizeof(float)} <= plan.shared_bytes);
}

void run_whole_backward(const Case& of, BackwardArgs& args, const Plan& plan, RowArrays& arrays) {
  Emulation emulation = backward_emulation(Threads::kAll);
  std::deque<CheckedBuffer> totals;
  for (SegmentVectors* gradient : column_gradients(of, args)) {
    const int64_t floats = of.shape.width * (gradient->step ? of.shape.segments : 1);
    gradient->data = totals.emplace_back(floats * sizeof(float)).data<float>();
    emulation.buffers.push_back(&totals.back());
  }
  const int64_t bytes = backward_partial_floats(args, plan) * sizeof(float);
  CheckedBuffer partials(bytes);
  emulation.buffers.push_back(&partials);
  arrays.add_readable(partials.data<float>(), bytes);
  // An odd number of the slices' sums is followed by padding. This stands in for a write to it.
  const int64_t slice_sums = plan.fits_on_chip() ? 0 : of.shape.rows * plan.slices;
  if (slice_sums % 2) partials.data<float2>()[slice_sums] = {};

  emulate(emulation, [&] { backward(args, partials.data<float>(), plan, queue()); });
  arrays.require_coverage(plan.fits_on_chip() ? 1 : 2, plan.slices);
  arrays.require_segments_in_turn(plan.slices);
  partials.require_written_once();
  for (const CheckedBuffer& total : totals) total.require_written_once();
}

}  // namespace

void check_forward(const Case& of, Threads threads) {
  Operands operands(of, threads, 2 + of.has_second() + 2 * of.adds() + of.has_gate());
  ForwardArgs args = forward_operands(of, operands);
  Shape shape = of.shape;
  if (!of.grouped) shape.segments = 1;
  const Problem problem = problem_of(args, shape);
  const Plan plan = plan_forward(problem, choose_forward(problem, queue().limits));
  const int chunks = forward_chunks(plan.format);
  if (plan.span > plan.team * chunks * lanes_of(plan.format)) reached("forward with a chunk more");
  REQUIRE(check_division(plan, chunks + problem.may_be_long) <= plan.shared_bytes);
  REQUIRE(plan.groups == ceil_div(of.shape.rows, plan.teams));
  count_paths("forward", of, plan);

  Emulation emulation = forward_emulation(threads);
  const auto run = [&] { emulate(emulation, [&] { forward(args, plan, queue()); }); };
  if (threads != Threads::kAll) return run();

  CheckedBuffer statistics(statistics_bytes(of));
  args.statistics = statistics.data<float>();
  emulation.buffers = {&statistics};
  run();
  statistics.require_written_once();
  operands.arrays.require_coverage(plan.fits_on_chip() ? 1 : 2, plan.cluster);
}

void check_backward(const Case& of, Threads threads) {
  const int pairs = of.adds() + of.has_gate();
  Operands operands(of, threads, 3 + of.has_second() + 2 * pairs + wants_gradient(of.input_scale));
  BackwardArgs args = backward_operands(of, operands);
  args.statistics = static_cast<float*>(operands.arrays.add_readable(statistics_bytes(of)));
  const Problem problem = problem_of(args, of.shape);
  // Too few would let one warp's places in shared memory run into the next warp's.
  REQUIRE(problem.streams == operands.inputs);
  REQUIRE(problem.tables == 1 + (args.dual || args.from_output || of.has_gate() || of.input_scale));
  const DeviceLimits& limits = queue().limits;
  const Plan plan = plan_backward(problem, choose_backward(problem, limits), limits);
  REQUIRE(check_division(plan, backward_chunks(plan.format)) <= plan.tables_offset);
  REQUIRE(plan.groups % of.shape.segments == 0);
  check_ring(plan);
  count_paths("backward", of, plan);
  if (of.shape.rows > plan.groups * plan.teams * plan.stages) reached("backward round the ring");

  if (threads == Threads::kAll) {
    run_whole_backward(of, args, plan, operands.arrays);
    return check_staging(problem, plan);
  }
  // A parameter's gradient brings in the second kernel, but a thread that ran would store to it.
  std::vector<SegmentVectors*> gradients;
  if (threads == Threads::kNone) gradients = column_gradients(of, args);
  for (SegmentVectors* gradient : gradients) gradient->data = operands.parameter().data;
  const int64_t floats = backward_partial_floats(args, plan);
  REQUIRE(floats >= (plan.fits_on_chip() ? 0 : 2 * of.shape.rows * plan.slices) +
                        std::ssize(gradients) * plan.groups * of.shape.width);
  std::vector<float> partials(threads == Threads::kNone ? 0 : floats);
  emulate(backward_emulation(threads), [&] { backward(args, partials.data(), plan, queue()); });
}

}  // namespace syncnorm::kernels::row_norm
