// The activations that can be fused into a norm. No other C++ file lists them.
#pragma once

#include "common/arithmetic.h"
#ifdef __CUDACC__
#include "common/gelu.cuh"
#include "common/pack.cuh"
#endif

namespace syncnorm::kernels {

// What a kernel is compiled to fuse. It chooses among those activations at run time, and takes the
// registers of the greediest, so the extended ones have kernels of their own.
enum class Fusion {
  kNone,
  kBasic,     // the kinds up to kSilu, or a residual alone
  kExtended,  // the later kinds, whose backward never reads the output
};

struct Activation {
  enum class Kind { kNone, kRelu, kLeakyRelu, kSilu, kRelu6, kHardswish, kGelu, kGeluTanh };
  Kind kind = Kind::kNone;
  float slope = 0.f;  // of kLeakyRelu

  constexpr bool is_known() const { return kind >= Kind::kNone && kind <= Kind::kGeluTanh; }

  SYNCNORM_HOST_DEVICE constexpr bool is_present() const { return kind != Kind::kNone; }

  constexpr Fusion fusion() const {
    return kind > Kind::kSilu ? Fusion::kExtended : is_present() ? Fusion::kBasic : Fusion::kNone;
  }

  // If so, backward can take the derivative from the output, without the activation's input.
  // ReLU6's output won't do: rounded to 16 bits, it may be 6 where the input was less.
  constexpr bool output_keeps_sign() const {
    return kind == Kind::kRelu || (kind == Kind::kLeakyRelu && slope >= 0.f);
  }
};

#ifdef __CUDACC__

// Calls `body` with `fusion` as a constant.
template <typename Body>
void with_constant_fusion(Fusion fusion, Body body) {
  if (fusion == Fusion::kNone) return body(std::integral_constant<Fusion, Fusion::kNone>{});
  if (fusion == Fusion::kBasic) return body(std::integral_constant<Fusion, Fusion::kBasic>{});
  body(std::integral_constant<Fusion, Fusion::kExtended>{});
}

__device__ inline float sigmoid(float z) {
  return fast_reciprocal(1.f + fast_exp2(z * static_cast<float>(-kLog2E)));
}

// The comparisons here and below treat NaN and the kinks as torch's CUDA kernels do.
template <Fusion F, int Lanes>
__device__ void activate(Activation activation, float (&z)[Lanes]) {
  using Kind = Activation::Kind;
  if constexpr (F == Fusion::kExtended) {
    if (activation.kind == Kind::kRelu6) {
      unrolled<Lanes>([&](int i) { z[i] = z[i] <= 0.f ? 0.f : z[i]; });
      unrolled<Lanes>([&](int i) { z[i] = z[i] >= 6.f ? 6.f : z[i]; });
    } else if (activation.kind == Kind::kHardswish) {
      unrolled<Lanes>([&](int i) { z[i] *= __saturatef((z[i] + 3.f) * (1.f / 6)); });
    } else if (activation.kind == Kind::kGelu) {
      unrolled<Lanes>([&](int i) { z[i] = gelu(z[i]); });
    } else {
      unrolled<Lanes>([&](int i) { z[i] = gelu_tanh(z[i]); });
    }
  } else if (activation.kind == Kind::kRelu) {
    unrolled<Lanes>([&](int i) { z[i] = z[i] <= 0.f ? 0.f : z[i]; });
  } else if (activation.kind == Kind::kLeakyRelu) {
    unrolled<Lanes>([&](int i) { z[i] = z[i] > 0.f ? z[i] : z[i] * activation.slope; });
  } else if (activation.kind == Kind::kSilu) {
    unrolled<Lanes>([&](int i) { z[i] *= sigmoid(z[i]); });
  }
}

// Turns the gradient of activation(z) into that of z.
template <Fusion F, int Lanes>
__device__ void backpropagate(Activation activation, const float (&z)[Lanes],
                              float (&grad)[Lanes]) {
  using Kind = Activation::Kind;
  if constexpr (F == Fusion::kExtended) {
    if (activation.kind == Kind::kRelu6) {
      unrolled<Lanes>([&](int i) { grad[i] = z[i] <= 0.f || z[i] >= 6.f ? 0.f : grad[i]; });
    } else if (activation.kind == Kind::kHardswish) {
      unrolled<Lanes>([&](int i) {
        if (z[i] < 3.f) grad[i] *= fmaf(z[i], 1.f / 3, .5f);
        if (z[i] <= -3.f) grad[i] = 0.f;
      });
    } else if (activation.kind == Kind::kGelu) {
      unrolled<Lanes>([&](int i) { grad[i] *= gelu_derivative(z[i]); });
    } else {
      unrolled<Lanes>([&](int i) { grad[i] *= gelu_tanh_derivative(z[i]); });
    }
  } else if (activation.kind == Kind::kRelu) {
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

// These two choose among all kinds at run time.
template <int Lanes>
__device__ void activate_any(Activation activation, float (&z)[Lanes]) {
  activation.kind > Activation::Kind::kSilu ? activate<Fusion::kExtended>(activation, z)
                                            : activate<Fusion::kBasic>(activation, z);
}

template <int Lanes>
__device__ void backpropagate_any(Activation activation, const float (&z)[Lanes],
                                  float (&grad)[Lanes]) {
  activation.kind > Activation::Kind::kSilu ? backpropagate<Fusion::kExtended>(activation, z, grad)
                                            : backpropagate<Fusion::kBasic>(activation, z, grad);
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
