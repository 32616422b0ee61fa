// From torch's tensors to the kernel library's plain types. Needs no CUDA header, so the operators
// compile wherever torch does.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "common/api.h"
#include "ops/common/records.h"
#include "ops/common/torch_compat.h"

namespace syncnorm {

// Makes a tensor's device current, and holds the stream that torch is using on it.
class CudaScope {
 public:
  explicit CudaScope(const Tensor& tensor)
      : guard_(tensor.device()), queue(queue_on(tensor.device())) {}

  Tensor empty(at::IntArrayRef sizes, ScalarType dtype) const {
    return torch_compat::empty_cuda(sizes, dtype);
  }

  // For a dense tensor. The strides of an empty one can be any.
  Tensor empty_like(const Tensor& tensor) const {
    return tensor.numel() == 0 ? at::empty_like(tensor) : torch_compat::empty_cuda_like(tensor);
  }

 private:
  static kernels::Queue queue_on(c10::Device device) {
    const auto stream = torch_compat::current_stream(device);
    return {stream.handle, kernels::device_limits(device.index()), stream.is_external};
  }

  const c10::DeviceGuard guard_;

 public:
  const kernels::Queue queue;
};

inline kernels::DType dtype_of(ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return kernels::DType::kFloat32;
    case at::kHalf:
      return kernels::DType::kFloat16;
    case at::kBFloat16:
      return kernels::DType::kBFloat16;
    default:
      TORCH_CHECK(false, "syncnorm has no CUDA kernel for dtype ", dtype);
  }
}

inline kernels::DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

inline bool is_float64(const Tensor& tensor) { return tensor.scalar_type() == at::kDouble; }

inline void* data_or_null(const MaybeTensor& tensor) {
  return tensor ? tensor->data_ptr() : nullptr;
}

inline double* doubles_or_null(const MaybeTensor& tensor) {
  return tensor ? tensor->data_ptr<double>() : nullptr;
}

inline kernels::ChannelVector channel_vector(const MaybeTensor& tensor) {
  if (!tensor) return {};
  return {tensor->data_ptr(), tensor->stride(0), dtype_of(*tensor)};
}

inline bool vector_aligned(std::initializer_list<const void*> pointers) {
  for (const void* pointer : pointers) {
    if (reinterpret_cast<uintptr_t>(pointer) % kernels::kVectorBytes != 0) return false;
  }
  return true;
}

}  // namespace syncnorm
