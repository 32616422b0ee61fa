// Times group norm's one-launch kernels under many plans, to tune group_norm/choice.cpp.
//
//   sweep_group_norm [--chosen] SAMPLES,CHANNELS,GROUPS,PLANE ...
//
// Prints CSV. For each layout and direction there is a row for the kernels that take several
// launches, one for the library's choice, and the others unless --chosen. Forward is timed alone,
// and backward after the library's forward. `error` is the largest difference from the first row's
// result. bfloat16, with SiLU.
#include <set>

#include "group_norm/stages.h"
#include "sweep.cuh"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::group_norm;

namespace {

constexpr int kMostChannels = 1 << 16, kMostGroups = 1 << 20;  // the latter of all samples

class Bench : public GraphTimer {
 public:
  Bench() {
    const std::vector<float> ones(kMostChannels, 1.f);
    check_cuda(cudaMemcpy(weight_, ones.data(), kMostChannels * sizeof(float), cudaMemcpyDefault));
  }

  // Prints a row. Later rows are held against the result of one that `is_reference`.
  void report(const Plan& plan, bool is_backward, const char* kind, bool is_reference) {
    const Problem& problem = plan.problem;
    const int64_t elements = problem.samples * problem.channels * problem.plane;
    __nv_bfloat16* const result = arenas_[is_backward ? 3 : 2];
    check_cuda(cudaMemset(result, 0xff, 2 * elements));
    const Plan forward_plan = is_backward ? plan_forward(problem, limits()) : plan;
    const Options options{{weight_}, {bias_}, {}, {}, {Activation::Kind::kSilu}};
    const float time = microseconds(elements, [&](int64_t at) {
      const auto [x, dy, y, dx] = arenas_;
      forward({x + at, options, 1e-5, y + at, moments_, scratch_}, forward_plan, queue_);
      if (!is_backward) return;
      const ChannelVector grad_weight{gradients_}, grad_bias{gradients_ + kMostChannels};
      backward(
          {dy + at, x + at, moments_, options, dx + at, grad_weight, grad_bias, {}, {}, scratch_},
          plan, queue_);
    });
    const float error = difference_.of(result, elements, is_reference);

    const OnChipPlan shown = plan.on_chip.value_or(OnChipPlan{});
    std::printf("%ld,%ld,%ld,%ld,%d,%s,%s,%d,%d,%d,%d,%d,%d,%.2f,%.3g\n", problem.samples,
                problem.channels, problem.groups, problem.plane, problem.channels_last,
                is_backward ? "backward" : "forward", kind, shown.tiles.team, shown.tiles.teams,
                shown.tiles.parts, shown.tiles.steps, shown.resident, shown.pooled.workers(), time,
                error);
    std::fflush(stdout);
  }

 private:
  float *weight_ = allocate<float>(kMostChannels), *bias_ = allocate<float>(kMostChannels);
  float* gradients_ = allocate<float>(2 * kMostChannels);
  float* moments_ = allocate<float>(3 * kMostGroups);
  char* scratch_ = allocate<char>(kArenaElements);
  LargestDifference difference_;
};

// With one part each.
std::vector<Choice> blocks_to_try(const Problem& problem) {
  std::vector<Choice> choices;
  const auto add = [&](int64_t team, int64_t teams) {
    if (team * teams < 64 || team * teams > kMaxThreads) return;
    choices.push_back({static_cast<int>(team), static_cast<int>(teams), 1});
  };
  if (problem.channels_last) {
    const int64_t least = least_column_team(problem);
    for (int64_t team = least; team <= std::max<int64_t>(32, least); team *= 2) {
      for (const int threads : {128, 256, 512}) add(team, threads / team);
    }
    return choices;
  }
  for (int groups = 1; groups <= problem.groups; groups *= 2) {
    for (int team = 1; team <= ceil_div(problem.plane, 8) && team <= kMaxThreads; team *= 2) {
      if (groups == 1 || team <= kWarpSize) add(team, groups * problem.group_channels());
    }
  }
  return choices;
}

void sweep_direction(Bench& bench, const Problem& problem, bool backward) {
  const auto plan = backward ? plan_backward : plan_forward;
  DeviceLimits without_room = bench.limits();
  without_room.shared_bytes = 0;
  bench.report(plan(problem, without_room), backward, "staged", true);
  bench.report(plan(problem, bench.limits()), backward, "chosen", false);
  if (bench.chosen_only) return;
  for (Choice choice : blocks_to_try(problem)) {
    const int64_t steps = problem.channels_last ? ceil_div(problem.plane, choice.teams)
                                                : ceil_div(problem.plane, 8 * choice.team);
    std::set<int> parts;
    for (const int vectors : {4, 8, 12, 16, 21, 26, 40, 52}) {
      parts.insert(ceil_div(steps, vectors / (1 + backward)));
    }
    for (const int count : parts) {
      choice.parts = count;
      const auto on_chip = plan_on_chip(problem, backward, choice, bench.limits());
      if (on_chip) bench.report(plan_of(problem, backward, *on_chip), backward, "other", false);
    }
  }
}

void sweep(Bench& bench, const std::string& argument) {
  Problem problem{0, 0, 0, 0, false, DType::kBFloat16, DType::kBFloat16, true, false};
  int64_t &samples = problem.samples, &channels = problem.channels;
  int64_t &groups = problem.groups, &plane = problem.plane;
  if (std::sscanf(argument.c_str(), "%ld,%ld,%ld,%ld", &samples, &channels, &groups, &plane) != 4 ||
      std::min({samples, channels, groups, plane}) <= 0 || channels % groups != 0 ||
      channels > kMostChannels || samples * groups > kMostGroups) {
    throw std::runtime_error("expected SAMPLES,CHANNELS,GROUPS,PLANE, but got " + argument);
  }
  for (const bool layout : {false, true}) {
    problem.channels_last = layout;
    for (const bool backward : {false, true}) sweep_direction(bench, problem, backward);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const char* header =
      "samples,channels,groups,plane,channels_last,direction,kind,team,teams,parts,steps,resident,"
      "blocks,us,error";
  return run_sweep(argc, argv, header, sweep);
}
