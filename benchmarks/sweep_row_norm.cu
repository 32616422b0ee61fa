// Times the row norms' kernels under many launch plans, to tune csrc/kernels/row_norm/plan.cpp.
//
//   sweep_row_norm [--chosen] [--add | --dual | --gated | --modulated=SAMPLES] ROWS,WIDTH ...
//
// Prints CSV: for each direction, the plan that the library chooses, then (unless --chosen) others.
// bfloat16. A flag applies to the shapes after it.
#include <cmath>
#include <map>

#include "row_norm/stages.h"
#include "sweep.cuh"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::row_norm;

namespace {

constexpr int64_t kPartialFloats = 1 << 25;

enum class Form { kPlain, kAdd, kDual, kGated, kModulated };

class Bench : public GraphTimer {
 public:
  Form form = Form::kPlain;
  int64_t samples = 1;  // each has its own modulation

  // Backward reads the statistics that the last forward left.
  float time(const Plan& plan, bool is_backward, bool centred) {
    if (centred && form == Form::kGated) return NAN;
    const int64_t floats = backward_partial_floats(backward_args(plan.shape, centred, 0), plan);
    if (is_backward && floats > kPartialFloats) throw std::runtime_error("the shape is too large");
    return microseconds(plan.shape.rows * plan.shape.width, [&](int64_t offset) {
      if (!is_backward) return forward(forward_args(plan.shape, centred, offset), plan, queue_);
      backward(backward_args(plan.shape, centred, offset), partials_, plan, queue_);
    });
  }

  ForwardArgs forward_args(const Shape& shape, bool centred, int64_t offset) const {
    ForwardArgs args{};
    args.input = rows(0, shape, offset);
    args.output = {rows(2, shape, offset), vector(1, shape), {}};
    if (centred) args.output.bias = vector(0, shape);
    args.statistics = statistics_;
    args.eps = 1e-5f;
    args.centred = centred;
    args.sum_dtype = DType::kBFloat16;
    if (form == Form::kAdd) {
      args.residual = rows(1, shape, offset);
      args.sum = rows(3, shape, offset);
    } else if (form == Form::kDual) {
      args.second = args.output;
      args.second.rows = rows(3, shape, offset);
      args.dual = true;
    } else if (form == Form::kGated) {
      args.gate.rows = rows(1, shape, offset);
    } else if (form == Form::kModulated) {
      args.output.weight = args.output.bias = {};
      args.scale = {by_sample(1, shape).data, DType::kBFloat16, samples > 1, 0, shape.width};
      args.shift = args.scale;
      args.shift.data = by_sample(0, shape).data;
    }
    return args;
  }

  BackwardArgs backward_args(const Shape& shape, bool centred, int64_t offset) const {
    BackwardArgs args{};
    args.source = rows(0, shape, offset);
    args.grad_output = rows(1, shape, offset);
    args.statistics = statistics_;
    args.weight = vector(1, shape);
    args.centred = centred;
    args.grad_input = rows(3, shape, offset);
    args.grad_weight = vector(2, shape);
    if (centred) args.grad_bias = vector(3, shape);
    if (form == Form::kAdd) {
      args.grad_sum = rows(2, shape, offset);
    } else if (form == Form::kDual) {
      args.dual = true;
      args.grad_second_output = rows(2, shape, offset);
      args.second_weight = args.weight;
      args.grad_second_weight = args.grad_weight;
      args.grad_second_bias = args.grad_bias;
    } else if (form == Form::kGated) {
      args.gate.rows = rows(2, shape, offset);
      args.grad_gate = rows(3, shape, offset + kArenaElements / 2);
    } else if (form == Form::kModulated) {
      args.weight = args.grad_weight = args.grad_bias = {};
      args.scale = by_sample(1, shape);
      args.grad_scale = by_sample(2, shape);
      args.grad_shift = by_sample(3, shape);
    }
    return args;
  }

 private:
  Rows rows(int arena, const Shape& shape, int64_t offset) const {
    return {arenas_[arena] + offset, DType::kBFloat16, false, shape.width};
  }

  SegmentVectors vector(int arena, const Shape& shape) const {
    return {{arenas_[arena] + kArenaElements - samples * shape.width, 1, DType::kBFloat16}};
  }

