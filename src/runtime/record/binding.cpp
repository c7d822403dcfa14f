#include "runtime/record/binding.h"

#include <algorithm>
#include <ranges>

#include "runtime/record/listed.h"
#include "runtime/record/portion.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Op;
using ir::Value;

// Past this, running what has been recorded is likely to cost less than copying and comparing.
constexpr std::int64_t max_copied_bytes = std::int64_t{32} << 20;

Id add_input(Recording& r, const Array& array, Recording::Reading reading) {
  r.inputs.push_back(array);
  r.readings.push_back(reading);
  return r.builder.input(array.dtype, array.shape, array.strides).id;
}

/// A view from before the segment is an input of its own, so that where it starts is no part of the program id.
Id window_input(Recording& r, const Storage& storage, const ViewStep& step) {
  // Another reader of a parameter's memory would have it copied for each update.
  const bool is_parameter = storage.pinned && !storage.shares_memory();
  if (storage.is_pending() || (is_parameter && step.shape.numel() == storage.array.shape.numel())) return ir::no_id;
  Recording::Input& input = r.input_of.try_emplace(&step).first;
  if (input.user < 0 || r.used[input.user]->storage.get() != &storage) return ir::no_id;
  if (input.node != ir::no_id) return input.node;
  const std::optional<Array> window = storage.window(&step);
  return input.node = window ? add_input(r, *window, {.user = input.user, .of_view = true}) : ir::no_id;
}

Value elements_of(Recording& r, const TensorImpl& tensor) {
  Storage& storage = *tensor.storage;
  if (!tensor.view) return whole_value(r, storage);
  Steps left;
  Id known = ir::no_id;
  for (const ViewStep* step = tensor.view.get(); step != nullptr && known == ir::no_id; step = step->before.get()) {
    if (step->segment == r.segment) {
      known = step->writes == storage.writes ? step->value : ir::no_id;
    } else if (left.empty() || left.back()->segment == r.segment) {
      known = window_input(r, storage, *step);
    }
    if (known == ir::no_id) left.push_back(step);
  }
  const GradMode off(false);
  Value value = known == ir::no_id ? whole_value(r, storage) : r.builder[known];
  for (const ViewStep* step : left | std::views::reverse) {
    value = (*step)(value);
    if (step->segment != r.segment) continue;
    step->value = value.id;
    step->writes = storage.writes;
  }
  return value;
}

/// Users' code may refill another library's memory before the segment runs, so each read of it takes a copy, or finds
/// that the last one is still good. Empty if the segment is to run at once instead.
Value copy_of_shared(Recording& r, const TensorImpl& tensor) {
  const std::optional<Array> window = tensor.storage->window(tensor.view);
  r.copied_bytes += window ? std::ssize(window->extent()) : 0;
  if (!window || (r.copied_bytes > max_copied_bytes && r.transform == nullptr)) {
    r.must_run = true;
    return {};
  }
  const void* const key = tensor.view ? static_cast<const void*>(tensor.view.get()) : tensor.storage.get();
  const auto [copy, is_new] = r.copy_of.try_emplace(key);
  // Comparing on a GPU would mean waiting for it.
  if (is_new || !window->device.is_cpu() || !r.inputs[copy.input].is_copy_of(*window)) {
    const int user = r.input_of.try_emplace(tensor.storage.get()).first.user;
    copy = {.input = r.inputs.size(), .node = add_input(r, window->copy_to(window->device), {.user = user})};
  }
  return r.builder[copy.node];
}

/// All of a portioned storage.
Value gathered_value(Recording& r, const Storage& storage) {
  r.stepwise_call = 0;  // Each rank decides that alone, and op by op it would gather more often than the others.
  const GradMode off(false);
  const Value rows = bound_value(r, storage.portioned->rows.impl());
  const OriginScope mark(ir::Saving::Recompute);
  return join_portions(rows, storage.array.shape, storage.portioned->how);
}

Value with_history(Recording& r, const TensorPtr& tensor, Value elements, bool is_unread) {
  if (tensor->has_pending_history()) return graft(elements, r.builder[tensor->carrier]);
  if (!tensor->edge) return detach(elements);
  if (!is_unread || elements.node().op != Op::Input)
    elements = r.builder.add(Op::Alias, elements.dtype(), elements.shape(), {detach(elements).id});
  r.builder.program.nodes[elements.id].tracked = true;
  r.marks(elements.id).named = true;
  r.add_source({.value = elements.id, .edge = tensor->edge, .tensor = tensor});
  return elements;
}

