// The record of one call of group norm or instance norm, and the stages that take parts of it.
#pragma once

#include <array>

#include "common/activation.h"
#include "ops/common/records.h"

namespace syncnorm::group_norm {

// The tensors that take a gradient, in the order of every list of them.
enum Operand { kInput, kWeight, kBias, kScale, kShift, kOperands };

struct Call {
  // What the caller asks for.
  Tensor input;
  MaybeTensor weight, bias;
  MaybeTensor scale, shift;  // (N, C), and then any dimensions of size one
  c10::SymInt groups = 1;
  double eps = 0.;
  kernels::Activation::Kind activation{};
  double slope = 0.;
  std::optional<ScalarType> out_dtype;
  bool to_autocast = false;  // see ops/common/autocast.h
  bool keeps_layout = true;  // or else the output has the layout that torch's would

  // Instance norm's.
  bool is_instance = false;
  MaybeTensor running_mean, running_var;
  bool use_input_stats = true;
  double momentum = 0.;

  // What follows from that.
  ScalarType output_dtype{};
  bool channels_last = false;  // the layout of the output and of the input's gradient

  // Backward's.
  Tensor grad_output, moments;
  int64_t wanted = 0;  // the gradients, with a bit for each Operand

  SYNCNORM_FIELDS(input, weight, bias, scale, shift, groups, eps, activation, slope, out_dtype,
                  to_autocast, keeps_layout, running_mean, running_var, use_input_stats, momentum,
                  output_dtype, channels_last, grad_output, moments, wanted)

  // By Operand; null where there is none.
  std::array<const Tensor*, kOperands> operands() const {
    const auto at = [](const MaybeTensor& tensor) { return tensor ? &*tensor : nullptr; };
    return {&input, at(weight), at(bias), at(scale), at(shift)};
  }

  kernels::Activation fused_activation() const { return {activation, static_cast<float>(slope)}; }

  const char* function() const { return is_instance ? "instance_norm" : "group_norm"; }
};

// The output and the moments.
using Output = std::tuple<Tensor, Tensor>;
// By Operand.
using Gradients = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>;

// The reference stages are made of torch's own operators, so autograd, torch.func and the compiler
// see through them.
namespace ops {

constinit inline Stage<Call, Output> forward{"syncnorm::group_norm_forward"};
constinit inline Stage<Call, Gradients> backward{"syncnorm::group_norm_backward"};
inline const Operator<Call, Output> reference_forward("syncnorm::group_norm_forward_plain");
inline const Operator<Call, Gradients> reference_backward("syncnorm::group_norm_backward_plain");
inline const Operator<Call, Tensor> reference_fixed("syncnorm::instance_norm_fixed_plain");

}  // namespace ops
}  // namespace syncnorm::group_norm
