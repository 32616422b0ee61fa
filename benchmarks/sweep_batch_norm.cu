// Times batch norm's staged kernels under many launch plans, to tune batch_norm/staged/plan.cpp.
//
//   sweep_batch_norm [--chosen] [--fused] [--activation=NAME] ROWS,CHANNELS,PLANE ...
//
// Prints CSV: a row for the plans that the library chooses, then (unless --chosen) a row for each
// other reduction with the chosen map, and for each other map with the chosen reduction. bfloat16.
// The chosen row describes backward's reduction. --fused adds a residual and a ReLU from there on.
// --activation sets the activation, such as relu6 or gelu_tanh, with or without that residual.
#include "sweep_layer.cuh"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

namespace {

// Microseconds for one layer's forward pass, and its backward pass too if that has a reduction.
float time_layer(Layer& layer, const Plan& forward, const Plan* backward, const Plan& map) {
  return layer.microseconds(map.shape.elements(), [&](int64_t offset) {
    layer.staged_forward(forward, map, offset);
    if (backward) layer.staged_backward(*backward, map, offset);
  });
}

std::vector<int> teams_to_try(const Plan& plan, int threads) {
  std::vector<int> teams;
  const bool columns = plan.traversal == Traversal::kColumns;
  const int64_t widest =
      columns ? std::min<int64_t>(kMaxColumnTeam, plan.width / plan.lanes) : int64_t{threads};
  for (int team = columns ? 1 : kWarpSize; team < widest; team *= 2) teams.push_back(team);
  teams.push_back(widest);
  return teams;
}

std::vector<Choice> reductions_to_try(const Problem& problem, const Plan& chosen,
                                      const DeviceLimits& limits) {
  const int processors = limits.multiprocessors;
  const bool may_cluster = chosen.width == problem.shape.channels;
  std::vector<Choice> choices;
  for (const int threads : {128, 256, 512}) {
    if (chosen.traversal == Traversal::kColumns && threads > kMaxColumnReductionThreads) continue;
    for (const int team : teams_to_try(chosen, threads)) {
      const int64_t tiles = plan_reduction(problem, {threads, team, 1}).tiles;
      if (tiles >= 16) choices.push_back({threads, team, 1});
      if (may_cluster && team <= kMaxClusteredTeam) {
        for (int size = 2; size <= kMaxCluster && limits.resident_clusters[size] > 0; size *= 2) {
          const bool sensible = tiles * size >= processors / 5 && tiles * size <= 4 * processors;
          if (sensible) choices.push_back({threads, team, size, kMapBatch, true});
        }
      }
      if (team < 4 && team < chosen.team) continue;
      for (const int blocks : {processors / 2, processors, 2 * processors, 4 * processors}) {
        if (blocks / tiles > 1) choices.push_back({threads, team, blocks / tiles});
      }
    }
  }
  return choices;
}

std::vector<Choice> maps_to_try(const Plan& chosen) {
  std::vector<Choice> choices;
  for (const int threads : {64, 128, 256}) {
    if (chosen.traversal == Traversal::kPlanes) {
      for (const int batch : {1, 2, kMapBatch}) choices.push_back({threads, threads, 1, batch});
      continue;
    }
    for (const int team : teams_to_try(chosen, threads)) {
      if (team >= 8 || team >= chosen.team) choices.push_back({threads, team, 1});
    }
  }
  return choices;
}

void sweep(Layer& layer, const std::string& argument) {
  if (layer.take_option(argument)) return;
  const Shape shape = parse_shape(argument);
  const Problem problem{shape, DType::kBFloat16, true};
  const Plan statistics = layer.chosen_reduction(problem, false);
  const Plan reduction = layer.chosen_reduction(problem, true), map = layer.chosen_map(problem);
  const auto report = [&](const char* kind, const Plan& varied, const Plan& first,
                          const Plan& gradients, const Plan& second) {
    const float forward = time_layer(layer, first, nullptr, second);
    std::printf("%ld,%ld,%ld,%s,%d,%d,%ld,%ld,%d,%.2f,%.2f\n", shape.rows, shape.channels,
                shape.plane, kind, varied.threads(), varied.team, varied.tiles, varied.splits,
                varied.batch, forward, time_layer(layer, first, &gradients, second));
  };
  report("chosen", reduction, statistics, reduction, map);
  if (layer.chosen_only) return;
  for (Choice choice : reductions_to_try(problem, reduction, layer.limits())) {
    const auto plan_like = [&](const Plan& chosen) {
      choice.streamed = chosen.streamed;
      return plan_reduction(problem, choice);
    };
    const Plan first = plan_like(statistics), gradients = plan_like(reduction);
    report(choice.clustered ? "cluster" : "reduction", first, first, gradients, map);
  }
  for (const Choice& choice : maps_to_try(map)) {
    const Plan plan = plan_map(problem, choice);
    report("map", plan, statistics, reduction, plan);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const char* header =
      "rows,channels,plane,kind,threads,team,tiles,splits,batch,forward_us,both_us";
  return run_sweep(argc, argv, header, sweep);
}
