// The row norms' two stages. syncnorm/_row_norm/reference.py says what they compute. A null pointer
// turns its part off.
#pragma once

#include "row_norm/plan.h"

namespace syncnorm::kernels::row_norm {

// An array of dense rows. Row r starts at element
//   r * stride + r / inner * middle_jump + r / inner / middle * outer_jump.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool nested = false;  // without it, the jumps are zero
  int64_t stride = 0;
  int64_t middle_jump = 0;
  int64_t outer_jump = 0;
};

struct Output {
  Rows rows;
  ChannelVector weight, bias;
};

// A vector has the dtype of the input or the output, or float32. A bias has its weight's dtype, and
// RMSNorm has none. An output may be the same memory as `input` or `residual`.
struct ForwardArgs {
  Rows input, residual;
  ChannelVector input_bias;
  Output output, second;
  Rows sum;
  float* statistics;  // [rows][mean if centred, inverse deviation]
  float eps;
  float alpha;
  float weight_offset;  // added to each weight
  bool centred;
  DType sum_dtype;         // the sum is rounded to this, stored or not
  DType normalised_dtype;  // and the normalised value to this, before the weight

  bool is_fused() const {
    return residual.data || input_bias.data || sum.data || sum_dtype != input.dtype ||
           (centred && weight_offset != 0.f);
  }
};

struct BackwardArgs {
  Rows source;  // what was normalised, or the output if `from_output`
  Rows grad_output, grad_second_output, grad_sum;
  const float* statistics;
  ChannelVector weight, bias, second_weight;
  float alpha;
  float weight_offset;
  bool centred;
  bool from_output;
  bool dual;  // the second output has parameters of its own; excludes from_output and input bias
  Rows grad_input, grad_residual;
  ChannelVector grad_input_bias, grad_weight, grad_bias, grad_second_weight, grad_second_bias;

  bool is_fused() const {
    return grad_second_output.data || grad_sum.data || from_output || grad_residual.data ||
           grad_input_bias.data;
  }
};

// The widest format that the dtypes and the alignment allow, and what else a plan depends on.
SYNCNORM_API Problem problem_of(const ForwardArgs& args, const Shape& shape);
SYNCNORM_API Problem problem_of(const BackwardArgs& args, const Shape& shape);

SYNCNORM_API void forward(const ForwardArgs& args, const Plan& plan, const Queue& queue);

SYNCNORM_API int64_t backward_partial_floats(const BackwardArgs& args, const Plan& plan);
SYNCNORM_API void backward(const BackwardArgs& args, float* partials, const Plan& plan,
                           const Queue& queue);

}  // namespace syncnorm::kernels::row_norm
