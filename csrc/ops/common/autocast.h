// What the operators' autocast kernels share. None copies its input: it only picks `out_dtype`.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/common/records.h"

namespace syncnorm {

// Which norms autocast runs in float32 depends on torch's version and on the device.
inline bool autocast_widens(const char* torch_operator, c10::DispatchKey key) {
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(torch_operator, "");
  return handle.hasKernelForDispatchKey(key);
}

// A boxed call's arguments by name; null for one that the schema lacks.
struct BoxedArguments {
  const c10::FunctionSchema& schema;
  Stack& stack;

  IValue* operator()(const char* name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? &*(stack.end() - schema.arguments().size() + *index) : nullptr;
  }
};

// For an operator that takes out_dtype="autocast" as `to_autocast`. With both, `out_dtype` is the
// dtype outside autocast. Autocast leaves float64 alone.
inline void choose_out_dtype(const BoxedArguments& argument, bool torch_widens) {
  const Tensor& input = argument("input")->toTensor();
  IValue& out_dtype = *argument("out_dtype");
  if (input.scalar_type() == at::kDouble) return;
  if (argument("to_autocast")->toBool()) {
    out_dtype = at::autocast::get_autocast_dtype(input.device().type());
  } else if (torch_widens && out_dtype.isNone()) {
    out_dtype = at::kFloat;
  }
}

}  // namespace syncnorm
