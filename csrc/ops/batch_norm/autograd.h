// Batch norm's autograd node. It runs the stages and the exchanges in one order on every device.
#pragma once

#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros_like.h>

#include "ops/batch_norm/checks.h"
#include "ops/batch_norm/communicator.h"
#include "ops/batch_norm/errors.h"
#include "ops/batch_norm/shortcut.h"
#include "ops/common/overwrite_guard.h"

namespace syncnorm::batch_norm {

// The dense layout that the stages run `tensor` in: its own, if it has one of the three.
inline at::MemoryFormat layout_of(const Tensor& tensor) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                            at::MemoryFormat::ChannelsLast3d}) {
    if (tensor.is_contiguous(format)) return format;
  }
  return tensor.suggest_memory_format();
}

// No collective can run inside a kernel, and only the stages take a sample scale or a mask.
inline bool allows_one_launch(const Call& call) {
  return forward_in_one_launch && call.training && !call.sample_scale && !call.mask &&
         (!call.group || call.route == Route::kPeer);
}

inline Output run_forward(Call& call) {
  if (allows_one_launch(call)) {
    if (auto results = forward_in_one_launch(call)) return *std::move(results);
  }
  if (call.training) call.message = (call.group ? ops::joint_statistics : ops::statistics)(call);
  return ops::output(call);
}

inline Gradients run_backward(Call& call, bool input_needs_grad, bool parameters_need_grad) {
  if (input_needs_grad && allows_one_launch(call)) {
    if (auto results = backward_in_one_launch(call)) return *std::move(results);
  }
  MaybeTensor grad_weight, grad_bias, gated;
  if (call.training || parameters_need_grad || call.gates_residual()) {
    // It exchanges even where this rank needs no input gradient, since another may.
    std::tie(call.message, grad_weight, grad_bias, gated) =
        (call.group ? ops::joint_gradients : ops::parameter_gradients)(call);
  }
  call.grad_shortcut.reset();
  if (!call.training) call.message.reset();
  // From the output, the last stage needs the activation and the residual, to invert them.
  if (!call.from_output) {
    if (gated) {
      call.grad_output = *gated;
      call.activation = ActivationKind::kNone;
    }
    call.residual.reset();
  }
  return {input_needs_grad ? ops::data_gradient(call) : Tensor(), grad_weight, grad_bias, gated};
}

