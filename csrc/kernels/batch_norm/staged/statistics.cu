#include "batch_norm/message.cuh"
#include "batch_norm/staged/reduce.cuh"
#include "batch_norm/stages.h"

namespace syncnorm::kernels::batch_norm {
namespace {

template <typename T, typename Masking = Unmasked>
struct StatisticsPass : StatisticsArgs, Masking {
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
                        float (&out)[Lanes], LaneMask /*counted*/ = {}) const {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) out[lane] = x[lane];
  }

  __device__ void publish(const Shape& shape, int64_t channel, Constants,
                          Totals<Masking> sums) const {
    write_message(message, shape, channel, {sums.x, sums.y}, count_of(shape, sums), tag);
  }
};

// Calls `body` with the pass for these arguments.
template <typename Body>
void with_pass(const StatisticsArgs& args, Mask mask, const Shape& shape, DType dtype, Body body) {
  with_element_type(dtype, [&](auto element) {
    using T = decltype(element);
    if (mask.values) return body(StatisticsPass<T, Masked>{args, Masked(mask, shape)});
    body(StatisticsPass<T>{args});
  });
}

}  // namespace

Plan plan_statistics(const Problem& problem, const DeviceLimits& limits, Mask mask) {
  Plan plan;
  with_pass({}, mask, problem.shape, problem.dtype,
            [&](auto pass) { plan = plan_reduction_of<decltype(pass)>(problem, limits); });
  return plan;
}

void statistics(const StatisticsArgs& args, const Plan& plan, const Queue& queue, Mask mask) {
  with_pass(args, mask, plan.shape, plan.dtype,
            [&](const auto& pass) { reduce(pass, plan, args.partials, queue); });
}

}  // namespace syncnorm::kernels::batch_norm
