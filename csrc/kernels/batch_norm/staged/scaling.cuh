// Whether a pass has a scale for each sample. The pass derives from one of these two, so without a
// scale it has no more arguments, and its factor of 1 folds away.
//
//   load_scale(offset)  issues the load for the vector at `offset`, all of which is in one sample
//   scale_of(loaded)    uses it
#pragma once

#include "batch_norm/stages.h"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

struct Unscaled {
  struct LoadedScale {};

  __device__ LoadedScale load_scale(int64_t) const { return {}; }
  __device__ float scale_of(LoadedScale) const { return 1.f; }
};

class Scaled {
 public:
  // A PendingValue would take two registers for each vector in flight.
  using LoadedScale = uint32_t;

  explicit Scaled(const SampleScale& scale)
      : scales_(static_cast<const char*>(scale.values.data)),
        stride_bytes_(scale.values.stride * element_bytes(scale.values.dtype)),
        by_sample_(scale.sample_elements),
        dtype_(scale.values.dtype) {}

  __device__ LoadedScale load_scale(int64_t offset) const {
    const void* const source = scales_ + by_sample_.divide(offset).quotient * stride_bytes_;
    if (dtype_ == DType::kFloat32) return *static_cast<const uint32_t*>(source);
    return *static_cast<const uint16_t*>(source);
  }

  __device__ float scale_of(LoadedScale bits) const {
    float scale;
    with_any_type(dtype_, [&](auto type) { scale = unpack_lane<decltype(type)>(&bits, 0); });
    return scale;
  }

 private:
  const char* scales_;
  int64_t stride_bytes_;
  Divisor by_sample_;
  DType dtype_;
};

}  // namespace syncnorm::kernels::batch_norm
