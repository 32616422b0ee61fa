// Checks of a call's tensors against its `input`. The call's `function()` names it in errors.
#pragma once

#include "ops/common/records.h"

namespace syncnorm {

// float64 has a path of its own, which the other three can't join.
void check_dtype(const auto& call, const char* name, ScalarType dtype) {
  const bool float64 = call.input.scalar_type() == at::kDouble;
  TORCH_CHECK(float64 ? dtype == at::kDouble
                      : dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
              call.function(), ": ", name, " is ", dtype, ", but with an input of dtype ",
              call.input.scalar_type(), " it must be ",
              float64 ? "Double" : "Float, Half or BFloat16");
}

void check_device(const auto& call, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.device() == call.input.device(), call.function(), ": ", name, " is on ",
              tensor.device(), ", but the input is on ", call.input.device());
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), call.function(), ": ", name,
              " is sparse or nested, but must be a dense tensor");
}

void check_input_type(const auto& call) {
  const ScalarType dtype = call.input.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kDouble,
      call.function(), ": the input has dtype ", dtype,
      "; expected Float, Half, BFloat16 or Double");
  check_device(call, "the input", call.input);
}

}  // namespace syncnorm
