// The checks of group norm and instance norm, which run before anything is computed or updated.
// The error types are torch's.
#pragma once

#include <c10/util/accumulate.h>

#include "group_norm/problem.h"
#include "ops/common/checks.h"
#include "ops/group_norm/call.h"

namespace syncnorm::group_norm {

inline c10::SymInt plane_of(const Tensor& input) {
  return c10::multiply_integers(input.sym_sizes().slice(2));
}

// As in torch, running statistics may be float64 beside any input, or any other dtype beside
// float64.
inline void check_channel_vector(const Call& call, const char* name, const MaybeTensor& vector,
                                 bool is_running = false) {
  if (!vector) return;
  const Tensor& input = call.input;
  TORCH_CHECK(vector->dim() == 1 && vector->sym_size(0) == input.sym_size(1), call.function(), ": ",
              name, " has shape ", vector->sym_sizes(), ", but the input of shape ",
              input.sym_sizes(), " has ", input.sym_size(1), " channels");
  check_device(call, name, *vector);
  if (!is_running || !vector->is_floating_point()) check_dtype(call, name, vector->scalar_type());
}

// A scale or a shift. One that all samples share is expanded.
inline void check_and_expand(const Call& call, const char* name, MaybeTensor& matrix) {
  if (!matrix) return;
  const c10::SymIntArrayRef sizes = matrix->sym_sizes(), expected = call.input.sym_sizes();
  const bool has_rows = sizes.size() >= 2 && sizes[1] == expected[1] &&
                        std::ranges::all_of(sizes.slice(2), [](auto& size) { return size == 1; });
  const bool is_shared = has_rows && TORCH_GUARD_OR_FALSE(sizes[0].sym_eq(1)) &&
                         TORCH_GUARD_OR_TRUE(expected[0].sym_ne(1));
  TORCH_SYM_CHECK(has_rows && !is_shared ? sizes[0].sym_eq(expected[0]) : c10::SymBool(has_rows),
                  call.function(), ": ", name, " has shape ", sizes, ", but an input of shape ",
                  expected, " needs ", expected.slice(0, 2),
                  ", or one row for all samples. Only dimensions of size 1 may follow.");
  check_device(call, name, *matrix);
  check_dtype(call, name, matrix->scalar_type());
  if (!is_shared) return;
  // Widened, so that the samples' gradients are summed before they are rounded.
  const Tensor row = matrix->to(c10::promoteTypes(matrix->scalar_type(), at::kFloat));
  matrix = row.flatten(1).expand_symint(expected.slice(0, 2));
}

inline void check_groups(const Call& call) {
  const Tensor& input = call.input;
  TORCH_CHECK(call.groups > 0, "group_norm: num_groups must be positive, but got ", call.groups);
  TORCH_CHECK(input.sym_size(1) % call.groups == 0, "group_norm: num_groups is ", call.groups,
              ", which doesn't divide the ", input.sym_size(1), " channels of an input of shape ",
              input.sym_sizes());
  TORCH_CHECK_VALUE(TORCH_GUARD_OR_TRUE(input.sym_numel().sym_ne(call.groups)),
                    "Expected more than 1 value per channel when training, got input size ",
                    input.sym_sizes());
}

inline void check_instances(const Call& call) {
  TORCH_CHECK_VALUE(!call.use_input_stats || TORCH_GUARD_OR_TRUE(plane_of(call.input).sym_ne(1)),
                    "Expected more than 1 spatial element when training, got input size ",
                    call.input.sym_sizes());
  TORCH_CHECK(call.use_input_stats || (call.running_mean && call.running_var),
              "Expected running_mean and running_var to be defined when use_input_stats is false");
  TORCH_CHECK_VALUE(call.running_mean.has_value() == call.running_var.has_value(),
                    "running_mean and running_var must either both be None or neither be None");
  check_channel_vector(call, "running_mean", call.running_mean, /*is_running=*/true);
  check_channel_vector(call, "running_var", call.running_var, /*is_running=*/true);
  TORCH_CHECK(!call.running_mean || !at::GradMode::is_enabled() ||
                  !(call.running_mean->requires_grad() || call.running_var->requires_grad()),
              "instance_norm is not differentiable with respect to running_mean or running_var");
}

// Also fills in the fields that follow from what was asked for, other than the layout.
inline void check_and_complete(Call& call) {
  const Tensor& input = call.input;
  check_input_type(call);
  TORCH_CHECK(input.dim() >= 2, call.function(),
              ": the input needs at least 2 dimensions, but has shape ", input.sym_sizes());
  TORCH_CHECK_VALUE(input.sym_size(1) <= kernels::group_norm::kMaxChannels, call.function(),
                    " takes at most 2^30 channels, but got ", input.sym_size(1));
  // A program that a later release exported may hold one.
  TORCH_CHECK_VALUE(call.fused_activation().is_known(), call.function(),
                    ": this syncnorm has no activation of kind ",
                    static_cast<int>(call.activation));
  call.is_instance ? check_instances(call) : check_groups(call);
  if (call.is_instance && input.sym_size(1) > 0) call.groups = input.sym_size(1);
  check_channel_vector(call, "weight", call.weight);
  check_channel_vector(call, "bias", call.bias);
  check_and_expand(call, "scale", call.scale);
  check_and_expand(call, "shift", call.shift);
  call.output_dtype = call.out_dtype.value_or(input.scalar_type());
  check_dtype(call, "out_dtype", call.output_dtype);
}

}  // namespace syncnorm::group_norm