/// Takes an outdated view afresh from its base.
void follow_base(Recording& r, const TensorPtr& view) {
  if (!view->base->has_own_history()) {
    view->edge = {};
    view->carrier = ir::no_id;
    if (view->segment == r.segment || r.bindings.contains(view.get())) binding_of(r, view) = {};
  } else {
    const GradMode on(true);
    Value value = bound_value(r, view->base);
    for (const ViewStep* step : steps_of(view->view, length_of(view->base->view))) value = (*step)(value);
    set_history(r, view, own_node(r, value));
  }
  view->base_histories = view->base->histories;
}

}  // namespace

TensorImpl& usable(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = impl_of(op, tensor);
  if (impl.storage->has_failed()) {
    fail("{}: this tensor has no value, as {}", op,
         impl.storage->was_mapped
             ? "it stood for one example inside vmap, or one step of a scan; return it from the function"
             : "the call that computes it failed");
  }
  const Recording* const holder = impl.storage->is_pending() ? impl.storage->recording : impl.recording;
  if (holder != nullptr && holder != &recording())
    fail("{}: this tensor is still being computed by a compiled function on another thread", op);
  return impl;
}

TensorImpl& readable(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = usable(op, tensor);
  for (const auto& listener : impl.storage->listeners) listener->before_read(op, impl);
  return impl;
}

Binding& binding_of(Recording& r, const TensorPtr& tensor) {
  if (tensor->segment == r.segment) return tensor->binding;
  const auto [binding, is_new] = r.bindings.try_emplace(tensor.get());
  if (!is_new) return binding;
  const auto introduce = [&](const void* key) {
    int& user = r.input_of.try_emplace(key).first.user;
    if (user < 0) user = static_cast<int>(r.used.size());
  };
  introduce(tensor->storage.get());
  if (tensor->view) introduce(tensor->view.get());
  r.used.push_back(tensor);
  return binding;
}

Id old_value(Recording& r, const Storage& storage) {
  Recording::Input& input = r.input_of.try_emplace(&storage).first;
  if (input.node == ir::no_id) input.node = add_input(r, storage.array, {.user = input.user});
  return input.node;
}

Value whole_value(Recording& r, Storage& storage) {
  if (storage.portioned) return gathered_value(r, storage);
  const bool is_new = storage.is_pending() && storage.value != ir::no_id;
  Value whole = r.builder[is_new ? storage.value : old_value(r, storage)];
  if (!storage.is_patched) return whole;
  const GradMode off(false);
  Recording::Patches& patches = r.patches_of.try_emplace(&storage).first;
  for (; patches.applied < patches.all.size(); ++patches.applied) {
    const Recording::Patch& patch = patches.all[patches.applied];
    whole = put_through(whole, steps_of(patch.view), r.builder[patch.value]);
  }
  storage.value = whole.id;
  return whole;
}

Value bound_value(Recording& r, const TensorPtr& tensor) {
  if (tensor->is_outdated()) follow_base(r, tensor);
  Storage& storage = *tensor->storage;
  if (storage.portioned) {
    binding_of(r, storage.portioned->rows.impl());  // Doing so later would move the binding below.
    storage.writes = storage.portioned->rows.impl()->storage->writes;
  }
  Binding& binding = binding_of(r, tensor);
  if (r.watcher != nullptr && (storage.stand_in || storage.shares_memory()))
    r.watcher->note_storage_read(storage, r.written.size());

  const Id first_new = r.builder.program.size();
  const bool may_change =
      storage.pinned && r.runs_users_code() && !storage.is_pending() && storage.array.buffer->may_change();
  const Value copy = may_change ? copy_of_shared(r, *tensor) : Value();
  const std::int64_t version = copy ? -1 - std::int64_t{copy.id} : storage.writes;
  if (binding.value == ir::no_id || binding.version != version || binding.history != tensor->edge.node.get()) {
    r.device = std::max(r.device, storage.array.device);
    const Value elements = copy ? copy : elements_of(r, *tensor);
    binding = {.value = with_history(r, tensor, elements, elements.id >= first_new).id,
               .version = version,
               .history = tensor->edge.node.get()};
  }
  return r.builder[binding.value];
}

