// Checks the row norms' plans by running the real kernels on arrays that record each access.
#include <bit>
#include <deque>

#include "checker.h"
#include "row_arrays.h"
#include "row_kernels.h"

namespace syncnorm::kernels::row_norm {
namespace {

using std::to_string;

enum class Form { kPlain, kAdd, kTwoOutputs, kDual, kFromOutput };

struct Case {
  Shape shape;
  DType dtype;
  Form form = one_of({Form::kPlain, Form::kAdd, Form::kTwoOutputs, Form::kDual, Form::kFromOutput});
  bool centred = one_in(2);
  DType sum_dtype = dtype;
  DType parameter_dtype = one_of({dtype, DType::kFloat32});
  Placement odd_placement = {};  // of one array, which alone must narrow the format
  int parameter_offset = 0, parameter_stride = 1;

  bool adds() const { return form == Form::kAdd || form == Form::kTwoOutputs; }
  bool has_second() const { return form == Form::kTwoOutputs || form == Form::kDual; }
};

// Gives a case's arrays out, with the odd placement to one of the first few.
class Operands {
 public:
  Operands(const Case& of, Threads threads) : arrays(of.shape, threads), case_(of) {}

  Rows input(DType dtype) { return arrays.add_rows(dtype, next_placement(), true); }
  Rows output(DType dtype) { return arrays.add_rows(dtype, next_placement(), false); }
  ChannelVector parameter() {
    return arrays.add_parameter(case_.parameter_dtype, case_.parameter_offset,
                                case_.parameter_stride);
  }

  RowArrays arrays;

 private:
  Placement next_placement() { return until_odd_-- == 0 ? case_.odd_placement : Placement{}; }

