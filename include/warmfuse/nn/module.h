#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <vector>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/detail/tree.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// Tensors under dotted names such as "blocks.0.norm.weight", in order.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

namespace nn {

/// What a `load_state_dict` that is not strict has left out.
struct IncompatibleKeys {
  /// The module's names that the state lacks.
  std::vector<std::string> missing_keys;
  /// The state's names that the module lacks.
  std::vector<std::string> unexpected_keys;
};

/// A tree of parameters, buffers and other modules. Derive from `ModuleOf`, which makes a module callable.
///
/// A module refers to its own members, so it can be neither copied nor moved.
class Module {
 public:
  Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module();

  /// This module's parameters, then those of its children. One that is tied under several names comes once.
  NamedTensors named_parameters() const;
  /// The same for buffers.
  NamedTensors named_buffers() const;
  /// The parameters without their names, as an optimizer takes them.
  Tensors parameters() const;

  /// Calls `function` with each module of the tree, children first.
  void apply(const std::function<void(Module&)>& function);

  /// Calls `hook` before each call of the module, with the arguments that are tensors. If it returns as many, they
  /// take their places. Returns a function that removes the hook.
  std::function<void()> register_forward_pre_hook(std::function<Tensors(const Tensors& inputs)> hook);
  /// The same after each call, also with the tensors in the result, which it may replace likewise.
  std::function<void()> register_forward_hook(
      std::function<Tensors(const Tensors& inputs, const Tensors& outputs)> hook);

  /// Switches this module and all below it between training, in which they start, and evaluation.
  void train(bool training = true);
  /// `train(false)`.
  void eval() { train(false); }
  /// Whether it is in training.
  bool is_training() const;

  /// Clears the gradient of every parameter.
  void zero_grad() const;
  /// Freezes or thaws every parameter.
  void requires_grad_(bool wanted = true) const;
  /// Converts each floating parameter and buffer. A parameter stays the same tensor, with its gradient, hooks and
  /// optimizer; a buffer is replaced.
  void to(DType dtype);
  /// Likewise moves every parameter and buffer.
  void to(Device device);

  /// The present values of parameters and buffers, under every name they have. Later updates leave them alone,
  /// but an in-place op on an entry writes the module too. With `keep_vars`, the tensors themselves.
  NamedTensors state_dict(bool keep_vars = false) const;
  /// Throws unless `load_state_dict` would succeed. Unless `strict`, names may be missing or unknown.
  void check_state_dict(const NamedTensors& state, bool strict = true) const;
  /// Overwrites parameters and buffers in place: all of them, or on an error none.
  IncompatibleKeys load_state_dict(const NamedTensors& state, bool strict = true);

  /// Runs `body` with `tensors` in place of the parameters and buffers of those names, as `func::functional_call` does.
  void with_tensors(const NamedTensors& tensors, const std::function<void()>& body) const;

  /// The dotted name under the outermost module, whose own path is empty.
  const std::string& path() const { return path_; }

 protected:
  /// Makes the member `slot` a parameter, which requires a gradient. The module follows the member, so it sees a
  /// tensor that is assigned to it later, and skips it while it is undefined.
  void register_parameter(std::string name, Tensor& slot);
  /// The same for state that is saved but not trained.
  void register_buffer(std::string name, Tensor& slot);
  /// Adds a child that is a member, or one that this module keeps alive.
  void register_module(std::string name, Module& child);
  void register_module(std::string name, std::shared_ptr<Module> child);

  /// Tells `Capture::Once` that the caller depends on which parameters, buffers and children there are.
  void watch_members() const;

  /// Calls `self.forward` between this module's hooks.
  template <class Self, class... Args>
  decltype(auto) call_forward(Self& self, Args&&... args) const {
    using Result = decltype(self.forward(std::forward<Args>(args)...));
    const Scope scope(*this);
    if (hooks_ == nullptr) return self.forward(std::forward<Args>(args)...);
    std::tuple<std::conditional_t<std::is_same_v<std::decay_t<Args>, Tensor>, Tensor, Args&&>...> passed(
        std::forward<Args>(args)...);
    return std::apply(
        [&](auto&... held) -> Result {
          const Tensors inputs = run_pre_hooks({hooked_input(held)...});
          if constexpr (std::is_void_v<Result>) {
            self.forward(static_cast<Args&&>(held)...);
            run_hooks(inputs, {});
          } else {
            Result result = self.forward(static_cast<Args&&>(held)...);
            detail::Leaves leaves;
            if constexpr (!std::is_reference_v<Result> && detail::is_tree<Result>()) detail::flatten(result, leaves);
            run_hooks(inputs, leaves.tensors);
            return std::forward<Result>(result);
          }
        },
        passed);
  }

  /// Marks the ops recorded during its life with a module's path, for messages and profiles.
  class Scope {
   public:
    explicit Scope(const Module& module);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::unique_ptr<runtime::OriginScope> origin_;
  };

 private:
  struct Slot {
    std::string name;
    Tensor* tensor;
    bool is_parameter;
  };
  struct Child {
    std::string name;
    std::shared_ptr<Module> module;
  };
  struct Hooks;

  template <class T>
  static Tensor* hooked_input(T& argument) {
    if constexpr (std::is_same_v<T, Tensor>) return &argument;
    return nullptr;
  }
  /// These skip what is null or undefined, and overwrite the rest with what the hooks return.
  Tensors run_pre_hooks(std::vector<Tensor*> inputs) const;
  void run_hooks(const Tensors& inputs, const std::vector<Tensor*>& outputs) const;
  std::function<void()> add_hook(bool is_after, std::function<Tensors(const Tensors&, const Tensors&)> hook);

  /// The defined slots of the whole tree, under their dotted names.
  std::vector<Slot> all_slots() const;
  NamedTensors slot_tensors() const;
  NamedTensors distinct_tensors(bool parameters) const;
  void check_new_name(const char* op, const std::string& name) const;
  bool contains(const Module& module) const;
  void set_path(std::string path);
  /// `conversion` returns its argument to leave a tensor alone.
  void convert(const std::function<Tensor(const Tensor&)>& conversion);

  std::vector<Slot> slots_;
  std::vector<Child> children_;
  std::unordered_set<std::string> names_;
  std::unique_ptr<runtime::Tracked> training_;
  std::unique_ptr<runtime::Tracked> members_;
  std::shared_ptr<Hooks> hooks_;
  std::string path_;
  std::int64_t path_label_ = 0;
};

/// The base of a module `Self`: `module(args...)` calls its `forward`, whatever the signature.
///
///   struct Residual : wf::nn::ModuleOf<Residual> {
///     explicit Residual(int width) : layer(width, width) { register_module("layer", layer); }
///     wf::Tensor forward(const wf::Tensor& x) const { return x + wf::relu(layer(x)); }
///     wf::nn::Linear layer;
///   };
template <class Self>
class ModuleOf : public Module {
 public:
  template <class... Args>
  decltype(auto) operator()(Args&&... args) {
    return call_forward(static_cast<Self&>(*this), std::forward<Args>(args)...);
  }
  template <class... Args>
  decltype(auto) operator()(Args&&... args) const {
    return call_forward(static_cast<const Self&>(*this), std::forward<Args>(args)...);
  }
};

}  // namespace nn
}  // namespace warmfuse

#pragma GCC visibility pop
