// The operator that Python calls: it checks a call, makes its tensors dense, and starts the node.
#include "ops/batch_norm/autograd.h"
#include "ops/batch_norm/checks.h"

namespace syncnorm::batch_norm {
namespace {

// torch.func rejects C++ autograd nodes, and they have no forward mode.
bool is_transformed(const Call& call) {
  const auto has = [](const MaybeTensor& each) { return each && torch_compat::has_tangent(*each); };
  return torch_compat::in_func_transform() || torch_compat::has_tangent(call.input) ||
         has(call.residual) || has(call.weight) || has(call.bias) || has(call.running_mean) ||
         has(call.running_var) || has(call.sample_scale);
}

// torch's ReLU keeps its output too, so a model that had one doesn't overwrite it.
bool can_drop_input(const Call& call) {
  const auto learns = [](const MaybeTensor& each) { return each && each->requires_grad(); };
  const bool has_backward =
      at::GradMode::is_enabled() && (learns(call.input) || learns(call.residual));
  return has_backward && !call.training && !call.from_output && !call.mask &&
         !learns(call.weight) && !learns(call.bias) &&
         (call.activation == ActivationKind::kNone || call.activation == ActivationKind::kRelu);
}

// The stages count in int64, but `Module.type` and averaging leave a counter of another dtype.
Tensor run_with_other_counter(Call& call) {
  const Tensor counter = *call.batches_tracked;
  const Tensor before = counter.detach().to(at::kLong), after = before.clone();
  std::vector<std::pair<Tensor, Tensor>> averages;  // each with its value before this batch
  if (!call.momentum && call.running_mean && counter.is_floating_point()) {
    for (const Tensor& each : {*call.running_mean, *call.running_var}) {
      averages.emplace_back(each, each.detach().clone());
    }
  }
  call.batches_tracked = after;
  const Tensor output = SyncBatchNorm::start(call);

  const at::NoGradGuard no_grad;
  const Tensor is_tracked = after != before;
  counter.add_(is_tracked);
  // The batch was given a share of 1 / after, and is due one of 1 / counter.
  for (const auto& [average, old] : averages) {
    const Tensor ratio = after.to(at::kDouble) / counter;
    const Tensor corrected = old.to(at::kDouble).lerp(average.to(at::kDouble), ratio);
    average.copy_(at::where(is_tracked, corrected, average));
  }
  return output;
}

Tensor sync_batch_norm(Call& call) {
  call.name_tag = call.tag.maybe_as_int().value_or(0);
  if (!call.training) call.group.reset();
  if (!call.group) call.tag = call.instance = 0;
  call.frozen = call.frozen && can_drop_input(call);
  check_call(call);
  if (is_transformed(call)) {
    check_can_be_transformed(call);
    return ops::transformable(call);
  }

  const at::MemoryFormat layout = layout_of(call.input);
  if (call.residual) {
    // The dtype of norm(input) + residual: under autocast a residual is often wider than the input.
    const auto dtype = c10::promoteTypes(call.input.scalar_type(), call.residual->scalar_type());
    call.input = call.input.to(dtype);
    call.residual = call.residual->to(dtype).contiguous(layout);
  }
  if (call.sample_scale && call.sample_scale->scalar_type() == at::kDouble &&
      call.input.scalar_type() != at::kDouble) {
    call.sample_scale = call.sample_scale->to(at::kFloat);  // the widest that the kernels read
  }
  call.input = call.input.contiguous(layout);
  if (call.mask) call.mask = call.mask->contiguous();
  const bool has_other_counter =
      call.training && call.batches_tracked && call.batches_tracked->scalar_type() != at::kLong;
  return has_other_counter ? run_with_other_counter(call) : SyncBatchNorm::start(call);
}

// A compiled call on a group of one runs as an eager one does, with no group.
void start_compiled(Call& call) {
  call.training = true;
  if (!call.group || call.exchanges()) return;
  check_more_than_one_value(call.input);
  call.group.reset();
  call.tag = call.tag % 2;
}

Output compiled_forward(Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  start_compiled(call);
  return run_forward(call);
}

Gradients compiled_backward(Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  start_compiled(call);
  return run_backward(call, /*input_needs_grad=*/true, /*parameters_need_grad=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CompositeExplicitAutograd, m) {
  m.impl("batch_norm_forward", by_name(compiled_forward));
  m.impl("batch_norm_backward", by_name(compiled_backward));
}

// Nothing differentiates these, and torch's fallback for that case would look at every tensor.
TORCH_LIBRARY_IMPL(syncnorm, Autograd, m) {
  m.impl("batch_norm_forward", torch::CppFunction::makeFallthrough());
  m.impl("batch_norm_backward", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(syncnorm, CompositeImplicitAutograd, m) {
  m.impl("sync_batch_norm", by_name(sync_batch_norm));
}

TORCH_LIBRARY_IMPL(syncnorm, FuncTorchBatchedDecomposition, m) {
  m.impl("sync_batch_norm", by_name(sync_batch_norm));
}

}  // namespace syncnorm::batch_norm
