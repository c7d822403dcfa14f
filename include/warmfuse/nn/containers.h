#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "warmfuse/nn/module.h"

#pragma GCC visibility push(default)

// Lists name their members "0", "1", ...
namespace warmfuse::nn {

/// Modules of any types, each fed the result of the one before.
///
///   wf::nn::Sequential net;
///   net.emplace_back<wf::nn::Linear>(784, 128);
///   net.emplace_back<wf::nn::ReLU>();
class Sequential : public ModuleOf<Sequential> {
 public:
  /// Appends a module that may also be used elsewhere.
  template <class M>
  M& push_back(const std::shared_ptr<M>& module) {
    register_module(std::to_string(size()), module);
    stages_.emplace_back([stage = module.get()](const Tensor& x) { return (*stage)(x); });
    return *module;
  }
  /// Appends a new `M(args...)`.
  template <class M, class... Args>
  M& emplace_back(Args&&... args) {
    return push_back(std::make_shared<M>(std::forward<Args>(args)...));
  }

  /// The number of modules.
  std::size_t size() const { return stages_.size(); }

  /// Calls each module in turn; with none, it returns `x`.
  Tensor forward(const Tensor& x) const {
    if (stages_.empty()) return x;
    Tensor result = stages_.front()(x);
    for (std::size_t i = 1; i < stages_.size(); ++i) result = stages_[i](result);
    return result;
  }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> stages_;
};

/// Modules of one type, for the owner's `forward` to use as it likes.
template <class M>
class ModuleList : public Module {
 public:
  /// Appends a new `M(args...)`.
  template <class... Args>
  M& emplace_back(Args&&... args) {
    M& module = modules_.emplace_back(std::forward<Args>(args)...);
    register_module(std::to_string(size() - 1), module);
    return module;
  }

  /// As in a standard container, but that an index is checked.
  /// @{
  std::size_t size() const {
    watch_members();
    return modules_.size();
  }
  M& operator[](std::size_t index) { return modules_.at(index); }
  const M& operator[](std::size_t index) const { return modules_.at(index); }
  auto begin() { return modules_.begin(); }
  auto end() {
    watch_members();
    return modules_.end();
  }
  auto begin() const { return modules_.begin(); }
  auto end() const {
    watch_members();
    return modules_.end();
  }
  /// @}

 private:
  std::deque<M> modules_;  // A deque never moves its elements.
};

/// Modules of one type, by name.
template <class M>
class ModuleDict : public Module {
 public:
  /// Adds a new `M(args...)` under a new name.
  template <class... Args>
  M& emplace(const std::string& name, Args&&... args) {
    const auto module = std::make_shared<M>(std::forward<Args>(args)...);
    register_module(name, module);
    return *(modules_[name] = module.get());
  }

  /// As in a standard map.
  /// @{
  bool contains(const std::string& name) const {
    watch_members();
    return modules_.contains(name);
  }
  M& at(const std::string& name) { return *modules_.at(name); }
  const M& at(const std::string& name) const { return *modules_.at(name); }
  /// @}

 private:
  std::map<std::string, M*> modules_;
};

/// Parameters, for the owner's `forward` to use as it likes.
class ParameterList : public Module {
 public:
  /// Makes `tensor` a parameter, and appends it.
  void push_back(const Tensor& tensor) {
    auto slot = std::make_unique<Tensor>(tensor);
    register_parameter(std::to_string(slots_.size()), *slot);
    slots_.push_back(std::move(slot));
  }

  /// As in a standard container, but that an index is checked.
  /// @{
  std::size_t size() const {
    watch_members();
    return slots_.size();
  }
  const Tensor& operator[](std::size_t index) const { return *slots_.at(index); }
  /// @}

 private:
  std::vector<std::unique_ptr<Tensor>> slots_;
};

/// Parameters by name.
class ParameterDict : public Module {
 public:
  /// Makes `tensor` a parameter under a new name.
  void insert(const std::string& name, const Tensor& tensor) {
    auto slot = std::make_unique<Tensor>(tensor);
    register_parameter(name, *slot);
    slots_[name] = std::move(slot);
  }

  /// As in a standard map.
  /// @{
  bool contains(const std::string& name) const {
    watch_members();
    return slots_.contains(name);
  }
  const Tensor& at(const std::string& name) const { return *slots_.at(name); }
  /// @}

 private:
  std::map<std::string, std::unique_ptr<Tensor>> slots_;
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
