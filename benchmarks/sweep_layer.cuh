// One bfloat16 batch norm layer on the timer's arenas, for batch norm's two sweeps.
#pragma once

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

class Layer : public GraphTimer {
 public:
  bool fused = false;  // with a residual and a ReLU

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
    args.residual = fused ? arenas_[1] + offset : nullptr;
    args.message = message_;
    args.weight = vector(0), args.bias = vector(1);
    args.running_mean = vector(2), args.running_var = vector(3);
    args.momentum = 0.1, args.eps = 1e-5;
    args.activation = activation();
    args.tag = kFirstNamedTag, args.mismatch_flag = mismatch_flag_;
    args.output = arenas_[2] + offset;
    args.moments = moments_;
    return args;
  }

  ParameterGradientArgs gradient_args(int64_t offset) const {
    ParameterGradientArgs args{};
    args.grad_output = arenas_[1] + offset;
    args.input = arenas_[0] + offset;
    args.output = fused ? arenas_[2] + offset : nullptr;
    args.moments = moments_;
    args.weight = vector(0), args.bias = vector(1);
    args.activation = activation();
    args.tag = kFirstNamedTag + 1;
    args.message = message_, args.partials = partials_;
    args.grad_weight = vector(4), args.grad_bias = vector(5);
    args.grad_residual = fused ? grad_residuals_ + offset : nullptr;
    return args;
  }

  void staged_backward(const Plan& reduction, const Plan& map, int64_t offset) const {
    parameter_gradients(gradient_args(offset), reduction, queue_);
    DataGradientArgs args{};
    args.grad_output = (fused ? grad_residuals_ : arenas_[1]) + offset;
    args.input = arenas_[0] + offset;
    args.moments = moments_;
    args.message = message_;
    args.weight = vector(0), args.bias = vector(1);
    args.tag = kFirstNamedTag + 1, args.mismatch_flag = mismatch_flag_;
    args.grad_input = arenas_[3] + offset;
    data_gradient(args, map, queue_);
  }

 protected:
  MismatchFlag mismatch_flag_ = mismatch_flag_of(0);
  double* message_ = allocate<double>(2 * kWorkspaceChannels + kTrailerValues);

 private:
  Activation activation() const {
    return {fused ? Activation::Kind::kRelu : Activation::Kind::kNone};
  }

  // Noise, so that the outputs aren't zeros: those can be written faster.
  ChannelVector vector(int index) const {
    return {arenas_[1] + kArenaElements - (index + 1) * kWorkspaceChannels, 1, DType::kBFloat16};
  }

  double* partials_ = allocate<double>(1 << 24);
  float* moments_ = allocate<float>(2 * kWorkspaceChannels);
  __nv_bfloat16* grad_residuals_ = allocate<__nv_bfloat16>(kArenaElements);
};

}  // namespace syncnorm::kernels::batch_norm
