#include <algorithm>
#include <initializer_list>

#include "row_norm/stages.h"

namespace syncnorm::kernels::row_norm {
namespace {

bool starts_on(const void* data, int bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// The first array must be present.
Format widest_format(std::initializer_list<Rows> arrays, int64_t width) {
  static_assert(kDTypeCount == 3);
  for (const Rows& array : arrays) checked(array.dtype);
  const DType dtype = arrays.begin()->dtype;
  const auto all_have_chunks_of = [&](int lanes, bool of_one_dtype) {
    return width % lanes == 0 && std::all_of(arrays.begin(), arrays.end(), [&](const Rows& array) {
             if (!array.data) return true;
             return (array.stride | array.middle_jump | array.outer_jump) % lanes == 0 &&
                    starts_on(array.data, lanes * element_bytes(array.dtype)) &&
                    (!of_one_dtype || array.dtype == dtype);
           });
  };
  if (dtype != DType::kFloat32 && all_have_chunks_of(8, true)) {
    return dtype == DType::kFloat16 ? Format::kEightFloat16 : Format::kEightBFloat16;
  }
  return all_have_chunks_of(4, false) ? Format::kFourOfAny : Format::kOneOfAny;
}

bool all_vectorise(std::initializer_list<SegmentVectors> vectors, Format format) {
  return std::all_of(vectors.begin(), vectors.end(), [&](const SegmentVectors& vector) {
    return vector.stride == 1 && vector.step % lanes_of(format) == 0 &&
           starts_on(vector.data, kVectorBytes);
  });
}

// A scale or a shift is read as a parameter is, so it may be float32 beside rows of 16 bits.
Format format_with(const Rows& scale, DType row_dtype, Format format) {
  if (!scale.data || scale.uniform) return format;
  const int64_t steps = scale.stride | scale.middle_jump | scale.outer_jump;
  const bool has_eight = steps % 8 == 0 && starts_on(scale.data, kVectorBytes) &&
                         (scale.dtype == row_dtype || scale.dtype == DType::kFloat32);
  if (lanes_of(format) == 8 && !has_eight) format = Format::kFourOfAny;
  const bool has_four = steps % 4 == 0 && starts_on(scale.data, 4 * element_bytes(scale.dtype));
  return has_four ? format : Format::kOneOfAny;
}

// Backward reads a scale with a stride of 0 element by element, in any format.
SegmentVectors unless_uniform(const SegmentVectors& scale) {
  return scale.stride == 0 ? SegmentVectors{} : scale;
}

}  // namespace

Problem problem_of(const ForwardArgs& args, const Shape& shape) {
  const DType dtype = args.input.dtype;
  Format format = widest_format(
      {args.input, args.residual, args.output.rows, args.second.rows, args.sum, args.gate.rows},
      shape.width);
  if (lanes_of(format) == 8 && args.sum_dtype != dtype) format = Format::kFourOfAny;
  for (const Rows* scale : {&args.input_scale, &args.scale, &args.shift}) {
    format = format_with(*scale, dtype, format);
  }
  if (!all_vectorise({{args.input_bias},
                      {args.output.weight},
                      {args.output.bias},
                      {args.second.weight},
                      {args.second.bias}},
                     format)) {
    format = Format::kOneOfAny;
  }
  const bool has_eight = lanes_of(format) == 8, is_scaled = args.is_scaled(shape);
  Problem problem{shape, format};
  problem.greedy = args.second.rows.data || args.gate.rows.data ||
                   (is_scaled && !(has_eight && args.is_only_modulated(shape)));
  problem.may_be_long = has_eight && is_scaled && !args.gate.rows.data;
  return problem;
}

Problem problem_of(const BackwardArgs& args, const Shape& shape) {
  const auto arrays = {args.source,   args.grad_output, args.grad_second_output,
                       args.grad_sum, args.grad_input,  args.grad_residual,
                       args.unscaled, args.gate.rows,   args.grad_gate};
  const bool is_flat = std::all_of(arrays.begin(), arrays.end(), [&](const Rows& array) {
    return !array.nested && (array.stride | shape.rows | shape.width) >> 32 == 0;
  });
  Format format = widest_format(arrays, shape.width);
  if (!all_vectorise({args.weight, args.bias, args.second_weight, args.input_bias,
                      unless_uniform(args.input_scale), unless_uniform(args.scale)},
                     format)) {
    format = Format::kOneOfAny;
  }
  const int streams = 2 + !!args.grad_second_output.data + !!args.grad_sum.data +
                      !!args.unscaled.data + !!args.gate.rows.data;
  const bool has_two_tables =
      args.dual || args.from_output || args.input_scale.data || args.gate.rows.data;
  return {shape, format, false, streams, has_two_tables ? 2 : 1, is_flat};
}

}  // namespace syncnorm::kernels::row_norm
