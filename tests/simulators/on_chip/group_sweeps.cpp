#include "group_sweeps.h"

#include <sstream>

#include "group_step.h"
#include "limits_sweep.h"
#include "ranks.h"

namespace {
Workspace stream_workspace;
}

LaunchOrder::Turn::~Turn() = default;  // there is one stream

Lease syncnorm::kernels::batch_norm::local_workspace(int, const Queue&) {
  return {stream_workspace};
}

namespace syncnorm::kernels::group_norm {
namespace {

Problem random_problem(int64_t samples, int64_t groups, int64_t group_channels, int64_t plane) {
  const DType dtype = random_dtype();
  return {samples,
          groups * group_channels,
          groups,
          plane,
          one_in(2),
          dtype,
          one_in(4) ? random_dtype() : dtype,
          !one_in(8),
          one_in(2)};
}

Problem small_problem() {
  if (one_in(25)) return random_problem(131 + random_below(99), 4, 16, one_of({1, 2}));
  while (true) {
    const Problem problem =
        random_problem(random_size(one_of({1, 2, 7})), one_of<int64_t>({1, 8, random_size(5)}),
                       one_of<int64_t>({1, 4, 10, 40, random_size(6)}),
                       one_of<int64_t>({1, 49, 8 * random_size(7), random_size(5), random_size(11),
                                        500 + random_below(4000)}));
    if (problem.samples * problem.channels * problem.plane <= 1 << 15) return problem;
  }
}

// Left to chance, few plans would take two hops.
std::optional<OnChipPlan> random_on_chip(const Problem& problem, bool backward) {
  const bool wants_two_hops = one_in(3);
  std::optional<OnChipPlan> last;
  for (int attempt = 0; attempt < 100; ++attempt) {
    const int least = problem.channels_last ? least_column_team(problem) : problem.group_channels();
    const int tile = least * random_size(one_of({1, 3, 5}));
    const int parts = one_of({1, 1, 1, 2, 3, 5, 9, 19});
    const Choice choice = problem.channels_last
                              ? Choice{tile, int(random_size(6)), parts}
                              : Choice{one_of({1, 2, 4, 8, 16, 32, 64, 96}), tile, parts};
    const DeviceLimits limits{one_of({1, 2, 5}), false, one_of({16, 100}) * 1024};
    auto plan = plan_on_chip(problem, backward, choice, limits);
    if (!plan || plan->pooled.workers() * plan->tiles.threads > 3000) continue;
    // Fewer polls are quicker to simulate, and make blocks give up at more awkward moments.
    plan->pooled.max_polls = random_size(2);
    last = plan;
    if (!wants_two_hops || !plan->pooled.all_gather) break;
  }
  return last;
}

std::string describe(const Plan& plan) {
  const Problem& problem = plan.problem;
  std::ostringstream text;
  text << "\n  " << problem.samples << " x " << problem.channels << " x " << problem.plane << " in "
       << problem.groups << " groups, channels_last " << problem.channels_last << ", dtypes "
       << int(problem.input_dtype) << " and " << int(problem.output_dtype) << ", aligned "
       << problem.aligned << ", staged " << plan.staged.has_value();
  if (plan.on_chip) {
    const on_chip::Plan& tiles = plan.on_chip->tiles;
    text << ", choice " << tiles.team << ", " << tiles.teams << ", " << tiles.parts;
  }
  return text.str();
}

void count_paths(const Plan& plan, const std::string& direction, size_t room) {
  const Problem& problem = plan.problem;
  const bool whole = (problem.channels_last ? problem.channels : problem.plane) %
                         lanes_of(problem.kernel_dtype()) ==
                     0;
  const auto count = [&](bool taken, const std::string& path) {
    if (taken) reached(direction + (problem.channels_last ? " columns, " : " planes, ") + path);
  };
  count(true, whole ? "whole vectors" : "ragged");
  count(problem.input_dtype != problem.output_dtype, "mixed dtypes");
  count(problem.groups == 1, "one group");
  count(problem.group_channels() == 1, "one channel a group");
  count(problem.group_channels() >= 40, "wide groups");
  count(!plan.on_chip && !plan.staged, "small planes");
  count(plan.run > 1, "runs of samples");
  if (plan.staged) {
    count(true, plan.staged->reduction.lanes == 1 ? "scalar stages" : "vector stages");
    count(plan.staged->reduction.splits > 1, "split");
  }
  if (!plan.on_chip) return;
  const auto& [tiles, pooled] = std::tie(plan.on_chip->tiles, plan.on_chip->pooled);
  count(true, tiles.parts == 1 ? "one part" : pooled.all_gather ? "all gather" : "two hops");
  count(size_t(tiles.parts) > room, "stolen parts");
  count(plan.on_chip->share > 0, size_t(tiles.parts) > room ? "shares stolen parts" : "shares");
  count(pooled.groups > plan.on_chip->tiles_at_once, "waves");
  count(problem.channels % tiles.group_channels != 0, "partial last tile");
  count(problem.plane < batch_norm::kMinPlane, "tiny planes");
}

bool uses_workspace(const Plan& plan) { return plan.on_chip && plan.on_chip->uses_workspace(); }

// `draw_plan(problem, backward)` may return nothing.
template <typename DrawPlan>
void check_steps(int rounds, DrawPlan draw_plan) {
  Rank rank(1);
  rank.gpu.runs_stages = true;
  stream_workspace = rank.local_workspace;
  while (rounds > 0) {
    const Problem problem = small_problem();
    const std::optional<Plan> forward = draw_plan(problem, false),
                              backward = draw_plan(problem, true);
    if (!forward || !backward) continue;
    --rounds;
    begin_case(describe(*forward) + describe(*backward));
    GroupStep step(*forward, *backward);
    const auto run = [&](size_t room) {
      rank.gpu.room = room;
      step.enqueue({&rank.gpu, {1}});
      run_gpus(1);
    };
    const size_t room = one_of<size_t>({1, 2, 3, 7});
    count_paths(*forward, "forward", room), count_paths(*backward, "backward", room);
    run(room);
    step.require_correct();
    if (!uses_workspace(*forward) && !uses_workspace(*backward)) continue;
    const std::string with_little_room = step.take_results();
    run(kRoomForAll);
    REQUIRE(step.take_results() == with_little_room);
  }
}

void check_limits_of(const OnChipPlan& plan, const Problem& problem) {
  const on_chip::Plan& tiles = plan.tiles;
  const int threads = resident_full_blocks(tiles.traversal) * kMaxThreads;
  check_tiles(tiles, plan.resident, threads);
  REQUIRE(plan.resident > 0 && tiles.threads <= kMaxThreads);
  REQUIRE(tiles.parts <= plan.resident * queue().limits.multiprocessors);
  const on_chip::CrossBlockPlan& pooled = plan.pooled;
  REQUIRE(pooled.groups == problem.samples * tiles.groups);
  REQUIRE(pooled.group_channels << pooled.lane_bits <= tiles.threads);
  if (!plan.uses_workspace()) return;
  const int64_t shared = plan.share > 0 ? problem.samples * problem.channels : 0;
  REQUIRE((pooled.shape.channels + shared) * tiles.parts <= kWorkspacePartials);
  REQUIRE(plan.share << plan.share_lane_bits <= tiles.threads);
  REQUIRE(pooled.all_gather || pooled.shape.channels <= kWorkspaceChannels);
}

}  // namespace
}  // namespace syncnorm::kernels::group_norm

