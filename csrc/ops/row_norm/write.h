// The row_norm_write stage for what no kernel writes directly: compute the results, then copy them.
#pragma once

#include "ops/row_norm/overlap.h"

namespace syncnorm::row_norm {

inline void write_by_copying(Call& call) {
  check_no_overlap(call);
  call.output_dtype = call.out->scalar_type();
  call.keep_sum = call.residual_out && !call.post_norm;
  if (call.post_norm) {
    call.repeat_parameters();
    call.second_dtype = call.residual_out->scalar_type();
  }
  const Tensors results = ops::forward(call);
  call.out->copy_(results[0]);
  if (call.residual_out) call.residual_out->copy_(results[1]);
}

}  // namespace syncnorm::row_norm
