// The row norms' CUDA stages: allocate the results, plan the launch, and call the kernel library.
// Their arguments are those that op.cpp has checked.
#include "ops/row_norm/around_kernel.h"
#include "ops/row_norm/segments.h"
#include "ops/row_norm/write.h"

namespace syncnorm::row_norm {
namespace {

// A forward launch's arrays. An undefined tensor is an absent one.
struct Arrays {
  Tensor input, residual, output, second, sum, statistics, gate, input_scale, scale, shift;
};

void launch_forward(const Call& call, const Arrays& arrays, const RowLayout& layout, int64_t groups,
                    Vectors vectors, const CudaScope& scope) {
  const native::ForwardArgs args{
      .input = layout.rows(arrays.input),
      .residual = layout.rows(arrays.residual),
      .input_bias = vectors.of(call.input_bias),
      .output = vectors.output(layout.rows(arrays.output), call.weight, call.bias),
      .second = vectors.output(layout.rows(arrays.second), call.second_weight, call.second_bias),
      .sum = layout.rows(arrays.sum),
      .statistics = arrays.statistics.defined() ? arrays.statistics.data_ptr<float>() : nullptr,
      .eps = static_cast<float>(*call.eps),
      .alpha = static_cast<float>(call.alpha),
      .weight_offset = call.zero_centered ? 1.f : 0.f,
      .centred = call.centred,
      .sum_dtype = dtype_of(call.sum_dtype),
      .normalised_dtype = dtype_of(call.rounding.value_or(at::kFloat)),
      .input_scale = layout.rows(arrays.input_scale),
      .scale = layout.rows(arrays.scale),
      .shift = layout.rows(arrays.shift),
      .gate = {layout.rows(arrays.gate), call.gate_first, call.sigmoid_gate},
      .gated_dtype = dtype_of(call.round_before_gate ? call.sum_dtype : at::kFloat),
      .dual = arrays.second.defined() && !call.is_scaled(),
      .variance_floor = static_cast<float>(call.variance_floor)};
  native::Shape shape = layout.shape();
  shape.segments = groups;
  shape.interleaved = true;
  const native::Problem problem = native::problem_of(args, shape);
  const native::Choice choice = native::choose_forward(problem, scope.queue.limits);
  native::forward(args, native::plan_forward(problem, choice), scope.queue);
}

Tensors forward(Call& call) {
  const Tensor& input = call.input;
  if (is_float64(input)) return ops::reference_forward(call);
  const CudaScope scope(input);
  Tensors results;
  results.reserve(4);
  const auto result = [&](at::IntArrayRef sizes, ScalarType dtype) {
    return results.emplace_back(scope.empty(sizes, dtype));
  };
  Arrays arrays{.input = input,
                .residual = call.residual.value_or(Tensor()),
                .gate = call.gate.value_or(Tensor())};
  arrays.output = result(input.sizes(), call.output_dtype);
  if (call.second_dtype) arrays.second = result(input.sizes(), *call.second_dtype);
  if (call.keep_sum) arrays.sum = result(input.sizes(), call.sum_dtype);
  if (call.keep_statistics) {
    at::DimVector sizes(input.sizes().slice(0, input.dim() - call.dims));
    if (call.group_size) sizes.push_back(width_of(input, call.dims) / *call.group_size);
    sizes.push_back(call.centred ? 2 : 1);
    arrays.statistics = result(sizes, at::kFloat);
    if (input.numel() == 0) arrays.statistics.zero_();
  }
  if (input.numel() == 0) return results;

  const Grouping grouping(call, input);
  grouping.regroup(
      {&arrays.input, &arrays.residual, &arrays.gate, &arrays.output, &arrays.second, &arrays.sum});
  arrays.input_scale = grouping.broadcast(call.input_scale);
  arrays.scale = grouping.broadcast(call.scale);
  arrays.shift = grouping.broadcast(call.shift);
  const RowLayout layout = RowLayout::fitted({&arrays.input, &arrays.residual, &arrays.gate,
                                              &arrays.input_scale, &arrays.scale, &arrays.shift},
                                             grouping.dims());
  launch_forward(call, arrays, layout, grouping.groups(), Vectors(/*realign=*/true), scope);
  return results;
}

void write(Call& call) {
  if (call.input.numel() == 0) return;
  Arrays arrays{
      .input = call.input, .residual = call.residual.value_or(Tensor()), .output = *call.out};
  Tensor& next = call.post_norm ? arrays.second : arrays.sum;
  next = call.residual_out.value_or(Tensor());
  const RowLayout layout({&arrays.input, &arrays.residual, &arrays.output, &next}, call.dims);
  const bool is_direct = layout.suits_kernels() && !call.is_scaled() && !call.group_size;
  if (is_float64(call.input) || !is_direct) return write_by_copying(call);
  const CudaScope scope(call.input);
  // A copy-on-write buffer gets memory of its own here, before any address is read.
  arrays.output.mutable_data_ptr();
  if (next.defined()) next.mutable_data_ptr();
  check_no_overlap(call);
  if (call.post_norm) call.repeat_parameters();
  launch_forward(call, arrays, layout, /*groups=*/1, Vectors(/*realign=*/false), scope);
}

Gradients new_gradients(const Call& call, const CudaScope& scope) {
  Gradients gradients;
  for (int operand = 0; operand < kOperands; ++operand) {
    if (!call.wants(operand)) continue;
    gradients[operand] = scope.empty(call.gradient_sizes(operand), call.gradient_dtype(operand));
    if (call.source.numel() == 0) gradients[operand].zero_();
  }
  return gradients;
}

Gradients gradients_of(const Call& call, const CudaScope& scope) {
  if (call.source.numel() == 0) return new_gradients(call, scope);
  const kernels::DeviceLimits& limits = scope.queue.limits;
  const Grouping grouping(call, call.source);
  const auto operands = call.operands();
  Segments segments(grouping, {operands[kInputScale], operands[kScale],
                               call.wants(kShift) ? operands[kShift] : nullptr});
  if (call.is_scaled() && segments.are_too_short(limits)) {
    return around_kernel(call, [&](const Call& unscaled) { return gradients_of(unscaled, scope); });
  }

  const Gradients gradients = new_gradients(call, scope);
  Tensor x = call.source, dy = call.grad_output, gate = call.gate.value_or(Tensor());
  Tensor dy2 = call.grad_second.value_or(Tensor()), ds = call.grad_sum.value_or(Tensor());
  Tensor unscaled = call.wants(kInputScale) ? *call.unscaled : Tensor();
  Tensor dx = gradients[kInput], dresidual = gradients[kResidual], dgate = gradients[kGate];
  grouping.regroup({&x, &dy, &dy2, &ds, &gate, &unscaled, &dx, &dresidual, &dgate});
  const RowLayout layout =
      RowLayout::fitted({&x, &dy, &dy2, &ds, &gate, &unscaled}, grouping.dims());
  // Saved-tensor hooks may hand the statistics back anywhere, in any layout.
  const Tensor& statistics = call.statistics;
  const bool as_saved = statistics.is_contiguous() && vector_aligned({statistics.const_data_ptr()});
  const Tensor moments = as_saved ? statistics : statistics.clone(at::MemoryFormat::Contiguous);
  const auto gradient_of = [&](Operand operand) {
    return segments.write(gradients[operand], scope);
  };
  native::BackwardArgs args{
      .source = layout.rows(x),
      .grad_output = layout.rows(dy),
      .grad_second_output = layout.rows(dy2),
      .grad_sum = layout.rows(ds),
      .statistics = moments.const_data_ptr<float>(),
      .weight = segments.read(call.weight),
      .bias = segments.read(call.bias),
      .second_weight = segments.read(call.second_weight),
      .alpha = static_cast<float>(call.alpha),
      .weight_offset = call.zero_centered ? 1.f : 0.f,
      .centred = call.centred,
      .from_output = call.from_output,
      .dual = call.dual,
      .grad_input = layout.rows(dx),
      .grad_residual = layout.rows(dresidual),
      .grad_input_bias = gradient_of(kInputBias),
      .grad_weight = gradient_of(kWeight),
      .grad_bias = gradient_of(kBias),
      .grad_second_weight = gradient_of(kSecondWeight),
      .grad_second_bias = gradient_of(kSecondBias),
      .input_scale = segments.read(call.input_scale),
      .scale = segments.read(call.scale),
      .grad_input_scale = gradient_of(kInputScale),
      .grad_scale = gradient_of(kScale),
      .grad_shift = gradient_of(kShift),
      .unscaled = layout.rows(unscaled),
      .input_bias = segments.read(call.input_bias),
      .gate = {layout.rows(gate), call.gate_first, call.sigmoid_gate},
      .grad_gate = layout.rows(dgate),
  };
  if (call.variance_floor > 0) {  // the margin is reference.py's
    args.floored_inverse = (1 - 1e-6) / std::sqrt(call.variance_floor + *call.eps);
  }
  const native::Problem problem = native::problem_of(args, segments.divide(layout.shape()));
  const auto plan =
      native::plan_backward(problem, native::choose_backward(problem, limits), limits);
  const Tensor partials = scope.empty(native::backward_partial_floats(args, plan), at::kFloat);
  native::backward(args, partials.data_ptr<float>(), plan, scope.queue);
  segments.finish();
  return gradients;
}

Tensors backward(Call& call) {
  if (is_float64(call.source) || call.grad_statistics) return ops::reference_backward(call);
  Tensors results;
  results.reserve(kOperands);
  for (Tensor& gradient : gradients_of(call, CudaScope(call.source))) {
    if (gradient.defined()) results.push_back(std::move(gradient));
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CUDA, m) {
  m.impl("row_norm_forward", by_name(ops::forward.cuda_kernel = forward));
  m.impl("row_norm_write", by_name(ops::write.cuda_kernel = write));
  m.impl("row_norm_backward", by_name(ops::backward.cuda_kernel = backward));
}

}  // namespace syncnorm::row_norm