  const Case& case_;
  int until_odd_ = random_below(case_.adds() ? 4 : 2);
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

void count_paths(const std::string& pass, const Plan& plan) {
  reached(pass + " in chunks of " + to_string(lanes_of(plan.format)));
  if (!plan.fits_on_chip()) return reached(pass + " reading twice");
  if (plan.cluster > 1) return reached(pass + " in a cluster of " + to_string(plan.cluster));
  reached(pass + (plan.team < kWarpSize ? " within a warp" : " within a block"));
}

int64_t statistics_bytes(const Case& of) {
  return of.shape.rows * (of.centred ? 2 : 1) * sizeof(float);
}

void check_forward(const Case& of, Threads threads) {
  Operands operands(of, threads);
  const auto output = [&](DType dtype) {
    return Output{operands.output(dtype), operands.parameter(),
                  of.centred ? operands.parameter() : ChannelVector{}};
  };
  ForwardArgs args{};
  args.input = operands.input(of.dtype);
  args.output = output(of.dtype);
  args.centred = of.centred;
  args.sum_dtype = of.adds() ? of.sum_dtype : of.dtype;
  args.eps = 1.f;
  if (of.has_second()) args.second = output(of.dtype);
  if (of.adds()) {
    args.residual = operands.input(of.sum_dtype);
    args.sum = operands.output(of.sum_dtype);
    args.input_bias = operands.parameter();
  }

  const Problem problem = problem_of(args, of.shape);
  const Plan plan = plan_forward(problem, choose_forward(problem, queue().limits));
  REQUIRE(check_division(plan, forward_chunks(plan.format)) <= plan.shared_bytes);
  REQUIRE(plan.groups == ceil_div(of.shape.rows, plan.teams));
  count_paths("forward", plan);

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
  if (args.from_output) args.bias = operands.parameter();
  if (of.adds()) {
    args.grad_sum = operands.input(of.sum_dtype);
    args.grad_residual = operands.output(of.sum_dtype);
  }
  return args;
}

std::vector<ChannelVector*> parameter_gradients(const Case& of, BackwardArgs& args) {
  std::vector<ChannelVector*> gradients{&args.grad_weight};
  if (of.centred) gradients.push_back(&args.grad_bias);
  if (of.adds()) gradients.push_back(&args.grad_input_bias);
  if (args.dual) gradients.push_back(&args.grad_second_weight);
  if (args.dual && of.centred) gradients.push_back(&args.grad_second_bias);
  return gradients;
}

void check_ring(const Plan& plan) {
  REQUIRE(1 <= plan.stages && plan.stages <= kMaxStages);
  REQUIRE((plan.tables_offset | plan.ring_offset | plan.stage_bytes) % kVectorBytes == 0);
  REQUIRE(plan.ring_offset + plan.stages * plan.stage_bytes <= plan.shared_bytes);
  // The teams add up their column sums where the ring was.
  REQUIRE(plan.ring_offset + plan.teams * plan.span * int64_t{sizeof(float)} <= plan.shared_bytes);
}

void run_whole_backward(const Case& of, BackwardArgs& args, const Plan& plan, RowArrays& arrays) {
  Emulation emulation = backward_emulation(Threads::kAll);
  std::deque<CheckedBuffer> totals;
  for (ChannelVector* gradient : parameter_gradients(of, args)) {
    gradient->data = totals.emplace_back(of.shape.width * sizeof(float)).data<float>();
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
  partials.require_written_once();
  for (const CheckedBuffer& total : totals) total.require_written_once();
}

void check_backward(const Case& of, Threads threads) {
  Operands operands(of, threads);
  BackwardArgs args = backward_operands(of, operands);
  args.statistics = static_cast<float*>(operands.arrays.add_readable(statistics_bytes(of)));
  const Problem problem = problem_of(args, of.shape);
  const DeviceLimits& limits = queue().limits;
  const Plan plan = plan_backward(problem, choose_backward(problem, limits), limits);
  REQUIRE(check_division(plan, backward_chunks(plan.format)) <= plan.tables_offset);
  check_ring(plan);
  count_paths("backward", plan);
  if (of.shape.rows > plan.groups * plan.teams * plan.stages) reached("backward round the ring");

  if (threads == Threads::kAll) {
    run_whole_backward(of, args, plan, operands.arrays);
    return check_staging(problem, plan);
  }
  // A parameter's gradient brings in the second kernel, but a thread that ran would store to it.
  if (threads == Threads::kNone) args.grad_weight = operands.parameter();
  const int64_t floats = backward_partial_floats(args, plan);
  REQUIRE(floats >= (plan.fits_on_chip() ? 0 : 2 * of.shape.rows * plan.slices) +
                        (args.grad_weight.data ? plan.groups * of.shape.width : 0));
  std::vector<float> partials(threads == Threads::kNone ? 0 : floats);
  emulate(backward_emulation(threads), [&] { backward(args, partials.data(), plan, queue()); });
}

std::string describe(const Case& of) {
  const Placement& odd = of.odd_placement;
  std::string description;
  for (const auto& [name, value] : std::initializer_list<std::pair<std::string, int64_t>>{
           {"rows", of.shape.rows},
           {"width", of.shape.width},
           {"inner", of.shape.inner},
           {"middle", of.shape.middle},
           {"form", static_cast<int>(of.form)},
           {"centred", of.centred},
           {"dtype", static_cast<int>(of.dtype)},
           {"sum_dtype", static_cast<int>(of.sum_dtype)},
           {"offset", odd.offset},
           {"row_gap", odd.row_gap},
           {"nested_gap", odd.nested_gap},
           {"parameter_offset", of.parameter_offset},
           {"parameter_stride", of.parameter_stride}}) {
    description += name + "=" + to_string(value) + " ";
  }
  return description;
}

void check(const Case& of, Threads threads) {
  begin_case(describe(of));
  check_forward(of, threads);
  check_backward(of, threads);
}

// A case whose rows are this many chunks of `lanes` elements.
Case in_chunks(int64_t rows, int64_t chunks, int lanes) {
  const DType narrow = one_of({DType::kFloat16, DType::kBFloat16});
  Case of{{rows, chunks * lanes},
          lanes == 8   ? narrow
          : lanes == 4 ? DType::kFloat32
                       : random_dtype()};
  of.odd_placement.offset = lanes == 1;
  return of;
}

// Any mix of dtypes, alignments and strides. The operators plan nothing for an empty input.
Case random_case(int bits, int64_t most_elements) {
  const int64_t width = min(random_size(bits) * one_of({1, 4, 8, 8}), most_elements);
  const int64_t rows = min(random_size(bits), most_elements / width);
  const int64_t inner = min(random_size(3), rows), middle = min(random_size(3), rows / inner);
  const Shape nested{rows - rows % (inner * middle), width, inner, middle};
  Case of{one_in(2) ? nested : Shape{rows, width}, random_dtype()};
  of.sum_dtype = one_of({of.dtype, DType::kFloat32});
  const auto gap = [] { return one_of({0, 0, 0, 8, 8, 4, 2, 1}); };
  of.odd_placement = {gap(), gap(), gap()};
  if (one_in(8)) of.parameter_offset = one_of({1, 2, 4});
  if (one_in(16)) of.parameter_stride = 2;
  return of;
}

int largest_cluster() {
  int cluster = kMaxCluster;
  while (queue().limits.resident_clusters[cluster] == 0) cluster /= 2;
  return cluster;
}

// These are where a row outgrows a team, a block or a cluster.
void check_around_powers_of_two(Format format) {
  const int lanes = lanes_of(format);
  const int widest_backward = largest_cluster() * kMaxBackwardThreads * backward_chunks(format);
  for (int power = 1; power <= max(widest_backward, 4096); power *= 2) {
    const int64_t rows = power * lanes < 4096 ? 2 + random_below(4) : 1;
    for (const int chunks : {power, power + 1})
      check(in_chunks(rows, chunks, lanes), Threads::kAll);
  }
}

// The widest row that forward keeps on the chip, and the next.
void check_around_widest_forward(Format format) {
  for (const Form form : {Form::kPlain, Form::kDual}) {
    const int threads = form == Form::kDual ? kMaxTwoOutputThreads : kMaxForwardThreads;
    const int widest = largest_cluster() * threads * forward_chunks(format);
    for (const int chunks : {widest, widest + 1}) {
      Case of = in_chunks(1, chunks, lanes_of(format));
      of.form = form;
      begin_case(describe(of));
      check_forward(of, Threads::kAll);
    }
  }
}

// Backward's blocks each take several rows only once the device is full.
void check_many_rows() {
  const int64_t multiprocessors = queue().limits.multiprocessors;
  check(in_chunks(multiprocessors * kMaxStages * kMaxBackwardThreads / 4 + 1, 3, 1), Threads::kAll);
  if (multiprocessors > 16) return;  // wide rows would take too long to fill it
  for (const int64_t chunks : {100, 1025, 4097, 20'001}) {
    const int64_t rows =
        2 * multiprocessors * kMaxBackwardThreads * backward_chunks(Format::kOneOfAny) / chunks + 1;
    check(in_chunks(rows, chunks, 1), Threads::kAll);
  }
}

}  // namespace
}  // namespace syncnorm::kernels::row_norm

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::row_norm;

// Runs every thread of each launch.
void check_coverage() {
  for (const Format format : {Format::kOneOfAny, Format::kFourOfAny, Format::kEightFloat16}) {
    check_around_powers_of_two(format);
    check_around_widest_forward(format);
  }
  check_many_rows();
  for (int cases = 0; cases < 100; ++cases) check(random_case(11, 8000), Threads::kAll);
}

// Plans and launches far more shapes, and runs no thread.
void check_limits() {
  for (const int lanes : {1, 4, 8}) {
    // Every width at first, and then both sides of each multiple of a warp.
    for (int64_t chunks = 1; chunks < 70'000;
         chunks += chunks < 1024 || chunks % 32 == 0 ? 1 : 31) {
      check(in_chunks(random_size(16), chunks, lanes), Threads::kNone);
    }
  }
  for (int cases = 0; cases < 10'000; ++cases) {
    check(random_case(32, int64_t{1} << 36), Threads::kNone);
  }
}

// Runs the threads at the ends of each grid.
void check_huge_shapes() {
  constexpr int64_t kPast32Bits = (int64_t{1} << 32) + 8;
  for (const auto& [rows, width] : {std::pair<int64_t, int64_t>{65'536, 65'536},
                                    {8200, 262'144},
                                    {2049, 1'048'584},
                                    {kPast32Bits / 4096 + 1, 4096},
                                    {kPast32Bits / 256 + 1, 256}}) {
    for (const int lanes : {1, 4, 8}) {
      // Narrow chunks on few multiprocessors leave one thread seconds of work.
      const bool quick = lanes * queue().limits.multiprocessors >= 128;
      check(in_chunks(rows, width / lanes, lanes), quick ? Threads::kAtTheEnds : Threads::kNone);
    }
  }
  Case one_row = in_chunks(1, kPast32Bits / 8, 8);
  one_row.form = Form::kPlain;
  // In a smaller cluster, one thread's share of this row would take seconds.
  check(one_row, largest_cluster() == kMaxCluster ? Threads::kAtTheEnds : Threads::kNone);
}

Sweeps sweeps() {
  return {{"coverage", check_coverage}, {"limits", check_limits}, {"huge", check_huge_shapes}};
}
