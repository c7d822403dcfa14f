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
  const ir::Reach reach = ir::reach_of(shape, strides);
  const std::int64_t before = reach.before * size_of(dtype);
  const std::int64_t after = reach.after * size_of(dtype);
  Array copy = *this;
  copy.device = target;
  copy.byte_offset = round_up(before, exec::gpu_input_alignment);
  copy.buffer = std::make_shared<exec::Buffer>(std::max<std::int64_t>(copy.byte_offset + after, 1), target);
  copy.buffer->copy_from(*buffer, byte_offset - before, copy.byte_offset - before, before + after);
  check_computed();  // Afterwards, as another thread may have been the one to hear of a failure.
  return copy;
}

void Array::overwrite_with(const Array& source) const {
  buffer->copy_from(*source.buffer, source.byte_offset, byte_offset, bytes());
}

void Array::check_computed() const {
  if (buffer->is_void()) fail("this {}{} has no value, as an earlier call on {} failed", dtype, shape, device);
}

}  // namespace warmfuse::runtime
