// The four stages of batch norm. syncnorm/_batch_norm/reference.py states each one in plain torch.
//
// Untyped pointers hold arrays of the plan's shape and dtype. A message is 2C + 4 doubles: two sums
// for each channel, the count of values a channel, and a TagSums. `moments` is 2C floats: the
// means, then the inverse standard deviations.
#pragma once

#include "batch_norm/comm/mismatch.h"
#include "batch_norm/staged/plan.h"
#include "common/activation.h"

namespace syncnorm::kernels::batch_norm {

constexpr int kMaxChannels = 1 << 30;           // they are counted in 32 bits
constexpr int kTrailerValues = 1 + kTagValues;  // those of a message after its channels' sums

// A factor for each sample, on the norm's result before the residual is added. In backward's sums
// and in the data gradient it is a factor on dz. It needs a residual in forward, and goes with
// neither `from_output` nor the extended activations. The data gradient then takes dz itself.
struct SampleScale {
  ChannelVector values;  // or absent
  int64_t sample_elements = 0;

  // A vector takes one scale, so a plan may have vectors only if this holds.
  bool allows_vectors(DType dtype) const { return sample_elements % lanes_of(dtype) == 0; }
};

// The positions that count. Elsewhere every result is zero, whatever any array holds there, and a
// message's count is the number of these. It doesn't go with a sample scale.
struct Mask {
  const bool* values = nullptr;  // [rows][plane], at any address; or absent

  // A plan may have vectors only if this holds. A vector finds its positions in 32 bits, and in
  // planes of whole vectors it takes them in one aligned load.
  bool allows_vectors(const Shape& shape, DType dtype) const {
    if (!values) return true;
    const bool whole = shape.plane >= kMinPlane && shape.plane % lanes_of(dtype) == 0;
    const bool aligned = reinterpret_cast<uintptr_t>(values) % lanes_of(dtype) == 0;
    return shape.elements() <= INT32_MAX && (aligned || !whole);
  }
};

// message = [sum(x), sum(x^2), count]
struct StatisticsArgs {
  const void* input;
  int tag;
  double* message;
  double* partials;  // plan.partial_doubles() of them
};

// output = activation((x - mean) * invstd * weight + bias + residual)
struct OutputArgs {
  const void* input;
  const void* residual;   // or null
  const double* message;  // null: normalise with the running statistics and leave them as they are
  ChannelVector weight, bias, running_mean, running_var;
  int64_t* batches_tracked;  // or null
  bool cumulative;           // weigh this batch by 1 / batches_tracked and not by `momentum`
  double momentum;
  double eps;
  Activation activation;
  int tag;
  MismatchFlag mismatch_flag;  // needed with a message
  void* output;
  float* moments;
};

// With dz the gradient before the activation: message = [sum(dz), sum(dz * (x - mean)), count]
//
// If `from_output`, here and below, `input` is the layer's output and x is recovered from it. That
// takes the residual if there was one, and no activation or a leaky ReLU of positive slope.
struct ParameterGradientArgs {
  const void* grad_output;
  const void* input;
  // With a residual, x alone doesn't give the activation's derivative. One of these does: the
  // output only if the activation's output_keeps_sign.
  const void* residual;
  const void* output;
  const float* moments;
  ChannelVector weight, bias;
  Activation activation;
  int tag;
  double* message;
  double* partials;
  ChannelVector grad_weight, grad_bias;
  void* grad_residual;  // receives dz; null unless a residual has an activation or a mask
  bool from_output;
  // Or null. The stage adds it to `grad_output`, and rounds the sum. It needs `grad_residual`.
  const void* grad_shortcut;

  SYNCNORM_HOST_DEVICE const void* side() const { return output ? output : residual; }
};

// grad_input = weight * invstd * (dz - mean(dz) - (x - mean) * invstd^2 * mean(dz * (x - mean)))
struct DataGradientArgs {
  const void* grad_output;
  const void* input;
  const float* moments;
  const double* message;  // null: the statistics were frozen, so grad_input = weight * invstd * dz
  ChannelVector weight, bias;
  Activation activation;
  int tag;
  MismatchFlag mismatch_flag;  // needed with a message
  void* grad_input;
  bool from_output;
  const void* residual;  // null unless `from_output`
};

// The best plans for the kernels as they were built. The device must be current.
SYNCNORM_API Plan plan_statistics(const Problem& problem, const DeviceLimits& limits,
                                  Mask mask = {});
SYNCNORM_API Plan plan_parameter_gradients(const ParameterGradientArgs& args,
                                           const Problem& problem, const DeviceLimits& limits,
                                           const SampleScale& scale = {}, Mask mask = {});

// These take one of those, or any other from plan_reduction that `counts` if there is a mask.
SYNCNORM_API void statistics(const StatisticsArgs& args, const Plan& plan, const Queue& queue,
                             Mask mask = {});
SYNCNORM_API void parameter_gradients(const ParameterGradientArgs& args, const Plan& plan,
                                      const Queue& queue, const SampleScale& scale = {},
                                      Mask mask = {});

// These take a plan from plan_map.
SYNCNORM_API void output(const OutputArgs& args, const Plan& plan, const Queue& queue,
                         const SampleScale& scale = {}, Mask mask = {});
SYNCNORM_API void data_gradient(const DataGradientArgs& args, const Plan& plan, const Queue& queue,
                                const SampleScale& scale = {}, Mask mask = {});

}  // namespace syncnorm::kernels::batch_norm
