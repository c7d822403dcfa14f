#include "jit/cuda/backend.h"
#include "runtime/recorder.h"
#include "runtime/watcher.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {
namespace {

void fill(const Array& array, Scalar value) {
  const Array on_host = array.device.is_cpu() ? array : Array::allocate(array.dtype, array.shape);
  for (std::int64_t at = 0; at < array.bytes(); at += size_of(array.dtype)) {
    store_element(on_host.data() + at, array.dtype, value);
  }
  if (array.device.is_cuda()) array.overwrite_with(on_host);
}

}  // namespace

Tensor make_state(const Shape& shape, DType dtype, Scalar value, Device device) {
  forbid_replay("it creates a module or an optimizer");
  Tensor state = make_tensor(Array::allocate(dtype, shape, device));
  const Array& array = state.impl()->array;
  if (encode(value, dtype) == 0) {
    array.buffer->zero();
  } else {
    fill(array, value);
  }
  // Behind a failure its first updates would be held back, and it would silently keep this value.
  if (device.is_cuda()) array.buffer->set_origin(exec::cuda::next_run(device));
  state.impl()->pinned = true;
  return state;
}

void pin(const Tensor& tensor) {
  forbid_replay("it creates a module or an optimizer");
  const Array& array = array_of("pin", tensor);
  TensorImpl& impl = *tensor.impl();
  // Another tensor may be pinned to the same buffer.
  const bool is_borrowed = !impl.pinned && (array.buffer.use_count() > 1 || array.buffer->is_shared());
  if (!impl.shares_memory() && (is_borrowed || !array.is_dense() || array.buffer->size() > array.bytes())) {
    end_segment("");  // The recording may know the old layout.
    Array dense = Array::allocate(array.dtype, array.shape);
    tensor.read(array.dtype, {dense.data(), static_cast<std::size_t>(dense.bytes())});
    impl.array = dense.on(array.device);
  }
  impl.pinned = true;
  impl.is_view = false;
  impl.touch();
}

void set_state(const Tensor& state, Scalar value) {
  const Array& array = impl_of("set_state", state).array;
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
  if (Watcher* const watcher = recording().watcher) watcher->note_read(cell_);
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
