// The operators' schemas: the one place that spells the order of a norm's arguments. Its stages
// receive them by name in both languages. Each family's reference.py says what its stages compute.
//
// Exported programs and torch.compile's cache hold calls of these operators, and outlive an
// upgrade. So no name changes, and a new argument comes last, with a default.
#include <torch/library.h>

TORCH_LIBRARY(syncnorm, m) {
  // This one checks its arguments, and is the one that Python calls.
  m.def(
      "sync_batch_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "bool training, float? momentum, float eps, int activation, float slope, str? group, "
      "int route, bool from_output, SymInt tag=0, bool tracks_repeats=False, "
      "SymInt instance=0, bool frozen=False, Tensor? sample_scale=None, Tensor? mask=None) -> "
      "Tensor");
  // Only programs exported by release 0.1.0 call this: see syncnorm/_batch_norm/op.py.
  m.def(
      "batch_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "bool training, float? momentum, float eps, int activation, float slope, str? group, "
      "SymInt tag=0, bool even_alone=True, bool tracks_repeats=False, "
      "bool memory_efficient=False, bool peer=False) -> Tensor");

  const std::string saved =
      "(Tensor grad_output, Tensor input, Tensor? residual, Tensor? output, Tensor moments, "
      "Tensor? weight, Tensor? bias, int activation, float slope, SymInt tag";
  const std::string gradients = "Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_residual)";
  m.def("batch_norm_statistics(Tensor input, SymInt tag, Tensor? mask=None) -> Tensor");
  m.def(
      "batch_norm_output(Tensor input, Tensor? residual, Tensor? message, Tensor? weight, "
      "Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor(c!)? batches_tracked, float? momentum, float eps, int activation, float slope, "
      "SymInt tag, bool tracks_repeats, Tensor? sample_scale=None, Tensor? mask=None) -> "
      "(Tensor output, Tensor moments)");
  m.def(("batch_norm_parameter_gradients" + saved +
         ", bool from_output=False, Tensor? sample_scale=None, Tensor? grad_shortcut=None, "
         "Tensor? mask=None, bool has_residual=False) -> (Tensor message, " +
         gradients)
            .c_str());
  m.def(
      "batch_norm_data_gradient(Tensor grad_output, Tensor input, Tensor? message, "
      "Tensor moments, Tensor? weight, Tensor? bias, int activation, float slope, SymInt tag, "
      "bool from_output=False, Tensor? residual=None, Tensor? sample_scale=None, "
      "Tensor? mask=None) -> Tensor");
  m.def("batch_norm_check_tags(Tensor(a!) message, int tag) -> ()");
  m.def("batch_norm_peer_exchange(Tensor(a!) message, str group, int tag) -> ()");

  // `after` is never read: see syncnorm/_batch_norm/compile.py.
  m.def(
      "batch_norm_joint_statistics(Tensor input, SymInt tag, str group, int route, *, "
      "Tensor? after=None, SymInt instance=0, Tensor? mask=None) -> Tensor");
  m.def(("batch_norm_joint_gradients" + saved +
         ", str group, int route, bool from_output=False, *, Tensor? after=None, "
         "Tensor? sample_scale=None, Tensor? grad_shortcut=None, Tensor? mask=None, "
         "bool has_residual=False) -> (Tensor message, " +
         gradients)
            .c_str());
  // A training call's whole directions, for compiled graphs.
  m.def(
      "batch_norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "float? momentum, float eps, int activation, float slope, SymInt tag, bool tracks_repeats, "
      "str? group, int route, SymInt instance, Tensor? sample_scale, Tensor? mask, "
      "Tensor? after) -> (Tensor output, Tensor moments)");
  m.def(("batch_norm_backward" + saved +
         ", str? group, int route, bool from_output, Tensor? sample_scale, Tensor? grad_shortcut, "
         "Tensor? mask, bool has_residual, *, Tensor? after=None) -> (Tensor grad_input, " +
         gradients)
            .c_str());
  m.def("batch_norm_receive_buffer_bytes(int ranks) -> int");
  m.def("batch_norm_test_peers(Tensor like, int[] addresses, int rank, float seconds) -> int?");
  m.def("batch_norm_exchange(Tensor(a!) message, str group, int tag, Tensor? moments=None) -> ()");

  // These are written in Python for every device.
  m.def(("batch_norm_differentiable_backward" + saved +
         ", bool training, float eps, str? group, bool from_output=False, "
         "Tensor? sample_scale=None, Tensor? mask=None, bool has_residual=False) -> "
         "(Tensor grad_input, " +
         gradients)
            .c_str());
  m.def(
      "batch_norm_transformable(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "bool training, float? momentum, float eps, int activation, float slope, "
      "bool tracks_repeats, Tensor? sample_scale=None, Tensor? mask=None) -> Tensor");
  m.def("snapshot(Tensor[] vectors) -> Tensor");
  m.def("copy_after(Tensor tensor, Tensor after) -> Tensor");
  m.def(
      "batch_norm_connect_peers(str group, Tensor like, bool has_kernels) -> (int[], float, "
      "int[])");
  m.def("batch_norm_connect_communicator(str group) -> __torch__.torch.classes.c10d.ProcessGroup?");
  m.def(
      "batch_norm_check_desync(str group, int tag, int channels, str description, int instance=0, "
      "Tensor? moments=None) -> ()");
}

