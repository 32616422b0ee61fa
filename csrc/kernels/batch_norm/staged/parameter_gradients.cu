#include "batch_norm/backward.cuh"
#include "batch_norm/preload.h"
#include "batch_norm/staged/reduce.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

template <typename T, bool Fused>
struct ParameterGradientPass : ParameterGradientArgs {
  using Element = T;
  using Accumulator = ProductSums;
  using Constants = SavedChannel;
  template <int Lanes>
  struct Loaded {
    Pack<T, Lanes> grad_output, input, side;
  };
  static constexpr int kColumnBatch = 4;

  __device__ Constants constants(const Shape& shape, int64_t channel) const {
    if constexpr (!Fused) return load_channel(moments, shape, channel, {}, {}).get(false);
    return load_channel(moments, shape, channel, weight, bias).get(from_output);
  }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    prefetch_to_l2(static_cast<const T*>(grad_output) + offset, wanted);
    prefetch_to_l2(static_cast<const T*>(input) + offset, wanted);
  }

  template <int Lanes>
  __device__ Loaded<Lanes> load(int64_t offset) const {
    Loaded<Lanes> loaded;
    loaded.grad_output = Pack<T, Lanes>::load(grad_output, offset);
    loaded.input = Pack<T, Lanes>::load(input, offset);
    if (Fused && side()) loaded.side = Pack<T, Lanes>::load(side(), offset);
    return loaded;
  }

  template <int Lanes>
  __device__ void terms(const Loaded<Lanes>& loaded, const Constants (&constants)[Lanes],
                        int64_t offset, LaneMask mask, float2 (&out)[Lanes]) const {
    float grad[Lanes], values[Lanes];
    gradient_and_values<Fused>(*this, loaded.grad_output, loaded.input, loaded.side, constants,
                               grad, values);
    if (Fused && grad_residual) {
      store_lanes(Pack<T, Lanes>::round(grad), static_cast<T*>(grad_residual) + offset, mask);
    }
    unrolled<Lanes>([&](int i) { out[i] = {grad[i], values[i] - constants[i].affine.mean}; });
  }

  __device__ void publish(const Shape& shape, int64_t channel, const Constants& constants,
                          double2 sums) const {
    sums.y *= constants.unit;
    write_message(message, shape, channel, sums, tag);
    write_parameter_gradients(*this, channel, constants.invstd, sums);
  }
};

bool is_fused(const ParameterGradientArgs& args) {
  return args.activation.is_present() || args.from_output;
}

}  // namespace

Plan plan_parameter_gradients(const ParameterGradientArgs& args, const Problem& problem,
                              const DeviceLimits& limits) {
  Plan plan;
  with_element_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    plan = is_fused(args) ? plan_reduction_of<ParameterGradientPass<T, true>>(problem, limits)
                          : plan_reduction_of<ParameterGradientPass<T, false>>(problem, limits);
  });
  return plan;
}

void parameter_gradients(const ParameterGradientArgs& args, const Plan& plan, const Queue& queue) {
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    const bool fused = is_fused(args);
    if (fused) return reduce(ParameterGradientPass<T, true>{args}, plan, args.partials, queue);
    reduce(ParameterGradientPass<T, false>{args}, plan, args.partials, queue);
  });
}

void load_parameter_gradients(DType dtype) {
  with_element_type(dtype, [](auto element) {
    load_reduction<ParameterGradientPass<decltype(element), true>>();
    load_reduction<ParameterGradientPass<decltype(element), false>>();
  });
}

}  // namespace syncnorm::kernels::batch_norm
