// The row norms' CUDA stages: allocate the results, plan the launch, and call the kernel library.
// Their arguments are those that op.cpp has checked.
#include "ops/row_norm/layout.h"
#include "ops/row_norm/write.h"

namespace syncnorm::row_norm {
namespace {

// Parameters as vectors, with the copies that this takes kept alive until the launch.
class Vectors {
 public:
  // Vector loads need dense, aligned parameters, and a copy of one is cheap.
  explicit Vectors(bool realign) : realign_(realign) {}

  kernels::ChannelVector of(const MaybeTensor& parameter) {
    if (!parameter) return {};
    const bool dense = parameter->is_contiguous();
    const void* const data = parameter->const_data_ptr();
    if (realign_ ? !dense || !vector_aligned({data}) : !dense && parameter->dim() > 1) {
      return of(kept_.emplace_back(parameter->clone(at::MemoryFormat::Contiguous)));
    }
    return {const_cast<void*>(data), dense ? 1 : parameter->stride(0), dtype_of(*parameter)};
  }

  native::Output output(native::Rows rows, const MaybeTensor& weight, const MaybeTensor& bias) {
    if (!weight || !bias || weight->dtype() == bias->dtype()) return {rows, of(weight), of(bias)};
    const auto widened = [&](const Tensor& half) {
      return of(kept_.emplace_back(half.to(at::kFloat)));
    };
    return {rows, widened(*weight), widened(*bias)};
  }

 private:
  const bool realign_;
  std::vector<Tensor> kept_;
};

// A forward launch's arrays. An undefined tensor is an absent one.
struct Arrays {
  Tensor input, residual, output, second, sum, statistics;
};

void launch_forward(const Call& call, const Arrays& arrays, const RowLayout& layout,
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
      .normalised_dtype = dtype_of(call.rounding.value_or(at::kFloat))};
  const native::Problem problem = native::problem_of(args, layout.shape());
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
  Arrays arrays{.input = input, .residual = call.residual.value_or(Tensor())};
  arrays.output = result(input.sizes(), call.output_dtype);
  if (call.second_dtype) arrays.second = result(input.sizes(), *call.second_dtype);
  if (call.keep_sum) arrays.sum = result(input.sizes(), call.sum_dtype);
  if (call.keep_statistics) {
    at::DimVector sizes(input.sizes().slice(0, input.dim() - call.dims));
    sizes.push_back(call.centred ? 2 : 1);
    arrays.statistics = result(sizes, at::kFloat);
    if (input.numel() == 0) arrays.statistics.zero_();
  }
  if (input.numel() == 0) return results;

  const RowLayout layout = RowLayout::fitted({&arrays.input, &arrays.residual}, call.dims);
  launch_forward(call, arrays, layout, Vectors(/*realign=*/true), scope);
  return results;
}

void write(Call& call) {
  if (call.input.numel() == 0) return;
  Arrays arrays{
      .input = call.input, .residual = call.residual.value_or(Tensor()), .output = *call.out};
  Tensor& next = call.post_norm ? arrays.second : arrays.sum;
  next = call.residual_out.value_or(Tensor());
  const RowLayout layout({&arrays.input, &arrays.residual, &arrays.output, &next}, call.dims);
  if (is_float64(call.input) || !layout.suits_kernels()) return write_by_copying(call);
  const CudaScope scope(call.input);
  // A copy-on-write buffer gets memory of its own here, before any address is read.
  arrays.output.mutable_data_ptr();
  if (next.defined()) next.mutable_data_ptr();
  check_no_overlap(call);
  if (call.post_norm) call.repeat_parameters();
  launch_forward(call, arrays, layout, Vectors(/*realign=*/false), scope);
}

Tensors backward(Call& call) {
  const Tensor& source = call.source;
  if (is_float64(source) || call.grad_statistics) return ops::reference_backward(call);
  const CudaScope scope(source);
  Tensors results;
  results.reserve(kOperands);
  Tensor gradients[kOperands];
  for (int operand = 0; operand < kOperands; ++operand) {
    if (call.gradient_dtypes[operand] == kUnwanted) continue;
    const auto sizes = source.sizes().slice(operand <= kResidual ? 0 : source.dim() - call.dims);
    gradients[operand] = scope.empty(sizes, static_cast<ScalarType>(call.gradient_dtypes[operand]));
    results.push_back(gradients[operand]);
    if (source.numel() == 0) gradients[operand].zero_();
  }
  if (source.numel() == 0) return results;

  Tensor x = source, dy = call.grad_output;
  Tensor dy2 = call.grad_second.value_or(Tensor()), ds = call.grad_sum.value_or(Tensor());
  const RowLayout layout = RowLayout::fitted({&x, &dy, &dy2, &ds}, call.dims);
  // Saved-tensor hooks may hand the statistics back anywhere, in any layout.
  const Tensor& statistics = call.statistics;
  const bool as_saved = statistics.is_contiguous() && vector_aligned({statistics.const_data_ptr()});
  const Tensor moments = as_saved ? statistics : statistics.clone(at::MemoryFormat::Contiguous);
  Vectors vectors(/*realign=*/true);
  const auto gradient_of = [&](Operand operand) {
    return vectors.of(if_defined(gradients[operand]));
  };
  const native::BackwardArgs args{
      .source = layout.rows(x),
      .grad_output = layout.rows(dy),
      .grad_second_output = layout.rows(dy2),
      .grad_sum = layout.rows(ds),
      .statistics = moments.const_data_ptr<float>(),
      .weight = vectors.of(call.weight),
      .bias = vectors.of(call.bias),
      .second_weight = vectors.of(call.second_weight),
      .alpha = static_cast<float>(call.alpha),
      .weight_offset = call.zero_centered ? 1.f : 0.f,
      .centred = call.centred,
      .from_output = call.from_output,
      .dual = call.dual,
      .grad_input = layout.rows(gradients[kInput]),
      .grad_residual = layout.rows(gradients[kResidual]),
      .grad_input_bias = gradient_of(kInputBias),
      .grad_weight = gradient_of(kWeight),
      .grad_bias = gradient_of(kBias),
      .grad_second_weight = gradient_of(kSecondWeight),
      .grad_second_bias = gradient_of(kSecondBias),
  };
  const kernels::DeviceLimits& limits = scope.queue.limits;
  const native::Problem problem = native::problem_of(args, layout.shape());
  const auto plan =
      native::plan_backward(problem, native::choose_backward(problem, limits), limits);
  const Tensor partials = scope.empty(native::backward_partial_floats(args, plan), at::kFloat);
  native::backward(args, partials.data_ptr<float>(), plan, scope.queue);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CUDA, m) {
  m.impl("row_norm_forward", by_name(ops::forward.cuda_kernel = forward));
  m.impl("row_norm_write", by_name(ops::write.cuda_kernel = write));
  m.impl("row_norm_backward", by_name(ops::backward.cuda_kernel = backward));
}

}  // namespace syncnorm::row_norm
