// To the kernels, each group of a row is a row of its own.
#pragma once

#include <c10/util/accumulate.h>

#include "ops/row_norm/call.h"

namespace syncnorm::row_norm {

inline int64_t width_of(const Tensor& rows, int64_t dims) {
  return c10::multiply_integers(rows.sizes().slice(rows.dim() - dims));
}

// Views a call's tensors as (..., groups, group size). A scaled row of several dimensions becomes
// one group, so that a scale is either dense along it or constant. Other calls stay as they are.
class Grouping {
 public:
  Grouping(const Call& call, const Tensor& input)
      : is_active_(call.group_size || (call.is_scaled() && call.dims > 1)),
        given_row_(input.sizes().slice(input.dim() - call.dims)),
        sizes_(input.sizes()) {
    if (!is_active_) return;
    const int64_t width = width_of(input, call.dims);
    const int64_t size = call.group_size.value_or(width);
    groups_ = width / size;
    sizes_ = joined(leading_sizes(input), {groups_, size});
  }

  int64_t groups() const { return groups_; }
  int64_t dims() const { return is_active_ ? 1 : given_row_.size(); }
  int64_t leading_dims() const { return sizes_.size() - dims() - is_active_; }  // before the groups
  at::IntArrayRef sizes() const { return sizes_; }

  // A tensor's sizes before those of the row, as the caller gave it.
  at::IntArrayRef leading_sizes(const Tensor& tensor) const {
    return tensor.sizes().slice(0, std::max<int64_t>(0, tensor.dim() - std::ssize(given_row_)));
  }

  // For tensors of the input's shape. A result is contiguous, so it is never copied.
  void regroup(std::initializer_list<Tensor*> tensors) const {
    for (Tensor* each : tensors) {
      if (is_active_ && each->defined()) *each = each->reshape(sizes_);
    }
  }

  // For one that broadcasts to that shape. The result has at least one dimension.
  Tensor operand(const Tensor& tensor) const {
    if (!is_active_) return tensor.dim() > 0 ? tensor : tensor.unsqueeze(0);
    const at::IntArrayRef leading = leading_sizes(tensor);
    return tensor.expand(joined(leading, given_row_))
        .reshape(joined(leading, {groups_, sizes_.back()}));
  }

  // The reverse, for a tensor with whole rows and all the dimensions.
  Tensor as_given(const Tensor& tensor) const {
    if (!is_active_) return tensor;
    return tensor.view(joined(tensor.sizes().slice(0, tensor.dim() - 2), given_row_));
  }

  // A scale or a shift for every row. One that is constant along the row has a single column.
  Tensor broadcast(const MaybeTensor& scale) const {
    if (!scale) return {};
    Tensor dense = operand(*scale);
    if (dense.size(-1) > 1 && dense.stride(-1) != 1) dense = dense.contiguous();
    at::DimVector sizes = sizes_;
    sizes.back() = dense.size(-1);
    return dense.expand(sizes);
  }

 private:
  static at::DimVector joined(at::IntArrayRef first, at::IntArrayRef second) {
    at::DimVector sizes(first);
    sizes.append(second.begin(), second.end());
    return sizes;
  }

  const bool is_active_;
  const at::DimVector given_row_;
  at::DimVector sizes_;
  int64_t groups_ = 1;
};

}  // namespace syncnorm::row_norm
