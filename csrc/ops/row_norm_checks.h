// A call of any row norm, and the checks that run before anything is computed or overwritten.
#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <limits>

#include "row_norm_stages.h"

namespace syncnorm {

enum class Form { kSingle, kPreNorm, kPostNorm, kDual };

// What a caller asks for.
struct RowNormRequest {
  Form form;
  std::array<MaybeTensor, kOperands> operands;
  at::OptionalSymIntArrayRef normalized_shape;  // none: a parameter's, or else the last dimension
  bool centred;
  std::optional<double> eps;
  double alpha = 1.;
  MaybeDType residual_dtype, out_dtype;
  bool zero_centered = false;
  bool round_before_weight = false;
  bool memory_efficient = false;

  const Tensor& input() const { return *operands[kInput]; }
  bool adds() const { return form == Form::kPreNorm || form == Form::kPostNorm; }

  const char* function() const {
    if (form == Form::kDual) return "dual_layer_norm";
    if (adds()) return centred ? "add_layer_norm" : "add_rms_norm";
    return centred ? "layer_norm" : "rms_norm";
  }

  const char* name_of(int operand) const {
    static constexpr const char* kNames[] = {"input", "residual", "input_bias", "weight", "bias"};
    static constexpr const char* kDualNames[] = {"weight1", "bias1", "weight2", "bias2"};
    return form == Form::kDual && operand >= kWeight ? kDualNames[operand - kWeight]
                                                     : kNames[operand];
  }
};

// What follows from it.
struct RowNormSettings {
  Form form;
  int64_t dims;
  bool centred;
  double eps;
  double alpha;
  bool zero_centered;
  bool memory_efficient;
  MaybeDType rounding;
  ScalarType sum_dtype, output_dtype;
  ScalarType next_dtype;  // of the second result
};

// float64 has a path of its own, which the other three can't join.
inline void check_row_dtype(const RowNormRequest& request, const char* name, ScalarType dtype) {
  const bool float64 = request.input().scalar_type() == at::kDouble;
  TORCH_CHECK(float64 ? dtype == at::kDouble
                      : dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
              request.function(), ": ", name, " is ", dtype, ", but with an input of dtype ",
              request.input().scalar_type(), " it must be ",
              float64 ? "Double" : "Float, Half or BFloat16");
}

inline void check_row_device(const RowNormRequest& request, const char* name,
                             const Tensor& tensor) {
  TORCH_CHECK(tensor.device() == request.input().device(), request.function(), ": ", name,
              " is on ", tensor.device(), ", but the input is on ", request.input().device());
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), request.function(), ": ",
              name, " is sparse or nested, but must be a dense tensor");
}

// A residual or a buffer for a result.
inline void check_like_input(const RowNormRequest& request, const char* name,
                             const Tensor& tensor) {
  check_row_device(request, name, tensor);
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), expected = request.input().sym_sizes();
  // Unlike ==, this lets torch.compile put off the check of sizes that depend on data.
  c10::SymBool same = sizes.size() == expected.size();
  for (size_t dim = 0; dim < std::min(sizes.size(), expected.size()); ++dim) {
    same = same & sizes[dim].sym_eq(expected[dim]);
  }
  TORCH_SYM_CHECK(same, request.function(), ": ", name, " has shape ", sizes,
                  ", but the input has shape ", expected);
  check_row_dtype(request, name, tensor.scalar_type());
}

inline c10::SymIntArrayRef checked_row_shape(const RowNormRequest& request) {
  const c10::SymIntArrayRef sizes = request.input().sym_sizes();
  const char* origin = "normalized_shape";
  at::OptionalSymIntArrayRef shape = request.normalized_shape;
  for (const int operand : {kWeight, kBias, kSecondWeight, kSecondBias}) {
    if (shape || !request.operands[operand]) continue;
    shape = request.operands[operand]->sym_sizes();
    origin = request.name_of(operand);
  }
  if (!shape) {
    TORCH_CHECK(!sizes.empty(), request.function(), ": the input has no dimension to normalise");
    return sizes.slice(sizes.size() - 1);
  }
  TORCH_CHECK(!shape->empty(), request.function(), ": ", origin, " must have a dimension");
  // The error types are torch's.
  TORCH_CHECK_VALUE(request.centred || shape->size() <= sizes.size(), request.function(), ": ",
                    origin, " gives rows of shape ", *shape, ", but the input has shape ", sizes);
  TORCH_CHECK(shape->size() <= sizes.size() && sizes.slice(sizes.size() - shape->size()) == *shape,
              request.function(), ": ", origin, " gives rows of shape ", *shape,
              ", but the input has shape ", sizes);
  return *shape;
}

