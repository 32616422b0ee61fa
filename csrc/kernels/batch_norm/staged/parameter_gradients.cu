#include "batch_norm/backward.cuh"
#include "batch_norm/preload.h"
#include "batch_norm/staged/reduce.cuh"
#include "batch_norm/staged/scaling.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

template <typename T, Fusion F, bool MayHaveSide = false, typename Scaling = Unscaled,
          typename Masking = Unmasked>
struct ParameterGradientPass : ParameterGradientArgs, Scaling, Masking {
  using Element = T;
  using Accumulator = ProductSums;
  using Constants = SavedChannel;
  template <int Lanes>
  struct Loaded {
    Pack<T, Lanes> grad_output, grad_shortcut, input, side;
    typename Scaling::LoadedScale scale;
  };
  static constexpr int kTensors = MayHaveSide ? 4 : 2;
  // A mask's bytes and counts take the registers of a fourth pair of vectors.
  static constexpr int kColumnBatch = MayHaveSide ? 2 : kMasked<Masking> ? 3 : 4;

  __device__ Constants constants(const Shape& shape, int64_t channel) const {
    if constexpr (F == Fusion::kNone)
      return load_channel(moments, shape, channel, {}, {}).get(false);
    return load_channel(moments, shape, channel, weight, bias)
        .get(F == Fusion::kBasic && from_output);
  }

  __device__ void prefetch(int64_t offset, bool wanted) const {
    prefetch_to_l2(static_cast<const T*>(grad_output) + offset, wanted);
    prefetch_to_l2(static_cast<const T*>(input) + offset, wanted);
  }

  template <int Lanes, typename... Hint>
  __device__ Loaded<Lanes> load(int64_t offset, Hint... hint) const {
    const auto from = [&](const void* array) {
      return Pack<T, Lanes>::load(array, offset, hint...);
    };
    Loaded<Lanes> loaded;
    loaded.grad_output = from(grad_output);
    loaded.input = from(input);
    if (MayHaveSide && side()) loaded.side = from(side());
    if (MayHaveSide && grad_shortcut) loaded.grad_shortcut = from(grad_shortcut);
    loaded.scale = Scaling::load_scale(offset);
    return loaded;
  }

  template <int Lanes>
  __device__ void terms(const Loaded<Lanes>& loaded, const Constants (&constants)[Lanes],
                        int64_t offset, LaneMask mask, float2 (&out)[Lanes],
                        LaneMask counted = kAllLanes<Lanes>) const {
    float grad[Lanes], values[Lanes];
    const float scale = Scaling::scale_of(loaded.scale);
    Pack<T, Lanes> whole = loaded.grad_output;
    if (MayHaveSide && grad_shortcut) {
      unrolled<Lanes>([&](int i) { grad[i] = whole[i] + loaded.grad_shortcut[i]; });
      whole = Pack<T, Lanes>::round(grad);  // as autograd's own sum would be
    }
    with_fusion_of<F>(*this, [&](auto fusion) {
      gradient_and_values<decltype(fusion)::value, MayHaveSide>(
          *this, whole, loaded.input, loaded.side, constants, grad, values, scale);
    });
    if (MayHaveSide && grad_residual) {
      store_lanes(only_lanes(Pack<T, Lanes>::round(grad), counted),
                  static_cast<T*>(grad_residual) + offset, mask);
    }
    unrolled<Lanes>(
        [&](int i) { out[i] = {grad[i] * scale, values[i] - constants[i].affine.mean}; });
  }

  __device__ void publish(const Shape& shape, int64_t channel, const Constants& constants,
                          Totals<Masking> totals) const {
    const double2 sums{totals.x, totals.y * constants.unit};
    write_message(message, shape, channel, sums, count_of(shape, totals), tag);
    write_parameter_gradients(*this, channel, constants.invstd, sums);
  }
};

template <typename T>
using ScaledPass = ParameterGradientPass<T, Fusion::kBasic, true, Scaled>;
template <typename T, bool MayHaveSide>
using MaskedPass = ParameterGradientPass<T, Fusion::kBasic, MayHaveSide, Unscaled, Masked>;

// Calls `body` with the pass for these arguments.
template <typename Body>
void with_pass(const ParameterGradientArgs& args, const SampleScale& scale, Mask mask,
               const Shape& shape, DType dtype, Body body) {
  with_element_type(dtype, [&](auto element) {
    using T = decltype(element);
    if (mask.values) {
      const Masked masked(mask, shape, args.activation);
      if (args.side() || args.grad_residual) return body(MaskedPass<T, true>{args, {}, masked});
      return body(MaskedPass<T, false>{args, {}, masked});
    }
    if (scale.values.data) return body(ScaledPass<T>{args, Scaled(scale)});
    const Fusion wanted = args.from_output ? Fusion::kBasic : args.activation.fusion();
    if (args.side() && wanted == Fusion::kExtended) {
      return body(ParameterGradientPass<T, Fusion::kExtended, true>{args});
    }
    if (args.side() && wanted == Fusion::kBasic) {
      return body(ParameterGradientPass<T, Fusion::kBasic, true>{args});
    }
    with_constant_fusion(wanted, [&](auto fusion) {
      body(ParameterGradientPass<T, decltype(fusion)::value>{args});
    });
  });
}

}  // namespace

Plan plan_parameter_gradients(const ParameterGradientArgs& args, const Problem& problem,
                              const DeviceLimits& limits, const SampleScale& scale, Mask mask) {
  Plan plan;
  with_pass(args, scale, mask, problem.shape, problem.dtype,
            [&](auto pass) { plan = plan_reduction_of<decltype(pass)>(problem, limits); });
  return plan;
}

void parameter_gradients(const ParameterGradientArgs& args, const Plan& plan, const Queue& queue,
                         const SampleScale& scale, Mask mask) {
  with_pass(args, scale, mask, plan.shape, plan.dtype,
            [&](const auto& pass) { reduce(pass, plan, args.partials, queue); });
}

void load_parameter_gradients(DType dtype) {
  with_element_type(dtype, [](auto element) {
    using T = decltype(element);
    load_reduction<MaskedPass<T, true>>();
    load_reduction<MaskedPass<T, false>>();
    load_reduction<ScaledPass<T>>();
    load_reduction<ParameterGradientPass<T, Fusion::kExtended, true>>();
    load_reduction<ParameterGradientPass<T, Fusion::kExtended>>();
    load_reduction<ParameterGradientPass<T, Fusion::kBasic, true>>();
    load_reduction<ParameterGradientPass<T, Fusion::kBasic>>();
    load_reduction<ParameterGradientPass<T, Fusion::kNone>>();
  });
}

}  // namespace syncnorm::kernels::batch_norm
