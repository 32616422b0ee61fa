// Forward's arithmetic, shared by the staged kernels and the on-chip one.
#pragma once

#include <cfloat>

#include "batch_norm/message.cuh"
#include "batch_norm/stages.h"

namespace syncnorm::kernels::batch_norm {

// Backward uses this too, so that both put a value on the same side of an activation's kink.
struct Affine {
  float mean;
  float scale;  // weight * invstd
  float bias;

  // Folding the mean into the bias would save a subtraction and lose every digit of a large mean.
  __device__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

struct ChannelStatistics {
  double mean;
  double variance;
  double count;  // zero for frozen statistics

  __device__ float invstd(double eps) const { return rsqrtf(static_cast<float>(variance + eps)); }
};

__device__ inline ChannelStatistics statistics_of(const ChannelMeans& means) {
  const double variance = fma(-means.first, means.first, means.second);
  return {means.first, variance < 0. ? 0. : variance, means.count};  // unlike fmax, keeps NaN
}

// The running mean and variance after a batch with these statistics.
__device__ inline float2 tracked(const OutputArgs& args, const ChannelStatistics& batch,
                                 float2 running) {
  const double share = args.cumulative ? reciprocal(*args.batches_tracked + 1) : args.momentum;
  const double unbiased = batch.variance * batch.count * reciprocal(batch.count - 1.);
  const double variance = (1. - share) * running.y + share * unbiased;
  static_assert(kDTypeCount == 3);
  // An infinite running variance would stay so for good.
  const float largest = args.running_var.dtype == DType::kFloat16    ? 0x1.ffcp15f
                        : args.running_var.dtype == DType::kBFloat16 ? 0x1.fep127f
                                                                     : FLT_MAX;
  return {static_cast<float>((1. - share) * running.x + share * batch.mean),
          variance > largest ? largest : static_cast<float>(variance)};
}

// The counter has one writer. Unlike ++, an atomic doesn't wait for the old value to be loaded.
__device__ inline void count_batch(int64_t* batches) {
  atomicAdd(reinterpret_cast<unsigned long long*>(batches), 1ull);
}

template <Fusion F, typename T, int Lanes>
__device__ Pack<T, Lanes> normalised(const OutputArgs& args, const Pack<T, Lanes>& input,
                                     const Pack<T, Lanes>& residual, const Affine (&affine)[Lanes],
                                     float sample_scale = 1.f) {
  float z[Lanes];
  unrolled<Lanes>([&](int i) { z[i] = affine[i](input[i]); });
  if constexpr (F != Fusion::kNone) {
    if (args.residual) {
      unrolled<Lanes>([&](int i) { z[i] = fmaf(z[i], sample_scale, residual[i]); });
    }
    activate<F>(args.activation, z);
  }
  return Pack<T, Lanes>::round(z);
}

}  // namespace syncnorm::kernels::batch_norm
