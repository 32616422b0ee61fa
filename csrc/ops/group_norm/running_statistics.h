// Instance norm's running statistics: updating them, and normalising by them.
#pragma once

#include "ops/batch_norm/call.h"
#include "ops/group_norm/checks.h"
#include "ops/group_norm/layout.h"

namespace syncnorm::group_norm {

// Each moves towards the samples' average. An empty input has none.
inline void update_running_statistics(const Call& call) {
  if (call.input.sym_numel() == 0) return;
  const at::NoGradGuard no_grad;
  const Tensor averages = call.moments.detach().mean(1);
  const auto update = [&](const Tensor& running, const Tensor& average) {
    // Not lerp, which would turn an infinite variance into NaN.
    const ScalarType wide = c10::promoteTypes(running.scalar_type(), average.scalar_type());
    running.copy_(running.to(wide).mul(1 - call.momentum).add(average, call.momentum));
  };
  update(*call.running_mean, averages.select(0, 0));
  const Tensor biased = averages.select(0, 2);
  update(*call.running_var, biased.add(biased.div(plane_of(call.input) - 1)));
}

// This is batch norm in eval, whose output has its input's dtype.
inline Tensor normalise_by_running_statistics(const Call& call) {
  static const Operator<batch_norm::Call, Tensor> sync_batch_norm("syncnorm::sync_batch_norm");
  const ScalarType dtype = c10::promoteTypes(call.input.scalar_type(), call.output_dtype);
  const auto accepted = [&](const MaybeTensor& vector) {
    return !vector || vector->scalar_type() == dtype
               ? vector
               : vector->to(c10::promoteTypes(dtype, at::kFloat));
  };
  batch_norm::Call fixed;
  fixed.input = call.input.to(dtype);
  fixed.weight = accepted(call.weight);
  fixed.bias = accepted(call.bias);
  fixed.running_mean = accepted(call.running_mean);
  fixed.running_var = accepted(call.running_var);
  fixed.eps = call.eps;
  fixed.activation = call.activation;
  fixed.slope = call.slope;
  Tensor output = sync_batch_norm(fixed).to(call.output_dtype);
  put_in_layout(output, call.channels_last);
  return output;
}

}  // namespace syncnorm::group_norm
