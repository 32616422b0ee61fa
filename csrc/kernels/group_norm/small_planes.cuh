// A direction in two launches, for planes too small for batch norm's traversals, as in a 2-D input.
// A thread takes a channel of one sample. See direction.cuh.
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
      direction.terms(packs, parameters, term);
      Accumulator single;
      single.seed(term[0]);
      single.add(term[0]);
      sums += single.totals(1.f);
    });
    return Pooling<Direction>::term(group, member, loaded, sums);
  }
};

constexpr int kSmallPlaneThreads = 256;

template <typename Direction>
__global__ void __launch_bounds__(kSmallPlaneThreads)
    map_small_planes_kernel(const __grid_constant__ Direction direction, const SmallPlanes planes) {
  const int64_t number = int64_t{blockIdx.x} * kSmallPlaneThreads + threadIdx.x;
  await_previous_kernel();
  launch_dependents();
  if (number >= direction.sizes.samples * direction.sizes.channels) return;
  const Channel channel = direction.sizes.channel(number);
  const typename Direction::StagedConstants constants[1] = {direction.staged_constants(channel)};
  planes.read(direction, channel, [&](int64_t offset, const auto& packs) {
    float value[1];
    direction.apply(packs, constants, value);
    direction.result.store(value, offset);
  });
}

template <typename Direction>
void run_small_planes(const Direction& direction, const Problem& problem, const Queue& queue) {
  const SmallPlanes planes(problem);
  nested_sum(ElementPooling<Direction>{{direction, nullptr, problem.group_channels()}, planes},
             {problem.samples * problem.groups, problem.group_channels(), 0}, queue);
  if (!direction.result.data) return;
  launch(map_small_planes_kernel<Direction>,
         ceil_div(problem.samples * problem.channels, kSmallPlaneThreads), kSmallPlaneThreads, 0,
         queue, direction, planes);
}

}  // namespace syncnorm::kernels::group_norm
