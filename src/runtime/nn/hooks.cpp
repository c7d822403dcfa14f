// What a module calls before and after its forward.

#include <map>
#include <memory>

#include "runtime/record/record.h"
#include "runtime/tensor/tensor_impl.h"
#include "support/error.h"
#include "warmfuse/nn/module.h"

namespace warmfuse::nn {
namespace {

/// Each takes the inputs and the tensors that it may replace. Its key is the number of the change that added it.
using HookList = std::map<double, std::function<Tensors(const Tensors&, const Tensors&)>>;

Tensors held_by(const std::vector<Tensor*>& handles) {
  Tensors tensors;
  for (const Tensor* handle : handles) tensors.push_back(*handle);
  return tensors;
}

void call_hooks(const HookList& hooks, const Tensors& inputs, const std::vector<Tensor*>& handles) {
  for (const auto& [number, hook] : HookList(hooks)) {  // A copy, as a hook may remove itself.
    const Tensors given = hook(inputs, held_by(handles));
    if (!given.empty() && given.size() != handles.size())
      fail("a module's hook returns {} tensors, and must return none or {}", given.size(), handles.size());
    for (std::size_t i = 0; i < given.size(); ++i) runtime::repoint(*handles[i], given[i]);
  }
}

}  // namespace

struct Module::Hooks {
  HookList before;
  HookList after;
  runtime::Tracked changes{"a module's hooks", 0.0};
};

std::function<void()> Module::add_hook(bool is_after, std::function<Tensors(const Tensors&, const Tensors&)> hook) {
  if (hooks_ == nullptr) hooks_ = std::make_shared<Hooks>();
  const double number = hooks_->changes.get() + 1;
  hooks_->changes.set(number);
  (is_after ? hooks_->after : hooks_->before).emplace(number, std::move(hook));
  return [owner = std::weak_ptr(hooks_), number] {
    const std::shared_ptr<Hooks> hooks = owner.lock();
    if (hooks && hooks->before.erase(number) + hooks->after.erase(number) > 0)
      hooks->changes.set(hooks->changes.get() + 1);
  };
}

std::function<void()> Module::register_forward_pre_hook(std::function<Tensors(const Tensors&)> hook) {
  if (!hook) fail("register_forward_pre_hook: the hook is empty");
  return add_hook(false,
                  [hook = std::move(hook)](const Tensors& /*none*/, const Tensors& inputs) { return hook(inputs); });
}

std::function<void()> Module::register_forward_hook(std::function<Tensors(const Tensors&, const Tensors&)> hook) {
  if (!hook) fail("register_forward_hook: the hook is empty");
  return add_hook(true, std::move(hook));
}

Tensors Module::run_pre_hooks(std::vector<Tensor*> inputs) const {
  hooks_->changes.watch();
  std::erase_if(inputs, [](const Tensor* input) { return input == nullptr || !input->defined(); });
  call_hooks(hooks_->before, {}, inputs);
  return held_by(inputs);
}

void Module::run_hooks(const Tensors& inputs, const std::vector<Tensor*>& outputs) const {
  call_hooks(hooks_->after, inputs, outputs);
}

}  // namespace warmfuse::nn
