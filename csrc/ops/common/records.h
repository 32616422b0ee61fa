// Operators are called with a record, and their kernels receive one: a struct whose fields have the
// names of the operator's arguments. So only library.cpp's schemas spell their order.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/overloaded.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <sstream>

#include "ops/common/torch_compat.h"

// Lists a record's fields, in any order.
#define SYNCNORM_FIELDS(...)                               \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }          \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace syncnorm {

using at::ScalarType;
using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using MaybeTensor = std::optional<Tensor>;

inline MaybeTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

// Some of a record's fields, in a given order.
template <typename Record>
class Fields {
 public:
  explicit Fields(const std::vector<std::string>& names) {
    static const auto all = by_name(std::make_index_sequence<std::tuple_size_v<Tied>>());
    std::map<std::string, std::string> aliases;
    if constexpr (requires { Record::field_aliases(); }) aliases = Record::field_aliases();
    for (const std::string& name : names) {
      const auto field = all.find(aliases.contains(name) ? aliases[name] : name);
      TORCH_CHECK(field != all.end(), "syncnorm: SYNCNORM_FIELDS lacks the argument ", name);
      fields_.push_back(field->second);
    }
  }

  explicit Fields(const c10::FunctionSchema& schema)
      : Fields(c10::fmap(schema.arguments(), [](const auto& each) { return each.name(); })) {}

  Stack values_of(const Record& record) const {
    Stack values;
    values.reserve(fields_.size());
    for (const Field& field : fields_) field.push(record, values);
    return values;
  }

  // Moves the stack's last values into the record.
  void pop_into(Record& record, Stack& stack) const {
    auto value = stack.end() - fields_.size();
    for (const Field& field : fields_) field.set(record, std::move(*value++));
    torch::jit::drop(stack, fields_.size());
  }

 private:
  using Tied = decltype(std::declval<Record>().fields());

  struct Field {
    void (*push)(const Record&, Stack&);
    void (*set)(Record&, IValue&&);
  };

  template <typename T>
  static void push(const T& field, Stack& stack) {
    if constexpr (std::is_enum_v<T>) {
      stack.emplace_back(static_cast<int64_t>(field));
    } else {
      stack.emplace_back(field);
    }
  }

  template <typename T>
  static void set(T& field, IValue&& value) {
    if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(value.toInt());
    } else if constexpr (std::is_same_v<T, Tensor>) {  // optional in some schemas
      field = value.isNone() ? Tensor() : std::move(value).toTensor();
    } else {
      field = std::move(value).to<T>();
    }
  }

  template <size_t... Index>
  static std::map<std::string, Field> by_name(std::index_sequence<Index...>) {
    std::istringstream names(Record::kFieldNames);
    const auto next_name = [&] {
      std::string name;
      std::getline(names >> std::ws, name, ',');
      return name;
    };
    return {{next_name(),
             {[](const Record& from, Stack& to) { push(std::get<Index>(from.fields()), to); },
              [](Record& to, IValue&& from) {
                set(std::get<Index>(to.fields()), std::move(from));
              }}}...};
  }

  std::vector<Field> fields_;
};

// Calls an operator through torch's dispatcher. `Results` is void, one type, or a tuple of several.
template <typename Record, typename Results = void>
class Operator {
 public:
  constexpr Operator(const char* name) : name_(name) {}

  // With a `key`, this runs the kernel that is registered for it, whatever the tensors are.
  Results operator()(const Record& record, std::optional<c10::DispatchKey> key = {}) const {
    std::call_once(found_, [&] {  // not sooner, since library.cpp may be initialised after this
      handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(name_, "");
      arguments_ = new Fields<Record>(handle_->schema());
    });
    Stack stack = arguments_->values_of(record);
    key ? handle_->redispatchBoxed(c10::DispatchKeySet(*key), &stack) : handle_->callBoxed(stack);
    if constexpr (requires { std::tuple_size<Results>::value; }) {
      Results results;
      std::apply([&](auto&... each) { torch::jit::pop(stack, each...); }, results);
      return results;
    } else if constexpr (!std::is_void_v<Results>) {
      return std::move(stack[0]).to<Results>();
    }
  }

