// One rank's forward and backward pass through a layer.
#pragma once

#include "cases.h"
#include "ranks.h"
#include "tensor.h"

constexpr double kEps = 1e-5, kMomentum = .25;
constexpr int64_t kBatchesBefore = 2;

// The same on every rank.
inline float running_mean_before(int channel) { return channel % 5 - 2.f; }
inline float running_var_before(int channel) { return .5f + channel % 3; }

struct Step {
  // With random inputs.
  Step(const Layer& layer, const Approach& approach);

  // Puts back all that the passes change.
  void reset();
  void enqueue_forward(Rank& rank);
  void enqueue_backward(Rank& rank);
  void enqueue(Rank& rank) { enqueue_forward(rank), enqueue_backward(rank); }

  int channel_of(int64_t element) const { return element / shape.plane % shape.channels; }
  double gain(int channel) const { return layer.affine ? weight[channel] : 1.; }
  double offset(int channel) const { return layer.affine ? bias[channel] : 0.; }
  double sample_scale(int64_t element) const {
    return layer.scale_dtype ? scales[element / sample_elements()] : 1.;
  }
  bool counts(int64_t element) const {
    return !layer.masked ||
           mask_[element / shape.row_elements() * shape.plane + element % shape.plane];
  }
  int64_t count() const;
  // Before the activation, with this step's `moments`.
  double normalised(int64_t element) const;

  std::string running_bits() const { return running_mean.bits() + running_var.bits(); }
  std::string result_bits() const;
  bool tracked_nothing() const;

  const Layer layer;
  const Approach approach;
  const Shape shape;
  int tag = kFirstNamedTag + 5;
  Tensor input = like_input(), residual = like_input(), output = like_input();
  Tensor grad_output = like_input(), grad_input = like_input(), grad_residual = like_input();
  Tensor weight = per_channel(), bias = per_channel();
  Tensor grad_weight = per_channel(), grad_bias = per_channel();
  Tensor running_mean = per_channel(), running_var = per_channel();
  Tensor scales{approach.samples, layer.scale_dtype.value_or(DType::kFloat32)};
  Tensor moments{2 * shape.channels, DType::kFloat32};
  int64_t batches_tracked;
  std::vector<double> forward_message, backward_message;

 private:
  Tensor like_input() const { return {shape.elements(), layer.dtype, kVectorBytes}; }
  Tensor per_channel() const { return {shape.channels, layer.parameter_dtype}; }
  int64_t sample_elements() const { return shape.elements() / approach.samples; }
  void draw_mask();
  SampleScale scale_args() const;
  Mask mask_args() const { return {reinterpret_cast<const bool*>(mask_)}; }
  Problem random_problem() const;
  OutputArgs output_args(Rank& rank);
  on_chip::BackwardArgs backward_args(Rank& rank);
  void enqueue_forward_stages(OutputArgs args, Rank& rank);
  void enqueue_backward_stages(on_chip::BackwardArgs args, Rank& rank);
  void exchange(std::vector<double>& message, Rank& rank, std::function<double2(int64_t)> terms);
  void finish_staged_forward();

  std::optional<FencedMemory> mask_memory_;
  uint8_t* mask_ = nullptr;
  Tensor grad_first_ = like_input(), grad_shortcut_ = like_input();
  std::vector<double> forward_partials_, backward_partials_;
};
