// Backward for scales that change every few rows, such as one for each token. The kernel takes the
// norm alone, and torch's operators the scales, with no more roundings than unfused code has.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/row_norm/call.h"

namespace syncnorm::row_norm {

inline Tensor unmodulated_output(const Call& call, ScalarType dtype) {
  Call plain{.input = call.source,
             .weight = call.weight,
             .bias = call.bias,
             .group_size = call.group_size,
             .centred = call.centred,
             .eps = call.eps,
             .variance_floor = call.variance_floor,
             .zero_centered = call.zero_centered,
             .dims = call.dims,
             .sum_dtype = call.source.scalar_type(),
             .output_dtype = dtype};
  // The kernel takes parameters in a dtype of the rows, or in float32.
  for (MaybeTensor* each : {&plain.weight, &plain.bias}) {
    if (*each && (*each)->scalar_type() != plain.sum_dtype) *each = (*each)->to(at::kFloat);
  }
  return ops::forward(plain)[0];
}

// `run_kernel` gives the gradients of a call without scales.
Gradients around_kernel(const Call& call, auto run_kernel) {
  // The steps' dtype holds every result. In 16 bits, a longer chain's roundings would add up.
  const bool is_long = call.input_scale || call.grad_second;
  ScalarType dtype = is_long ? at::kFloat : call.grad_output.scalar_type();
  for (int operand = 0; operand < kOperands; ++operand) {
    if (call.wants(operand)) dtype = c10::promoteTypes(dtype, call.gradient_dtype(operand));
  }
  Tensor incoming = call.grad_output.to(dtype);
  if (call.grad_second) incoming = incoming + *call.grad_second;
  Call norm = call;
  norm.input_scale = norm.scale = norm.shift = norm.grad_second = std::nullopt;
  norm.grad_output = call.scale ? incoming.addcmul(incoming, *call.scale) : incoming;
  norm.gradient_dtypes.resize(kInputScale);
  if (call.input_scale) {
    norm.gradient_dtypes[kInput] = static_cast<int64_t>(dtype);
    norm.gradient_dtypes[kInputBias] = kUnwanted;
  }
  Gradients gradients = run_kernel(norm);

  const auto sum_into = [&](int operand, const Tensor& terms) {
    const Tensor sum = at::sum_to(terms, call.gradient_sizes(operand));
    // No result may share its memory with an argument.
    gradients[operand] =
        sum.to(call.gradient_dtype(operand), false, sum.is_alias_of(incoming)).contiguous();
  };
  if (call.wants(kShift)) sum_into(kShift, incoming);
  if (call.wants(kScale)) sum_into(kScale, incoming * unmodulated_output(call, dtype));
  if (!call.input_scale) return gradients;

  const Tensor grad_sum = std::exchange(gradients[kInput], {});
  if (call.wants(kInputScale)) {
    sum_into(kInputScale, grad_sum * (call.input_bias ? call.unscaled->to(dtype) + *call.input_bias
                                                      : *call.unscaled));
  }
  const Tensor grad_input = grad_sum * *call.input_scale;
  if (call.wants(kInput)) sum_into(kInput, grad_input);
  if (call.wants(kInputBias)) sum_into(kInputBias, grad_input.unsqueeze(0));
  return gradients;
}

}  // namespace syncnorm::row_norm
