#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SYNCNORM_HOST_DEVICE __host__ __device__
#else
#define SYNCNORM_HOST_DEVICE
#endif

namespace syncnorm::kernels {

constexpr int kWarpSize = 32;

// Asynchronous copies run at full speed only if a warp's target in shared memory starts on one.
struct alignas(128) SharedLine {};

SYNCNORM_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Division by multiplication. A 64-bit division on the GPU is a subroutine, slow enough to show in
// a kernel that lasts two microseconds.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value), inverse_(value > 0 ? UINT64_MAX / value : 0) {}

  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  // For dividend >= 0. The inverse is rounded down, so the estimate is right or one too small.
  SYNCNORM_HOST_DEVICE Result divide(int64_t dividend) const {
#ifdef __CUDA_ARCH__
    const int64_t estimate = __umul64hi(dividend, inverse_);
#else
    const int64_t estimate = static_cast<unsigned __int128>(dividend) * inverse_ >> 64;
#endif
    const int64_t rest = dividend - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  int64_t value_;
  uint64_t inverse_;
};

// The same in 32 bits, for loops that can spare only a few instructions.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(uint32_t value)
      : value_(value),
        shift_(value > 1 ? 63 - __builtin_clz(value - 1) : 31),
        inverse_(ceil_div(int64_t{1} << shift_, value)) {}

  struct Result {
    int quotient;
    int remainder;
  };

  // For dividend >= 0. The inverse is rounded up, by too little to show in 31 bits.
  SYNCNORM_HOST_DEVICE Result divide(int dividend) const {
    const int quotient = uint64_t{static_cast<uint32_t>(dividend)} * inverse_ >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_;
  int shift_;
  uint32_t inverse_;
};

}  // namespace syncnorm::kernels
