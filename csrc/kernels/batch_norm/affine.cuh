// Forward and backward share this, so that both put a value on the same side of a ReLU's kink.
#pragma once

namespace syncnorm::kernels::batch_norm {

struct Affine {
  float mean;
  float scale;  // weight * invstd
  float bias;

  // Folding the mean into the bias would save a subtraction and lose every digit of a large mean.
  __device__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

}  // namespace syncnorm::kernels::batch_norm
