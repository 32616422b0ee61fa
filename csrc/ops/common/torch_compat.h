// All that the C++ code uses of torch's internals: its `detail` and `impl` namespaces, and names
// that are unsafe or begin with an underscore. If a torch lacks one, the build fails here and says
// which versions are tested.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#ifdef SYNCNORM_WITH_PYTHON
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#endif

namespace syncnorm::torch_compat {

using at::Tensor;
using Key = c10::DispatchKey;
using ExcludeKeyGuard = c10::impl::ExcludeDispatchKeyGuard;

inline c10::Allocator* cuda_allocator() {
  return at::detail::getCUDAHooks().getCUDADeviceAllocator();
}

// These are what at::empty ends in. Its way there costs a small call as much as all the
// argument checks. They allocate on the current device.
inline Tensor empty_cuda(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::detail::empty_generic(sizes, cuda_allocator(), c10::DispatchKeySet(Key::CUDA), dtype,
                                   std::nullopt);
}

inline Tensor empty_cuda(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, cuda_allocator(),
                                           c10::DispatchKeySet(Key::CUDA), dtype);
}

inline Tensor empty_cuda_like(const Tensor& dense) {
  return empty_cuda(dense.sizes(), dense.strides(), dense.scalar_type());
}

struct CudaStream {
  void* handle;      // a cudaStream_t, found without a CUDA header
  bool is_external;  // not from torch's pool, nor the default stream
};

inline CudaStream current_stream(c10::Device device) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device);
  void* const handle = stream.native_handle();
  // torch numbers its own streams, and takes any other's handle for its id.
  return {handle, handle && stream.id() == reinterpret_cast<intptr_t>(handle)};
}

inline c10::intrusive_ptr<c10d::ProcessGroup> group_named(const std::string& name) {
  return c10d::resolve_process_group(name);
}

inline bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

inline auto current_node() { return torch::autograd::get_current_node(); }

// A node's first hook. If it has others by now, they get one gradient: the sum of its two edges'.
struct JoinEdges : torch::autograd::FunctionPreHook {
  using Tensors = torch::autograd::variable_list;

  explicit JoinEdges(torch::autograd::Node& node) : node(node) {}

  Tensors operator()(const Tensors& gradients) override {
    const bool is_alone = node.tensor_pre_hooks().size() == 1 &&
                          node.retains_grad_hooks().empty() && node.pre_hooks().empty() &&
                          node.post_hooks().empty();
    if (is_alone || gradients.size() == 1) return gradients;
    const Tensor &first = gradients[0], &second = gradients[1];
    Tensors joined{!second.defined() ? first : first.defined() ? first.add(second) : second};
    // Of a node that won't run, torch.autograd.grad may read either edge's.
    const auto* const plan = torch::autograd::get_current_graph_task_exec_info();
    if (plan && plan->contains(&node) && !plan->at(&node).needed_) joined.resize(2);
    return joined;
  }

  // Compiled autograd leaves the second edge unused.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  torch::autograd::Node& node;
};

// An alias of `only_output`, whose gradient becomes a second input of that tensor's node.
inline Tensor with_second_edge(const Tensor& only_output) {
  const auto& node = only_output.grad_fn();
  if (node->num_inputs() == 1) {
    node->add_input_metadata(only_output);
    auto& hooks = node->tensor_pre_hooks();
    hooks.insert(hooks.begin(), std::make_unique<JoinEdges>(*node));
  }
  const Tensor alias = only_output.variable_data();
  torch::autograd::impl::set_gradient_edge(alias, {node, 1});
  return alias;
}

// In the running node: neither its hooks nor torch.autograd.grad see its last edge's gradient.
inline bool last_edge_is_unobserved(torch::autograd::Node& node) {
  torch::autograd::Node& next = *node.next_edges().back().function;
  const auto* const plan = torch::autograd::get_current_graph_task_exec_info();
  const bool is_captured = plan && plan->contains(&next) && plan->at(&next).captures_;
  return !is_captured && node.post_hooks().empty();
}

inline bool in_dispatch_mode() { return c10::impl::dispatch_mode_enabled(); }

inline bool in_profiler() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

inline bool in_func_transform() {
  return c10::impl::tls_is_dispatch_key_included(Key::FuncTorchDynamicLayerFrontMode);
}

inline bool has_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_hooks().has_value();
}

inline bool has_tangent(const Tensor& tensor) { return tensor._fw_grad(0).defined(); }

// Batched by vmap, wrapped by another transform, or carrying a forward-mode tangent.
inline bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {Key::Batched, Key::FuncTorchBatched, Key::FuncTorchGradWrapper});
  return tensor.defined() && (tensor.key_set().has_any(kWrappers) || has_tangent(tensor));
}

inline bool has_symbolic_sizes(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

inline c10::weak_intrusive_ptr<c10::StorageImpl> weak_storage(const Tensor& tensor) {
  return tensor.storage().getWeakStorageImpl();
}

inline c10::VariableVersion version_counter(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

inline void bump_version(const Tensor& tensor) { torch::autograd::impl::bump_version(tensor); }

#ifdef SYNCNORM_WITH_PYTHON

inline bool in_function_mode() { return at::impl::torch_function_mode_enabled(); }

// These two give None for any other object, and the first for a subclass other than nn.Parameter.
inline c10::IValue plain_tensor(PyObject* object) {
  const bool is_plain = THPVariable_CheckExact(object) && !THPVariable_Unpack(object).is_nested();
  return is_plain ? c10::IValue(THPVariable_Unpack(object)) : c10::IValue();
}

inline c10::IValue dtype(PyObject* object) {
  return THPDtype_Check(object) ? reinterpret_cast<THPDtype*>(object)->scalar_type : c10::IValue();
}

inline PyObject* to_python(const Tensor& tensor) { return THPVariable_Wrap(tensor); }

#endif

}  // namespace syncnorm::torch_compat