// A compiled graph gets one operator a direction, whose kernel is one of the two functions above.
// Each call from the graph's Python code costs the host more than a launch does.
inline bool is_traced_whole(const Call& call) {
  return call.training && torch_compat::in_compiler_trace();
}

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static const SavedFields<Call>& saved_fields() {
    static const auto& fields = *new SavedFields<Call>(
        {"input", "moments", "weight", "bias", "residual", "output", "sample_scale", "mask"},
        {"training", "eps", "activation", "slope", "from_output", "group", "group_serial", "route",
         "tag", "name_tag", "has_residual", "has_shortcut", "frozen"});
    return fields;
  }

  static Tensor start(Call& call) {
    const MaybeTensor shortcut = shortcut_of(call);
    call.has_shortcut = shortcut.has_value();
    return apply(call.input, call.residual, call.weight, call.bias, shortcut, call);
  }

  // Only a norm that writes its residual's gradient gains by one, since its second stage reads
  // that.
  static MaybeTensor shortcut_of(const Call& call) {
    const bool records = call.residual && at::GradMode::is_enabled();
    auto* const node = records ? node_of<SyncBatchNorm>(*call.residual) : nullptr;
    if (!node || torch_compat::in_dispatch_mode()) return std::nullopt;
    Call earlier;
    saved_fields().load_options(&node->ctx_, earlier);
    const bool gains = earlier.has_residual && earlier.activation != ActivationKind::kNone &&
                       !earlier.from_output && !earlier.frozen;
    return gains ? MaybeTensor(shortcut_to(*node, *call.residual)) : std::nullopt;
  }

  // Before the call come its tensors that take a gradient, which autograd must see.
  static Tensor forward(Context* context, const Tensor&, const MaybeTensor&, const MaybeTensor&,
                        const MaybeTensor&, const MaybeTensor&, Call& call) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [output, moments] = is_traced_whole(call) ? ops::forward(call) : run_forward(call);

    call.moments = moments;
    call.has_residual = call.residual.has_value();
    // A call that is only traced needs no group.
    const bool has_group = call.group && !call.input.is_meta() && !torch_compat::in_dispatch_mode();
    if (has_group) call.group_serial = serial_of(call.process_group());
    if (call.frozen) {
      // Backward needs only the scale, and must not keep buffers, which DDP overwrites.
      if (call.weight) moments.select(0, 1).mul_(*call.weight);
      call.input = Tensor();
      call.weight = call.bias = std::nullopt;
      call.residual.reset();
      if (call.activation == ActivationKind::kRelu) call.output = output;
    } else if (call.from_output) {
      call.input = output;
      guard_against_overwrites(context, "output", output);
      guard_against_overwrites(context, "residual", call.residual.value_or(Tensor()));
    } else if (call.residual && call.fused_activation().output_keeps_sign()) {
      // The next layer keeps the output anyway, and it gives the activation's derivative.
      call.output = output;
      call.residual.reset();
    } else if (call.activation == ActivationKind::kNone) {
      call.residual.reset();
    }
    saved_fields().save(context, call);
    return output;
  }

  static Tensors backward(Context* context, const Tensors& grad_outputs) {
    Call call = saved_call(context);
    TORCH_CHECK(!call.group_serial || call.group_serial == serial_of(call.process_group()),
                "syncnorm: in ", describe(call.name_tag + 1),
                ": the process group of its forward has been destroyed");
    take_gradients(call, grad_outputs);
    call.tag += 1;
    if (call.frozen) {
      if (call.output) call.grad_output = at::threshold_backward(call.grad_output, *call.output, 0);
      call.output.reset();
      call.activation = ActivationKind::kNone;
      call.input = call.grad_output;  // what is left doesn't depend on the input's values
    }
    const auto as_edges = [&](const Gradients& results) -> Tensors {
      const auto& [grad_input, grad_weight, grad_bias, gated] = results;
      Tensor grad_residual = call.has_residual ? gated.value_or(call.grad_output) : Tensor();
      Tensor grad_shortcut;
      if (call.has_shortcut && takes_shortcut<SyncBatchNorm>(context)) {
        std::swap(grad_residual, grad_shortcut);
      }
      return {grad_input,
              grad_residual,
              grad_weight.value_or(Tensor()),
              grad_bias.value_or(Tensor()),
              grad_shortcut,
              Tensor()};
    };

    const bool creates_graph = at::GradMode::is_enabled();
    TORCH_CHECK(!(creates_graph && call.from_output),
                "sync_batch_norm: create_graph=True needs the input, which a layer with "
                "memory_efficient=True doesn't keep");
    const bool is_transformed = torch_compat::is_transformed(call.grad_output);
    if (is_transformed) {
      check_can_be_transformed(call);
      call.group.reset();
    }
    if (creates_graph || is_transformed) return as_edges(ops::differentiable_backward(call));

    // Saved-tensor hooks, such as offloading, may hand tensors back in another layout.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::MemoryFormat layout = layout_of(call.input);
    call.input = call.input.contiguous(layout);
    call.grad_output = call.grad_output.contiguous(layout);
    if (call.residual) call.residual = call.residual->contiguous(layout);
    if (call.output) call.output = call.output->contiguous(layout);
    if (call.grad_shortcut) call.grad_shortcut = call.grad_shortcut->contiguous(layout);
    if (call.mask) call.mask = call.mask->contiguous();

    // The next exchange will wait for the weight's gradient, so as to keep no large tensor alive.
    if (is_traced_whole(call) && context->needs_input_grad(0) && (call.weight || !call.group)) {
      return as_edges(ops::backward(call));
    }
    // Absent arguments have no edge, so the parameters' edges come after the residual's, if any.
    const size_t first_parameter = call.has_residual ? 2 : 1;
    const bool parameters_need_grad =
        (call.weight && context->needs_input_grad(first_parameter)) ||
        (call.bias && context->needs_input_grad(first_parameter + call.weight.has_value()));
    return as_edges(run_backward(call, context->needs_input_grad(0), parameters_need_grad));
  }

  // A node with a second edge may get either gradient, or neither, and still has to exchange.
  static void take_gradients(Call& call, const Tensors& gradients) {
    const Tensor &first = gradients.front(), &last = gradients.back();
    call.grad_output = first.defined() ? first : last.defined() ? last : at::zeros_like(call.input);
    if (gradients.size() == 1 || !first.defined() || !last.defined()) return;
    call.grad_shortcut = last;
    if (at::GradMode::is_enabled() || torch_compat::is_transformed(first) ||
        torch_compat::is_transformed(last)) {
      call.add_shortcut();
    }
  }

  static Call saved_call(Context* context) {
    Call call;
    saved_fields().load_options(context, call);
    try {
      saved_fields().load_tensors(context, call);
      if (!call.from_output) return call;
      check_not_overwritten(context, "output", call.input);
      check_not_overwritten(context, "residual", call.residual.value_or(Tensor()));
    } catch (c10::Error& error) {
      if (call.from_output && error.msg().find("inplace") != std::string::npos) {
        error.add_context(
            "syncnorm: in " + describe(call.name_tag + 1) +
            ": a batch norm with memory_efficient=True keeps its output and its residual, so "
            "nothing may change them in place. Fuse the activation that follows, set "
            "inplace=False, or set this layer's memory_efficient to False.");
      }
      throw;
    }
    return call;
  }
};

}  // namespace syncnorm::batch_norm
