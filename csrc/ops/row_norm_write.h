// The row_norm_write stage for what no kernel writes directly: compute the results, then copy them.
#pragma once

#include "overlap.h"
#include "row_norm_stages.h"

namespace syncnorm {

inline void write_by_copying(const Tensor& input, const MaybeTensor& residual,
                             const MaybeTensor& input_bias, const MaybeTensor& weight,
                             const MaybeTensor& bias, int64_t dims, bool centred, double eps,
                             double alpha, bool zero_centered, MaybeDType rounding,
                             ScalarType sum_dtype, bool post_norm, const Tensor& out,
                             const MaybeTensor& residual_out) {
  check_no_overlap(input, residual, input_bias, weight, bias, out, residual_out);
  const std::vector<Tensor> results = stages::row_forward(false).call(
      input, residual, input_bias, weight, bias, post_norm ? weight : std::nullopt,
      post_norm ? bias : std::nullopt, dims, centred, eps, alpha, zero_centered, rounding,
      sum_dtype, out.scalar_type(),
      post_norm ? MaybeDType(residual_out->scalar_type()) : std::nullopt,
      residual_out && !post_norm, false);
  out.copy_(results[0]);
  if (residual_out) residual_out->copy_(results[1]);
}

}  // namespace syncnorm
