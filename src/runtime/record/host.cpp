// Copying elements between tensors and the host's memory.

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/placement.h"

namespace warmfuse {

using runtime::Array;
using runtime::impl_of;

void Tensor::read_item(DType dtype, void* destination) const {
  if (impl_of("item", *this).shape().numel() != 1) fail("item: a tensor of shape {} is not a single element", shape());
  const Array array = runtime::array_of("item", *this).on(Device::cpu());
  store_element(destination, dtype, load_element(array.data(), array.dtype));
}

void Tensor::read(DType dtype, std::span<std::byte> destination) const {
  const std::int64_t count = impl_of("read", *this).shape().numel();
  if (std::ssize(destination) % size_of(dtype) != 0 || std::ssize(destination) / size_of(dtype) != count)
    fail("read: {}{} does not take the {} bytes that were given", dtype, shape(), destination.size());
  const Array array = runtime::array_of("to_vector", *this).on(Device::cpu());
  if (count == 0) return;
  if (array.dtype == dtype && array.is_dense()) {
    std::memcpy(destination.data(), array.data(), destination.size());
    return;
  }
  Shape index = Shape::filled(array.shape.size(), 0);
  std::int64_t offset = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    store_element(destination.data() + i * size_of(dtype), dtype,
                  load_element(array.data() + offset * size_of(array.dtype), array.dtype));
    for (int axis = index.size() - 1; axis >= 0; --axis) {
      offset += array.strides[axis];
      if (++index[axis] < array.shape[axis]) break;
      offset -= std::exchange(index[axis], 0) * array.strides[axis];
    }
  }
}

Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype) {
  std::int64_t extent = size_of(dtype);  // With empty dimensions counted as 1, as strides count them.
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent))
      fail("tensor: {} is not a valid shape", shape);
  }
  if (std::ssize(bytes) != shape.numel() * size_of(dtype)) {
    fail("tensor: {}{} has {} elements, but {} were given", dtype, shape, shape.numel(),
         static_cast<double>(bytes.size()) / static_cast<double>(size_of(dtype)));
  }
  Array array = Array::allocate(dtype, shape);
  if (dtype == DType::Bool) {
    std::ranges::transform(bytes, array.data(),
                           [](std::byte value) { return static_cast<std::byte>(value != std::byte{0}); });
  } else {
    std::ranges::copy(bytes, array.data());
  }
  return runtime::tensor_of(array.on(default_device()));
}

}  // namespace warmfuse
