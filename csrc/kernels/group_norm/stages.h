// Group norm's two directions. syncnorm/_group_norm/reference.py states each in plain torch.
//
// Untyped pointers hold arrays of the problem's shape and layout. `moments` is floats of shape
// [3][samples][groups]: the means, the inverse standard deviations and the biased variances.
#pragma once

#include "common/activation.h"
#include "group_norm/plan.h"

namespace syncnorm::kernels::group_norm {

// One value for each sample and channel. It is absent if its first row is.
struct SampleMatrix {
  ChannelVector first_row;
  int64_t sample_stride = 0;
};

// output = activation(((x - mean) * invstd * weight + bias) * (1 + scale) + shift)
struct Options {
  ChannelVector weight, bias;
  SampleMatrix scale, shift;
  Activation activation;
};

struct ForwardArgs {
  const void* input;
  Options options;
  double eps;
  void* output;
  float* moments;
  void* scratch;  // plan.scratch_bytes, aligned to kVectorBytes
};

// Any of the five gradients may be absent.
struct BackwardArgs {
  const void* grad_output;
  const void* input;
  const float* moments;
  Options options;
  void* grad_input;
  ChannelVector grad_weight, grad_bias;
  SampleMatrix grad_scale, grad_shift;
  void* scratch;
};

// The best plans for the kernels as they were built. The device must be current.
SYNCNORM_API Plan plan_forward(const Problem& problem, const DeviceLimits& limits);
SYNCNORM_API Plan plan_backward(const Problem& problem, const DeviceLimits& limits);

SYNCNORM_API void forward(const ForwardArgs& args, const Plan& plan, const Queue& queue);
SYNCNORM_API void backward(const BackwardArgs& args, const Plan& plan, const Queue& queue);

}  // namespace syncnorm::kernels::group_norm
