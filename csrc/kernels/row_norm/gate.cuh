// A gate's activation: silu(z), or sigmoid(z).
#pragma once

#include "common/activation.h"

namespace syncnorm::kernels::row_norm {

struct GateValue {
  float factor, derivative;

  __device__ GateValue(float z, bool is_sigmoid) {
    const float share = sigmoid(z), multiplier = is_sigmoid ? 1.f : z;
    factor = share * multiplier;
    derivative = fmaf(factor, 1.f - share, is_sigmoid ? 0.f : share);
  }
};

}  // namespace syncnorm::kernels::row_norm
