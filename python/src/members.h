#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "warmfuse/nn/module.h"

namespace warmfuse::python {

/// A Python module's tensors as a module of the C++ API, for the length of one operation on all of them.
class Members : public nn::Module {
 public:
  Members() = default;
  explicit Members(const NamedTensors& tensors, const NamedTensors& parameters = {}) {
    for (const auto& [name, tensor] : tensors) add(name, tensor, false);
    for (const auto& [name, parameter] : parameters) add(name, parameter, true);
  }

  /// What each slot holds now.
  NamedTensors tensors() const {
    NamedTensors result;
    for (const auto& [name, slot] : named_) result.emplace_back(name, *slot);
    return result;
  }

 private:
  Tensor* add(const std::string& name, const Tensor& tensor, bool is_parameter) {
    const std::size_t dot = name.find('.');
    Tensor* slot = nullptr;
    if (dot == std::string::npos) {
      slot = &own_.emplace_back();
      // While it is empty, as that would pin it anew.
      is_parameter ? register_parameter(name, *slot) : register_buffer(name, *slot);
      *slot = tensor;
    } else {
      const auto [child, is_new] = below_.try_emplace(name.substr(0, dot));
      if (is_new) register_module(child->first, child->second = std::make_shared<Members>());
      slot = child->second->add(name.substr(dot + 1), tensor, is_parameter);
    }
    return named_.emplace_back(name, slot).second;
  }

  std::deque<Tensor> own_;
  std::map<std::string, std::shared_ptr<Members>> below_;
  std::vector<std::pair<std::string, Tensor*>> named_;
};

}  // namespace warmfuse::python
