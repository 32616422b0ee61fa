// The two dense layouts that the stages run in. Channels-last is for any number of dimensions.
#pragma once

#include "ops/common/records.h"

namespace syncnorm::group_norm {

// torch's own test takes only four or five dimensions, and raises under vmap.
inline bool is_dense_channels_last(const Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  c10::SymInt expected = 1;
  const auto continues = [&](int64_t dim) {
    const bool fits = TORCH_GUARD_OR_FALSE(strides[dim].sym_eq(expected)) ||
                      TORCH_GUARD_OR_FALSE(sizes[dim].sym_eq(1));
    expected *= sizes[dim];
    return fits;
  };
  bool is_dense = continues(1);
  for (int64_t dim = tensor.dim() - 1; is_dense && dim > 1; --dim) is_dense = continues(dim);
  return is_dense && continues(0);
}

// Copies only a tensor that isn't in that layout.
inline void put_in_layout(Tensor& tensor, bool channels_last) {
  if (!channels_last) {
    tensor = tensor.contiguous();
  } else if (!is_dense_channels_last(tensor)) {
    tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1);
  }
}

}  // namespace syncnorm::group_norm
