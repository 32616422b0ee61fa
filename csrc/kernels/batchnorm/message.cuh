// The layout of what ranks exchange: [first sums: C][second sums: C][count].
#pragma once

#include "batchnorm/plan.h"

namespace syncnorm::kernels::batchnorm {

__device__ inline void write_message(double* message, const Shape& shape, int64_t channel,
                                     double2 sums) {
  message[channel] = sums.x;
  message[shape.channels + channel] = sums.y;
  if (channel == 0) message[2 * shape.channels] = static_cast<double>(shape.values_per_channel());
}

// 1 / value to float64's precision, by two Newton steps. A float64 division is a subroutine call,
// which keeps the loads around it from overlapping.
__device__ inline double reciprocal(double value) {
  double estimate = __fdividef(1.f, static_cast<float>(value));
  estimate = fma(estimate, fma(-value, estimate, 1.), estimate);
  return fma(estimate, fma(-value, estimate, 1.), estimate);
}

struct ChannelMeans {
  double first;
  double second;
  double count;
};

// The two sums over the count; zeros where every rank was empty.
__device__ inline ChannelMeans read_message(const double* message, const Shape& shape,
                                            int64_t channel) {
  const double first = message[channel];
  const double second = message[shape.channels + channel];
  const double count = message[2 * shape.channels];
  const double inverse = reciprocal(fmax(count, 1.));
  return {first * inverse, second * inverse, count};
}

}  // namespace syncnorm::kernels::batchnorm
