// In-place ops. A write changes a storage, and so all its views; with gradients on, it also gives the base a history.

#include <algorithm>

#include "runtime/record/binding.h"
#include "runtime/record/portion.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::runtime {
namespace {

void start_write(Recording& r, const StoragePtr& storage) {
  if (!storage->is_pending()) {
    storage->recording = &r;
    storage->value = ir::no_id;
    r.written.push_back(storage);
  }
  r.note_change(*storage);
  ++storage->writes;
  r.device = std::max(r.device, storage->array.device);
  // Users' code may look at the memory through the other library next.
  if (storage->pinned && r.runs_users_code() && storage->array.buffer->may_change()) r.must_run = true;
}

/// The target of an update is an input, even if nothing reads it.
void write_whole(Recording& r, const StoragePtr& storage, ir::Value value) {
  if (storage->array.buffer) old_value(r, *storage);
  start_write(r, storage);
  storage->is_patched = false;
  storage->value = value.id;
}

/// A part of a storage from before the segment is copied into place after the run, while that is the lesser work.
bool write_patch(Recording& r, const TensorImpl& target, ir::Value value) {
  Storage& storage = *target.storage;
  if (!target.view || (storage.is_pending() && !storage.is_patched) || !storage.array.device.is_cpu()) return false;
  Recording::Patches& patches = r.patches_of.try_emplace(&storage).first;
  patches.elements += target.shape().numel();
  if (patches.elements >= storage.array.shape.numel() || !storage.array.elements_are_apart() ||
      !storage.window(target.view)) {
    return false;
  }
  start_write(r, target.storage);
  storage.is_patched = true;
  patches.all.push_back({.view = target.view, .value = value.id});
  return true;
}

/// `whole` is what the storage is to hold, if that is known already.
void write_elements(Recording& r, const TensorImpl& target, ir::Value value, ir::Value whole = {}) {
  Storage& storage = *target.storage;
  if (write_patch(r, target, value)) {
    if (!whole) return;
    Recording::Patches& patches = r.patches_of.try_emplace(&storage).first;
    patches.applied = patches.all.size();
    storage.value = whole.id;
    return;
  }
  const GradMode off(false);
  if (!whole) whole = target.view ? put_through(whole_value(r, storage), steps_of(target.view), value) : value;
  write_whole(r, target.storage, whole);
}

/// What `target`, which is a part of a snapshot, shows of the original. Undefined if there is none.
Tensor part_of_original(std::string_view op, const TensorImpl& target) {
  const TensorPtr original = target.storage->original.lock();
  if (!original || original->shape() != target.storage->array.shape) return {};
  Recording& r = recording();
  usable(op, Tensor(original));
  binding_of(r, original);
  TensorPtr part = make_impl(original->storage, original->storage->joined(original->view, target.view));
  adopt(r, part);
  return Tensor(std::move(part));
}

void check_write(std::string_view op, const Tensor& target) {
  const TensorImpl& impl = usable(op, target);
  Recording& r = recording();
  if (!is_writable(impl)) {
    const char* const unwritable = impl.storage->unwritable;
    fail("{}: cannot write to {}; clone() it", op,
         unwritable != nullptr ? unwritable : "a view that repeats elements, as expand does");
  }
  if (impl.storage->stand_in) forbid_replay(fmt::format("it changes an argument in place ({})", op));
  if (r.builder.tracking && base_or_itself(target.impl())->edge.is_leaf()) {
    fail("{}: cannot change {} that requires a gradient; use no_grad()", op,
         impl.has_base() ? "a view of a leaf" : "a leaf");
  }
  binding_of(r, target.impl());
  // A parameter that a pipeline has freed gets its memory back, whatever the layout of what is written.
  Storage& storage = *impl.storage;
  if (!storage.listeners.empty() && !storage.portioned && has_released_elements(target) && !storage.is_pending() &&
      r.input_of.at(&storage).node == ir::no_id) {
    storage.array = storage.array.dense_copy();
    storage.pinned = true;
    target.impl()->touch();
  }
}

/// Keeps this rank's rows. Only a write through a view needs those of the others.
void write_portion(std::string_view op, const TensorImpl& target, ir::Value value) {
  Recording& r = recording();
  if (r.builder.tracking && value.node().tracked)
    fail("{}: a sharded tensor cannot take a value that requires a gradient; use no_grad()", op);
  const GradMode off(false);
  const Portioned& held = *target.storage->portioned;
  const ir::Value whole =
      target.view ? put_through(whole_value(r, *target.storage), steps_of(target.view), value) : value;
  assign(op, held.rows, rows_for_portion(whole, held.how.group));
}

}  // namespace

bool is_writable(const TensorImpl& tensor) {
  return tensor.storage->unwritable == nullptr && !repeats_elements(tensor.view);
}

void prepare_write(std::string_view op, const Tensor& target) {
  check_write(op, target);
  if (const Portioned* const held = portioned(target)) return prepare_write(op, held->rows);
  const Tensor original = part_of_original(op, *target.impl());
  if (!original.defined()) return;
  Recording& r = recording();
  write_elements(r, *target.impl(), cast(bound_value(r, original.impl()), target.dtype()));
}

void assign(std::string_view op, const Tensor& target, ir::Value value) {
  check_write(op, target);
  Recording& r = recording();
  if (r.transform != nullptr) r.transform->check_write(op, *target.impl(), value);
  const TensorImpl& impl = *target.impl();
  if (impl.storage->portioned) return write_portion(op, impl, value);
  if (const Tensor original = part_of_original(op, impl); original.defined()) {
    const GradMode off(false);
    assign(op, original, cast(value, original.dtype()));
  }
  const TensorPtr& base = base_or_itself(target.impl());
  if (!r.builder.tracking || (!value.node().tracked && !base->has_own_history() && !impl.has_own_history()))
    return write_elements(r, impl, value);

  const Steps steps = steps_of(impl.view, length_of(base->view));
  const ir::Value all = own_node(r, steps.empty() ? value : put_through(bound_value(r, base), steps, value));
  write_elements(r, impl, value, base->view ? ir::Value() : all);
  set_history(r, base, all);
  ++base->histories;
}

}  // namespace warmfuse::runtime
