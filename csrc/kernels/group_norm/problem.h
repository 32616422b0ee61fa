// The arrays that a group norm kernel is given. Instance norm is the case of one channel a group.
#pragma once

#include "common/api.h"
#include "common/arithmetic.h"

namespace syncnorm::kernels::group_norm {

constexpr int kMaxChannels = 1 << 30;  // they are counted in 32 bits

// Dense and not empty: [samples][channels][plane], or [samples][plane][channels] if channels_last.
struct Problem {
  int64_t samples, channels, groups, plane;
  bool channels_last;
  DType input_dtype;   // of the input's gradient too
  DType output_dtype;  // of the output's gradient too
  bool aligned;        // every array starts on a multiple of kVectorBytes
  bool modulated;      // there is a scale or a shift

  int64_t group_channels() const { return channels / groups; }

  // The kernels for float32 serve every mix of dtypes.
  DType kernel_dtype() const { return input_dtype == output_dtype ? input_dtype : DType::kFloat32; }
};

}  // namespace syncnorm::kernels::group_norm
