// Parameters as the kernels' vectors, with the copies that this takes kept alive until the launch.
#pragma once

#include "ops/row_norm/layout.h"

namespace syncnorm::row_norm {

class Vectors {
 public:
  // Vector loads need dense, aligned parameters, and a copy of one is cheap.
  explicit Vectors(bool realign) : realign_(realign) {}

  kernels::ChannelVector of(const MaybeTensor& parameter) {
    if (!parameter) return {};
    const bool dense = parameter->is_contiguous();
    const void* const data = parameter->const_data_ptr();
    if (realign_ ? !dense || !vector_aligned({data}) : !dense && parameter->dim() > 1) {
      return of(kept_.emplace_back(parameter->clone(at::MemoryFormat::Contiguous)));
    }
    return {const_cast<void*>(data), dense ? 1 : parameter->stride(0), dtype_of(*parameter)};
  }

  // One vector for each row of a matrix. A single column stands for them all.
  native::SegmentVectors of_rows(Tensor matrix) {
    const bool is_uniform = matrix.size(1) == 1;
    const bool is_dense = matrix.stride(1) == 1 && vector_aligned({matrix.const_data_ptr()});
    if (!is_uniform && !is_dense) matrix = matrix.clone(at::MemoryFormat::Contiguous);
    void* const data = const_cast<void*>(kept_.emplace_back(matrix).const_data_ptr());
    return {{data, !is_uniform, dtype_of(matrix)}, matrix.stride(0)};
  }

  native::Output output(native::Rows rows, const MaybeTensor& weight, const MaybeTensor& bias) {
    if (!weight || !bias || weight->dtype() == bias->dtype()) return {rows, of(weight), of(bias)};
    const auto widened = [&](const Tensor& half) {
      return of(kept_.emplace_back(half.to(at::kFloat)));
    };
    return {rows, widened(*weight), widened(*bias)};
  }

 private:
  const bool realign_;
  std::vector<Tensor> kept_;
};

}  // namespace syncnorm::row_norm
