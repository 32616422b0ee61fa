// The affine map and the fused activation, shared by the forward and the backward passes so that
// both see the same bits on the same side of an activation's kink.
#pragma once

#include "batchnorm/stages.h"
#include "common/pack.cuh"

namespace syncnorm::kernels::batchnorm {

struct Affine {
  float mean;
  float scale;  // weight * invstd
  float bias;

  // Folding the mean into the bias would save a subtraction and lose every digit of a large mean.
  __device__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

__device__ inline float sigmoid(float z) { return __fdividef(1.f, 1.f + __expf(-z)); }

// The comparisons here and below treat NaN as torch's activations do.
template <int Lanes>
__device__ void activate(Activation activation, float (&z)[Lanes]) {
  using Kind = Activation::Kind;
  if (activation.kind == Kind::kRelu) {
    unrolled<Lanes>([&](int i) { z[i] = z[i] <= 0.f ? 0.f : z[i]; });
  } else if (activation.kind == Kind::kLeakyRelu) {
    unrolled<Lanes>([&](int i) { z[i] = z[i] > 0.f ? z[i] : z[i] * activation.slope; });
  } else if (activation.kind == Kind::kSilu) {
    unrolled<Lanes>([&](int i) { z[i] *= sigmoid(z[i]); });
  }
}

// Turns the gradient of activation(z) into that of z.
template <int Lanes>
__device__ void backpropagate(Activation activation, const float (&z)[Lanes],
                              float (&grad)[Lanes]) {
  using Kind = Activation::Kind;
  if (activation.kind == Kind::kRelu) {
    unrolled<Lanes>([&](int i) { grad[i] = z[i] <= 0.f ? 0.f : grad[i]; });
  } else if (activation.kind == Kind::kLeakyRelu) {
    unrolled<Lanes>([&](int i) { grad[i] *= z[i] > 0.f ? 1.f : activation.slope; });
  } else if (activation.kind == Kind::kSilu) {
    unrolled<Lanes>([&](int i) {
      const float gate = sigmoid(z[i]);
      grad[i] *= gate * fmaf(z[i], 1.f - gate, 1.f);
    });
  }
}

}  // namespace syncnorm::kernels::batchnorm
