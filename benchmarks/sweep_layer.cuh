// One bfloat16 batch norm layer on the timer's arenas, for batch norm's two sweeps.
#pragma once

#include <map>

#include "batch_norm/on_chip/launches.h"
#include "sweep.cuh"

namespace syncnorm::kernels::batch_norm {

inline Shape parse_shape(const std::string& text) {
  Shape shape{};
  if (std::sscanf(text.c_str(), "%ld,%ld,%ld", &shape.rows, &shape.channels, &shape.plane) != 3 ||
      std::min({shape.rows, shape.channels, shape.plane}) <= 0 ||
      shape.channels > kWorkspaceChannels) {
    throw std::runtime_error("expected ROWS,CHANNELS,PLANE, but got " + text);
  }
  return shape;
}

inline Activation parse_activation(const std::string& name) {
  using Kind = Activation::Kind;
  const std::map<std::string, Activation> by_name{{"none", {Kind::kNone}},
                                                  {"relu", {Kind::kRelu}},
                                                  {"leaky_relu", {Kind::kLeakyRelu, 0.01f}},
                                                  {"silu", {Kind::kSilu}},
                                                  {"relu6", {Kind::kRelu6}},
                                                  {"hardswish", {Kind::kHardswish}},
                                                  {"gelu", {Kind::kGelu}},
                                                  {"gelu_tanh", {Kind::kGeluTanh}}};
  if (const auto found = by_name.find(name); found != by_name.end()) return found->second;
  std::string names;
  for (const auto& each : by_name) names += each.first + ", ";
  throw std::runtime_error("expected one of " + names + "but got " + name);
}

class Layer : public GraphTimer {
 public:
  bool has_residual = false;
  Activation activation;
  std::string activation_name = "none";

  // False if the argument is no option of the layer's.
  bool take_option(const std::string& argument) {
    const std::string prefix = "--activation=";
    if (argument == "--fused") {
      has_residual = true;
      if (!activation.is_present()) take_option(prefix + "relu");
      return true;
    }
    if (argument.rfind(prefix, 0) != 0) return false;
    activation_name = argument.substr(prefix.size());
    activation = parse_activation(activation_name);
    return true;
  }

  bool has_side(bool backward) const { return backward ? gates_residual() : has_residual; }

  Plan chosen_reduction(const Problem& problem, bool backward) const {
    return backward ? plan_parameter_gradients(gradient_args(0), problem, limits())
                    : plan_statistics(problem, limits());
  }
  Plan chosen_map(const Problem& problem) const {
    return plan_map(problem, choose_map(problem, limits()));
  }

  void staged_forward(const Plan& reduction, const Plan& map, int64_t offset) const {
    statistics({arenas_[0] + offset, kFirstNamedTag, message_, partials_}, reduction, queue_);
    output(output_args(offset), map, queue_);
  }

  OutputArgs output_args(int64_t offset) const {
    OutputArgs args{};
    args.input = arenas_[0] + offset;
    args.residual = has_residual ? arenas_[1] + offset : nullptr;
    args.message = message_;
    args.weight = vector(0), args.bias = vector(1);
    args.running_mean = vector(2), args.running_var = vector(3);
    args.momentum = 0.1, args.eps = 1e-5;
    args.activation = activation;
    args.tag = kFirstNamedTag, args.mismatch_flag = mismatch_flag_;
    args.output = arenas_[2] + offset;
    args.moments = moments_;
    return args;
  }

  ParameterGradientArgs gradient_args(int64_t offset) const {
    ParameterGradientArgs args{};
    args.grad_output = arenas_[1] + offset;
    args.input = arenas_[0] + offset;
    // Any tensor that the pass doesn't otherwise read can stand for the residual.
    if (gates_residual())
      (activation.output_keeps_sign() ? args.output : args.residual) = arenas_[2] + offset;
    args.moments = moments_;
    args.weight = vector(0), args.bias = vector(1);
    args.activation = activation;
    args.tag = kFirstNamedTag + 1;
    args.message = message_, args.partials = partials_;
    args.grad_weight = vector(4), args.grad_bias = vector(5);
    args.grad_residual = gates_residual() ? grad_residuals_ + offset : nullptr;
    return args;
  }

  void staged_backward(const Plan& reduction, const Plan& map, int64_t offset) const {
    parameter_gradients(gradient_args(offset), reduction, queue_);
    DataGradientArgs args{};
    args.grad_output = (gates_residual() ? grad_residuals_ : arenas_[1]) + offset;
    args.input = arenas_[0] + offset;
    args.moments = moments_;
    args.message = message_;
    args.weight = vector(0), args.bias = vector(1);
    if (!gates_residual()) args.activation = activation;
    args.tag = kFirstNamedTag + 1, args.mismatch_flag = mismatch_flag_;
    args.grad_input = arenas_[3] + offset;
    data_gradient(args, map, queue_);
  }

 protected:
  MismatchFlag mismatch_flag_ = mismatch_flag_of(0);
  double* message_ = allocate<double>(2 * kWorkspaceChannels + kTrailerValues);

 private:
  bool gates_residual() const { return has_residual && activation.is_present(); }

  // Noise, so that the outputs aren't zeros: those can be written faster.
  ChannelVector vector(int index) const {
    return {arenas_[1] + kArenaElements - (index + 1) * kWorkspaceChannels, 1, DType::kBFloat16};
  }

  double* partials_ = allocate<double>(1 << 24);
  float* moments_ = allocate<float>(2 * kWorkspaceChannels);
  __nv_bfloat16* grad_residuals_ = allocate<__nv_bfloat16>(kArenaElements);
};

}  // namespace syncnorm::kernels::batch_norm
