#include "runtime/capture/watcher.h"

#include <algorithm>
#include <unordered_set>

#include "support/error.h"

namespace warmfuse::runtime {

Watcher::~Watcher() {
  for (const auto& [handle, named] : assigned_) handle->watched_ = false;
}

std::string refusal_for(Purpose purpose, std::string_view cause) {
  if (purpose == Purpose::Replay)
    return fmt::format("Capture::Once cannot replay this function: {}; use Capture::Always", cause);
  return fmt::format(
      "{}: {}", purpose == Purpose::Cut ? "cannot cut this function into jobs" : "cannot trace this function", cause);
}

Watcher::Slot& Watcher::slot(const TensorPtr& owner) {
  const auto [entry, is_new] = slot_of_.try_emplace(owner.get(), slots.size());
  if (is_new) slots.push_back({.owner = owner, .found = {}});
  return slots[entry->second];
}

void Watcher::note_grad_read(const TensorPtr& owner) {
  Slot& use = slot(owner);
  if (use.read || use.written) return;
  use.read = true;
  use.found = owner->grad.impl();
}

void Watcher::note_grad_write(const TensorPtr& owner, bool after_check) {
  if (is_cut()) forbid_replay("it changes a grad()");
  Slot& use = slot(owner);
  if (use.written) return;
  use.written = true;
  use.after_check = after_check;
  if (purpose_ == Purpose::Describe) replaced_grads.push_back({owner, owner->grad.impl()});
}

void Watcher::note_toggle(const TensorPtr& leaf) {
  if (std::ranges::find(toggles, leaf, &Toggle::leaf) == toggles.end()) {
    toggles.push_back({.leaf = leaf, .required_before = static_cast<bool>(leaf->edge)});
  }
}

void Watcher::note_assignment(Tensor& handle) {
  assigned_.try_emplace(&handle, handle.impl());
  handle.watched_ = true;
}

bool Watcher::changed_outside_handle(const std::vector<Tensor*>& results) const {
  std::unordered_set<const Tensor*> replayed(results.begin(), results.end());
  for (const Slot& use : slots) {
    if (const TensorPtr owner = use.owner.lock()) replayed.insert(&owner->grad);
  }
  return std::ranges::any_of(assigned_, [&](const auto& entry) {
    return !replayed.contains(entry.first) && entry.first->impl() != entry.second.lock();
  });
}

}  // namespace warmfuse::runtime
