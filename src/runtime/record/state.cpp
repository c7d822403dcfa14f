#include "jit/backend.h"
#include "runtime/record/alias.h"
#include "runtime/record/binding.h"
#include "runtime/record/portion.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::runtime {
namespace {

void fill(const Array& array, Scalar value) {
  const Array on_host = array.device.is_cpu() ? array : Array::allocate(array.dtype, array.shape);
  for (std::int64_t at = 0; at < array.bytes(); at += size_of(array.dtype)) {
    store_element(on_host.data() + at, array.dtype, value);
  }
  if (!array.device.is_cpu()) array.overwrite_with(on_host);
}

/// Whether it is a snapshot, or a view that repeats elements or that nobody shares a storage with.
bool is_better_alone(const TensorImpl& tensor) {
  if (!tensor.storage->original.expired()) return true;
  if (!tensor.view) return false;
  const bool owns_base = tensor.base.use_count() == 1 && tensor.base->storage == tensor.storage;
  return repeats_elements(tensor.view) ||
         (tensor.storage.use_count() == (owns_base ? 2 : 1) && !tensor.storage->shares_memory());
}

}  // namespace

Tensor make_state(const Shape& shape, DType dtype, Scalar value, Device device) {
  forbid_replay("it creates a module or an optimizer");
  Tensor state = make_tensor(Array::allocate(dtype, shape, device));
  const Array& array = state.impl()->storage->array;
  if (encode(value, dtype) == 0) {
    array.buffer->zero();
  } else {
    fill(array, value);
  }
  // Behind a failure its first updates would be held back, and it would silently keep this value.
  array.buffer->set_origin(exec::backend_of(device).next_run());
  state.impl()->storage->pinned = true;
  return state;
}

void pin(const Tensor& tensor) {
  forbid_replay("it creates a module or an optimizer");
  TensorImpl& impl = usable("pin", tensor);
  if (impl.storage->portioned) return pin_portion(tensor);
  if (impl.storage->is_pending()) end_segment("");
  if (is_better_alone(impl)) {
    end_segment("");
    update_history(tensor);
    move_to(impl, std::make_shared<Storage>(array_of("pin", tensor)), nullptr);
  }
  Storage& storage = *impl.storage;
  const Array& array = storage.array;
  // Another storage may be pinned to the same buffer.
  const bool is_borrowed = !storage.pinned && (array.buffer.use_count() > 1 || array.buffer->is_shared());
  if (!storage.shares_memory() && (is_borrowed || !array.is_dense() || array.buffer->size() > array.bytes())) {
    end_segment("");  // The recording may know the old layout.
    storage.array = array.dense_copy();
  }
  storage.pinned = true;
  impl.touch();
}

void set_state(const Tensor& state, Scalar value) {
  const Array& array = impl_of("set_state", state).storage->array;
  if (recording().depth == 0 && array.buffer.use_count() == 1) return fill(array, value);
  const GradMode off(false);
  with_recording([&] { assign("set_state", state, runtime_scalar(value, array.dtype, array.shape)); });
}

Tracked::Tracked(std::string_view what, double value)
    : cell_(std::make_shared<Cell>(Cell{.what = std::string(what), .value = value, .probe = {}})) {}

Tracked::Tracked(std::string_view what, std::function<double()> probe) : Tracked(what, 0.0) {
  cell_->probe = std::move(probe);
}

void Tracked::watch() const {
  if (CaptureListener* const watcher = recording().watcher) watcher->note_read(cell_);
}

double Tracked::get() const {
  watch();
  return cell_->current();
}

void Tracked::set(double value) {
  if (get() == value) return;
  forbid_replay(fmt::format("it changes {}", cell_->what));
  cell_->value = value;
}

}  // namespace warmfuse::runtime
