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

bool all_vectorise(std::initializer_list<ChannelVector> vectors) {
  return std::all_of(vectors.begin(), vectors.end(), [](const ChannelVector& vector) {
    return vector.stride == 1 && starts_on(vector.data, kVectorBytes);
  });
}

}  // namespace

Problem problem_of(const ForwardArgs& args, const Shape& shape) {
  Format format = widest_format(
      {args.input, args.residual, args.output.rows, args.second.rows, args.sum}, shape.width);
  if (lanes_of(format) == 8 && args.sum_dtype != args.input.dtype) format = Format::kFourOfAny;
  if (!all_vectorise({args.input_bias, args.output.weight, args.output.bias, args.second.weight,
                      args.second.bias})) {
    format = Format::kOneOfAny;
  }
  return {shape, format, args.second.rows.data != nullptr};
}

Problem problem_of(const BackwardArgs& args, const Shape& shape) {
  Format format = widest_format({args.source, args.grad_output, args.grad_second_output,
                                 args.grad_sum, args.grad_input, args.grad_residual},
                                shape.width);
  if (!all_vectorise({args.weight, args.bias, args.second_weight})) format = Format::kOneOfAny;
  const int streams = 2 + !!args.grad_second_output.data + !!args.grad_sum.data;
  return {shape, format, false, streams, args.dual || args.from_output ? 2 : 1};
}

}  // namespace syncnorm::kernels::row_norm
