// In plain arithmetic, since not every host compiler has _Float16.
#pragma once

#include <cuda_runtime.h>

struct __half {
  __half() = default;
  explicit __half(float value) : bits(std::signbit(value) << 15 | magnitude_bits(fabsf(value))) {}
  explicit operator float() const {
    if (bits == 0) return 0.f;  // quickly, since every value is zero in the checks of plans
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = ldexpf(exponent ? 1024 + fraction : fraction, max(exponent, 1) - 25);
    return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
  }

  static int magnitude_bits(float value) {
    if (value == 0.f) return 0;
    if (std::isnan(value)) return 0x7fff;
    if (value >= 65520.f) return 0x7c00;
    const int exponent = max(ilogbf(value), -14);
    return ((exponent + 14) << 10) + lrintf(ldexpf(value, 10 - exponent));
  }

  uint16_t bits;
};
struct __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(__half, bits); }
inline float __half2float(__half value) { return float(value); }
inline __half __float2half_rn(float value) { return __half(value); }
inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
