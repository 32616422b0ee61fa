// Which one-launch plan is fastest, if any. benchmarks/sweep_group_norm.cu times the alternatives.
//
// A thread has a fixed cost of several vectors, and a tile's parts wait for each other. So the aim
// is whole tiles in a block, and threads with many steps, unless that would leave the GPU idle.
#include <algorithm>

#include "group_norm/plan.h"

namespace syncnorm::kernels::group_norm {
namespace {

constexpr int kFewestThreads = 128;
constexpr int kStepsWorthAThread = 8, kStepsWorthAPart = 4;
constexpr int kLineVectors = 8;  // in a cache line

// Its time depends on how many instructions a thread runs, and not on its bytes.
bool is_small(const Problem& problem, const DeviceLimits& limits) {
  const int64_t elements = problem.samples * problem.channels * problem.plane;
  return elements / lanes_of(problem.kernel_dtype()) <
         int64_t{kStepsWorthAPart} * kMaxThreads * limits.multiprocessors;
}

std::optional<Choice> choose_planes(const Problem& problem, bool backward,
                                    const DeviceLimits& limits) {
  const int lanes = lanes_of(problem.kernel_dtype());
  const int64_t vectors = ceil_div(problem.plane, lanes);
  // Forward's stages take a group as one plane, so they mask fewer vectors.
  const bool is_short_and_ragged = problem.plane % lanes != 0 && vectors < 4 * kWarpSize;
  if (!backward && is_short_and_ragged && problem.plane >= batch_norm::kMinPlane) return {};
  if (problem.group_channels() > kMaxThreads) return {};

  Choice choice{1, static_cast<int>(problem.group_channels()), 1};
  const auto fits_twice = [&] { return 2 * choice.team * choice.teams <= kMaxThreads; };
  const int steps = is_small(problem, limits) ? kStepsWorthAPart : kStepsWorthAThread;
  // A narrower team than this reads and writes parts of lines.
  const int narrowest = vectors >= 3 * kLineVectors
                            ? kLineVectors
                            : std::min<int64_t>(vectors, kLineVectors / 2) / (backward ? 1 : 2);
  while (fits_twice() &&
         (2 * choice.team <= narrowest || vectors > (2 * steps - 4) * choice.team)) {
    choice.team *= 2;
  }
  if (choice.team < std::min(narrowest, kLineVectors / 2)) return {};
  while (choice.team * choice.teams < kFewestThreads &&
         problem.channels % (2 * choice.teams) == 0) {
    choice.teams *= 2;
  }
  return choice;
}

std::optional<Choice> choose_columns(const Problem& problem, const DeviceLimits& limits) {
  const int lanes = lanes_of(problem.kernel_dtype());
  const int64_t least = least_column_team(problem), row = ceil_div(problem.channels, lanes);
  if (problem.plane < lanes || least * lanes > kMaxThreads) return {};
  const bool small = is_small(problem, limits);
  const int steps = small ? kStepsWorthAPart / 2 : kStepsWorthAThread;

  // Tiles should end where sectors do. Short planes need wide ones, to have enough threads.
  int team = least;
  const auto is_narrow = [&] {
    return team < (small && team % 2 == 0 ? kLineVectors / 2 : kLineVectors) ||
           team * std::max<int64_t>(lanes, problem.plane / steps) < kFewestThreads;
  };
  while (is_narrow() && 2 * team <= row && 2 * team * lanes <= kMaxThreads) team *= 2;

  // Teams that don't divide a line's vectors merge their sums in shared memory, which costs more.
  const bool merges_quickly = on_chip::kNarrowTeam % team == 0;
  int threads = merges_quickly && !small ? kMaxThreads : kMaxThreads / 2;
  while (threads > kFewestThreads && problem.plane < steps * (threads / team)) threads /= 2;
  return Choice{team, std::max(threads / team, lanes), 1};
}

// One part if that fits and fills the GPU. Otherwise as many as fill the fewest waves.
std::optional<int> choose_parts(const Problem& problem, bool backward, const Choice& choice,
                                const DeviceLimits& limits) {
  constexpr int kMostColumnParts = 32;  // beyond that, waves of columns lose to the stages
  std::optional<on_chip::Load> load = load_of(problem, backward, choice, 1, limits);
  if (!load) return {};
  const int64_t tiles = problem.samples * load->groups;
  if (load->steps <= load->room && 2 * tiles > limits.multiprocessors) return 1;

  // With two blocks on a multiprocessor, one can work while the other waits. But elsewhere their
  // threads would have too few steps.
  const int resident = backward || problem.channels_last || is_small(problem, limits) ? 1 : 2;
  if (resident > 1) load = load_of(problem, backward, choice, resident, limits);
  const int blocks = resident * limits.multiprocessors;
  if (!load || ceil_div(load->steps, load->room) > blocks) return {};
  const int fewest = ceil_div(load->steps, load->room);
  const int64_t waves = ceil_div(tiles, blocks / fewest);
  if (problem.channels_last && waves > 1 && fewest > kMostColumnParts) return {};
  const int filling = blocks / ceil_div(tiles, waves);
  return std::clamp(load->steps / kStepsWorthAPart, fewest, filling);
}

}  // namespace

std::optional<OnChipPlan> choose_on_chip(const Problem& problem, bool backward,
                                         const DeviceLimits& limits) {
  std::optional<Choice> choice = problem.channels_last ? choose_columns(problem, limits)
                                                       : choose_planes(problem, backward, limits);
  const auto parts = choice ? choose_parts(problem, backward, *choice, limits) : std::nullopt;
  if (!parts) return {};
  choice->parts = *parts;
  return plan_on_chip(problem, backward, *choice, limits);
}

}  // namespace syncnorm::kernels::group_norm
