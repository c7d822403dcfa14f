#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "warmfuse/nn/module.h"

#pragma GCC visibility push(default)

// How a layer comes to be written once for C++ and Python. Its definition is a small class with its tensors, its
// options and its arithmetic, and is no module. A C++ module derives from it. A Python module has the same members as
// attributes, and fills in a new definition from them for each call.
namespace warmfuse::detail {

/// The base of each definition. That has a `forward`, and hides those of the rest that it needs:
///
///   create(arguments...)   Checks a constructor's arguments, keeps the options and makes the tensors
///   reset_parameters()     Gives the tensors their first values. It is called after `create`
///   members(visit)         Passes all that `forward` and `reset_parameters` read to `visit.parameter`, `visit.buffer`
///                          or `visit.option`, each with a string literal: its name in PyTorch. A parameter's name may
///                          also be a std::string
class LayerDefinition {
 public:
  LayerDefinition(const LayerDefinition&) = delete;
  LayerDefinition& operator=(const LayerDefinition&) = delete;
  virtual ~LayerDefinition() = default;

 protected:
  LayerDefinition() = default;

  static void create() {}
  static void members(auto& /*visit*/) {}

  /// Zeros that require a gradient. `layer` opens messages.
  Tensor new_parameter(std::string_view layer, const Shape& shape) const;
  virtual DType parameter_dtype() const = 0;
  virtual bool module_is_training() const = 0;
};

/// The C++ module `Self`, whose constructor calls `build`.
template <class Self, class Definition>
class Layer : public nn::ModuleOf<Self>, public Definition {
 protected:
  template <class... Args>
  void build(Args&&... args) {
    Definition::create(std::forward<Args>(args)...);
    Registrar registrar{*this};
    Definition::members(registrar);
    if constexpr (requires { this->reset_parameters(); }) this->reset_parameters();
  }

 private:
  struct Registrar {
    void parameter(const std::string& name, Tensor& slot) { layer.register_parameter(name, slot); }
    void buffer(const char* name, Tensor& slot) { layer.register_buffer(name, slot); }
    static void option(const char* /*name*/, const auto& /*value*/) {}

    Layer& layer;
  };

  DType parameter_dtype() const final { return DType::Float32; }
  bool module_is_training() const final { return this->is_training(); }
};

}  // namespace warmfuse::detail

#pragma GCC visibility pop
