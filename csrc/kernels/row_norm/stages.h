// The row norms' two stages. syncnorm/_row_norm/reference.py says what they compute. A null pointer
// turns its part off.
#pragma once

#include <limits>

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
  bool uniform = false;  // one element stands for a whole row; only for a scale or a shift
};

struct Gate {
  Rows rows;
  bool first = false;    // it multiplies what is normalised, and not the output
  bool sigmoid = false;  // in place of SiLU
};

// A vector for each segment of the rows, `step` elements apart. With a step of 0 they share one.
// A scale may have a stride of 0. The vectors of a gradient follow each other without a gap.
struct SegmentVectors : ChannelVector {
  int64_t step = 0;
};

struct Output {
  Rows rows;
  ChannelVector weight, bias;
};

// A vector has the dtype of the input or the output, or float32, and a bias has its weight's. An
// output may be the same memory as `input` or `residual`. A gate excludes `centred`, the add and
// the scales.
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
  Rows input_scale, scale, shift;
  Gate gate;
  DType gated_dtype;     // what a gate that comes last multiplies is rounded to this
  bool dual;             // LayerNorm's second output has parameters of its own; excludes the scales
  float variance_floor;  // a smaller variance counts as this

  bool is_scaled(const Shape& shape) const {
    return input_scale.data || scale.data || shift.data || shape.segments > 1 ||
           (!centred && output.bias.data);
  }

  bool is_only_modulated(const Shape& shape) const {
    const bool has_more = is_fused() || input_scale.data || output.weight.data ||
                          output.bias.data || second.rows.data || shape.segments > 1;
    return scale.data && shift.data && scale.dtype == shift.dtype && !scale.uniform &&
           !shift.uniform && !has_more;
  }

  SYNCNORM_HOST_DEVICE bool is_fused() const {
    return residual.data || input_bias.data || sum.data || sum_dtype != input.dtype ||
           (centred && weight_offset != 0.f);
  }
};

// `from_output` excludes a gate and the scales. A gate excludes the add and the scales.
struct BackwardArgs {
  Rows source;  // the sum, or the output if `from_output`
  Rows grad_output, grad_second_output, grad_sum;
  const float* statistics;
  SegmentVectors weight, bias, second_weight;
  float alpha;
  float weight_offset;
  bool centred;
  bool from_output;
  bool dual;  // the second output has parameters of its own; excludes the other options
  Rows grad_input, grad_residual;
  SegmentVectors grad_input_bias, grad_weight, grad_bias, grad_second_weight, grad_second_bias;
  SegmentVectors input_scale, scale, grad_input_scale, grad_scale, grad_shift;
  Rows unscaled;  // the input and its bias, for the gradient of their scale
  SegmentVectors input_bias;
  Gate gate;
  Rows grad_gate;
  // A row with this inverse deviation, or a larger one, had its variance raised to the floor.
  float floored_inverse = std::numeric_limits<float>::infinity();

  bool is_fused() const {
    return grad_second_output.data || grad_sum.data || from_output || grad_residual.data ||
           grad_input_bias.data;
  }

  bool is_only_weighted(const Shape& shape) const {
    return !centred && !grad_bias.data && !scale.data && !grad_shift.data && shape.segments == 1;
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
