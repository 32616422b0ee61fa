// The layout of what ranks exchange: [first sums: C][second sums: C][count][TagSums].
#pragma once

#include "batch_norm/comm/mismatch.cuh"
#include "batch_norm/problem.h"

namespace syncnorm::kernels::batch_norm {

__device__ inline void write_message(double* message, const Shape& shape, int64_t channel,
                                     double2 sums, double count, int tag) {
  message[channel] = sums.x;
  message[shape.channels + channel] = sums.y;
  if (channel != 0) return;
  double* const trailer = message + 2 * shape.channels;
  const TagSums tags = sums_of_tag(tag);
  trailer[0] = count;
  trailer[1] = tags.ranks;
  trailer[2] = tags.tags;
  trailer[3] = tags.squares;
}

__device__ inline TagSums read_tags(const double* message, const Shape& shape) {
  const double* const trailer = message + 2 * shape.channels;
  return {trailer[1], trailer[2], trailer[3]};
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
__device__ inline ChannelMeans means_of(double2 sums, double count) {
  const double inverse = reciprocal(fmax(count, 1.));
  return {sums.x * inverse, sums.y * inverse, count};
}

__device__ inline ChannelMeans read_message(const double* message, const Shape& shape,
                                            int64_t channel) {
  const double2 sums{message[channel], message[shape.channels + channel]};
  return means_of(sums, message[2 * shape.channels]);
}

}  // namespace syncnorm::kernels::batch_norm
