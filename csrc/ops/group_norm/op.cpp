// The operators that Python calls: each checks a call, picks its layout, and runs it in a way that
// can be differentiated.
#include <ATen/ops/group_norm.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/common/autocast.h"
#include "ops/common/differentiation.h"
#include "ops/group_norm/autograd.h"
#include "ops/group_norm/checks.h"
#include "ops/group_norm/running_statistics.h"

namespace syncnorm::group_norm {
namespace {

using Key = c10::DispatchKey;

// Whether torch's group norm keeps channels-last depends on its version and on the device. So this
// tries it, once, where no mode, transform or tracer sees it.
template <int Dims>
bool torch_keeps_channels_last(c10::Device device) {
  const auto trial = [&] {
    const torch_compat::ExcludeKeyGuard unseen(
        c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
        c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect) -
        c10::DispatchKeySet(Key::BackendSelect));
    const Tensor input = at::zeros(at::DimVector(Dims, 2), device).movedim(-1, 1);
    return !at::group_norm(input, 1).is_contiguous();
  };
  if (device.is_cpu()) {
    static const bool keeps = trial();
    return keeps;
  }
  if (!device.is_cuda()) return false;
  static const bool keeps = at::hasCUDA() && trial();  // a fake tensor needs no GPU
  return keeps;
}

bool runs_channels_last(const Call& call) {
  const Tensor& input = call.input;
  if (!call.keeps_layout && call.is_instance) return false;
  const bool is_suggested = input.suggest_memory_format() != at::MemoryFormat::Contiguous;
  if (call.keeps_layout) {
    return is_suggested ||
           (input.dim() > 2 && !input.is_contiguous_or_false() && is_dense_channels_last(input));
  }
  return is_suggested && (input.dim() == 4 ? torch_keeps_channels_last<4>(input.device())
                                           : torch_keeps_channels_last<5>(input.device()));
}

Tensor run(Call& call) {
  check_and_complete(call);
  call.channels_last = runs_channels_last(call);
  const Differentiation how = differentiation_for(call.operands());
  const bool by_reference = how == Differentiation::kByReference;
  // Batch norm has no scale or shift, and a compiler can fuse a fixed map with its neighbours.
  if (!call.use_input_stats && (by_reference || call.scale || call.shift ||
                                torch_compat::in_dispatch_mode() || call.input.sym_numel() == 0)) {
    return ops::reference_fixed(call);
  }
  if (!by_reference) put_in_layout(call.input, call.channels_last);
  if (!call.use_input_stats) return normalise_by_running_statistics(call);

  Tensor output =
      how == Differentiation::kByNode ? GroupNorm::start(call) : run_forward(call, by_reference);
  if (call.running_mean) update_running_statistics(call);
  return output;
}

Tensor run_instances(Call& call) {
  call.is_instance = true;
  return run(call);
}

void register_differentiable(torch::Library& m) {
  m.impl("group_norm", by_name(run));
  m.impl("instance_norm", by_name(run_instances));
}

template <Key Autocast, bool IsInstance>
void with_autocast(const c10::OperatorHandle& op, Stack* stack) {
  static const bool torch_widens =
      autocast_widens(IsInstance ? "aten::instance_norm" : "aten::group_norm", Autocast);
  const torch_compat::ExcludeKeyGuard no_autocast(Autocast);
  choose_out_dtype({op.schema(), *stack}, torch_widens);
  op.callBoxed(stack);
}

template <Key Autocast>
void register_autocast(torch::Library& m) {
  using torch::CppFunction;
  m.impl("group_norm", CppFunction::makeFromBoxedFunction<&with_autocast<Autocast, false>>());
  m.impl("instance_norm", CppFunction::makeFromBoxedFunction<&with_autocast<Autocast, true>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CompositeImplicitAutograd, m) { register_differentiable(m); }

TORCH_LIBRARY_IMPL(syncnorm, FuncTorchBatchedDecomposition, m) { register_differentiable(m); }

TORCH_LIBRARY_IMPL(syncnorm, AutocastCUDA, m) { register_autocast<Key::AutocastCUDA>(m); }

TORCH_LIBRARY_IMPL(syncnorm, AutocastCPU, m) { register_autocast<Key::AutocastCPU>(m); }

// A decomposed export calls the stage directly. Its backward must raise, not lose the gradients.
TORCH_LIBRARY_IMPL(syncnorm, Autograd, m) {
  m.impl("group_norm_forward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace syncnorm::group_norm
