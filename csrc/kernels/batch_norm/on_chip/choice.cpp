// Which on-chip plan is fastest, if any. benchmarks/sweep_on_chip.cu times the alternatives.
//
// A block has a fixed cost of a few microseconds, so the aim is few waves of full blocks.
#include <algorithm>
#include <numeric>

#include "batch_norm/on_chip/plan.h"

namespace syncnorm::kernels::batch_norm::on_chip {
namespace {

constexpr int kVectorsWorthAWave = 12;  // in a thread, of all tensors

Choice unsplit(Traversal traversal, int threads, int team) {
  return {traversal, threads, team, 1, kResidentThreads / threads};
}

int64_t gpu_threads(const DeviceLimits& limits) {
  return int64_t{kResidentThreads} * limits.multiprocessors;
}

// As many parts as fill the fewest waves that have room for the groups.
std::optional<Choice> split(const Task& task, Choice choice, const DeviceLimits& limits) {
  const std::optional<Load> load = load_of(task, choice, limits);
  if (!load) return std::nullopt;
  const int blocks = choice.resident * limits.multiprocessors - 1;  // one is the finalizer
  const int most = std::min<int>(blocks, kWorkspacePartials / task.problem.shape.channels);
  const int fewest = ceil_div(load->steps, load->room);
  if (fewest > most) return std::nullopt;
  const int waves = ceil_div(load->groups, blocks / fewest);
  const int filling = std::min<int>(blocks / ceil_div(load->groups, waves), most);
  // With fewer steps to a part, more blocks only lengthen the cross-block reduction.
  const int steps_worth_a_part = choice.threads == kResidentThreads ? 2 : 4;
  choice.parts = std::clamp(load->steps / steps_worth_a_part, fewest, filling);

  // A group of columns has many channels and many parts, so its cross-block reduction is slow.
  const bool pays = choice.traversal == Traversal::kColumns
                        ? waves == 1 && choice.parts <= limits.multiprocessors
                        : waves == 1 || ceil_div(load->steps, choice.parts) * task.tensors() >=
                                            kVectorsWorthAWave;
  return pays ? std::optional(choice) : std::nullopt;
}

// The smallest team that holds its channel, or a larger one if the GPU has threads to spare.
std::optional<Choice> choose_planes(const Task& task, const DeviceLimits& limits) {
  constexpr int kFewestThreads = 128, kMostThreads = 256;
  const Shape& shape = task.problem.shape;
  const int64_t vectors = shape.rows * ceil_div(shape.plane, lanes_of(task.problem.dtype));
  const int room = limits.shared_bytes / (task.tensors() * kResidentThreads * kVectorBytes) - 1;
  int team = kWarpSize;
  for (; team < kMostThreads; team *= 2) {
    const bool has_spare =
        vectors * task.tensors() > 4 * team && 2 * team * shape.channels <= gpu_threads(limits);
    if (vectors <= team * room && !has_spare) break;
  }
  return split(task, unsplit(Traversal::kPlanes, std::max(team, kFewestThreads), team), limits);
}

std::optional<Choice> choose_columns(const Task& task, const DeviceLimits& limits) {
  constexpr int kManyGroups = 16;
  const Shape& shape = task.problem.shape;
  const int lanes = lanes_of(task.problem.dtype);
  const int64_t width = std::lcm<int64_t>(shape.row_elements(), lanes);
  // The fewest vectors that hold whole channels.
  const int64_t unit =
      (width > shape.row_elements() ? width : std::lcm<int64_t>(shape.plane, lanes)) / lanes;
  // Narrow teams make many groups, whose few parts add up quickly. Large arrays need whole lines.
  const bool large = shape.elements() / lanes * task.tensors() >= 16 * gpu_threads(limits);
  // Where the rows need several parts anyway, large blocks make them fewer.
  const bool tall = unit == 1 && shape.rows > kResidentThreads;
  const bool has_many_groups = width / lanes >= kManyGroups * kNarrowTeam;
  const int threads = large || tall ? kResidentThreads : kResidentThreads / 2;
  const int least_team = large || (tall && has_many_groups) ? kNarrowTeam : kNarrowTeam / 2;
  if (unit > threads / 2) return std::nullopt;
  const int team = std::min(ceil_div(least_team, unit) * unit, width / lanes);
  return split(task, unsplit(Traversal::kColumns, threads, team), limits);
}

}  // namespace

std::optional<Choice> choose(const Task& task, const DeviceLimits& limits) {
  if (!is_eligible(task.problem)) return std::nullopt;
  const int64_t plane = task.problem.shape.plane;
  // Most vectors of a small ragged plane would need masks.
  const bool ragged = plane % lanes_of(task.problem.dtype) != 0;
  return (plane < (ragged ? 4 : 1) * kMinPlane ? choose_columns : choose_planes)(task, limits);
}

}  // namespace syncnorm::kernels::batch_norm::on_chip
