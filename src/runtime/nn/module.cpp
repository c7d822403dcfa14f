#include "warmfuse/nn/module.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "runtime/nn/state.h"
#include "runtime/ranks/sharding.h"
#include "runtime/ranks/spread.h"
#include "runtime/record/alias.h"
#include "runtime/record/record.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::nn {
namespace {

std::string dotted(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + '.' + name;
}

std::vector<std::string> names_only_in(const NamedTensors& these, const NamedTensors& others) {
  std::unordered_set<std::string_view> known;
  for (const auto& [name, tensor] : others) known.insert(name);
  std::vector<std::string> names;
  for (const auto& [name, tensor] : these) {
    if (!known.contains(name)) names.push_back(name);
  }
  return names;
}

struct Converted {
  Tensor tensor;
  /// Of the old tensor, if that was a view.
  runtime::TensorPtr base;
};
using Conversions = std::unordered_map<runtime::TensorPtr, Converted>;

/// Those that `conversion` changes. Tensors that share a storage go on sharing one.
Conversions convert_together(const Tensors& tensors, const std::function<Tensor(const Tensor&)>& conversion) {
  struct Shared {
    std::unordered_set<const runtime::TensorImpl*> users;
    Tensor converted;
  };
  std::unordered_map<const runtime::Storage*, Shared> storages;
  for (const Tensor& tensor : tensors) storages[tensor.impl()->storage.get()].users.insert(tensor.impl().get());
  Conversions result;
  for (const Tensor& tensor : tensors) {
    const runtime::TensorPtr& impl = tensor.impl();
    Shared& shared = storages[impl->storage.get()];
    const bool is_tied = shared.users.size() > 1;
    if (!shared.converted.defined()) {
      const Tensor old = is_tied ? runtime::whole_of(tensor) : tensor;
      Tensor fresh = runtime::change_elements(old, conversion);
      if (fresh.is_same(old)) continue;
      shared.converted = std::move(fresh);
    }
    result.try_emplace(impl,
                       Converted{.tensor = is_tied ? runtime::view_like(tensor, shared.converted) : shared.converted,
                                 .base = impl->has_base() ? impl->base : nullptr});
  }
  return result;
}

}  // namespace

Module::Module()
    : training_(std::make_unique<runtime::Tracked>("a module's training mode", 1.0)),
      // Members are only ever added, and a capture notices by itself when a tensor that it used leaves its slot.
      members_(std::make_unique<runtime::Tracked>("a module's members", [this] {
        const auto filled = std::ranges::count_if(slots_, [](const Slot& slot) { return slot.tensor->defined(); });
        return static_cast<double>(filled + std::ssize(children_) + (hooks_ ? 1 : 0));
      })) {}

void Module::watch_members() const { members_->watch(); }

Module::~Module() = default;

Module::Scope::Scope(const Module& module) {
  module.watch_members();
  if (!module.path_.empty()) origin_ = std::make_unique<runtime::OriginScope>(module.path_label_);
}

Module::Scope::~Scope() = default;

void Module::check_new_name(const char* op, const std::string& name) const {
  if (name.empty() || name.find('.') != std::string::npos) fail("{}: the name \"{}\" is empty or has a dot", op, name);
  if (names_.contains(name)) fail("{}: the name \"{}\" is taken", op, name);
}

void Module::register_parameter(std::string name, Tensor& slot) {
  check_new_name("register_parameter", name);
  if (slot.defined()) {
    if (!is_floating(slot.dtype())) fail("register_parameter: \"{}\" is {}, not floating-point", name, slot.dtype());
    if (!slot.is_leaf()) fail("register_parameter: \"{}\" has a history; detach it first", name);
    runtime::pin(slot);
    slot.requires_grad_();
    runtime::shard_if_asked(slot);
  }
  names_.insert(name);
  slots_.push_back({.name = std::move(name), .tensor = &slot, .is_parameter = true});
}

void Module::register_buffer(std::string name, Tensor& slot) {
  check_new_name("register_buffer", name);
  if (slot.defined()) runtime::pin(slot);
  names_.insert(name);
  slots_.push_back({.name = std::move(name), .tensor = &slot, .is_parameter = false});
}

void Module::register_module(std::string name, Module& child) {
  // A pointer that owns nothing: the member lives as long as this module.
  register_module(std::move(name), std::shared_ptr<Module>(std::shared_ptr<void>(), &child));
}

void Module::register_module(std::string name, std::shared_ptr<Module> child) {
  check_new_name("register_module", name);
  if (child == nullptr) fail("register_module: \"{}\" is null", name);
  if (child->contains(*this)) fail("register_module: \"{}\" would make the module contain itself", name);
  child->set_path(dotted(path_, name));
  names_.insert(name);
  children_.push_back({.name = std::move(name), .module = std::move(child)});
}

