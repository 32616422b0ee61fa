// A direction in two or three launches, on batch norm's staged traversals: sums for each channel,
// their pooling into groups, and a map. direction.cuh says what a Direction provides.
#pragma once

#include "batch_norm/staged/map.cuh"
#include "batch_norm/staged/reduce.cuh"
#include "group_norm/direction.cuh"
#include "group_norm/nested_sum.cuh"

namespace syncnorm::kernels::group_norm {

template <typename Direction>
struct StagedPass : batch_norm::TakesSamples {
  using Element = typename Direction::Element;
  template <int Lanes>
  struct Loaded {
    Pack<Element, Lanes> main[Direction::kMain];
  };

  Direction direction;

  template <int Lanes, typename... Hint>
  __device__ Loaded<Lanes> load(int64_t offset, Hint... hint) const {
    Loaded<Lanes> loaded;
    unrolled<Direction::kMain>([&](int tensor) {
      loaded.main[tensor] = direction.sources[tensor].template load<Lanes>(offset, hint...);
    });
    return loaded;
  }
};

// Pools the reduction's channels, which are the norm's own wherever the Direction looks at them.
template <typename Direction>
struct Pooling {
  Direction direction;
  const double2* partials;
  int64_t pooled;

  __device__ Channel channel(int64_t group, int64_t member) const {
    return direction.sizes.channel(group * pooled + member);
  }

  __device__ auto load(int64_t group, int64_t member) const {
    return direction.load(channel(group, member));
  }

  template <typename Pending>
  __device__ double2 term(int64_t group, int64_t member, const Pending& loaded,
                          double2 sums) const {
    if constexpr (Direction::kIsBackward) {
      const Channel own = channel(group, member);
      direction.keep_terms(own.index, own.sample, direction.parameter_terms(loaded.invstd, sums));
    }
    return direction.weighted(loaded.get(), sums);
  }

  __device__ void publish(int64_t group, double2 sums) const { direction.keep_pooled(group, sums); }
};

template <typename Direction>
struct ReductionPass : StagedPass<Direction> {
  using Accumulator = typename Direction::Accumulator;
  using Constants = typename Direction::Parameters;
  using StagedPass<Direction>::direction;
  static constexpr int kTensors = Direction::kMain, kColumnBatch = 8 / kTensors;

  __device__ Constants constants(const batch_norm::Shape&, int64_t number) const {
    if (!Direction::kIsBackward) return {};
    return direction.load(direction.sizes.channel(number)).get();
  }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    unrolled<kTensors>([&](int tensor) { direction.sources[tensor].prefetch(offset, wanted); });
  }

  template <typename Loaded, int Lanes>
  __device__ void terms(const Loaded& loaded, const Constants (&constants)[Lanes], int64_t,
                        LaneMask, typename Accumulator::Term (&out)[Lanes]) const {
    direction.terms(direction.options.activation, loaded.main, constants, out);
  }

  // Only where each channel is a group.
  __device__ void publish(const batch_norm::Shape&, int64_t group, const Constants&,
                          double2 sums) const {
    const Pooling<Direction> alone{direction, nullptr, 1};
    alone.publish(group, alone.term(group, 0, alone.load(group, 0), sums));
  }
};

template <typename Direction>
struct MapPass : StagedPass<Direction> {
  using StagedPass<Direction>::direction;
  using Constants = typename Direction::StagedConstants;
  bool adds_samples;

  __device__ Constants constants(const batch_norm::Shape&, int64_t number) const {
    const Channel channel = direction.sizes.channel(number);
    return direction.staged_constants({direction.options, channel}, channel.group);
  }

  template <typename Loaded, int Lanes>
  __device__ void apply(const Loaded& loaded, const Constants (&constants)[Lanes],
                        int64_t offset) const {
    float values[Lanes];
    direction.apply(direction.options.activation, loaded.main, constants, values);
    direction.result.store(values, offset);
  }

  int64_t record_threads(const batch_norm::Shape&) const {
    return adds_samples ? direction.sizes.channels : 0;
  }

  __device__ void record(const batch_norm::Shape&, int channel, int) const {
    if constexpr (Direction::kIsBackward) {
      if (channel < direction.sizes.channels) direction.add_up_kept_terms(channel);
    }
  }
};

template <typename Direction>
Plan plan_stages(const Problem& problem, DeviceLimits limits) {
  constexpr bool kBackward = Direction::kIsBackward;
  const DeviceLimits all_limits = limits;
  limits.resident_clusters[kMaxCluster] = 0;  // a cluster would publish sums that aren't pooled
  const auto reduction = batch_norm::plan_reduction_of<ReductionPass<Direction>>(
      staged_problem(problem, /*whole_groups=*/!kBackward), limits);
  return plan_of(problem, kBackward, reduction, all_limits);
}

template <typename Direction>
void run_stages(const Direction& direction, const StagedPlan& plan, void* scratch,
                const Queue& queue) {
  const bool pools = plan.pooled > 1 || !plan.reduction.finishes_in_one_kernel();
  auto* const partials = pools ? static_cast<double2*>(scratch) : nullptr;
  batch_norm::launch_reduction(ReductionPass<Direction>{{{}, direction}}, plan.reduction, partials,
                               queue);
  if (pools) {
    const int64_t groups = direction.sizes.samples * direction.sizes.groups;
    nested_sum(Pooling<Direction>{direction, partials, plan.pooled},
               {groups, plan.pooled, plan.reduction.partials_per_channel()}, queue);
  }
  if (!direction.result.data) return;
  batch_norm::map(MapPass<Direction>{{{}, direction}, plan.adds_samples}, plan.map, queue);
}

}  // namespace syncnorm::kernels::group_norm
