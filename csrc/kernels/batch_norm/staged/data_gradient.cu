#include "batch_norm/backward.cuh"
#include "batch_norm/preload.h"
#include "batch_norm/staged/map.cuh"
#include "batch_norm/staged/masking.cuh"
#include "batch_norm/staged/scaling.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

template <typename T, Fusion F, bool FromOutput = false, typename Scaling = Unscaled,
          typename Masking = Unmasked>
struct DataGradientPass : DataGradientArgs, Scaling, Masking {
  using Element = T;
  using Constants = GradientConstants;
  template <int Lanes>
  struct Loaded {
    Pack<T, Lanes> grad_output, input, residual;
    typename Scaling::LoadedScale scale;
  };

  // Only a masked pass serves layers both with and without an activation.
  __device__ bool activates() const {
    return kMasked<Masking> ? activation.is_present() : F != Fusion::kNone;
  }

  int64_t record_threads(const Shape&) const { return message && tag >= kFirstNamedTag; }

  __device__ void record(const Shape& shape, int thread, int) const {
    if (thread == 0) report_mismatch(read_tags(message, shape), tag, mismatch_flag);
  }

  __device__ Constants constants(const Shape& shape, int64_t channel) const {
    const SavedChannel saved =
        load_channel(moments, shape, channel, weight, F == Fusion::kNone ? ChannelVector{} : bias)
            .get(FromOutput);
    return Constants::of(saved, message ? read_message(message, shape, channel) : ChannelMeans{});
  }

  template <int Lanes>
  __device__ Loaded<Lanes> load(int64_t offset) const {
    Loaded<Lanes> loaded;
    loaded.grad_output = Pack<T, Lanes>::load(grad_output, offset);
    if (activates() || message) loaded.input = Pack<T, Lanes>::load(input, offset);
    if (FromOutput && residual) loaded.residual = Pack<T, Lanes>::load(residual, offset);
    loaded.scale = Scaling::load_scale(offset);
    return loaded;
  }

  template <int Lanes>
  __device__ void apply(const Loaded<Lanes>& loaded, const Constants (&constants)[Lanes],
                        int64_t offset, LaneMask counted = kAllLanes<Lanes>) const {
    float grad[Lanes], values[Lanes];
    unrolled<Lanes>([&](int i) { grad[i] = loaded.grad_output[i], values[i] = loaded.input[i]; });
    if constexpr (FromOutput) {
      backpropagate<F>(activation, values, grad);
      recover_values(activation, loaded.input, residual, loaded.residual, values);
    } else if constexpr (F != Fusion::kNone) {
      with_fusion_of<F>(*this, [&](auto fusion) {
        if (!activates()) return;
        float z[Lanes];
        unrolled<Lanes>([&](int i) { z[i] = constants[i].affine(values[i]); });
        backpropagate<decltype(fusion)::value>(activation, z, grad);
      });
    }
    const float scale = Scaling::scale_of(loaded.scale);
    unrolled<Lanes>([&](int i) { grad[i] *= scale; });
    if (message) {
      unrolled<Lanes>([&](int i) { grad[i] = constants[i].projected(grad[i], values[i]); });
    }
    unrolled<Lanes>([&](int i) { grad[i] *= constants[i].affine.scale; });
    only_lanes(Pack<T, Lanes>::round(grad), counted).store(static_cast<T*>(grad_input) + offset);
  }
};

template <typename T>
using FromOutputPass = DataGradientPass<T, Fusion::kBasic, true>;
template <typename T>
using ScaledPass = DataGradientPass<T, Fusion::kNone, false, Scaled>;
template <typename T, bool FromOutput>
using MaskedPass = DataGradientPass<T, Fusion::kBasic, FromOutput, Unscaled, Masked>;

}  // namespace

void data_gradient(const DataGradientArgs& args, const Plan& plan, const Queue& queue,
                   const SampleScale& scale, Mask mask) {
  with_element_type(plan.dtype, [&](auto element) {
    using T = decltype(element);
    if (mask.values) {
      const Masked masked(mask, plan.shape, args.activation);
      if (args.from_output) return map(MaskedPass<T, true>{args, {}, masked}, plan, queue);
      return map(MaskedPass<T, false>{args, {}, masked}, plan, queue);
    }
    if (scale.values.data) return map(ScaledPass<T>{args, Scaled(scale)}, plan, queue);
    if (args.from_output) return map(FromOutputPass<T>{args}, plan, queue);
    with_constant_fusion(args.activation.fusion(), [&](auto fusion) {
      map(DataGradientPass<T, decltype(fusion)::value>{args}, plan, queue);
    });
  });
}

void load_data_gradient(DType dtype) {
  with_element_type(dtype, [](auto element) {
    load_map<MaskedPass<decltype(element), true>>();
    load_map<MaskedPass<decltype(element), false>>();
    load_map<ScaledPass<decltype(element)>>();
    load_map<FromOutputPass<decltype(element)>>();
    load_map<DataGradientPass<decltype(element), Fusion::kExtended>>();
    load_map<DataGradientPass<decltype(element), Fusion::kBasic>>();
    load_map<DataGradientPass<decltype(element), Fusion::kNone>>();
  });
}

}  // namespace syncnorm::kernels::batch_norm
