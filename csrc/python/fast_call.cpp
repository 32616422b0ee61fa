// A faster way from Python into an operator. torch.ops spends longer on converting a small norm's
// arguments than the GPU does on the norm. This converts the usual ones directly, and hands any
// other call to a general function unchanged, so it can change nothing but the time taken.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/object_ptr.h>

#include "ops/common/torch_compat.h"

namespace syncnorm {
namespace {

using c10::IValue;

// Each gives None for an object that isn't plainly of its type, such as a tensor subclass.
using Converter = IValue (*)(PyObject*);

IValue to_int(PyObject* object) {
  int overflow = !PyLong_CheckExact(object);
  const int64_t value = overflow ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? IValue() : value;
}

IValue to_shape(PyObject* object) {
  if (!PyTuple_Check(object) && !PyList_Check(object)) return {};
  c10::List<int64_t> sizes;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    const IValue size = to_int(PySequence_Fast_GET_ITEM(object, i));
    if (size.isNone()) return {};
    sizes.push_back(size.toInt());
  }
  return sizes;
}

const std::map<std::string, Converter> kConverters{
    {"Tensor", torch_compat::plain_tensor},
    {"ScalarType", torch_compat::dtype},
    {"int", to_int},
    {"SymInt", to_int},
    {"int[]", to_shape},
    {"SymInt[]", to_shape},
    {"bool", [](PyObject* x) { return PyBool_Check(x) ? x == Py_True : IValue(); }},
    {"float", [](PyObject* x) { return PyFloat_CheckExact(x) ? PyFloat_AS_DOUBLE(x) : IValue(); }},
    {"str", [](PyObject* x) {
       return PyUnicode_CheckExact(x) ? pybind11::handle(x).cast<std::string>() : IValue();
     }}};

struct Argument {
  PyObject* name;  // interned, as are the keywords in source code
  Converter convert;
  bool optional, keyword_only;
  std::optional<IValue> default_value;
};

// Raises for a type with no converter, since every call would otherwise be slow without a word.
Argument argument_for(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  const std::string type = (optional ? optional->getElementType() : argument.real_type())->str();
  TORCH_CHECK(kConverters.contains(type), "syncnorm: fast_call.cpp has no converter for ", type,
              " ", argument.name());
  return {PyUnicode_InternFromString(argument.name().c_str()), kConverters.at(type), !!optional,
          argument.kwarg_only(), argument.default_value()};
}

struct Operator {
  c10::OperatorHandle handle;
  std::vector<Argument> arguments;
  PyObject* general;

  // After the positional ones of `objects` come those that `keywords` names.
  bool convert(PyObject* const* objects, Py_ssize_t positional, PyObject* keywords,
               torch::jit::Stack& stack) const {
    PyObject** const names = keywords ? PySequence_Fast_ITEMS(keywords) : nullptr;
    const Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    Py_ssize_t used = 0;
    for (const Argument& argument : arguments) {
      Py_ssize_t place = stack.size();
      if (place >= positional) {
        place = positional + (std::find(names, names + named, argument.name) - names);
      } else if (argument.keyword_only) {
        return false;
      }
      IValue& value = stack.emplace_back();
      if (place == positional + named) {
        if (!argument.default_value) return false;
        value = *argument.default_value;
        continue;
      }
      ++used;
      value = argument.convert(objects[place]);
      if (value.isNone() && !(argument.optional && objects[place] == Py_None)) return false;
    }
    return used == positional + named;
  }
};

template <typename Tensors>
PyObject* tuple_of(const Tensors& tensors) {
  THPObjectPtr tuple(PyTuple_New(tensors.size()));
  if (!tuple) return nullptr;
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyObject* const tensor =
        tensors[i].isNone() ? Py_NewRef(Py_None) : torch_compat::to_python(tensors[i].toTensor());
    if (!tensor) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), i, tensor);
  }
  return tuple.release();
}

PyObject* call(PyObject* capsule, PyObject* const* objects, Py_ssize_t positional,
               PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto& op = *static_cast<const Operator*>(PyCapsule_GetPointer(capsule, nullptr));
  torch::jit::Stack stack;
  stack.reserve(op.arguments.size());
  const bool is_usual =
      !torch_compat::in_function_mode() && op.convert(objects, positional, keywords, stack);
  if (!is_usual) return PyObject_Vectorcall(op.general, objects, positional, keywords);
  // Dropping a tensor's last reference from C++ takes the GIL, so that waits until we hold it.
  const torch::jit::Stack arguments = stack;
  {
    const pybind11::gil_scoped_release without_gil;
    op.handle.callBoxed(stack);
  }
  if (stack.size() > 1) return tuple_of(stack);
  return stack[0].isTensor() ? torch_compat::to_python(stack[0].toTensor())
                             : tuple_of(stack[0].toListRef());
  END_HANDLE_TH_ERRORS
}

PyMethodDef call_definition{"fast_call", reinterpret_cast<PyCFunction>(call),
                            METH_FASTCALL | METH_KEYWORDS};

}  // namespace

// A Python function that does what `general` does, which is to call the operator `name`. It
// lasts as long as the process.
extern "C" __attribute__((visibility("default"))) PyObject* fast_call_for(const char* name,
                                                                          PyObject* general) {
  HANDLE_TH_ERRORS
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  auto* const op = new Operator{handle, c10::fmap(handle.schema().arguments(), argument_for),
                                Py_NewRef(general)};
  THPObjectPtr capsule(PyCapsule_New(op, nullptr, nullptr));
  return capsule ? PyCFunction_New(&call_definition, capsule.get()) : nullptr;
  END_HANDLE_TH_ERRORS
}

}  // namespace syncnorm
