// How backward divides the rows into segments, within which no parameter or scale varies.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/row_norm/grouping.h"
#include "ops/row_norm/vectors.h"

namespace syncnorm::row_norm {

// The segments run along the first few of the dimensions before the row, or along the last few.
class Segments {
 public:
  // `varying` are the scales and the shift, where their values or gradients are needed.
  Segments(const Grouping& grouping, std::initializer_list<const Tensor*> varying)
      : grouping_(grouping), sizes_(grouping.sizes()) {
    const int64_t leading = sizes_.size() - grouping.dims();
    int64_t first = leading, end = 0;
    const auto include = [&](int64_t dim) {
      first = std::min(first, dim);
      end = std::max(end, dim + 1);
    };
    if (grouping.groups() > 1) include(leading - 1);
    for (const Tensor* each : varying) {
      if (!each || !each->defined()) continue;
      const at::IntArrayRef own = grouping.leading_sizes(*each);
      for (int64_t dim = 0; dim < std::ssize(own); ++dim) {
        if (own[dim] > 1) include(grouping.leading_dims() - own.size() + dim);
      }
    }
    const auto at = [&](int64_t dim) { return sizes_.begin() + dim; };
    interleaved_ =
        c10::multiply_integers(at(first), at(leading)) < c10::multiply_integers(at(0), at(end));
    interleaved_ ? std::fill(at(0), at(first), 1) : std::fill(at(end), at(leading), 1);
    count_ = c10::multiply_integers(at(0), at(leading));
    width_ = c10::multiply_integers(at(leading), sizes_.end());
    rows_ = c10::multiply_integers(grouping.sizes()) / width_ / count_;
  }

  // Each segment takes a block, which loads its parameters and writes its sums.
  bool are_too_short(const kernels::DeviceLimits& limits) const {
    constexpr int64_t kFewestRows = 8, kFewestElements = 8192;
    return count_ > 2 * limits.multiprocessors &&
           (rows_ < kFewestRows || rows_ * width_ < kFewestElements);
  }

  native::Shape divide(native::Shape shape) const {
    shape.segments = count_;
    shape.interleaved = interleaved_;
    return shape;
  }

  native::SegmentVectors read(const MaybeTensor& tensor) {
    if (!tensor) return {};
    if (!varies(*tensor) && tensor->numel() == width_) return {vectors_.of(tensor)};
    const Tensor operand = grouping_.operand(*tensor);
    at::DimVector sizes = sizes_;
    sizes.back() = operand.size(-1);
    return vectors_.of_rows(operand.expand(sizes).reshape({count_, sizes.back()}));
  }

  // Where the kernel writes a gradient. It may be a larger tensor, which `finish` sums.
  native::SegmentVectors write(const Tensor& gradient, const CudaScope& scope) {
    if (!gradient.defined()) return {};
    const bool is_shared = !varies(gradient);
    if (gradient.numel() == (is_shared ? 1 : count_) * width_) {
      return {{gradient.data_ptr(), 1, dtype_of(gradient)}, is_shared ? 0 : width_};
    }
    const Tensor& terms = unsummed_.emplace_back(scope.empty(sizes_, at::kFloat), gradient).first;
    return {{terms.data_ptr(), 1, dtype_of(terms)}, width_};
  }

  void finish() const {
    for (const auto& [terms, gradient] : unsummed_) {
      gradient.copy_(at::sum_to(grouping_.as_given(terms), gradient.sizes()));
    }
  }

 private:
  bool varies(const Tensor& tensor) const {
    return grouping_.groups() > 1 || c10::multiply_integers(grouping_.leading_sizes(tensor)) > 1;
  }

  const Grouping& grouping_;
  at::DimVector sizes_;  // the rows', with 1 for each dimension that lies within a segment
  bool interleaved_;
  int64_t count_, width_, rows_;
  Vectors vectors_{/*realign=*/true};
  std::vector<std::pair<Tensor, Tensor>> unsummed_;
};

}  // namespace syncnorm::row_norm
