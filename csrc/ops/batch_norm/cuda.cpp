// The stages' CUDA kernels: allocate the results, plan the launch, and call the kernel library.
// Their arguments are those that op.cpp has checked and made dense.
#include "ops/batch_norm/one_launch.h"
#include "ops/batch_norm/test_exchange.h"

namespace syncnorm::batch_norm {
namespace {

// The reference stages are registered for the CPU, and serve float64 on any device.
constexpr auto kReference = c10::DispatchKey::CPU;

native::Plan map_plan(const Call& call, const CudaScope& scope) {
  const native::Problem problem = problem_of(call);
  return native::plan_map(problem, native::choose_map(problem, scope.queue.limits));
}

Tensor new_message(const Tensor& input, const CudaScope& scope) {
  return scope.empty({2 * input.size(1) + native::kTrailerValues}, at::kDouble);
}

// A tensor would cost the host twice as much.
at::DataPtr new_partials(const native::Plan& plan) {
  if (plan.partial_doubles() == 0) return {};
  return torch_compat::cuda_allocator()->allocate(plan.partial_doubles() * sizeof(double));
}

void check_tags(const Call& call) {
  const Tensor& message = *call.message;
  const CudaScope scope(message);
  double* const sums = message.data_ptr<double>() + message.size(0) - native::kTagValues;
  native::check_tags(reinterpret_cast<native::TagSums*>(sums), call.tag.expect_int(),
                     native::mismatch_flag_of(message.get_device()), scope.queue);
}

void peer_exchange(const Call& call) {
  const CudaScope scope(*call.message);
  const native::Lease lease =
      peer_workspace(*call.group, *call.message, scope, call.process_group());
  native::exchange_with_peers(doubles_or_null(call.message), call.message_channels(),
                              call.tag.expect_int(), lease.workspace, scope.queue);
}

Tensor statistics(Call& call) {
  const CudaScope scope(call.input);
  raise_earlier_mismatch(native::mismatch_flag_of(call.input.get_device()), scope);
  if (is_float64(call.input)) return ops::statistics.dispatch(call, kReference);
  native::preload_backward_stages(dtype_of(call.input), scope.queue);  // an exchange may follow
  const Tensor message = new_message(call.input, scope);
  const auto plan = native::plan_statistics(problem_of(call), scope.queue.limits, mask_of(call));
  const at::DataPtr partials = new_partials(plan);
  native::statistics({.input = call.input.const_data_ptr(),
                      .tag = static_cast<int>(call.tag.expect_int()),
                      .message = message.data_ptr<double>(),
                      .partials = static_cast<double*>(partials.get())},
                     plan, scope.queue, mask_of(call));
  return message;
}

Output output(Call& call) {
  const CudaScope scope(call.input);
  const auto flag = native::mismatch_flag_of(call.input.get_device());
  call.training = call.message.has_value();
  if (!call.training) raise_earlier_mismatch(flag, scope);
  if (is_float64(call.input)) {
    if (call.training) {  // unnamed layers too must see that tracking is halted
      call.message = call.message->clone();
      check_tags(call);
    }
    return ops::output.dispatch(call, kReference);
  }
  const BoundOutput bound = bind_output(call, flag, scope);
  native::output(bound.args, map_plan(call, scope), scope.queue, sample_scale_of(call),
                 mask_of(call));
  return {bound.output, bound.moments};
}

Gradients parameter_gradients(Call& call) {
  const CudaScope scope(call.input);
  raise_earlier_mismatch(native::mismatch_flag_of(call.input.get_device()), scope);
  if (is_float64(call.input)) return ops::parameter_gradients.dispatch(call, kReference);
  const Tensor message = new_message(call.input, scope);
  auto [grad_weight, grad_bias, grad_residual, args] = bind_gradients(call, scope);
  const native::SampleScale scale = sample_scale_of(call);
  const auto plan = native::plan_parameter_gradients(args, problem_of(call), scope.queue.limits,
                                                     scale, mask_of(call));
  const at::DataPtr partials = new_partials(plan);
  args.message = message.data_ptr<double>();
  args.partials = static_cast<double*>(partials.get());
  native::parameter_gradients(args, plan, scope.queue, scale, mask_of(call));
  return {message, grad_weight, grad_bias, grad_residual};
}

Tensor data_gradient(Call& call) {
  if (is_float64(call.input)) return ops::data_gradient.dispatch(call, kReference);
  const CudaScope scope(call.input);
  const Tensor grad_input = scope.empty_like(call.input);
  const native::DataGradientArgs args{
      .grad_output = call.grad_output.const_data_ptr(),
      .input = call.input.const_data_ptr(),
      .moments = call.moments.const_data_ptr<float>(),
      .message = doubles_or_null(call.message),
      .weight = channel_vector(call.weight),
      .bias = channel_vector(call.bias),
      .activation = call.fused_activation(),
      .tag = static_cast<int>(call.tag.expect_int()),
      .mismatch_flag = native::mismatch_flag_of(call.input.get_device()),
      .grad_input = grad_input.data_ptr(),
      .from_output = call.from_output,
      .residual = data_or_null(call.residual),
  };
  native::data_gradient(args, map_plan(call, scope), scope.queue, sample_scale_of(call),
                        mask_of(call));
  return grad_input;
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CUDA, m) {
  m.impl("batch_norm_statistics", by_name(ops::statistics.cuda_kernel = statistics));
  m.impl("batch_norm_output", by_name(ops::output.cuda_kernel = output));
  m.impl("batch_norm_parameter_gradients",
         by_name(ops::parameter_gradients.cuda_kernel = parameter_gradients));
  m.impl("batch_norm_data_gradient", by_name(ops::data_gradient.cuda_kernel = data_gradient));
  m.impl("batch_norm_check_tags", by_name(check_tags));
  m.impl("batch_norm_peer_exchange", by_name(peer_exchange));
  m.impl("batch_norm_test_peers", test_peers);
  forward_in_one_launch = one_launch::forward;
  backward_in_one_launch = one_launch::backward;
}

}  // namespace syncnorm::batch_norm
