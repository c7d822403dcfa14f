#include "warmfuse/shared_memory.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "ir/layout.h"
#include "runtime/recorder.h"
#include "support/error.h"

namespace warmfuse {

using namespace runtime;

namespace {

/// Whether each dimension steps over all the finer ones, so that no two elements have one address.
bool elements_are_apart(const Array& array) {
  if (array.shape.numel() == 0) return true;
  Shape order = Shape::filled(array.shape.size(), 0);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t axis) { return std::abs(array.strides[axis]); });
  std::int64_t span = 1;
  for (const std::int64_t axis : order) {
    if (array.shape[axis] == 1) continue;
    if (std::abs(array.strides[axis]) < span) return false;
    span += (array.shape[axis] - 1) * std::abs(array.strides[axis]);
  }
  return true;
}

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
  if (memory.shape.numel() == 0) return Array::allocate(memory.dtype, memory.shape);
  Array array{
      .dtype = memory.dtype, .shape = memory.shape, .strides = ir::normalised_strides(memory.shape, memory.strides)};
  const ir::Reach reach = ir::reach_of(array.shape, array.strides);
  array.byte_offset = reach.before * size_of(array.dtype);
  array.buffer = std::make_shared<exec::Buffer>(static_cast<std::byte*>(memory.data) - array.byte_offset,
                                                array.byte_offset + reach.after * size_of(array.dtype), memory.owner);
  return array;
}

Array dense_copy_of(const Array& array) {
  Array dense = Array::allocate(array.dtype, array.shape);
  dense.overwrite_elements(array);
  return dense;
}

}  // namespace

bool can_share(const SharedMemory& memory) {
  return reinterpret_cast<std::uintptr_t>(memory.data) % size_of(memory.dtype) == 0;
}

Tensor from_memory(const SharedMemory& memory) {
  forbid_replay("it takes memory from another library; pass that tensor as an argument");
  if (!can_share(memory)) fail("from_memory: the address is not a multiple of the size of {}", memory.dtype);
  Tensor tensor = make_tensor(array_in("from_memory", memory));
  TensorImpl& impl = *tensor.impl();
  impl.pinned = true;
  impl.read_only = memory.read_only || !elements_are_apart(impl.array);
  return tensor;
}

Tensor copy_from_memory(const SharedMemory& memory) {
  return tensor_of(dense_copy_of(array_in("copy_from_memory", memory)).on(default_device()));
}

SharedMemory share_memory(const Tensor& tensor) {
  const Array& array = array_of("share_memory", tensor);
  if (!array.device.is_cpu())
    fail("share_memory: only the CPU's memory can be shared, and this is on {}; move it with to()", array.device);
  TensorImpl& impl = *tensor.impl();
  if (!impl.is_view && !impl.shares_memory()) {
    end_segment("");  // The recording may know the old memory.
    const bool is_plain =
        elements_are_apart(array) && std::ranges::none_of(array.strides, [](auto s) { return s < 0; });
    if (!impl.pinned && (!is_plain || array.buffer->is_shared())) {
      impl.array = dense_copy_of(array);
    } else if (array.buffer.use_count() > 1) {
      unshare(impl);
    }
    impl.pinned = true;
  }
  if (!impl.is_view && !array.buffer->is_shared()) array.buffer->set_sharing(exec::Sharing::Lent);
  return {.data = array.data(),
          .dtype = array.dtype,
          .shape = array.shape,
          .strides = array.strides,
          .read_only = impl.is_view || impl.read_only,
          .owner = array.buffer->keep_alive()};
}

}  // namespace warmfuse
