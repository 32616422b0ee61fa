// Group norm's schemas. The rules of library.cpp hold here too.
#include <torch/library.h>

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
