// Typed dispatcher handles of the row norms' stage operators that library.cpp declares.
#pragma once

#include <vector>

#include "dispatch.h"

namespace syncnorm {

using at::ScalarType;
using MaybeDType = std::optional<ScalarType>;

// The tensors that take a gradient, in the order of every list of them.
enum Operand {
  kInput,
  kResidual,
  kInputBias,
  kWeight,
  kBias,
  kSecondWeight,
  kSecondBias,
  kOperands
};

// In `gradient_dtypes`, which holds a ScalarType for each Operand.
constexpr int64_t kUnwanted = -1;

// A stage returns a list of just the results that were asked for.
namespace stages {

using RowForward = std::vector<Tensor>(const Tensor&, const MaybeTensor&, const MaybeTensor&,
                                       const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                                       const MaybeTensor&, int64_t, bool, double, double, bool,
                                       MaybeDType, ScalarType, ScalarType, MaybeDType, bool, bool);
using RowBackward = std::vector<Tensor>(const Tensor&, const MaybeTensor&, const MaybeTensor&,
                                        const MaybeTensor&, const Tensor&, const Tensor&,
                                        const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                                        int64_t, bool, double, bool, bool, bool, at::IntArrayRef);
using RowWrite = void(const Tensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                      const MaybeTensor&, int64_t, bool, double, double, bool, MaybeDType,
                      ScalarType, bool, const Tensor&, const MaybeTensor&);

// A plain stage is made of torch's own operators, so autograd and torch.func see through it.
inline const auto& row_forward(bool plain) {
  static const auto native = find<RowForward>("syncnorm::row_norm_forward");
  static const auto composite = find<RowForward>("syncnorm::row_norm_forward_plain");
  return plain ? composite : native;
}

inline const auto& row_backward(bool plain) {
  static const auto native = find<RowBackward>("syncnorm::row_norm_backward");
  static const auto composite = find<RowBackward>("syncnorm::row_norm_backward_plain");
  return plain ? composite : native;
}

inline const auto& row_write() {
  static const auto handle = find<RowWrite>("syncnorm::row_norm_write");
  return handle;
}

}  // namespace stages
}  // namespace syncnorm
