// Typed dispatcher handles of the stage operators that library.cpp declares.
#pragma once

#include <tuple>

#include "batchnorm/stages.h"
#include "dispatch.h"

namespace syncnorm {

using ActivationKind = kernels::batchnorm::Activation::Kind;

namespace stages {

using OutputResults = std::tuple<Tensor, Tensor>;
using GradientResults = std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;

inline const auto& statistics() {
  static const auto handle = find<Tensor(const Tensor&)>("syncnorm::batch_norm_statistics");
  return handle;
}

inline const auto& output() {
  static const auto handle =
      find<OutputResults(const Tensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                         const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                         const MaybeTensor&, std::optional<double>, double, int64_t, double)>(
          "syncnorm::batch_norm_output");
  return handle;
}

inline const auto& parameter_gradients() {
  static const auto handle =
      find<GradientResults(const Tensor&, const Tensor&, const MaybeTensor&, const MaybeTensor&,
                           const Tensor&, const MaybeTensor&, const MaybeTensor&, int64_t, double)>(
          "syncnorm::batch_norm_parameter_gradients");
  return handle;
}

inline const auto& data_gradient() {
  static const auto handle =
      find<Tensor(const Tensor&, const Tensor&, const MaybeTensor&, const Tensor&,
                  const MaybeTensor&, const MaybeTensor&, int64_t, double)>(
          "syncnorm::batch_norm_data_gradient");
  return handle;
}

}  // namespace stages

// The dense layout that the stages run `tensor` in: its own, if it has one of the three.
inline at::MemoryFormat layout_of(const Tensor& tensor) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                            at::MemoryFormat::ChannelsLast3d}) {
    if (tensor.is_contiguous(format)) return format;
  }
  return tensor.suggest_memory_format();
}

}  // namespace syncnorm
