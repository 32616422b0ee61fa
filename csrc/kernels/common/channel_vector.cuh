// Parameters and running statistics. They are small, so their dtype is a run-time choice.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/api.h"

namespace syncnorm::kernels {

static_assert(kDTypeCount == 3, "the loads and stores below name each dtype");

// A value whose load has been issued. Converting it later lets several loads overlap.
class PendingValue {
 public:
  PendingValue() = default;
  __device__ PendingValue(const ChannelVector& vector, int64_t channel, float if_absent = 0.f)
      : dtype_(vector.data ? vector.dtype : DType::kFloat32), wide_(if_absent) {
    const int64_t index = channel * vector.stride;
    if (dtype_ != DType::kFloat32) narrow_ = static_cast<const uint16_t*>(vector.data)[index];
    if (dtype_ == DType::kFloat32 && vector.data) wide_ = static_cast<float*>(vector.data)[index];
  }

  __device__ float get() const {
    const float narrow = dtype_ == DType::kFloat16 ? __half2float(__ushort_as_half(narrow_))
                                                   : __uint_as_float(narrow_ << 16);
    return dtype_ == DType::kFloat32 ? wide_ : narrow;
  }

 private:
  DType dtype_;
  float wide_;
  uint32_t narrow_ = 0;
};

__device__ inline void write_if_present(const ChannelVector& vector, int64_t channel, float value) {
  if (!vector.data) return;
  const int64_t index = channel * vector.stride;
  switch (vector.dtype) {
    case DType::kFloat32:
      static_cast<float*>(vector.data)[index] = value;
      break;
    case DType::kFloat16:
      static_cast<__half*>(vector.data)[index] = __float2half_rn(value);
      break;
    case DType::kBFloat16:
      static_cast<__nv_bfloat16*>(vector.data)[index] = __float2bfloat16_rn(value);
      break;
  }
}

}  // namespace syncnorm::kernels
