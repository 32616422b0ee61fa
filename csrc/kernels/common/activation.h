// The activations that can be fused into a norm. No other C++ file lists them.
#pragma once

#include "common/arithmetic.h"
#ifdef __CUDACC__
#include "common/pack.cuh"
#endif

namespace syncnorm::kernels {

struct Activation {
  enum class Kind { kNone, kRelu, kLeakyRelu, kSilu };
  Kind kind = Kind::kNone;
  float slope = 0.f;  // of kLeakyRelu

  SYNCNORM_HOST_DEVICE constexpr bool is_present() const { return kind != Kind::kNone; }

  // If so, backward can take the derivative from the output, without the activation's input.
  constexpr bool output_keeps_sign() const {
    return kind == Kind::kRelu || (kind == Kind::kLeakyRelu && slope >= 0.f);
  }
};

#ifdef __CUDACC__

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

// Recovers z from activation(z), for no activation or a leaky ReLU of positive slope.
template <typename T, int Lanes>
__device__ void invert(Activation activation, const Pack<T, Lanes>& output, float (&z)[Lanes]) {
  const bool leaky = activation.kind == Activation::Kind::kLeakyRelu;
  const float inverse = leaky ? __fdividef(1.f, activation.slope) : 1.f;
  unrolled<Lanes>([&](int i) { z[i] = output[i] > 0.f ? output[i] : output[i] * inverse; });
}

#endif  // __CUDACC__

}  // namespace syncnorm::kernels
