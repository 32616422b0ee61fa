// One instruction each, where __expf and __fdividef spend more on subnormals. These take them for
// 0.
#pragma once

namespace syncnorm::kernels {

// Within 2 ulp.
__device__ inline float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Within 1 ulp.
__device__ inline float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace syncnorm::kernels
