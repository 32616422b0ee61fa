// The row norms' operators: each checks a request, and picks the route that can differentiate it.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "row_norm_node.h"
#include "row_norm_write.h"

namespace syncnorm {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

std::vector<Tensor> run(const RowNormRequest& request) {
  const RowNormSettings settings = check_row_norm(request);
  // torch.func rejects C++ autograd nodes, and they have no forward mode.
  bool plain =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  bool requires_grad = false;
  for (const MaybeTensor& operand : request.operands) {
    if (!operand) continue;
    plain = plain || RowNorm::is_transformed(*operand);
    requires_grad = requires_grad || operand->requires_grad();
  }
  if (plain || !requires_grad || !at::GradMode::is_enabled()) {
    return run_forward(request.operands, settings, false, plain);
  }
  return std::apply([&](const auto&... operands) { return RowNorm::apply(operands..., settings); },
                    request.operands);
}

Tensor row_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                const MaybeTensor& weight, const MaybeTensor& bias, std::optional<double> eps,
                bool centred, MaybeDType out_dtype, bool zero_centered, bool round_before_weight,
                bool memory_efficient) {
  return run({.form = Form::kSingle,
              .operands = {input, {}, {}, weight, bias},
              .normalized_shape = normalized_shape,
              .centred = centred,
              .eps = eps,
              .out_dtype = out_dtype,
              .zero_centered = zero_centered,
              .round_before_weight = round_before_weight,
              .memory_efficient = memory_efficient})[0];
}

Pair add_row_norm(const Tensor& input, const MaybeTensor& residual, const MaybeTensor& input_bias,
                  at::OptionalSymIntArrayRef normalized_shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, std::optional<double> eps, bool centred, double alpha,
                  bool post_norm, MaybeDType residual_dtype, MaybeDType out_dtype,
                  bool zero_centered, bool round_before_weight, bool memory_efficient) {
  const auto results = run({post_norm ? Form::kPostNorm : Form::kPreNorm,
                            {input, residual, input_bias, weight, bias},
                            normalized_shape,
                            centred,
                            eps,
                            alpha,
                            residual_dtype,
                            out_dtype,
                            zero_centered,
                            round_before_weight,
                            memory_efficient});
  return {results[0], results[1]};
}

Pair dual_layer_norm(const Tensor& input, const MaybeTensor& weight1, const MaybeTensor& bias1,
                     const MaybeTensor& weight2, const MaybeTensor& bias2, double eps,
                     MaybeDType out_dtype, bool zero_centered) {
  const auto results = run({.form = Form::kDual,
                            .operands = {input, {}, {}, weight1, bias1, weight2, bias2},
                            .centred = true,
                            .eps = eps,
                            .out_dtype = out_dtype,
                            .zero_centered = zero_centered});
  return {results[0], results[1]};
}

std::vector<Tensor> row_norm_into(const Tensor& input, const MaybeTensor& residual,
                                  const MaybeTensor& input_bias,
                                  at::OptionalSymIntArrayRef normalized_shape,
                                  const MaybeTensor& weight, const MaybeTensor& bias,
                                  std::optional<double> eps, bool centred, bool add, double alpha,
                                  bool post_norm, MaybeDType residual_dtype, MaybeDType out_dtype,
                                  bool zero_centered, bool round_before_weight,
                                  const MaybeTensor& out, const MaybeTensor& residual_out) {
  RowNormRequest request{!add        ? Form::kSingle
                         : post_norm ? Form::kPostNorm
                                     : Form::kPreNorm,
                         {input, residual, input_bias, weight, bias},
                         normalized_shape,
                         centred,
                         eps,
                         alpha,
                         residual_dtype,
                         out_dtype,
                         zero_centered,
                         round_before_weight};
  if (out) {
    adopt_buffer(request, out->is_same(input) ? "input" : "out", *out, "out_dtype",
                 request.out_dtype);
  }
  if (residual_out) {
    const bool in_place = residual && residual_out->is_same(*residual);
    adopt_buffer(request, in_place ? "residual" : "residual_out", *residual_out, "residual_dtype",
                 request.residual_dtype);
  }
  const RowNormSettings settings = check_row_norm(request);
  check_needs_no_gradient(request);

  std::vector<Tensor> allocated;
  const auto buffer = [&](const MaybeTensor& given, ScalarType dtype) {
    return given ? *given
                 : allocated.emplace_back(
                       input.new_empty_symint(input.sym_sizes(), input.options().dtype(dtype)));
  };
  const Tensor first = buffer(out, settings.output_dtype);
  const MaybeTensor second = add ? buffer(residual_out, settings.next_dtype) : MaybeTensor();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  stages::row_write().call(input, residual, input_bias, weight, bias, settings.dims, centred,
                           settings.eps, alpha, zero_centered, settings.rounding,
                           settings.sum_dtype, post_norm, first, second);
  // A graph that saved the old values then raises in backward.
  if (out) torch::autograd::impl::bump_version(*out);
  if (residual_out) torch::autograd::impl::bump_version(*residual_out);
  return allocated;
}

void register_differentiable(torch::Library& m) {
  m.impl("row_norm", row_norm);
  m.impl("add_row_norm", add_row_norm);
  m.impl("dual_layer_norm", dual_layer_norm);
}

}  // namespace

TORCH_LIBRARY_IMPL(syncnorm, CompositeImplicitAutograd, m) {
  register_differentiable(m);
  m.impl("row_norm_into", row_norm_into);
}

TORCH_LIBRARY_IMPL(syncnorm, FuncTorchBatchedDecomposition, m) { register_differentiable(m); }

// A decomposed export calls the stages directly. Its backward must raise, not lose the gradients.
TORCH_LIBRARY_IMPL(syncnorm, Autograd, m) {
  m.impl("row_norm_forward", torch::autograd::autogradNotImplementedFallback());
  m.impl("row_norm_backward", torch::autograd::autogradNotImplementedFallback());
}

TORCH_LIBRARY_IMPL(syncnorm, CompositeExplicitAutograd, m) {
  m.impl("row_norm_write", write_by_copying);
}

}  // namespace syncnorm
