// The operators that Python calls: each checks a call, and runs it in a way that can be
// differentiated.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/common/differentiation.h"
#include "ops/row_norm/autocast.h"
#include "ops/row_norm/autograd.h"
#include "ops/row_norm/checks.h"
#include "ops/row_norm/write.h"

namespace syncnorm::row_norm {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

Tensors run(Call& call) {
  check_and_complete(call);
  const Differentiation how = differentiation_for(call.operands());
  if (how == Differentiation::kByNode) return RowNorm::start(call);
  return run_forward(call, /*for_backward=*/false, how == Differentiation::kByReference);
}

Pair pair_of(const Tensors& results) { return {results[0], results[1]}; }

Tensor single_row_norm(Call& call) { return run(call)[0]; }

Pair add_row_norm(Call& call) {
  call.add = true;
  return pair_of(run(call));
}

Pair dual_layer_norm(Call& call) {
  call.dual = call.centred = true;
  return pair_of(run(call));
}

Tensors row_norm_into(Call& call) {
  const Tensor& input = call.input;
  const MaybeTensor out = call.out, residual_out = call.residual_out;
  if (out) {
    adopt_buffer(call, out->is_same(input) ? "input" : "out", *out, "out_dtype", call.out_dtype);
  }
  if (residual_out) {
    const bool in_place = call.residual && residual_out->is_same(*call.residual);
    adopt_buffer(call, in_place ? "residual" : "residual_out", *residual_out, "residual_dtype",
                 call.residual_dtype);
  }
  check_and_complete(call);
  check_needs_no_gradient(call);

  Tensors allocated;
  const auto allocate = [&](ScalarType dtype) {
    return allocated.emplace_back(
        input.new_empty_symint(input.sym_sizes(), input.options().dtype(dtype)));
  };
  if (!out) call.out = allocate(call.output_dtype);
  if (!residual_out && call.add) call.residual_out = allocate(call.next_dtype);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::write(call);
  // A graph that saved the old values then raises in backward.
  if (out) torch_compat::bump_version(*out);
  if (residual_out) torch_compat::bump_version(*residual_out);
  return allocated;
}

void register_differentiable(torch::Library& m) {
  m.impl("row_norm", by_name(single_row_norm));
  m.impl("gated_row_norm", by_name(single_row_norm));
  m.impl("add_row_norm", by_name(add_row_norm));
  m.impl("dual_layer_norm", by_name(dual_layer_norm));
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CompositeImplicitAutograd, m) {
  register_differentiable(m);
  m.impl("row_norm_into", by_name(row_norm_into));
}

TORCH_LIBRARY_IMPL(syncnorm, FuncTorchBatchedDecomposition, m) { register_differentiable(m); }

TORCH_LIBRARY_IMPL(syncnorm, AutocastCUDA, m) { add_autocast<c10::DispatchKey::AutocastCUDA>(m); }

TORCH_LIBRARY_IMPL(syncnorm, AutocastCPU, m) { add_autocast<c10::DispatchKey::AutocastCPU>(m); }

// A decomposed export calls the stages directly. Its backward must raise, not lose the gradients.
TORCH_LIBRARY_IMPL(syncnorm, Autograd, m) {
  m.impl("row_norm_forward", torch::autograd::autogradNotImplementedFallback());
  m.impl("row_norm_backward", torch::autograd::autogradNotImplementedFallback());
}

TORCH_LIBRARY_IMPL(syncnorm, CompositeExplicitAutograd, m) {
  m.impl("row_norm_write", by_name(write_by_copying));
}

}  // namespace syncnorm::row_norm
