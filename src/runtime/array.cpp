#include "runtime/array.h"

#include <algorithm>
#include <cstring>
#include <utility>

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

void Array::overwrite_elements(const Array& source) const {
  const std::int64_t count = shape.numel();
  const std::int64_t element = size_of(dtype);
  // Trailing dimensions that are dense on both sides move as one run.
  int outer = shape.size();
  std::int64_t run = 1;
  for (; outer > 0; run *= shape[--outer]) {
    if (shape[outer - 1] != 1 && (strides[outer - 1] != run || source.strides[outer - 1] != run)) break;
  }
  Shape index = Shape::filled(outer, 0);
  std::int64_t to = 0;
  std::int64_t from = 0;
  for (std::int64_t done = 0; done < count; done += run) {
    std::memcpy(data() + to * element, source.data() + from * element, static_cast<std::size_t>(run * element));
    for (int axis = outer - 1; axis >= 0; --axis) {
      to += strides[axis];
      from += source.strides[axis];
      if (++index[axis] < shape[axis]) break;
      to -= shape[axis] * strides[axis];
      from -= std::exchange(index[axis], 0) * source.strides[axis];
    }
  }
}

void Array::check_computed() const {
  if (buffer->is_void()) fail("this {}{} has no value, as an earlier call on {} failed", dtype, shape, device);
}

}  // namespace warmfuse::runtime
