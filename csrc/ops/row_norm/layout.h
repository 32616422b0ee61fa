// From tensors of one shape to the kernels' arrays of rows, without a copy where strides allow.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include "ops/common/cuda_scope.h"
#include "row_norm/stages.h"

namespace syncnorm::row_norm {

namespace native = kernels::row_norm;

class RowLayout {
 public:
  // The last `dims` dimensions are a row. An undefined tensor is an absent array. Any but the
  // first may have rows of one element.
  RowLayout(c10::ArrayRef<Tensor*> tensors, int64_t dims) {
    c10::SmallVector<const Tensor*, 6> arrays;
    for (const Tensor* array : tensors) {
      if (array->defined()) arrays.push_back(array);
    }
    const Tensor& first = *arrays[0];
    const int64_t leading = first.dim() - dims;
    shape_ = {c10::multiply_integers(first.sizes().slice(0, leading)),
              c10::multiply_integers(first.sizes().slice(leading))};
    for (const Tensor* array : arrays) suits_kernels_ &= has_dense_rows(*array, dims);

    // A dimension joins the level inside it where every array steps evenly across the two.
    for (int64_t dim = leading - 1; dim >= 0; --dim) {
      if (first.size(dim) == 1) continue;
      const auto continues = [&](const Tensor* array) {
        return array->stride(dim) == array->stride(levels_.back().dim) * levels_.back().size;
      };
      if (!levels_.empty() && std::all_of(arrays.begin(), arrays.end(), continues)) {
        levels_.back().size *= first.size(dim);
      } else {
        levels_.push_back({dim, first.size(dim)});
      }
    }
    suits_kernels_ &= levels_.size() <= (shape_.rows <= native::kMaxNestedRows ? 3 : 1);
    if (levels_.size() > 1) shape_ = {shape_.rows, shape_.width, levels_[0].size, levels_[1].size};
  }

  static bool has_dense_rows(const Tensor& array, int64_t dims) {
    int64_t expected = 1;
    for (int64_t dim = array.dim() - 1; dim >= array.dim() - dims; --dim) {
      if (array.size(dim) != 1 && array.stride(dim) != expected) return false;
      expected *= array.size(dim);
    }
    return true;
  }

  // The layout of inputs and of contiguous results, after copying the inputs that need it.
  static RowLayout fitted(c10::ArrayRef<Tensor*> inputs, int64_t dims) {
    for (Tensor* input : inputs) {
      if (input->defined() && !has_dense_rows(*input, dims)) *input = input->contiguous();
    }
    const RowLayout layout(inputs, dims);
    if (layout.suits_kernels()) return layout;
    for (Tensor* input : inputs) {
      if (input->defined()) *input = input->contiguous();
    }
    return RowLayout(inputs, dims);
  }

  bool suits_kernels() const { return suits_kernels_; }
  const native::Shape& shape() const { return shape_; }

  native::Rows rows(const Tensor& array) const {
    if (!array.defined()) return {};
    const auto jump = [&](size_t level) -> int64_t {
      if (level >= levels_.size()) return 0;
      const int64_t stride = array.stride(levels_[level].dim);
      if (level == 0) return stride;
      return stride - array.stride(levels_[level - 1].dim) * levels_[level - 1].size;
    };
    // Unlike data_ptr, this doesn't make torch give a copy-on-write input memory of its own.
    void* const data = const_cast<void*>(array.const_data_ptr());
    return {data,    dtype_of(array), jump(1) != 0 || jump(2) != 0, jump(0),
            jump(1), jump(2),         array.size(-1) == 1};
  }

 private:
  struct Level {
    int64_t dim;  // the innermost of its dimensions
    int64_t size;
  };

  c10::SmallVector<Level, 4> levels_;
  native::Shape shape_;
  bool suits_kernels_ = true;
};

}  // namespace syncnorm::row_norm
