#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SYNCNORM_HOST_DEVICE __host__ __device__
#else
#define SYNCNORM_HOST_DEVICE
#endif

namespace syncnorm::kernels {

constexpr int kWarpSize = 32;

SYNCNORM_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace syncnorm::kernels