inline void check_parameter(const RowNormRequest& request, int operand, c10::SymIntArrayRef shape,
                            ScalarType output_dtype) {
  const Tensor& parameter = *request.operands[operand];
  const char* const name = request.name_of(operand);
  check_row_device(request, name, parameter);
  TORCH_CHECK(parameter.sym_sizes() == shape, request.function(), ": ", name, " has shape ",
              parameter.sym_sizes(), ", but the rows have shape ", shape);
  const ScalarType dtype = parameter.scalar_type(), input_dtype = request.input().scalar_type();
  TORCH_CHECK(dtype == input_dtype || dtype == output_dtype ||
                  (dtype == at::kFloat && input_dtype != at::kDouble),
              request.function(), ": ", name, " has dtype ", dtype, ", but an input of dtype ",
              input_dtype, " needs the same",
              request.input().element_size() == 2 ? " or Float" : "");
}

inline RowNormSettings check_row_norm(const RowNormRequest& request) {
  const Tensor& input = request.input();
  const ScalarType dtype = input.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kDouble,
      request.function(), ": the input has dtype ", dtype,
      "; expected Float, Half, BFloat16 or Double");
  check_row_device(request, "the input", input);
  const c10::SymIntArrayRef shape = checked_row_shape(request);

  ScalarType sum_dtype = dtype;
  if (const MaybeTensor& residual = request.operands[kResidual]) {
    check_like_input(request, "residual", *residual);
    sum_dtype = c10::promoteTypes(dtype, residual->scalar_type());
  }
  sum_dtype = request.residual_dtype.value_or(sum_dtype);
  const ScalarType output_dtype = request.out_dtype.value_or(dtype);
  check_row_dtype(request, "residual_dtype", sum_dtype);
  check_row_dtype(request, "out_dtype", output_dtype);
  for (int operand = kInputBias; operand < kOperands; ++operand) {
    if (request.operands[operand]) check_parameter(request, operand, shape, output_dtype);
  }
  const double eps =
      request.eps.value_or(dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                : std::numeric_limits<float>::epsilon());
  TORCH_CHECK_VALUE(eps >= 0, request.function(), ": eps must be non-negative, but got ", eps);

  ScalarType next_dtype = request.form == Form::kDual ? output_dtype : sum_dtype;
  if (request.form == Form::kPostNorm && !request.residual_dtype) {
    next_dtype = c10::promoteTypes(sum_dtype, output_dtype);
  }
  // An output that is wider than the input, as under autocast, would be the larger one to keep.
  const bool from_output =
      request.memory_efficient && c10::elementSize(output_dtype) <= c10::elementSize(sum_dtype);
  MaybeDType rounding;
  if (request.round_before_weight) rounding = input.element_size() == 2 ? dtype : output_dtype;
  return {request.form,    static_cast<int64_t>(shape.size()),
          request.centred, eps,
          request.alpha,   request.zero_centered,
          from_output,     rounding,
          sum_dtype,       output_dtype,
          next_dtype};
}

// The caller's buffer for a result sets that result's dtype.
inline void adopt_buffer(const RowNormRequest& request, const char* name, const Tensor& buffer,
                         const char* dtype_name, MaybeDType& dtype) {
  check_like_input(request, name, buffer);
  TORCH_CHECK(!dtype || *dtype == buffer.scalar_type(), request.function(), ": ", name,
              " has dtype ", buffer.scalar_type(), ", but ", dtype_name, " is ", *dtype);
  TORCH_CHECK(!buffer.requires_grad() && !buffer._fw_grad(0).defined(), request.function(),
              " can't overwrite ", name,
              ": it requires a gradient. Writing in place is for inference.");
  TORCH_CHECK(!buffer.is_inference() || c10::InferenceMode::is_enabled(), request.function(),
              " can't overwrite ", name, ", an inference tensor, outside torch.inference_mode()");
  dtype = buffer.scalar_type();
}

inline void check_needs_no_gradient(const RowNormRequest& request) {
  for (int operand = 0; operand < kOperands; ++operand) {
    const MaybeTensor& tensor = request.operands[operand];
    TORCH_CHECK(!tensor || !((at::GradMode::is_enabled() && tensor->requires_grad()) ||
                             tensor->_fw_grad(0).defined()),
                request.function(),
                " can't be differentiated when it writes in place or into a buffer, but ",
                request.name_of(operand), " requires a gradient. Call it under torch.no_grad().");
  }
}

}  // namespace syncnorm
