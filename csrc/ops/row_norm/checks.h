// The row norms' checks, which run before anything is computed or overwritten.
#pragma once

#include <limits>

#include "ops/common/checks.h"
#include "ops/common/torch_compat.h"
#include "ops/row_norm/call.h"

namespace syncnorm::row_norm {

// A residual, a gate or a buffer for a result.
inline void check_like_input(const Call& call, const char* name, const Tensor& tensor) {
  check_device(call, name, tensor);
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), expected = call.input.sym_sizes();
  // Unlike ==, this lets torch.compile put off the check of sizes that depend on data.
  c10::SymBool same = sizes.size() == expected.size();
  for (size_t dim = 0; dim < std::min(sizes.size(), expected.size()); ++dim) {
    same = same & sizes[dim].sym_eq(expected[dim]);
  }
  TORCH_SYM_CHECK(same, call.function(), ": ", name, " has shape ", sizes,
                  ", but the input has shape ", expected);
  check_dtype(call, name, tensor.scalar_type());
}

inline c10::SymIntArrayRef checked_row_shape(const Call& call) {
  const c10::SymIntArrayRef sizes = call.input.sym_sizes();
  const char* origin = "normalized_shape";
  const auto operands = call.operands();
  at::OptionalSymIntArrayRef shape;
  if (call.normalized_shape) shape = c10::SymIntArrayRef(*call.normalized_shape);
  for (const int operand : {kWeight, kBias, kSecondWeight, kSecondBias}) {
    if (shape || !operands[operand]) continue;
    shape = operands[operand]->sym_sizes();
    origin = call.name_of(operand);
  }
  if (!shape) {
    TORCH_CHECK(!sizes.empty(), call.function(), ": the input has no dimension to normalise");
    return sizes.slice(sizes.size() - 1);
  }
  TORCH_CHECK(!shape->empty(), call.function(), ": ", origin, " must have a dimension");
  // The error types are torch's.
  TORCH_CHECK_VALUE(call.centred || shape->size() <= sizes.size(), call.function(), ": ", origin,
                    " gives rows of shape ", *shape, ", but the input has shape ", sizes);
  TORCH_CHECK(shape->size() <= sizes.size() && sizes.slice(sizes.size() - shape->size()) == *shape,
              call.function(), ": ", origin, " gives rows of shape ", *shape,
              ", but the input has shape ", sizes);
  return *shape;
}

inline void check_parameter(const Call& call, int operand, c10::SymIntArrayRef shape) {
  const Tensor& parameter = *call.operands()[operand];
  const char* const name = call.name_of(operand);
  check_device(call, name, parameter);
  TORCH_CHECK(parameter.sym_sizes() == shape, call.function(), ": ", name, " has shape ",
              parameter.sym_sizes(), ", but the rows have shape ", shape);
  const ScalarType dtype = parameter.scalar_type(), input_dtype = call.input.scalar_type();
  TORCH_CHECK(dtype == input_dtype || dtype == call.output_dtype ||
                  (dtype == at::kFloat && input_dtype != at::kDouble),
              call.function(), ": ", name, " has dtype ", dtype, ", but an input of dtype ",
              input_dtype, " needs the same", call.input.element_size() == 2 ? " or Float" : "");
}

inline void check_broadcasts(const Call& call, int operand) {
  const Tensor& tensor = *call.operands()[operand];
  const char* const name = call.name_of(operand);
  check_device(call, name, tensor);
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), expected = call.input.sym_sizes();
  c10::SymBool fits = sizes.size() <= expected.size();
  for (size_t back = 1; back <= std::min(sizes.size(), expected.size()); ++back) {
    const c10::SymInt& size = sizes[sizes.size() - back];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) continue;
    fits = fits & size.sym_eq(expected[expected.size() - back]);
  }
  TORCH_SYM_CHECK(fits, call.function(), ": ", name, " has shape ", sizes,
                  ", which doesn't broadcast to the input's shape ", expected);
  check_dtype(call, name, tensor.scalar_type());
}

