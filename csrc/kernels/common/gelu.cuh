// Both forms of GELU, and their derivatives, to float32's accuracy. With erff or tanhf, a 16-bit
// tensor would take longer to compute than to read.
#pragma once

#include "common/special_functions.cuh"

namespace syncnorm::kernels {

// The tail is 2^P(|z|). P is a minimax fit over [0, 6.5], which puts the tail, and z times the
// tail, within 2e-8. It falls all the way to infinity, so z needs no clamp.
__device__ inline float normal_cdf(float z) {
  const float distance = fabsf(z);
  float exponent = -2.33916194e-06f;
  exponent = fmaf(exponent, distance, 3.37923921e-05f);
  exponent = fmaf(exponent, distance, -1.61576041e-04f);
  exponent = fmaf(exponent, distance, -1.90956169e-04f);
  exponent = fmaf(exponent, distance, 7.12578511e-03f);
  exponent = fmaf(exponent, distance, -5.25327772e-02f);
  exponent = fmaf(exponent, distance, -4.59198594e-01f);
  exponent = fmaf(exponent, distance, -1.15110600f);
  const float tail = fast_exp2(fmaf(exponent, distance, -1.f));
  return z > 0.f ? 1.f - tail : tail;
}

constexpr double kLog2E = 1.4426950408889634;

__device__ inline float gelu(float z) { return z * normal_cdf(z); }

__device__ inline float gelu_derivative(float z) {
  constexpr float kHalfLog2E = kLog2E / 2, kLog2OfPeak = -1.3257480647361593;  // 1 / sqrt(2 pi)
  const float density = fast_exp2(fmaf(z * z, -kHalfLog2E, kLog2OfPeak));
  return fmaf(z, density, normal_cdf(z));
}

// The tanh form is z * sigmoid(u), with u = kGeluLinear * z + kGeluCubic * z^3.
constexpr double kGeluLinear = 1.5957691216057308;  // sqrt(8 / pi)
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// u, for a power of 2.
__device__ inline float gelu_tanh_exponent(float z) {
  constexpr float kLinear = kGeluLinear * kLog2E, kCubic = kGeluCubic * kLog2E;
  return z * fmaf(z * z, kCubic, kLinear);
}

__device__ inline float gelu_tanh(float z) {
  return z * fast_reciprocal(1.f + fast_exp2(-gelu_tanh_exponent(z)));
}

// Takes the sigmoid of |u| and of -|u| apart, since 1 - sigmoid(u) would cancel.
__device__ inline float gelu_tanh_derivative(float z) {
  constexpr float kLinear = kGeluLinear, kQuadratic = 3 * kGeluCubic;
  const float odds = fast_exp2(-fabsf(gelu_tanh_exponent(z)));
  const float larger = fast_reciprocal(1.f + odds), smaller = odds * larger;
  return fmaf(larger * smaller * z, fmaf(z * z, kQuadratic, kLinear), z > 0.f ? larger : smaller);
}

}  // namespace syncnorm::kernels
