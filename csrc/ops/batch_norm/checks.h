// The checks of syncnorm::sync_batch_norm, which run before any exchange or update.
#pragma once

#include "ops/batch_norm/call.h"

namespace syncnorm::batch_norm {

inline void check_same_device(const char* name, const Tensor& tensor, const Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device(), "sync_batch_norm: ", name, " is on ",
              tensor.device(), ", but the input is on ", input.device());
}

inline void check_channel_vector(const char* name, const MaybeTensor& vector, const Tensor& input) {
  if (!vector) return;
  TORCH_CHECK(vector->dim() == 1 && vector->sym_size(0) == input.sym_size(1),
              "sync_batch_norm: ", name, " has shape ", vector->sym_sizes(),
              ", but the input of shape ", input.sym_sizes(), " has ", input.sym_size(1),
              " channels");
  check_same_device(name, *vector, input);
  const bool half_input = input.element_size() == 2;
  TORCH_CHECK(
      vector->dtype() == input.dtype() || (half_input && vector->scalar_type() == at::kFloat),
      "sync_batch_norm: ", name, " has dtype ", vector->scalar_type(), ", but an input of dtype ",
      input.scalar_type(), " needs the same", half_input ? " or Float" : "");
}

inline void check_dtype(const char* name, const Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  TORCH_CHECK(
      dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kDouble,
      "sync_batch_norm: ", name, " has dtype ", dtype,
      "; expected Float, Half, BFloat16 or Double");
}

inline void check_input(const Tensor& input, const MaybeTensor& residual) {
  TORCH_CHECK_VALUE(input.dim() >= 2, "expected at least 2D input (got ", input.dim(), "D input)");
  TORCH_CHECK_VALUE(input.sym_size(1) > 0, "sync_batch_norm: the input has no channels");
  TORCH_CHECK_VALUE(input.sym_size(1) <= native::kMaxChannels,
                    "sync_batch_norm takes at most 2^30 channels, but got ", input.sym_size(1));
  check_dtype("the input", input);
  if (!residual) return;
  TORCH_CHECK(residual->sym_sizes() == input.sym_sizes(), "sync_batch_norm: residual has shape ",
              residual->sym_sizes(), ", but the input has shape ", input.sym_sizes());
  check_dtype("residual", *residual);
  check_same_device("residual", *residual, input);
}

inline void check_sample_scale(const Call& call) {
  if (!call.sample_scale) return;
  const Tensor& scale = *call.sample_scale;
  TORCH_CHECK_VALUE(call.residual, "sync_batch_norm: sample_scale needs a residual");
  TORCH_CHECK(scale.dim() == 1 && scale.sym_size(0) == call.input.sym_size(0),
              "sync_batch_norm: sample_scale has shape ", scale.sym_sizes(), ", but the input has ",
              call.input.sym_size(0), " samples");
  check_dtype("sample_scale", scale);
  check_same_device("sample_scale", scale, call.input);
  TORCH_CHECK(!at::GradMode::is_enabled() || !scale.requires_grad(),
              "sync_batch_norm is not differentiable with respect to sample_scale");
  TORCH_CHECK_VALUE(!call.from_output,
                    "sync_batch_norm: sample_scale can't go with from_output, "
                    "since a scale of zero can't be inverted");
  TORCH_CHECK_VALUE(call.fused_activation().fusion() != kernels::Fusion::kExtended,
                    "sync_batch_norm: sample_scale can't go with an activation of kind ",
                    static_cast<int>(call.activation));
}

inline void check_mask(const Call& call) {
  if (!call.mask) return;
  const Tensor& mask = *call.mask;
  TORCH_CHECK(mask.scalar_type() == at::kBool, "sync_batch_norm: mask has dtype ",
              mask.scalar_type(), "; expected Bool, with True at the positions that count");
  std::vector<c10::SymInt> shape = call.input.sym_sizes().vec();
  shape.erase(shape.begin() + 1);
  TORCH_CHECK(mask.sym_sizes() == c10::SymIntArrayRef(shape), "sync_batch_norm: mask has shape ",
              mask.sym_sizes(), ", but an input of shape ", call.input.sym_sizes(), " needs ",
              c10::SymIntArrayRef(shape), ", which is its own without the channels");
  check_same_device("mask", mask, call.input);
  TORCH_CHECK_VALUE(!call.sample_scale, "sync_batch_norm: mask can't go with sample_scale");
}

inline void check_more_than_one_value(const Tensor& input) {
  TORCH_CHECK_VALUE(input.sym_numel() != input.sym_size(1),
                    "Expected more than 1 value per channel when training, got input size ",
                    input.sym_sizes());
}

inline void check_running_statistics(const Call& call) {
  TORCH_CHECK_VALUE(call.running_mean.has_value() == call.running_var.has_value(),
                    "running_mean and running_var must either both be None or neither be None");
  TORCH_CHECK(call.training || call.running_mean,
              "sync_batch_norm: running_mean and running_var must be defined in evaluation mode");
  check_channel_vector("running_mean", call.running_mean, call.input);
  check_channel_vector("running_var", call.running_var, call.input);
  if (!call.training) return;
  TORCH_CHECK_VALUE(call.momentum || !call.running_mean || call.batches_tracked,
                    "sync_batch_norm: momentum=None needs num_batches_tracked");
  if (const MaybeTensor& count = call.batches_tracked) {
    TORCH_CHECK(count->sym_numel() == 1 && count->scalar_type() != at::kBool,
                "sync_batch_norm: num_batches_tracked must hold one number");
    check_same_device("num_batches_tracked", *count, call.input);
  }
}

inline void check_can_be_transformed(const Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !call.exchanges(),
      "syncnorm: torch.func, forward-mode differentiation and batched gradients can't pass through "
      "a batch norm that exchanges statistics between ranks. Put it in eval mode, or give it "
      "exchange='local'.");
}

inline void check_call(const Call& call) {
  check_input(call.input, call.residual);
  // A program that a later release exported may hold one.
  TORCH_CHECK_VALUE(call.fused_activation().is_known(),
                    "sync_batch_norm: this syncnorm has no activation of kind ",
                    static_cast<int>(call.activation));
  check_sample_scale(call);
  check_mask(call);
  check_channel_vector("weight", call.weight, call.input);
  check_channel_vector("bias", call.bias, call.input);
  check_running_statistics(call);
  TORCH_CHECK(!call.running_mean || !at::GradMode::is_enabled() ||
                  !(call.running_mean->requires_grad() || call.running_var->requires_grad()),
              "sync_batch_norm is not differentiable with respect to running_mean or running_var");
  TORCH_CHECK_VALUE(call.training ? call.eps > 0 : call.eps >= 0, "sync_batch_norm: eps must be ",
                    call.training ? "positive in training" : "non-negative", ", but got ",
                    call.eps);
  // With an exchange, only the device knows how many values the other ranks have.
  if (call.training && !call.group) check_more_than_one_value(call.input);
}

}  // namespace syncnorm::batch_norm
