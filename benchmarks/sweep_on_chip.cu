// Times batch norm's on-chip kernels under many plans, to tune batch_norm/on_chip/choice.cpp.
//
//   sweep_on_chip [--chosen] [--fused] [--activation=NAME] ROWS,CHANNELS,PLANE ...
//
// Prints CSV. For each direction there is a row for the staged kernels, one for the library's
// choice, and the others unless --chosen. Each time is of both directions, the other one as the
// library chooses. `error` is the largest difference from the staged kernels' result. --fused adds
// a residual and a ReLU, and --activation sets the activation, such as relu6 or gelu_tanh.
// bfloat16.
#include <set>

#include "sweep_layer.cuh"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

namespace {

class Bench : public Layer {
 public:
  // Prints a row. With no plan, of the staged kernels, whose result later calls are held against.
  void report(const Problem& problem, bool backward, const char* kind,
              const std::optional<on_chip::Plan>& plan) {
    const int64_t elements = problem.shape.elements();
    __nv_bfloat16* const result = arenas_[backward ? 3 : 2];
    check_cuda(cudaMemset(result, 0xff, 2 * elements));
    const on_chip::Task other_task{problem, !backward, has_side(!backward)};
    const auto choice = on_chip::choose(other_task, limits());
    const auto other = choice ? on_chip::plan_for(other_task, *choice, limits()) : std::nullopt;
    const float time = microseconds(elements, [&](int64_t offset) {
      run_forward(problem, backward ? other : plan, offset);
      run_backward(problem, backward ? plan : other, offset);
    });
    const float error = difference_.of(result, elements, !plan);

    const Shape& shape = problem.shape;
    const on_chip::Plan shown = plan.value_or(on_chip::Plan{});
    std::printf("%ld,%ld,%ld,%d,%s,%s,%s,%s,%d,%d,%d,%d,%d,%d,%.2f,%.3g\n", shape.rows,
                shape.channels, shape.plane, has_residual, activation_name.c_str(),
                backward ? "backward" : "forward", kind,
                shown.traversal == Traversal::kColumns ? "columns" : "planes", shown.threads,
                shown.team, shown.groups, shown.parts, shown.steps, shown.all_gather, time, error);
    std::fflush(stdout);
  }

 private:
  void run_forward(const Problem& problem, const std::optional<on_chip::Plan>& plan, int64_t at) {
    if (!plan) return staged_forward(chosen_reduction(problem, false), chosen_map(problem), at);
    on_chip::forward(output_args(at), *plan, local_workspace(0, queue_).workspace, queue_);
  }

  void run_backward(const Problem& problem, const std::optional<on_chip::Plan>& plan, int64_t at) {
    if (!plan) return staged_backward(chosen_reduction(problem, true), chosen_map(problem), at);
    const on_chip::BackwardArgs args{gradient_args(at), mismatch_flag_, arenas_[3] + at};
    on_chip::backward(args, *plan, local_workspace(0, queue_).workspace, queue_);
  }

  LargestDifference difference_;
};

// The fewest that fit, twice as many, and those that fill the GPU or half of it in whole waves.
std::set<int> parts_to_try(const on_chip::Load& load, int blocks) {
  const int fewest = ceil_div(load.steps, load.room);
  if (fewest > blocks) return {};
  const int waves = ceil_div(load.groups, blocks / fewest);
  std::set<int> parts{fewest, 2 * fewest, blocks / 2 / load.groups, load.steps / 4, load.steps / 8};
  parts.insert(blocks / ceil_div(load.groups, waves));
  for (auto each = parts.begin(); each != parts.end();) {
    const bool sensible = *each >= fewest && *each <= std::min(blocks, load.steps) &&
                          *each * load.groups <= 2 * (waves + 1) * blocks &&
                          8 * *each * load.groups >= blocks;
    each = sensible ? std::next(each) : parts.erase(each);
  }
  return parts;
}

std::vector<on_chip::Choice> choices_to_try(const on_chip::Task& task, const DeviceLimits& limits) {
  std::vector<on_chip::Choice> choices;
  for (const int threads : {128, 256, 512}) {
    const int resident = on_chip::kResidentThreads / threads;
    const int blocks = resident * limits.multiprocessors - 1;
    for (const Traversal order : {Traversal::kColumns, Traversal::kPlanes}) {
      int found = 0;
      for (int team = 2; team <= threads; ++team) {
        const bool is_even = (team & (team - 1)) == 0;
        const bool columns = order == Traversal::kColumns;
        if (found > 0 && (!is_even || (columns && team > 32))) continue;
        const auto load = on_chip::load_of(task, {order, threads, team, 1, resident}, limits);
        if (!load) continue;
        ++found;
        for (const int parts : parts_to_try(*load, blocks)) {
          choices.push_back({order, threads, team, parts, resident});
        }
      }
    }
  }
  return choices;
}

void sweep(Bench& bench, const std::string& argument) {
  if (bench.take_option(argument)) return;
  const Shape shape = parse_shape(argument);
  const DeviceLimits& limits = bench.limits();
  for (const bool backward : {false, true}) {
    const on_chip::Task task{{shape, DType::kBFloat16, true}, backward, bench.has_side(backward)};
    bench.report(task.problem, backward, "staged", std::nullopt);
    const auto try_out = [&](const char* kind, const on_chip::Choice& choice) {
      const auto plan = on_chip::plan_for(task, choice, limits);
      if (plan) bench.report(task.problem, backward, kind, plan);
    };
    if (const auto choice = on_chip::choose(task, limits)) try_out("chosen", *choice);
    if (bench.chosen_only) continue;
    for (const auto& choice : choices_to_try(task, limits)) try_out("other", choice);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const char* header =
      "rows,channels,plane,residual,activation,direction,kind,traversal,threads,team,groups,parts,"
      "steps,"
      "all_gather,us,error";
  return run_sweep(argc, argv, header, sweep);
}
