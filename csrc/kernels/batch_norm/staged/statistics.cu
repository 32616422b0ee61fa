#include "batch_norm/message.cuh"
#include "batch_norm/staged/reduce.cuh"
#include "batch_norm/stages.h"

namespace syncnorm::kernels::batch_norm {
namespace {

template <typename T>
struct StatisticsPass : StatisticsArgs {
  using Element = T;
  using Accumulator = Moments;
  struct Constants {};
  template <int Lanes>
  using Loaded = Pack<T, Lanes>;
  static constexpr int kColumnBatch = 8, kTensors = 1;

  __device__ Constants constants(const Shape&, int64_t) const { return {}; }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    prefetch_to_l2(static_cast<const T*>(input) + offset, wanted);
  }

  template <int Lanes, typename... Hint>
  __device__ Loaded<Lanes> load(int64_t offset, Hint... hint) const {
    return Loaded<Lanes>::load(input, offset, hint...);
  }

  template <int Lanes>
  __device__ void terms(const Loaded<Lanes>& x, const Constants (&)[Lanes], int64_t, LaneMask,
                        float (&out)[Lanes]) const {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) out[lane] = x[lane];
  }

  __device__ void publish(const Shape& shape, int64_t channel, Constants, double2 sums) const {
    write_message(message, shape, channel, sums, tag);
  }
};

}  // namespace

Plan plan_statistics(const Problem& problem, const DeviceLimits& limits) {
  Plan plan;
  with_element_type(problem.dtype, [&](auto element) {
    plan = plan_reduction_of<StatisticsPass<decltype(element)>>(problem, limits);
  });
  return plan;
}

void statistics(const StatisticsArgs& args, const Plan& plan, const Queue& queue) {
  with_element_type(plan.dtype, [&](auto element) {
    reduce(StatisticsPass<decltype(element)>{args}, plan, args.partials, queue);
  });
}

}  // namespace syncnorm::kernels::batch_norm