TORCH_LIBRARY_FRAGMENT(syncnorm, m) {
  // These five check their arguments, and are all that Python calls.
  m.def(
      "row_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
      "float? eps, bool centred, ScalarType? out_dtype=None, bool zero_centered_weight=False, "
      "bool round_before_weight=False, bool memory_efficient=False, bool to_autocast=False, "
      "Tensor? scale=None, Tensor? shift=None, int? group_size=None, float variance_floor=0.) -> "
      "Tensor");
  m.def(
      "add_row_norm(Tensor input, Tensor? residual, Tensor? input_bias, "
      "SymInt[]? normalized_shape=None, Tensor? weight=None, Tensor? bias=None, float? eps=None, "
      "bool centred=False, float alpha=1., bool post_norm=False, ScalarType? residual_dtype=None, "
      "ScalarType? out_dtype=None, bool zero_centered_weight=False, "
      "bool round_before_weight=False, bool memory_efficient=False, bool to_autocast=False, "
      "Tensor? scale=None, Tensor? shift=None, Tensor? input_scale=None) -> (Tensor, Tensor)");
  m.def(
      "gated_row_norm(Tensor input, Tensor gate, SymInt[]? normalized_shape=None, "
      "Tensor? weight=None, Tensor? bias=None, float? eps=None, ScalarType? out_dtype=None, "
      "bool to_autocast=False, bool zero_centered_weight=False, bool round_before_weight=False, "
      "int? group_size=None, bool gate_first=False, bool sigmoid_gate=False, "
      "bool round_before_gate=False) -> Tensor");
  m.def(
      "dual_layer_norm(Tensor input, Tensor? weight1, Tensor? bias1, Tensor? weight2, "
      "Tensor? bias2, float eps, ScalarType? out_dtype, bool zero_centered_weight, "
      "bool to_autocast=False) -> (Tensor, Tensor)");
  // Returns the results for which no buffer was given. `memory_efficient` has no effect.
  m.def(
      "row_norm_into(Tensor input, Tensor? residual=None, Tensor? input_bias=None, "
      "SymInt[]? normalized_shape=None, Tensor? weight=None, Tensor? bias=None, float? eps=None, "
      "bool centred=False, bool add=False, float alpha=1., bool post_norm=False, "
      "ScalarType? residual_dtype=None, ScalarType? out_dtype=None, "
      "bool zero_centered_weight=False, bool round_before_weight=False, Tensor(a!)? out=None, "
      "Tensor(b!)? residual_out=None, bool memory_efficient=False, bool to_autocast=False, "
      "Tensor? scale=None, Tensor? shift=None, Tensor? input_scale=None, int? group_size=None) -> "
      "Tensor[]");

  const std::string scales =
      "Tensor? input_scale=None, Tensor? scale=None, Tensor? shift=None, int? group_size=None";
  const std::string shared = scales +
                             ", Tensor? gate=None, bool gate_first=False, "
                             "bool sigmoid_gate=False, float variance_floor=0.";
  const std::string forward =
      "(Tensor input, Tensor? residual, Tensor? input_bias, Tensor? weight, Tensor? bias, "
      "Tensor? second_weight, Tensor? second_bias, int dims, bool centred, float eps, float alpha, "
      "bool zero_centered, ScalarType? rounding, ScalarType sum_dtype, ScalarType output_dtype, "
      "ScalarType? second_dtype, bool keep_sum, bool keep_statistics, " +
      shared + ", bool round_before_gate=False) -> Tensor[]";
  const std::string backward =
      "(Tensor grad_output, Tensor? grad_second, Tensor? grad_sum, Tensor? grad_statistics, "
      "Tensor source, Tensor statistics, Tensor? weight, Tensor? bias, Tensor? second_weight, "
      "int dims, bool centred, float alpha, bool zero_centered, bool from_output, bool dual, "
      "int[] gradient_dtypes, " +
      shared + ", float? eps=None, Tensor? unscaled=None, Tensor? input_bias=None) -> Tensor[]";
  for (const std::string suffix : {"", "_plain"}) {
    m.def(("row_norm_forward" + suffix + forward).c_str());
    m.def(("row_norm_backward" + suffix + backward).c_str());
  }
  m.def(("row_norm_write(Tensor input, Tensor? residual, Tensor? input_bias, Tensor? weight, "
         "Tensor? bias, int dims, bool centred, float eps, float alpha, bool zero_centered, "
         "ScalarType? rounding, ScalarType sum_dtype, bool post_norm, Tensor(a!) out, "
         "Tensor(b!)? residual_out, " +
         scales + ") -> ()")
            .c_str());
}

TORCH_LIBRARY_FRAGMENT(syncnorm, m) {
  // These two check their arguments, and are all that Python calls.
  const std::string options =
      "Tensor? weight, Tensor? bias, float eps, int activation, float slope, "
      "ScalarType? out_dtype, bool to_autocast, Tensor? scale=None, Tensor? shift=None, "
      "bool keeps_layout=True) -> Tensor";
  m.def(("group_norm(Tensor input, SymInt groups, " + options).c_str());
  m.def(("instance_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
         "bool use_input_stats, float momentum, " +
         options)
            .c_str());

  const std::string operands =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, SymInt groups, "
      "float eps, int activation, float slope, bool channels_last";
  const std::string forward =
      "(" + operands + ", ScalarType output_dtype) -> (Tensor output, Tensor moments)";
  const std::string backward =
      "(Tensor grad_output, Tensor moments, " + operands +
      ", int wanted) -> (Tensor? grad_input, Tensor? grad_weight, Tensor? grad_bias, "
      "Tensor? grad_scale, Tensor? grad_shift)";
  for (const std::string suffix : {"", "_plain"}) {
    m.def(("group_norm_forward" + suffix + forward).c_str());
    m.def(("group_norm_backward" + suffix + backward).c_str());
  }
  m.def(("instance_norm_fixed_plain(" + operands +
         ", ScalarType output_dtype, Tensor running_mean, Tensor running_var) -> Tensor")
            .c_str());
}
