#include "runtime/tensor/array.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "ir/layout.h"
#include "jit/caller.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

/// Runs of bytes at even steps.
struct Row {
  std::int64_t runs;
  std::int64_t bytes;
  std::int64_t to_step = 0;
  std::int64_t from_step = 0;

  void copy(std::byte* to, const std::byte* from) const {
    const auto copy_runs = [&](std::size_t size) {
      for (std::int64_t i = 0; i < runs; ++i) std::memcpy(to + i * to_step, from + i * from_step, size);
    };
    // With a constant size, the commonest elements move without a call.
    if (bytes == 4) return copy_runs(4);
    if (bytes == 8) return copy_runs(8);
    copy_runs(static_cast<std::size_t>(bytes));
  }
};

}  // namespace

Array Array::allocate(DType dtype, const Shape& shape, Device device) {
  Array array{.dtype = dtype, .device = device, .shape = shape, .strides = ir::dense_strides(shape)};
  array.buffer = std::make_shared<exec::Buffer>(std::max<std::int64_t>(array.bytes(), 1), device);
  return array;
}

bool Array::is_dense() const { return ir::is_dense(shape, strides); }

bool Array::elements_are_apart() const {
  if (is_dense()) return true;
  Shape order = Shape::filled(shape.size(), 0);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t axis) { return std::abs(strides[axis]); });
  std::int64_t span = 1;
  for (const std::int64_t axis : order) {
    if (shape[axis] == 1) continue;
    if (std::abs(strides[axis]) < span) return false;
    span += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  return true;
}

std::span<const std::byte> Array::extent() const {
  const ir::Reach reach = ir::reach_of(shape, strides);
  return {data() - reach.before * size_of(dtype), data() + reach.after * size_of(dtype)};
}

bool Array::is_copy_of(const Array& other) const {
  return dtype == other.dtype && shape == other.shape && strides == other.strides &&
         std::memcmp(extent().data(), other.extent().data(), extent().size()) == 0;
}

Array Array::dense_copy() const {
  if (!device.is_cpu() && is_dense()) return copy_to(device);
  Array dense = allocate(dtype, shape);
  dense.split = split;
  dense.overwrite_elements(on(Device::cpu()));
  return dense.on(device);
}

Array Array::copy_to(Device target) const {
  const ir::Reach reach = ir::reach_of(shape, strides);
  const std::int64_t before = reach.before * size_of(dtype);
  const std::int64_t after = reach.after * size_of(dtype);
  Array copy = *this;
  copy.device = target;
  copy.byte_offset = round_up(before, exec::gpu_input_alignment);
  const std::int64_t size = std::max<std::int64_t>(copy.byte_offset + after, 1);
  // What is uploaded may be data that a replay keeps.
  copy.buffer = std::make_shared<exec::Buffer>(target == device ? exec::memory_for_call(size, target)
                                                                : exec::Buffer(size, target));
  copy.buffer->copy_from(*buffer, byte_offset - before, copy.byte_offset - before, before + after);
  check_computed();  // Afterwards, as another thread may have been the one to hear of a failure.
  return copy;
}

void Array::overwrite_with(const Array& source) const {
  buffer->copy_from(*source.buffer, source.byte_offset, byte_offset, bytes());
}

void Array::overwrite_elements(const Array& source) const {
  buffer->note_write();
  const std::int64_t element = size_of(dtype);
  // Trailing dimensions that are dense on both sides move as one run, and the next makes a row of runs.
  int outer = shape.size();
  std::int64_t run = 1;
  for (; outer > 0; run *= shape[--outer]) {
    if (shape[outer - 1] != 1 && (strides[outer - 1] != run || source.strides[outer - 1] != run)) break;
  }
  Row row{.runs = 1, .bytes = run * element};
  if (outer > 0) {
    --outer;
    row = {shape[outer], run * element, strides[outer] * element, source.strides[outer] * element};
  }
  Shape index = Shape::filled(outer, 0);
  std::int64_t to = 0;
  std::int64_t from = 0;
  for (std::int64_t left = shape.numel(); left > 0; left -= run * row.runs) {
    row.copy(data() + to * element, source.data() + from * element);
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
