// Operator schemas. The stages' CUDA kernels are in batch_norm_cuda.cpp; their CPU kernels are
// registered from Python, by syncnorm/_batch_norm_stages.py, which also says what each computes.
#include <torch/library.h>

TORCH_LIBRARY(syncnorm, m) {
  m.def(
      "batch_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "bool training, float? momentum, float eps, int activation, float slope, str? group) "
      "-> Tensor");

  m.def("batch_norm_statistics(Tensor input) -> Tensor");
  m.def(
      "batch_norm_output(Tensor input, Tensor? residual, Tensor? message, Tensor? weight, "
      "Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor(c!)? batches_tracked, float? momentum, float eps, int activation, float slope) "
      "-> (Tensor output, Tensor moments)");
  m.def(
      "batch_norm_parameter_gradients(Tensor grad_output, Tensor input, Tensor? residual, "
      "Tensor? output, Tensor moments, Tensor? weight, Tensor? bias, int activation, float slope) "
      "-> (Tensor message, Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_residual)");
  m.def(
      "batch_norm_data_gradient(Tensor grad_output, Tensor input, Tensor? message, "
      "Tensor moments, Tensor? weight, Tensor? bias, int activation, float slope) -> Tensor");
}
