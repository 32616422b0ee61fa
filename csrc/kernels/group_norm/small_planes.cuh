// A direction in two launches, for planes too small for batch norm's traversals, as in a 2-D input.
// A thread takes a channel of one sample, and in the map that of a run of samples. See
// direction.cuh.
#pragma once

#include "group_norm/staged.cuh"

namespace syncnorm::kernels::group_norm {

struct SmallPlanes {
  int size;
  int64_t element_stride, channel_stride;

  explicit SmallPlanes(const Problem& problem)
      : size(problem.plane),
        element_stride(problem.channels_last ? problem.channels : 1),
        channel_stride(problem.channels_last ? 1 : problem.plane) {}

  // `visit(offset, packs)`, for each of the channel's elements.
  template <typename Direction, typename Visit>
  __device__ void read(const Direction& direction, const Channel& channel, Visit visit) const {
    const StagedPass<Direction> pass{{}, direction};
    int64_t offset =
        channel.sample * direction.sizes.channels * size + channel.index * channel_stride;
#pragma unroll 1
    for (int i = 0; i < size; ++i, offset += element_stride) {
      visit(offset, pass.template load<1>(offset).main);
    }
  }
};

// Takes each channel's sums from its elements, and so has no partial sums.
template <typename Direction>
struct ElementPooling : Pooling<Direction> {
  using Pooling<Direction>::direction;
  SmallPlanes planes;

  template <typename Pending>
  __device__ double2 term(int64_t group, int64_t member, const Pending& loaded,
                          double2 sums) const {
    using batch_norm::operator+=;
    using Accumulator = typename Direction::Accumulator;
    planes.read(direction, this->channel(group, member), [&](int64_t, const auto& packs) {
      const typename Direction::Parameters parameters[1] = {loaded.get()};
      typename Accumulator::Term term[1];
      direction.terms(direction.options.activation, packs, parameters, term);
      Accumulator single;
      single.seed(term[0]);
      single.add(term[0]);
      sums += single.totals(1.f);
    });
    return direction.weighted(loaded.get(), sums);
  }
};

constexpr int kSmallPlaneThreads = 256;

template <typename Direction>
__global__ void __launch_bounds__(kSmallPlaneThreads)
    map_small_planes_kernel(const __grid_constant__ Direction direction, const SmallPlanes planes,
                            const int run) {
  using batch_norm::operator+=;
  const Sizes& sizes = direction.sizes;
  const auto [own_run, index] =
      sizes.by_channels.divide(int64_t{blockIdx.x} * kSmallPlaneThreads + threadIdx.x);
  Channel channel = sizes.channel(own_run * run * sizes.channels + index);
  const int64_t end = min(channel.sample + run, sizes.samples);
  await_previous_kernel();
  launch_dependents();
  if (channel.sample >= end) return;

  const PendingGain gain(direction.options, channel);
  double2 kept{};
#pragma unroll 1
  for (; channel.sample < end; ++channel.sample, channel.group += sizes.groups) {
    const typename Direction::StagedConstants constants[1] = {
        direction.staged_constants(gain, channel.group)};
    const float invstd = direction.moments[sizes.moment(1, channel.group)];
    planes.read(direction, channel, [&](int64_t offset, const auto& packs) {
      float value[1];
      direction.apply(direction.options.activation, packs, constants, value);
      if (direction.result.data) direction.result.store(value, offset);
      if constexpr (Direction::kIsBackward) {
        float2 term[1];
        direction.terms(direction.options.activation, packs, constants, term);
        kept += direction.parameter_terms(invstd, {term[0].x, double{term[0].x} * term[0].y});
      }
    });
  }
  if constexpr (Direction::kIsBackward) direction.keep_terms(channel.index, own_run, kept);
}

template <typename Direction>
void run_small_planes(const Direction& direction, const Plan& plan, const Queue& queue) {
  const Problem& problem = plan.problem;
  const SmallPlanes planes(problem);
  nested_sum(ElementPooling<Direction>{{direction, nullptr, problem.group_channels()}, planes},
             {problem.samples * problem.groups, problem.group_channels(), 0}, queue);
  const int64_t threads = ceil_div(problem.samples, plan.run) * problem.channels;
  launch(map_small_planes_kernel<Direction>, ceil_div(threads, kSmallPlaneThreads),
         kSmallPlaneThreads, 0, queue, direction, planes, plan.run);
}

}  // namespace syncnorm::kernels::group_norm
