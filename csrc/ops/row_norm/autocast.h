// Under autocast a row norm's output has the dtype that torch's would. Where that is float32, torch
// copies the input to float32 first; here the kernel converts as it writes.
#pragma once

#include "ops/common/autocast.h"
#include "ops/common/torch_compat.h"

namespace syncnorm::row_norm {

template <c10::DispatchKey Key>
bool torch_widens(bool centred) {
  static const bool layer_norm = autocast_widens("aten::layer_norm", Key);
  static const bool rms_norm = autocast_widens("aten::rms_norm", Key);
  return centred ? layer_norm : rms_norm;
}

template <c10::DispatchKey Key>
void with_autocast(const c10::OperatorHandle& op, Stack* stack) {
  const BoxedArguments argument{op.schema(), *stack};
  const torch_compat::ExcludeKeyGuard no_autocast(Key);
  const IValue *const centred = argument("centred"), *const out = argument("out");
  const ScalarType dtype = argument("input")->toTensor().scalar_type();
  const bool widens = torch_widens<Key>(centred ? centred->toBool() : !argument("gate"));

  if (!out || out->isNone()) choose_out_dtype(argument, widens);
  if (dtype != at::kDouble && widens) {
    // Autocast allows parameters of any precision, but the kernels the input's or float32.
    for (const char* name :
         {"input_bias", "weight", "bias", "weight1", "bias1", "weight2", "bias2"}) {
      IValue* const value = argument(name);
      if (!value || !value->isTensor()) continue;
      const Tensor& parameter = value->toTensor();
      if (c10::isReducedFloatingType(parameter.scalar_type()) && parameter.scalar_type() != dtype) {
        *value = parameter.to(at::kFloat);
      }
    }
  }
  op.callBoxed(stack);
}

template <c10::DispatchKey Key>
void add_autocast(torch::Library& m) {
  for (const char* name :
       {"row_norm", "add_row_norm", "gated_row_norm", "dual_layer_norm", "row_norm_into"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&with_autocast<Key>>());
  }
}

}  // namespace syncnorm::row_norm
