// Backward's arithmetic, shared by the staged kernels and the on-chip one.
//
// Both passes need x - mean. It is (value - affine.mean) * unit, where the value is x itself, or,
// from the output, the norm's result before the residual and the activation.
#pragma once

#include "batch_norm/forward.cuh"
#include "common/channel_vector.cuh"

namespace syncnorm::kernels::batch_norm {

// As in syncnorm/_batch_norm/reference.py. Dividing by less could overflow a gradient.
constexpr float kLeastInvertibleWeight = 1e-8f;

struct SavedChannel {
  Affine affine;
  float invstd;
  float unit;
};

// What a SavedChannel is made of, with the loads issued.
struct PendingChannel {
  PendingValue gain, offset;
  float mean, invstd;

  __device__ SavedChannel get(bool from_output) const {
    const float scale = gain.get() * invstd;
    if (!from_output) return {{mean, scale, offset.get()}, invstd, 1.f};
    const bool lost = fabsf(gain.get()) < kLeastInvertibleWeight;
    return {{offset.get(), scale, offset.get()}, invstd, lost ? 0.f : __fdividef(1.f, scale)};
  }
};

__device__ inline PendingChannel load_channel(const float* moments, const Shape& shape,
                                              int64_t channel, const ChannelVector& weight,
                                              const ChannelVector& bias) {
  return {
      {weight, channel, 1.f}, {bias, channel}, moments[channel], moments[shape.channels + channel]};
}

template <typename T, int Lanes>
__device__ void recover_values(Activation activation, const Pack<T, Lanes>& output,
                               bool has_residual, const Pack<T, Lanes>& residual,
                               float (&values)[Lanes]) {
  invert(activation, output, values);
  if (has_residual) unrolled<Lanes>([&](int i) { values[i] -= residual[i]; });
}

// The first pass: dz, and the values. `side` is the residual or the output, if `args` has either.
template <Fusion F, bool MayHaveSide = true, typename T, int Lanes, typename Constants>
__device__ void gradient_and_values(const ParameterGradientArgs& args,
                                    const Pack<T, Lanes>& grad_output, const Pack<T, Lanes>& input,
                                    const Pack<T, Lanes>& side, const Constants (&constants)[Lanes],
                                    float (&grad)[Lanes], float (&values)[Lanes],
                                    float sample_scale = 1.f) {
  unrolled<Lanes>([&](int i) { grad[i] = grad_output[i], values[i] = input[i]; });
  if constexpr (F != Fusion::kNone) {
    // Of an output only the sign is used, and the activation has kept it.
    if (F == Fusion::kBasic && args.from_output) {
      backpropagate<F>(args.activation, values, grad);
      recover_values(args.activation, input, args.residual, side, values);
    } else if (F == Fusion::kExtended || args.activation.kind != Activation::Kind::kNone) {
      float z[Lanes];
      if (F == Fusion::kBasic && args.output) {
        unrolled<Lanes>([&](int i) { z[i] = side[i]; });
      } else {
        unrolled<Lanes>([&](int i) { z[i] = constants[i].affine(values[i]); });
        if (MayHaveSide && args.residual) {
          unrolled<Lanes>([&](int i) { z[i] = fmaf(z[i], sample_scale, side[i]); });
        }
      }
      backpropagate<F>(args.activation, z, grad);
    }
  }
}

// `sums` are this rank's, of dz and dz * (x - mean).
__device__ inline void write_parameter_gradients(const ParameterGradientArgs& args, int64_t channel,
                                                 float invstd, double2 sums) {
  write_if_present(args.grad_bias, channel, sums.x);
  write_if_present(args.grad_weight, channel, sums.y * invstd);
}

struct GradientConstants {
  Affine affine;
  float grad_mean;  // mean(dz)
  float slope;      // unit * invstd^2 * mean(dz * (x - mean))

  __device__ static GradientConstants of(const SavedChannel& saved, const ChannelMeans& means) {
    // A lone value's gradient is zero, however dz was rounded.
    const float scale = means.count == 1. ? 0.f : saved.affine.scale;
    return {{saved.affine.mean, scale, saved.affine.bias},
            static_cast<float>(means.first),
            static_cast<float>(means.second) * saved.invstd * saved.invstd * saved.unit};
  }

  // dz, less what only moves the batch's statistics.
  __device__ float projected(float grad, float value) const {
    return fmaf(affine.mean - value, slope, grad - grad_mean);
  }
};

}  // namespace syncnorm::kernels::batch_norm
