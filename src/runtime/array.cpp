#include "runtime/array.h"

#include <algorithm>

#include "ir/layout.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::runtime {

Array Array::allocate(DType dtype, const Shape& shape, Device device) {
  Array array{.dtype = dtype, .device = device, .shape = shape, .strides = ir::dense_strides(shape)};
  array.buffer = std::make_shared<exec::Buffer>(std::max<std::int64_t>(array.bytes(), 1), device);
  return array;
}

bool Array::is_dense() const { return ir::is_dense(shape, strides); }

Array Array::copy_to(Device target) const {
  check_computed();
  // The bytes that the elements span on either side of the first.
  std::int64_t before = 0;
  std::int64_t after = shape.numel() == 0 ? 0 : size_of(dtype);
  for (int axis = 0; axis < shape.size() && after != 0; ++axis) {
    const std::int64_t reach = (shape[axis] - 1) * strides[axis] * size_of(dtype);
    (reach < 0 ? before : after) += std::abs(reach);
  }
  Array copy = *this;
  copy.device = target;
  copy.byte_offset = round_up(before, exec::gpu_input_alignment);
  copy.buffer = std::make_shared<exec::Buffer>(std::max<std::int64_t>(copy.byte_offset + after, 1), target);
  copy.buffer->copy_from(*buffer, byte_offset - before, copy.byte_offset - before, before + after);
  return copy;
}

void Array::overwrite_with(const Array& source) const {
  buffer->copy_from(*source.buffer, source.byte_offset, byte_offset, bytes());
}

void Array::check_computed() const {
  if (buffer->is_void()) fail("this {}{} has no value, as an earlier call on {} failed", dtype, shape, device);
}

}  // namespace warmfuse::runtime