bool Module::contains(const Module& module) const {
  return this == &module ||
         std::ranges::any_of(children_, [&](const Child& child) { return child.module->contains(module); });
}

void Module::set_path(std::string path) {
  path_ = std::move(path);
  path_label_ = ir::intern(path_);
  for (const Child& child : children_) child.module->set_path(dotted(path_, child.name));
}

std::vector<Module::Slot> Module::all_slots() const {
  watch_members();
  std::vector<Slot> result;
  for (const Slot& slot : slots_) {
    if (slot.tensor->defined()) result.push_back(slot);
  }
  for (const Child& child : children_) {
    for (Slot& slot : child.module->all_slots()) {
      slot.name = dotted(child.name, slot.name);
      result.push_back(std::move(slot));
    }
  }
  return result;
}

NamedTensors Module::slot_tensors() const {
  NamedTensors result;
  for (Slot& slot : all_slots()) result.emplace_back(std::move(slot.name), *slot.tensor);
  return result;
}

NamedTensors Module::distinct_tensors(bool parameters) const {
  NamedTensors result;
  std::unordered_set<const void*> seen;
  for (Slot& slot : all_slots()) {
    if (slot.is_parameter == parameters && seen.insert(slot.tensor->impl().get()).second) {
      result.emplace_back(std::move(slot.name), *slot.tensor);
    }
  }
  return result;
}

NamedTensors Module::named_parameters() const { return distinct_tensors(true); }

NamedTensors Module::named_buffers() const { return distinct_tensors(false); }

Tensors Module::parameters() const {
  Tensors result;
  for (auto& [name, parameter] : named_parameters()) result.push_back(std::move(parameter));
  return result;
}

void Module::apply(const std::function<void(Module&)>& function) {
  std::unordered_set<const Module*> seen;
  for (const Child& child : std::vector(children_)) {
    if (seen.insert(child.module.get()).second) child.module->apply(function);
  }
  function(*this);
}

void Module::train(bool training) {
  training_->set(training ? 1 : 0);
  for (const Child& child : children_) child.module->train(training);
}

bool Module::is_training() const { return training_->get() != 0; }

void Module::zero_grad() const {
  for (const Slot& slot : slots_) {
    if (slot.is_parameter && slot.tensor->defined()) slot.tensor->set_grad({});
  }
  for (const Child& child : children_) child.module->zero_grad();
}

void Module::requires_grad_(bool wanted) const {
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(wanted);
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("to: a module needs a floating-point dtype, got {}", dtype);
  convert([&](const Tensor& old) { return is_floating(old.dtype()) && old.dtype() != dtype ? old.to(dtype) : old; });
}

void Module::to(Device device) {
  convert([&](const Tensor& old) { return old.to(device); });
}

void Module::convert(const std::function<Tensor(const Tensor&)>& conversion) {
  const GradMode guard = no_grad();
  const std::vector<Slot> slots = all_slots();
  Tensors tensors;
  for (const Slot& slot : slots) tensors.push_back(*slot.tensor);
  Conversions converted = convert_together(tensors, conversion);

  // As in PyTorch a buffer is replaced, since others may have it too. A DataParallel must go on seeing its own.
  for (const Slot& slot : slots) {
    const runtime::TensorPtr& old = slot.tensor->impl();
    const auto found = converted.find(old);
    if (found == converted.end() || !(slot.is_parameter || runtime::is_reduced(*old))) continue;
    (slot.tensor->is_leaf() ? *slot.tensor : slot.tensor->detach_()).set_data(found->second.tensor);
    found->second = {.tensor = *slot.tensor, .base = nullptr};
  }
  for (const Slot& slot : slots) {
    const auto found = converted.find(slot.tensor->impl());
    if (found == converted.end() || found->second.tensor.is_same(*slot.tensor)) continue;
    const auto& [fresh, base] = found->second;
    runtime::pin(fresh);
    if (const auto new_base = converted.find(base); new_base != converted.end()) {
      runtime::follow(*fresh.impl(), new_base->second.tensor.impl());
    } else {
      fresh.requires_grad_(slot.tensor->requires_grad());
    }
    *slot.tensor = fresh;
  }
}

NamedTensors Module::state_dict(bool keep_vars) const {
  return keep_vars ? slot_tensors() : runtime::snapshot(slot_tensors());
}

void Module::check_state_dict(const NamedTensors& state, bool strict) const {
  runtime::match_state(slot_tensors(), state, strict);
}

IncompatibleKeys Module::load_state_dict(const NamedTensors& state, bool strict) {
  const NamedTensors targets = slot_tensors();
  runtime::write_state(targets, runtime::match_state(targets, state, strict));
  return {.missing_keys = names_only_in(targets, state), .unexpected_keys = names_only_in(state, targets)};
}

}  // namespace warmfuse::nn