inline void check_group_size(const Call& call, c10::SymIntArrayRef shape) {
  TORCH_CHECK(!call.add && !call.post_norm && !call.input_bias, call.function(),
              ": the fused add has no groups");
  c10::SymInt width = 1;
  for (const c10::SymInt& size : shape) width *= size;
  TORCH_CHECK_VALUE(*call.group_size > 0 && width % *call.group_size == 0, call.function(),
                    ": group_size must be a positive divisor of the rows' width, ", width,
                    ", but got ", *call.group_size);
}

// Also fills in the fields that follow from what was asked for.
inline void check_and_complete(Call& call) {
  const Tensor& input = call.input;
  const ScalarType dtype = input.scalar_type();
  check_input_type(call);
  const c10::SymIntArrayRef shape = checked_row_shape(call);
  call.dims = shape.size();

  ScalarType joint_dtype = dtype;
  if (call.residual) {
    check_like_input(call, "residual", *call.residual);
    joint_dtype = c10::promoteTypes(dtype, call.residual->scalar_type());
  }
  call.sum_dtype = call.residual_dtype.value_or(joint_dtype);
  call.output_dtype = call.out_dtype.value_or(dtype);
  check_dtype(call, "residual_dtype", call.sum_dtype);
  check_dtype(call, "out_dtype", call.output_dtype);
  for (int operand = kInputBias; operand <= kSecondBias; ++operand) {
    if (call.operands()[operand]) check_parameter(call, operand, shape);
  }
  for (const int operand : {kInputScale, kScale, kShift}) {
    if (call.operands()[operand]) check_broadcasts(call, operand);
  }
  if (call.gate) check_like_input(call, "gate", *call.gate);
  if (call.group_size) check_group_size(call, shape);
  call.eps = call.eps.value_or(dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                    : std::numeric_limits<float>::epsilon());
  TORCH_CHECK_VALUE(*call.eps >= 0, call.function(), ": eps must be non-negative, but got ",
                    *call.eps);

  call.next_dtype = call.dual ? call.output_dtype : call.sum_dtype;
  if (call.post_norm && !call.residual_dtype) {
    call.next_dtype = c10::promoteTypes(call.sum_dtype, call.output_dtype);
  }
  // An output that is wider than the input, as under autocast, would be the larger one to keep.
  // A scale may be zero at any step, and so can't be inverted.
  call.from_output = call.memory_efficient && !call.is_scaled() &&
                     c10::elementSize(call.output_dtype) <= c10::elementSize(call.sum_dtype);
  if (call.round_before_weight && !call.centred)
    call.rounding = input.element_size() == 2 ? dtype : call.output_dtype;
}

// The caller's buffer for a result sets that result's dtype.
inline void adopt_buffer(const Call& call, const char* name, const Tensor& buffer,
                         const char* dtype_name, MaybeDType& dtype) {
  check_like_input(call, name, buffer);
  TORCH_CHECK(!dtype || *dtype == buffer.scalar_type(), call.function(), ": ", name, " has dtype ",
              buffer.scalar_type(), ", but ", dtype_name, " is ", *dtype);
  TORCH_CHECK(!buffer.requires_grad() && !torch_compat::has_tangent(buffer), call.function(),
              " can't overwrite ", name,
              ": it requires a gradient. Writing in place is for inference.");
  TORCH_CHECK(!buffer.is_inference() || c10::InferenceMode::is_enabled(), call.function(),
              " can't overwrite ", name, ", an inference tensor, outside torch.inference_mode()");
  dtype = buffer.scalar_type();
}

inline void check_needs_no_gradient(const Call& call) {
  for (int operand = 0; operand < kOperands; ++operand) {
    const Tensor* const tensor = call.operands()[operand];
    TORCH_CHECK(!tensor || !((at::GradMode::is_enabled() && tensor->requires_grad()) ||
                             torch_compat::has_tangent(*tensor)),
                call.function(),
                " can't be differentiated when it writes in place or into a buffer, but ",
                call.name_of(operand), " requires a gradient. Call it under torch.no_grad().");
  }
}

}  // namespace syncnorm::row_norm