 private:
  const char* const name_;
  mutable std::once_flag found_;
  mutable std::optional<c10::OperatorHandle> handle_;
  mutable const Fields<Record>* arguments_ = nullptr;  // backward's threads may outlive the statics
};

template <typename Record, typename Results>
class RecordKernel : public c10::OperatorKernel {
 public:
  explicit RecordKernel(Results (*kernel)(Record&)) : kernel_(kernel) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    std::call_once(found_, [&] { arguments_.emplace(op.schema()); });
    std::remove_const_t<Record> record;
    arguments_->pop_into(record, *stack);
    if constexpr (std::is_void_v<Results>) {
      kernel_(record);
    } else {
      torch::jit::pack(*stack, kernel_(record));
    }
  }

 private:
  Results (*const kernel_)(Record&);
  std::once_flag found_;
  std::optional<Fields<std::remove_const_t<Record>>> arguments_;
};

// A function of a record, as torch::Library::impl takes it. The record is the function's to change.
template <typename Record, typename Results>
torch::CppFunction by_name(Results (*kernel)(Record&)) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<RecordKernel<Record, Results>>(kernel));
}

// Whether the dispatcher would do no more with the record than run a CUDA kernel. A tensor subclass
// or a dispatch mode, such as torch.compile's, must see each operator.
template <typename Record>
bool is_plain_cuda(const Record& record) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain(
      {Key::CUDA, Key::AutogradCUDA, Key::ADInplaceOrView, Key::AutocastCUDA});
  c10::DispatchKeySet keys = kPlain;
  const auto add = c10::overloaded(
      [&](const Tensor& field) { keys = field.defined() ? keys | field.key_set() : keys; },
      [&](const MaybeTensor& field) { keys = field ? keys | field->key_set() : keys; },
      [](const auto& /*option*/) {});
  std::apply([&](const auto&... fields) { (add(fields), ...); }, record.fields());
  return keys == kPlain && !torch_compat::in_dispatch_mode();
}

// Passing the record through the dispatcher costs a small call a tenth of its time. So a plain CUDA
// call goes straight to the kernel, unless a profiler is recording operators.
template <typename Record, typename Results>
struct Stage {
  const Operator<Record, Results> dispatch;
  Results (*cuda_kernel)(Record&) = nullptr;

  Results operator()(Record& record) const {
    const bool is_direct = cuda_kernel && is_plain_cuda(record) && !torch_compat::in_profiler();
    return is_direct ? cuda_kernel(record) : dispatch(record);
  }
};

// The fields that an autograd node keeps for backward.
template <typename Record>
class SavedFields {
 public:
  SavedFields(const std::vector<std::string>& tensors, const std::vector<std::string>& options)
      : tensors_(tensors), options_(options) {}

  void save(torch::autograd::AutogradContext* context, const Record& record) const {
    context->save_for_backward(c10::fmap(tensors_.values_of(record), [](const IValue& each) {
      return each.isNone() ? Tensor() : each.toTensor();
    }));
    context->saved_data["options"] = c10::ivalue::Tuple::create(options_.values_of(record));
  }

  void load_options(torch::autograd::AutogradContext* context, Record& record) const {
    Stack values = context->saved_data["options"].toTupleRef().elements().vec();
    options_.pop_into(record, values);
  }

  // Apart from the options, since this raises if a tensor has been changed in place.
  void load_tensors(torch::autograd::AutogradContext* context, Record& record) const {
    Stack values = c10::fmap(context->get_saved_variables(),
                             [](const Tensor& each) { return IValue(if_defined(each)); });
    tensors_.pop_into(record, values);
  }

 private:
  const Fields<Record> tensors_, options_;
};

}  // namespace syncnorm
