#include "runtime/io/box.h"

#include <algorithm>
#include <utility>

#include "ir/layout.h"

namespace warmfuse::safetensors {
namespace {

/// Counts through the first `axes` dimensions of a box. Returns false after the last position.
bool advance_in(const Box& box, int axes, Shape& position) {
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (++position[axis] < box.start[axis] + box.shape[axis]) return true;
    position[axis] = box.start[axis];
  }
  return false;
}

}  // namespace

Box Box::within(const Box& other) const {
  Box common = *this;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t end = std::min(start[axis] + shape[axis], other.start[axis] + other.shape[axis]);
    common.start[axis] = std::max(start[axis], other.start[axis]);
    common.shape[axis] = std::max<std::int64_t>(end - common.start[axis], 0);
  }
  return common;
}

std::vector<Box> slabs_of(DType dtype, const Shape& whole) {
  const Box all = Box::all_of(whole);
  if (all.is_empty()) return {};
  if (whole.empty()) return {all};
  const std::int64_t most = slab_bytes / size_of(dtype);
  Box slab = all;
  int axis = 0;
  while (whole.product(axis + 1, whole.size()) > most) slab.shape[axis++] = 1;
  const std::int64_t step = most / whole.product(axis + 1, whole.size());
  std::vector<Box> slabs;
  do {
    for (std::int64_t at = 0; at < whole[axis]; at += step) {
      slabs.push_back(
          {.start = slab.start.with(axis, at), .shape = slab.shape.with(axis, std::min(step, whole[axis] - at))});
    }
  } while (advance_in(all, axis, slab.start));
  return slabs;
}

void for_each_run(const Shape& whole, const Box& box, FunctionRef<void(std::int64_t first, std::int64_t count)> visit) {
  if (box.is_empty()) return;
  int axis = std::max(whole.size() - 1, 0);
  while (axis > 0 && box.shape[axis] == whole[axis]) --axis;
  const std::int64_t count = box.shape.product(axis, whole.size());
  Shape position = box.start;
  do {
    std::int64_t first = 0;
    for (int i = 0; i < whole.size(); ++i) first = first * whole[i] + position[i];
    visit(first, count);
  } while (advance_in(box, axis, position));
}

runtime::Array window_of(runtime::Array array, const Shape& origin, const Box& box) {
  for (int axis = 0; axis < origin.size(); ++axis)
    array.byte_offset += (box.start[axis] - origin[axis]) * array.strides[axis] * size_of(array.dtype);
  array.shape = box.shape;
  array.strides = ir::normalised_strides(box.shape, array.strides);
  return array;
}

runtime::Array array_in(std::shared_ptr<exec::Buffer> buffer, DType dtype, const Shape& shape) {
  return {.dtype = dtype, .shape = shape, .strides = ir::dense_strides(shape), .buffer = std::move(buffer)};
}

std::shared_ptr<exec::Buffer> passing_memory(std::int64_t bytes) {
  return std::make_shared<exec::Buffer>(exec::Buffer::unpooled(std::max<std::int64_t>(bytes, 1)));
}

}  // namespace warmfuse::safetensors
