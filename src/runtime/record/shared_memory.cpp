#include "warmfuse/shared_memory.h"

#include <algorithm>
#include <cstdint>

#include "ir/layout.h"
#include "jit/backend.h"
#include "runtime/record/recorder.h"
#include "support/error.h"

namespace warmfuse {

using namespace runtime;

namespace {

void check_layout(std::string_view op, const SharedMemory& memory) {
  bool valid = memory.shape.size() == memory.strides.size();
  std::int64_t count = size_of(memory.dtype);
  double extent = 0;
  for (int axis = 0; valid && axis < memory.shape.size(); ++axis) {
    const std::int64_t size = memory.shape[axis];
    valid = size >= 0 && !__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count);
    if (size > 1) extent += static_cast<double>(size - 1) * std::abs(static_cast<double>(memory.strides[axis]));
  }
  constexpr double address_space = 0x1p56;
  if (!valid || extent > address_space)
    fail("{}: the shape {} with strides {} is not valid", op, memory.shape, memory.strides);
  if (memory.data == nullptr && memory.shape.numel() > 0) fail("{}: the address is null", op);
}

Array array_in(std::string_view op, const SharedMemory& memory) {
  check_layout(op, memory);
  if (memory.shape.numel() == 0) return Array::allocate(memory.dtype, memory.shape, memory.device);
  Array array{.dtype = memory.dtype,
              .device = memory.device,
              .shape = memory.shape,
              .strides = ir::normalised_strides(memory.shape, memory.strides)};
  const ir::Reach reach = ir::reach_of(array.shape, array.strides);
  array.byte_offset = reach.before * size_of(array.dtype);
  // A buffer starts aligned as its device's kernels assume, so that the offset tells whether they can read the array.
  const exec::Backend& backend = exec::backend_of(memory.device);
  array.byte_offset += (exec::address_of(memory.data) - array.byte_offset) & (backend.input_alignment - 1);
  array.buffer = std::make_shared<exec::Buffer>(static_cast<std::byte*>(memory.data) - array.byte_offset,
                                                array.byte_offset + reach.after * size_of(array.dtype),
                                                backend.borrow(memory.owner, memory.stream), memory.device);
  return array;
}

/// Only on the CPU can results be copied into place whatever the strides.
bool can_write_in_place(const Array& array) { return array.device.is_cpu() || array.is_dense(); }

/// Gives a storage memory that it keeps, and that no other value has.
void prepare_to_share(Storage& storage, const View& view) {
  end_segment("");  // The recording may know the old memory.
  const Array& array = storage.array;
  const bool is_plain = array.elements_are_apart() && can_write_in_place(array) && storage.window(view) &&
                        std::ranges::none_of(array.strides, [](auto stride) { return stride < 0; });
  if (!storage.pinned && (!is_plain || array.buffer->is_shared())) {
    storage.array = array.dense_copy();
  } else if (array.buffer.use_count() > 1) {
    storage.unshare();
  }
  storage.pinned = true;
  array.buffer->set_sharing(exec::Sharing::Lent);
}

}  // namespace

bool can_share(const SharedMemory& memory) {
  return reinterpret_cast<std::uintptr_t>(memory.data) % size_of(memory.dtype) == 0;
}

Tensor from_memory(const SharedMemory& memory) {
  forbid_replay("it takes memory from another library; pass that tensor as an argument");
  if (!can_share(memory)) fail("from_memory: the address is not a multiple of the size of {}", memory.dtype);
  Tensor tensor = make_tensor(array_in("from_memory", memory));
  Storage& storage = *tensor.impl()->storage;
  storage.pinned = true;
  storage.set_nominal_strides(storage.array.strides);
  if (!can_write_in_place(storage.array)) storage.unwritable = "shared memory on a GPU that is not contiguous";
  if (memory.read_only || !storage.array.elements_are_apart())
    storage.unwritable = "shared memory that is read-only or overlaps itself";
  return tensor;
}

Tensor copy_from_memory(const SharedMemory& memory) {
  return tensor_of(array_in("copy_from_memory", memory).dense_copy().on(default_device()));
}

SharedMemory share_memory(const Tensor& tensor, std::optional<void*> stream) {
  constexpr std::string_view op = "share_memory";
  if (impl_of(op, tensor).storage->portioned) {
    const Tensor whole = make_tensor(array_of(op, tensor));
    whole.impl()->storage->unwritable = "a gathered copy of a sharded tensor";
    return share_memory(whole, stream);
  }
  array_of(op, tensor);  // It may be pending.
  const TensorImpl& impl = *tensor.impl();
  Storage& storage = *impl.storage;
  if (!storage.shares_memory()) {
    prepare_to_share(storage, impl.view);
  } else if (const Recording& r = recording();
             r.runs_users_code() && r.input_of.contains(&storage) && !storage.array.buffer->may_change()) {
    end_segment("");  // The recording has not copied what it read, as nobody could write there until now.
  }
  const Array array = array_of(op, tensor);
  // A write would be lost on a copy, and would not go on from a snapshot to its original.
  const bool takes_writes = is_writable(impl) && array.buffer == storage.array.buffer && storage.original.expired();
  std::shared_ptr<const void> owner = exec::backend_of(array.device).lend(array.buffer->keep_alive(), stream);
  array.check_computed();
  return {.data = array.data(),
          .dtype = array.dtype,
          .shape = array.shape,
          .strides = array.strides,
          .read_only = !takes_writes,
          .owner = std::move(owner),
          .device = array.device,
          .stream = stream};
}

}  // namespace warmfuse