namespace group = syncnorm::kernels::group_norm;

void check_group_norm_on_chip() {
  group::check_steps(300, [](const group::Problem& problem, bool backward) {
    const auto on_chip = group::random_on_chip(problem, backward);
    return on_chip ? std::optional(plan_of(problem, backward, *on_chip)) : std::nullopt;
  });
}

// Mostly on GPUs with no shared memory to spare, which leaves the other kernels.
void check_group_norm_as_planned() {
  group::check_steps(600, [](const group::Problem& problem, bool backward) {
    // Runs of samples need more of them than fill the GPU.
    const DeviceLimits limits{problem.samples > 128 ? 1 : one_of({1, 6, 32}), false,
                              one_in(5) ? 100 * 1024 : 0};
    return std::optional((backward ? group::plan_backward : group::plan_forward)(problem, limits));
  });
}

// The queue has no GPU, so its launches are checked and not run.
void check_group_norm_limits() {
  for (int round = 0; round < 30'000; ++round) {
    const group::Problem problem = group::random_problem(
        random_size(one_of({3, 10, 28})), one_of<int64_t>({1, 32, random_size(14)}),
        random_size(one_of({3, 6, 14})), one_of({1, 8}) * random_size(one_of({5, 14, 30})));
    const double elements = 1. * problem.samples * problem.channels * problem.plane;
    // Each channel of each sample may take 20 bytes of moments and scratch memory.
    if (elements > kMostElements || problem.samples * problem.channels > kMostElements / 16)
      continue;
    const bool backward = one_in(2);
    begin_case(group::describe({problem}));
    const auto plan =
        (backward ? group::plan_backward : group::plan_forward)(problem, queue().limits);
    if (plan.on_chip) group::check_limits_of(*plan.on_chip, problem);
    float anything;
    backward ? group::backward({.grad_input = &anything, .grad_bias = {&anything}}, plan, queue())
             : group::forward({.output = &anything}, plan, queue());
    const std::string way = plan.on_chip ? "one launch" : plan.staged ? "stages" : "small planes";
    reached(elements > 0x1p31 ? "huge " + way : way);
  }
}
