#pragma once

#include <nanobind/stl/tuple.h>

#include <memory>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "binding.h"
#include "runtime/ops/common.h"
#include "spelling.h"
#include "warmfuse/detail/layer.h"
#include "watched.h"

// Runs the layers' C++ definitions on the attributes of Python's modules. See warmfuse/detail/layer.h.
namespace warmfuse::python {

/// `what` is the value's part in `layer`, for the message.
template <class T>
T layer_value(const char* layer, const char* what, nb::handle value) {
  if constexpr (std::is_same_v<T, bool>) {
    return static_cast<bool>(nb::bool_(value));
  } else if constexpr (std::is_same_v<T, Tensor>) {
    if (const Tensor* tensor = nullptr; nb::try_cast(value, tensor)) return tensor != nullptr ? *tensor : Tensor();
  } else if constexpr (std::is_enum_v<T>) {
    if (nb::isinstance<nb::str>(value)) return named<T>(layer, nb::cast<std::string_view>(value));
  } else {
    if (T converted{}; nb::try_cast(value, converted)) return converted;
  }
  PyErr_Format(PyExc_TypeError, "%s: %s cannot be of the type %s", layer, what, nb::inst_name(value).c_str());
  throw nb::python_error();
}

/// Fills in a definition's members from a module's attributes.
struct AttributeReader {
  template <class T>
  void option(const char* name, T& member) const {
    // Making the string anew would take longer than the rest of the call.
    static std::unordered_map<const char*, PyObject*> interned;
    PyObject*& key = interned[name];
    if (key == nullptr) key = PyUnicode_InternFromString(name);
    fill(name, nb::getattr(module, key), member);
  }
  template <class T>
  void fill(const char* name, const nb::object& attribute, T& member) const {
    const T value = layer_value<T>(layer, name, attribute);
    // Assigning to a Tensor outdates captures.
    std::destroy_at(&member);
    std::construct_at(&member, value);
  }
  void parameter(const char* name, Tensor& member) const { option(name, member); }
  void parameter(const std::string& name, Tensor& member) const {
    fill(name.c_str(), nb::getattr(module, name.c_str()), member);
  }
  void buffer(const char* name, Tensor& member) const { option(name, member); }

  const char* layer;
  nb::handle module;
};

/// Collects a new definition's members, for its module to take as attributes.
struct AttributeWriter {
  template <class T>
  void option(const char* name, const T& member) {
    if constexpr (std::is_enum_v<T>) {
      options[name] = spelling_of(member);
    } else {
      options[name] = member;
    }
  }
  void parameter(const std::string& name, const Tensor& member) const { parameters[name.c_str()] = or_none(member); }
  void buffer(const char* name, const Tensor& member) const { buffers[name] = or_none(member); }

  nb::dict options;
  nb::dict parameters;
  nb::dict buffers;
};

/// A definition for the length of one call.
template <class Definition>
class Borrowed final : public Definition {
 public:
  /// One that has yet to be created.
  Borrowed(const ModuleBase& module, DType dtype) : module_(module), dtype_(dtype) {}
  Borrowed(const char* layer, const PythonModule& module) : module_(*module.native) {
    AttributeReader reader{.layer = layer, .module = module.object};
    members(reader);
  }

  using Definition::create;
  using Definition::members;

 private:
  DType parameter_dtype() const override { return dtype_; }
  bool module_is_training() const override { return module_.training.get() != 0; }

  const ModuleBase& module_;
  DType dtype_ = DType::Float32;
};

template <class... Args>
struct ArgumentList {};
template <class Result, class... Args>
ArgumentList<Args...> arguments_of(Result (*)(Args...));
template <class Result, class Class, class... Args>
ArgumentList<Args...> arguments_of(Result (Class::*)(Args...));
template <class Result, class Class, class... Args>
ArgumentList<Args...> arguments_of(Result (Class::*)(Args...) const);

/// A Python class of static functions, each of which takes the module first.
template <class Definition>
class LayerBinding {
 public:
  static void bind(nb::module_& layers, const char* layer) {
    nb::class_<LayerBinding> type(layers, layer);
    bind_create(type, layer, decltype(arguments_of(&Instance::create))());
    bind_forward(type, layer, decltype(arguments_of(&Instance::forward))());
    if constexpr (requires(const Instance& instance) { instance.reset_parameters(); }) {
      type.def_static("reset_parameters", [layer](const PythonModule& module) {
        const Instance instance(layer, module);
        const Unlocked unlocked;
        instance.reset_parameters();
      });
    }
  }

 private:
  using Instance = Borrowed<Definition>;

  template <class... Args>
  static void bind_create(nb::class_<LayerBinding>& type, const char* layer, ArgumentList<Args...> /*unused*/) {
    type.def_static("create", [layer](const PythonModule& module, DType dtype, const nb::tuple& given) {
      if (given.size() != sizeof...(Args)) internal_error("{} is created from {} arguments", layer, sizeof...(Args));
      const auto arguments = [&]<std::size_t... place>(std::index_sequence<place...>) {
        return std::tuple{layer_value<std::decay_t<Args>>(layer, "an argument", given[place])...};
      }(std::index_sequence_for<Args...>());
      Instance instance(*module.native, dtype);
      {
        const Unlocked unlocked;
        std::apply([&](const auto&... values) { instance.create(values...); }, arguments);
      }
      AttributeWriter writer;
      instance.members(writer);
      return std::tuple(writer.options, writer.parameters, writer.buffers);
    });
  }

  template <class... Args>
  static void bind_forward(nb::class_<LayerBinding>& type, const char* layer, ArgumentList<Args...> /*unused*/) {
    type.def_static("forward", [layer](const PythonModule& module, Args... inputs) {
      const Instance instance(layer, module);
      const UnlockedToRun unlocked;
      return instance.forward(inputs...);
    });
    if constexpr (sizeof...(Args) == 1) {
      type.def_static("forward_in_place", [layer](const PythonModule& module, const Tensor& input) -> Tensor {
        const Instance instance(layer, module);
        const UnlockedToRun unlocked;
        return ops::update(layer, input, [&] { return instance.forward(input); });
      });
    }
  }
};

}  // namespace warmfuse::python
