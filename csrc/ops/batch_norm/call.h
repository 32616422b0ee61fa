// The record of one batch norm call, and the operators of library.cpp that take parts of it.
#pragma once

#include "batch_norm/stages.h"
#include "ops/common/records.h"

namespace syncnorm::batch_norm {

namespace native = kernels::batch_norm;

using ActivationKind = kernels::Activation::Kind;
using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// The layer's `exchange`, numbered as ROUTES in syncnorm/_exchange/groups.py. A local call comes
// with no group.
enum class Route { kAuto, kCollective, kPeer, kLocal };

struct Call {
  // From the stages on, these are dense, and alike in layout and dtype.
  Tensor input, grad_output;
  MaybeTensor residual, output;
  MaybeTensor grad_shortcut;  // the rest of the output's gradient: see shortcut.h

  MaybeTensor weight, bias, running_mean, running_var, batches_tracked;
  MaybeTensor sample_scale;  // one value a sample, on the norm's result before the residual
  MaybeTensor mask;          // the input's shape without the channels: the positions that count
  bool training = false;
  std::optional<double> momentum;  // none: a cumulative average
  double eps = 0.;
  ActivationKind activation = ActivationKind::kNone;
  double slope = 0.;
  bool tracks_repeats = false;  // update the running statistics inside a backward too
  bool from_output = false;     // memory_efficient: in backward, `input` is the layer's output
  bool frozen = false;          // a fixed affine map, so backward needs no input

  std::optional<std::string> group;  // none: no exchange
  int64_t group_serial = 0;          // see communicator.h
  mutable Group found_group;         // see process_group()
  Route route = Route::kAuto;
  c10::SymInt tag = 0;       // see syncnorm/_exchange/layer_tags.py
  int64_t name_tag = 0;      // the same for errors alone, and so with no group too
  c10::SymInt instance = 0;  // for the desync check: which of this rank's layers with that tag

  MaybeTensor message;
  Tensor moments;
  bool has_residual = false;  // in forward; backward keeps it only if it needs its values
  bool has_shortcut = false;  // the residual has a second edge
  MaybeTensor after;          // never read: see syncnorm/_batch_norm/compile.py

  SYNCNORM_FIELDS(input, grad_output, residual, output, weight, bias, running_mean, running_var,
                  batches_tracked, training, momentum, eps, activation, slope, tracks_repeats,
                  from_output, frozen, group, group_serial, route, tag, name_tag, instance, message,
                  moments, has_residual, has_shortcut, grad_shortcut, after, sample_scale, mask)

  kernels::Activation fused_activation() const { return {activation, static_cast<float>(slope)}; }

  // The group of that name, which a record looks up only once.
  const Group& process_group() const {
    if (!found_group) found_group = torch_compat::group_named(*group);
    return found_group;
  }

  // A compiled call names a group of one too, since the graph may later meet a larger one.
  bool exchanges() const {
    return group && (route != Route::kAuto || process_group()->getSize() > 1);
  }

  // In backward: whether the activation or the mask stands between the output's gradient and the
  // residual's.
  bool gates_residual() const {
    return (mask && has_residual) || ((residual || output) && activation != ActivationKind::kNone);
  }

  // For code that takes the output's gradient in one piece.
  void add_shortcut() {
    if (grad_shortcut) grad_output = grad_output.add(*std::exchange(grad_shortcut, std::nullopt));
  }

  int64_t message_channels() const { return (message->size(0) - native::kTrailerValues) / 2; }
};

// The output and the moments.
using Output = std::tuple<Tensor, Tensor>;
// A message or the input's gradient; the weight's and the bias's; and the residual's, if gated.
using Gradients = std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;

namespace ops {

constinit inline Stage<Call, Tensor> statistics{"syncnorm::batch_norm_statistics"};
constinit inline Stage<Call, Tensor> joint_statistics{"syncnorm::batch_norm_joint_statistics"};
constinit inline Stage<Call, Output> output{"syncnorm::batch_norm_output"};
constinit inline Stage<Call, Gradients> parameter_gradients{
    "syncnorm::batch_norm_parameter_gradients"};
constinit inline Stage<Call, Gradients> joint_gradients{"syncnorm::batch_norm_joint_gradients"};
constinit inline Stage<Call, Tensor> data_gradient{"syncnorm::batch_norm_data_gradient"};
inline const Operator<Call, Output> forward("syncnorm::batch_norm_forward");
inline const Operator<Call, Gradients> backward("syncnorm::batch_norm_backward");
inline const Operator<Call, Tensor> transformable("syncnorm::batch_norm_transformable");
inline const Operator<Call, Gradients> differentiable_backward(
    "syncnorm::batch_norm_differentiable_backward");
inline const Operator<Call> check_tags("syncnorm::batch_norm_check_tags");
inline const Operator<Call> peer_exchange("syncnorm::batch_norm_peer_exchange");

}  // namespace ops

// Both stages of a direction in one launch, with the peer exchange of the call's group, if any.
// Each returns nothing for a call that needs the stages. They are null in a build without kernels.
inline std::optional<Output> (*forward_in_one_launch)(const Call&) = nullptr;
inline std::optional<Gradients> (*backward_in_one_launch)(Call&) = nullptr;

}  // namespace syncnorm::batch_norm
