// Calls a module with other tensors in the places of its own.

#include <algorithm>
#include <memory>
#include <unordered_map>

#include "runtime/record/recorder.h"
#include "runtime/tensor/tensor_impl.h"
#include "support/error.h"
#include "warmfuse/detail/transforms.h"
#include "warmfuse/nn/module.h"

namespace warmfuse {
namespace {

/// Points handles at other tensors until the end of the scope.
class LentHandles {
 public:
  LentHandles() = default;
  LentHandles(const LentHandles&) = delete;
  LentHandles& operator=(const LentHandles&) = delete;
  ~LentHandles() {
    for (const auto& [handle, own] : lent_) runtime::repoint(*handle, own);
  }

  void lend(Tensor* handle, const Tensor& tensor) {
    // A module that is in the tree twice shows its handles twice.
    if (lent_.try_emplace(handle, *handle).second) runtime::repoint(*handle, tensor);
  }

 private:
  std::unordered_map<Tensor*, Tensor> lent_;
};

}  // namespace

void detail::call_uncaptured(const std::function<void()>& body) {
  runtime::with_recording([&] { runtime::run_users_code(body); });
}

void nn::Module::with_tensors(const NamedTensors& tensors, const std::function<void()>& body) const {
  const std::vector<Slot> slots = all_slots();
  std::unordered_map<std::string_view, const detail::TensorImpl*> own;
  for (const Slot& slot : slots) own.emplace(slot.name, slot.tensor->impl().get());
  std::unordered_map<const detail::TensorImpl*, Tensor> replacements;
  for (const auto& [name, tensor] : tensors) {
    if (!own.contains(name)) fail("functional_call: the module has no parameter or buffer \"{}\"", name);
    if (!tensor.defined()) fail("functional_call: the tensor for \"{}\" is undefined", name);
    if (!replacements.try_emplace(own.at(name), tensor).first->second.is_same(tensor))
      fail("functional_call: \"{}\" is tied to another name, and they are given different tensors", name);
  }
  LentHandles handles;
  for (const Slot& slot : slots) {
    if (const auto found = replacements.find(own.at(slot.name)); found != replacements.end())
      handles.lend(slot.tensor, found->second);
  }
  detail::call_uncaptured(body);
}

}  // namespace warmfuse