  SegmentVectors by_sample(int arena, const Shape& shape) const {
    return {{vector(arena, shape)}, shape.width};
  }

  float* statistics_ = allocate<float>(kArenaElements);
  float* partials_ = allocate<float>(kPartialFloats);
};

void report(Bench& bench, bool is_backward, const char* kind, const Choice& choice,
            const Plan& plan) {
  const float rms = bench.time(plan, is_backward, false);
  std::printf("%ld,%ld,%s,%s,%d,%u,%u,%u,%d,%d,%.2f,%.2f\n", plan.shape.rows, plan.shape.width,
              is_backward ? "backward" : "forward", kind, choice.chunks, plan.team, plan.teams,
              plan.cluster, choice.stages, choice.blocks_per_multiprocessor, rms,
              bench.time(plan, is_backward, true));
}

// Calls `body` with each choice whose blocks just hold a row, or hold several.
template <typename Body>
void for_each_division(const Problem& problem, int most_chunks, int most_threads,
                       const DeviceLimits& limits, Body body) {
  const int64_t in_row = problem.shape.width / lanes_of(problem.format);
  for (int chunks = (most_chunks + 1) / 2; chunks <= most_chunks; ++chunks) {
    for (int cluster = 1; cluster <= kMaxCluster && limits.resident_clusters[cluster];
         cluster *= 2) {
      const int64_t needed = ceil_div(in_row, cluster * chunks);
      for (int threads = most_threads; threads >= 64; threads /= 2) {
        if (needed > threads || (cluster > 1 && needed <= threads / 2)) continue;
        body(Choice{chunks, threads, cluster});
      }
    }
  }
}

void sweep(Bench& bench, const std::string& argument) {
  const std::map<std::string, Form> forms{{"--add", Form::kAdd},
                                          {"--dual", Form::kDual},
                                          {"--gated", Form::kGated},
                                          {"--modulated", Form::kModulated}};
  if (const auto form = forms.find(argument.substr(0, argument.find('='))); form != forms.end()) {
    bench.form = form->second;
    bench.samples = 1;
    std::sscanf(argument.c_str(), "--modulated=%ld", &bench.samples);
    return;
  }
  int64_t rows = 0, width = 0;
  if (std::sscanf(argument.c_str(), "%ld,%ld", &rows, &width) != 2 || rows <= 0 || width <= 0 ||
      bench.samples <= 0 || rows % bench.samples != 0) {
    throw std::runtime_error("expected ROWS,WIDTH, with whole samples, but got " + argument);
  }
  const Shape shape{rows, width, rows / bench.samples, bench.samples};
  Shape segmented = shape;
  segmented.segments = bench.samples;
  const DeviceLimits& limits = bench.limits();
  const Problem ahead = problem_of(bench.forward_args(shape, bench.form != Form::kGated, 0), shape);
  const Problem back = problem_of(bench.backward_args(shape, true, 0), segmented);
  const Choice first = choose_forward(ahead, limits), second = choose_backward(back, limits);
  report(bench, false, "chosen", first, plan_forward(ahead, first));
  report(bench, true, "chosen", second, plan_backward(back, second, limits));
  if (bench.chosen_only) return;

  for_each_division(
      ahead, forward_chunks(ahead.format), ahead.greedy ? kMaxGreedyThreads : kMaxForwardThreads,
      limits,
      [&](Choice choice) { report(bench, false, "other", choice, plan_forward(ahead, choice)); });
  for_each_division(
      back, backward_chunks(back.format), kMaxBackwardThreads, limits, [&](Choice choice) {
        choice.blocks_per_multiprocessor = kMaxBackwardThreads / choice.threads;
        for (choice.stages = 2; choice.stages <= kMaxStages; ++choice.stages) {
          const Plan plan = plan_backward(back, choice, limits);
          if (plan.shared_bytes * choice.blocks_per_multiprocessor > limits.shared_bytes) break;
          report(bench, true, "other", choice, plan);
        }
      });
}

}  // namespace

int main(int argc, char** argv) {
  const char* header =
      "rows,width,direction,kind,chunks,team,teams,cluster,stages,blocks,rms_us,layer_us";
  return run_sweep(argc, argv, header, sweep);
}
