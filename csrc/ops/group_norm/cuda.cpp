// Group norm's CUDA stages: allocate the results, plan the launch, and call the kernel library.
// Their arguments are those that op.cpp has checked. But saved-tensor hooks, and the caller of an
// exported program, may hand them tensors in another layout.
#include "group_norm/stages.h"
#include "ops/common/cuda_scope.h"
#include "ops/group_norm/call.h"
#include "ops/group_norm/layout.h"

namespace syncnorm::group_norm {
namespace {

namespace native = kernels::group_norm;

// Of the input's shape, in the call's layout.
Tensor new_array(const Call& call, ScalarType dtype, const CudaScope& scope) {
  const at::IntArrayRef sizes = call.input.sizes();
  if (!call.channels_last) return scope.empty(sizes, dtype);
  at::DimVector strides(sizes.size(), 1);
  strides[0] = std::max<int64_t>(sizes[1], 1);
  for (size_t dim = sizes.size() - 1; dim > 1; --dim) {
    strides[dim] = strides[0];
    strides[0] *= std::max<int64_t>(sizes[dim], 1);
  }
  return torch_compat::empty_cuda(sizes, strides, dtype);
}

native::SampleMatrix sample_matrix(const MaybeTensor& matrix) {
  if (!matrix) return {};
  return {{matrix->data_ptr(), matrix->stride(1), dtype_of(*matrix)}, matrix->stride(0)};
}

native::Options options_of(const Call& call) {
  return {.weight = channel_vector(call.weight),
          .bias = channel_vector(call.bias),
          .scale = sample_matrix(call.scale),
          .shift = sample_matrix(call.shift),
          .activation = call.fused_activation()};
}

// `output` may be its gradient. The input's gradient is new, and so aligned.
native::Problem problem_of(const Call& call, const Tensor& output) {
  const Tensor& input = call.input;
  const int64_t samples = input.size(0), channels = input.size(1);
  const int64_t plane = input.numel() / (samples * channels);
  return {.samples = samples,
          .channels = channels,
          .groups = call.groups.expect_int(),
          .plane = plane,
          .channels_last = call.channels_last && plane > 1 && channels > 1,
          .input_dtype = dtype_of(input),
          .output_dtype = dtype_of(output),
          .aligned = vector_aligned({input.const_data_ptr(), output.const_data_ptr()}),
          .modulated = call.scale || call.shift};
}

at::DataPtr new_scratch(const native::Plan& plan) {
  if (plan.scratch_bytes == 0) return {};
  return torch_compat::cuda_allocator()->allocate(plan.scratch_bytes);
}

Output forward(Call& call) {
  const Tensor& input = call.input;
  if (is_float64(input)) return ops::reference_forward(call);
  const CudaScope scope(input);
  Tensor output = new_array(call, call.output_dtype, scope);
  Tensor moments = scope.empty({3, input.size(0), call.groups.expect_int()}, at::kFloat);
  if (input.numel() == 0) return {output, moments.zero_()};

  put_in_layout(call.input, call.channels_last);
  const native::Plan plan = native::plan_forward(problem_of(call, output), scope.queue.limits);
  const at::DataPtr scratch = new_scratch(plan);
  native::forward({.input = input.const_data_ptr(),
                   .options = options_of(call),
                   .eps = call.eps,
                   .output = output.data_ptr(),
                   .moments = moments.data_ptr<float>(),
                   .scratch = scratch.get()},
                  plan, scope.queue);
  return {std::move(output), std::move(moments)};
}

Gradients backward(Call& call) {
  const Tensor& input = call.input;
  if (is_float64(input)) return ops::reference_backward(call);
  const CudaScope scope(input);
  const auto new_gradient = [&](Operand operand) -> MaybeTensor {
    if (!(call.wanted >> operand & 1)) return std::nullopt;
    const Tensor& like = *call.operands()[operand];
    if (operand == kInput) return new_array(call, like.scalar_type(), scope);
    const Tensor gradient = scope.empty(like.sizes(), like.scalar_type());
    return input.numel() == 0 ? gradient.zero_() : gradient;
  };
  Gradients gradients{new_gradient(kInput), new_gradient(kWeight), new_gradient(kBias),
                      new_gradient(kScale), new_gradient(kShift)};
  if (input.numel() == 0 || call.wanted == 0) return gradients;

  put_in_layout(call.input, call.channels_last);
  put_in_layout(call.grad_output, call.channels_last);
  const Tensor moments = call.moments.contiguous();
  const native::Plan plan =
      native::plan_backward(problem_of(call, call.grad_output), scope.queue.limits);
  const at::DataPtr scratch = new_scratch(plan);
  native::backward({.grad_output = call.grad_output.const_data_ptr(),
                    .input = input.const_data_ptr(),
                    .moments = moments.const_data_ptr<float>(),
                    .options = options_of(call),
                    .grad_input = data_or_null(std::get<kInput>(gradients)),
                    .grad_weight = channel_vector(std::get<kWeight>(gradients)),
                    .grad_bias = channel_vector(std::get<kBias>(gradients)),
                    .grad_scale = sample_matrix(std::get<kScale>(gradients)),
                    .grad_shift = sample_matrix(std::get<kShift>(gradients)),
                    .scratch = scratch.get()},
                   plan, scope.queue);
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CUDA, m) {
  m.impl("group_norm_forward", by_name(ops::forward.cuda_kernel = forward));
  m.impl("group_norm_backward", by_name(ops::backward.cuda_kernel = backward));
}

}  // namespace syncnorm::group_norm
