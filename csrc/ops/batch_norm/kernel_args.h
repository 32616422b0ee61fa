// From a batch norm call to the kernel library's arguments, with the results allocated.
#pragma once

#include "ops/batch_norm/call.h"
#include "ops/batch_norm/errors.h"
#include "ops/common/cuda_scope.h"

namespace syncnorm::batch_norm {

inline native::SampleScale sample_scale_of(const Call& call) {
  if (!call.sample_scale || call.input.numel() == 0) return {};
  return {channel_vector(call.sample_scale), call.input.numel() / call.input.size(0)};
}

inline native::Mask mask_of(const Call& call) {
  if (!call.mask || call.input.numel() == 0) return {};
  return {call.mask->const_data_ptr<bool>()};
}

inline native::Problem problem_of(const Call& call) {
  const Tensor& input = call.input;
  const int64_t channels = input.size(1);
  const int64_t values = input.numel() / channels;
  const int64_t plane = input.is_contiguous() && values > 0 ? values / input.size(0) : 1;
  const void* const grad_output =
      call.grad_output.defined() ? call.grad_output.const_data_ptr() : nullptr;
  const kernels::DType dtype = dtype_of(input);
  const bool aligned =
      vector_aligned({input.const_data_ptr(), grad_output, data_or_null(call.residual),
                      data_or_null(call.output), data_or_null(call.grad_shortcut)});
  const native::Shape shape{values / plane, channels, plane};
  return {shape, dtype,
          aligned && mask_of(call).allows_vectors(shape, dtype) &&
              (!call.sample_scale || sample_scale_of(call).allows_vectors(dtype))};
}

// Called before an exchange or in eval, so that the call that raises changes nothing.
inline void raise_earlier_mismatch(const native::MismatchFlag& flag, const CudaScope& scope) {
  const auto found = native::take_mismatch(flag, scope.queue);
  TORCH_CHECK(!found, explain_mismatch(*found));
}

struct BoundOutput {
  Tensor output, moments;
  native::OutputArgs args;
};

inline BoundOutput bind_output(const Call& call, const native::MismatchFlag& flag,
                               const CudaScope& scope) {
  // A forward that runs inside a backward is a checkpoint's, and has been tracked already.
  const bool repeated = call.training && !call.tracks_repeats && torch_compat::in_backward();
  const auto buffer = [&](const MaybeTensor& running) {
    return repeated ? kernels::ChannelVector{} : channel_vector(running);
  };
  BoundOutput bound{scope.empty_like(call.input), scope.empty({2, call.input.size(1)}, at::kFloat)};
  bound.args = {
      .input = call.input.const_data_ptr(),
      .residual = data_or_null(call.residual),
      .message = doubles_or_null(call.message),
      .weight = channel_vector(call.weight),
      .bias = channel_vector(call.bias),
      .running_mean = buffer(call.running_mean),
      .running_var = buffer(call.running_var),
      .batches_tracked =
          repeated ? nullptr : static_cast<int64_t*>(data_or_null(call.batches_tracked)),
      .cumulative = !repeated && !call.momentum && call.batches_tracked,
      .momentum = call.momentum.value_or(0.),
      .eps = call.eps,
      .activation = call.fused_activation(),
      .tag = static_cast<int>(call.tag.expect_int()),
      .mismatch_flag = flag,
      .output = bound.output.data_ptr(),
      .moments = bound.moments.data_ptr<float>(),
  };
  return bound;
}

struct BoundGradients {
  MaybeTensor grad_weight, grad_bias, grad_residual;
  native::ParameterGradientArgs args;  // with no message and no partial sums
};

inline BoundGradients bind_gradients(const Call& call, const CudaScope& scope) {
  const auto new_gradient = [&](const MaybeTensor& parameter) -> MaybeTensor {
    if (!parameter) return std::nullopt;
    return scope.empty(parameter->sizes(), parameter->scalar_type());
  };
  BoundGradients bound{new_gradient(call.weight), new_gradient(call.bias)};
  if (call.gates_residual()) bound.grad_residual = scope.empty_like(call.input);
  bound.args = {
      .grad_output = call.grad_output.const_data_ptr(),
      .input = call.input.const_data_ptr(),
      .residual = data_or_null(call.residual),
      .output = data_or_null(call.output),
      .moments = call.moments.const_data_ptr<float>(),
      .weight = channel_vector(call.weight),
      .bias = channel_vector(call.bias),
      .activation = call.fused_activation(),
      .tag = static_cast<int>(call.tag.expect_int()),
      .grad_weight = channel_vector(bound.grad_weight),
      .grad_bias = channel_vector(bound.grad_bias),
      .grad_residual = data_or_null(bound.grad_residual),
      .from_output = call.from_output,
      .grad_shortcut = data_or_null(call.grad_shortcut),
  };
  return bound;
}

}  // namespace syncnorm::batch_norm