Value value_of(std::string_view op, const Tensor& tensor) {
  Recording& r = recording();
  r.operands.add(op, readable(op, tensor));
  const Value value = bound_value(r, tensor.impl());
  if (r.transform != nullptr && !r.builder.tracking) r.transform->check_untracked_use(op, value);
  return value;
}

void update_history(const Tensor& tensor) {
  if (tensor.defined() && tensor.impl()->is_outdated())
    with_recording([&] { follow_base(recording(), tensor.impl()); });
}

void adopt(Recording& r, const TensorPtr& tensor) {
  tensor->segment = r.segment;
  if (r.watcher != nullptr) r.watcher->note_made(tensor);
}

Value own_node(Recording& r, Value value) {
  if (!r.builder.tracking) return detach(value);
  if (!value.node().tracked) return value;
  if (r.marks(value.id).named) value = r.builder.add(Op::Alias, value.dtype(), value.shape(), {value.id});
  r.marks(value.id).named = true;
  return value;
}

void set_history(Recording& r, const TensorPtr& tensor, Value value) {
  if (tensor->recording == nullptr) {
    r.histories.push_back({.tensor = tensor, .previous_edge = std::move(tensor->edge)});
    r.has_retainers = r.has_retainers || tensor->retains_grad;
  }
  tensor->recording = &r;
  tensor->edge = {};
  tensor->carrier = value.node().tracked ? value.id : ir::no_id;
  binding_of(r, tensor) = {.value = value.id, .version = tensor->storage->writes};
}

Tensor tensor_of(Value value) {
  const Recording& r = recording();
  const std::optional<Device> device = r.operands.device();
  Tensor tensor = tensor_of(value, device ? *device : default_device());
  r.operands.pass_order_to(*tensor.impl()->storage, r.builder.program);
  return tensor;
}

Tensor tensor_of(Value value, Device device) {
  Recording& r = recording();
  value = own_node(r, value);
  TensorPtr tensor = make_listed_impl(r, make_listed_storage(r));
  Storage& storage = *tensor->storage;
  storage.array.dtype = value.dtype();
  storage.array.device = device;
  storage.array.shape = value.node().shape;
  storage.recording = &r;
  storage.value = value.id;
  storage.stepwise_call = r.stepwise_call;
  if (r.transform != nullptr) storage.transform = r.transform->number();
  r.written.push_back(tensor->storage);
  r.device = std::max(r.device, device);
  adopt(r, tensor);
  tensor->binding = {.value = value.id};
  if (value.node().tracked) set_history(r, tensor, value);
  return Tensor(std::move(tensor));
}

Tensor tensor_of(Array array) {
  Recording& r = recording();
  // Each replay must start from the same data, whatever is done to the tensor. A transform must know it as its own.
  return r.watcher != nullptr || r.transform != nullptr ? tensor_of(r.builder[add_input(r, array, {})], array.device)
                                                        : make_tensor(std::move(array));
}

Tensor new_handle(const Tensor& tensor) {
  if (recording().depth == 0 && !(is_grad_enabled() && tensor.requires_grad())) {
    const Array array = array_of("detach", tensor);
    return make_tensor(array.buffer->is_shared() ? array.copy_to(array.device) : array);
  }
  return record([&] { return tensor_of(value_of("detach", tensor), tensor.device()); });
}

Array array_of(std::string_view op, const Tensor& tensor) {
  const TensorImpl& impl = readable(op, tensor);
  if (const Recording& r = recording(); impl.storage->is_pending() || r.watcher != nullptr) {
    const std::string cause = fmt::format("it reads a tensor's value ({})", op);
    forbid_replay(cause);
    if (r.transform != nullptr) return r.transform->peek(op, tensor);
    end_segment(cause);
  }
  if (std::optional<Array> window = impl.storage->window(impl.view)) return std::move(*window);
  const GradMode off(false);
  return array_of(op, record([&] { return tensor_of(value_of(op, tensor)); }));
}

}  // namespace warmfuse::runtime
