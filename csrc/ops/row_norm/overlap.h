// Whether a result may be written where it is asked for.
#pragma once

#include <algorithm>

#include "ops/row_norm/call.h"

namespace syncnorm::row_norm {

// Bytes from a tensor's first element to the end of its last, leaving out the dimensions whose
// stride is a multiple of `period` bytes, if there is one.
inline int64_t extent_of(const Tensor& tensor, int64_t period = 0) {
  int64_t extent = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t stride = tensor.stride(dim) * tensor.element_size();
    if (period == 0 || stride % period != 0) extent += (tensor.size(dim) - 1) * stride;
  }
  return extent;
}

// False may also mean that the layout is too tangled to tell.
inline bool are_disjoint(const Tensor& a, const Tensor& b) {
  const int64_t gap = reinterpret_cast<intptr_t>(b.const_data_ptr()) -
                      reinterpret_cast<intptr_t>(a.const_data_ptr());
  if (gap >= extent_of(a) || -gap >= extent_of(b)) return true;
  // Slices of one tensor's columns interleave, but keep apart within each period of its rows.
  for (const int64_t stride : a.strides()) {
    const int64_t period = stride * a.element_size();
    if (period == 0) continue;
    const int64_t phase = (gap % period + period) % period;
    if (extent_of(a, period) <= phase && phase + extent_of(b, period) <= period) return true;
  }
  return false;
}

// For tensors of one shape.
inline bool are_same_memory(const Tensor& a, const Tensor& b) {
  if (a.const_data_ptr() != b.const_data_ptr() || a.element_size() != b.element_size())
    return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

// Each dimension must step over all those with a smaller stride.
inline bool has_distinct_elements(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return true;
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dimensions.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dimensions.begin(), dimensions.end());
  int64_t extent = 1;
  for (const auto& [stride, size] : dimensions) {
    if (stride < extent) return false;
    extent += (size - 1) * stride;
  }
  return true;
}

// A thread reads its elements before it writes them, so a buffer may be exactly the input or the
// residual. Any other overlap would let one row's result be read as another's input.
inline void check_no_overlap(const Call& call) {
  if (call.input.numel() == 0) return;
  const auto operands = call.operands();
  const auto check = [&](const char* name, const Tensor& buffer) {
    if (buffer.is_same(call.input)) name = "input";
    if (call.residual && buffer.is_same(*call.residual)) name = "residual";
    TORCH_CHECK(has_distinct_elements(buffer), "syncnorm can't write to ", name,
                ": some of its elements share memory");
    for (int operand = kInput; operand < kOperands; ++operand) {
      const Tensor* const other = operands[operand];
      const bool may_be_same = operand <= kResidual;
      TORCH_CHECK(!other || (may_be_same && are_same_memory(buffer, *other)) ||
                      are_disjoint(buffer, *other),
                  "syncnorm can't write to ", name, ": it overlaps ", call.name_of(operand),
                  may_be_same ? " without being exactly the same memory" : "");
    }
  };
  check("out", *call.out);
  if (!call.residual_out) return;
  check("residual_out", *call.residual_out);
  TORCH_CHECK(are_disjoint(*call.out, *call.residual_out),
              "syncnorm can't write both results: out and residual_out (in place, input and "
              "residual) overlap");
}

}  // namespace syncnorm::row_norm
