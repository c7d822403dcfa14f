#include "passes/roll/joins.h"

#include <algorithm>
#include <cstdlib>

namespace warmfuse::passes::roll {
namespace {

using namespace ir;

/// A slice with a step of 1, whose elements a part has in their order. Without a base, the part is no such thing.
struct Window {
  Id base = no_id;
  std::int64_t axis = 0;
  std::int64_t start = 0;
  std::int64_t length = 0;
};

Window window_of(Value part, FunctionRef<bool(Id)> is_observed) {
  const Program& program = part.builder->program;
  for (Id id = part.id; program[id].op == Op::Reshape || program[id].op == Op::Slice; id = program[id].inputs[0]) {
    const Node& node = program[id];
    if (is_observed(id) || node.tracked != program[node.inputs[0]].tracked || node.shape.numel() == 0) break;
    if (node.op == Op::Reshape) continue;
    const auto [axis, start, step] = node.attrs.as<attr::Slice>();
    if (step != 1) break;
    return {.base = node.inputs[0], .axis = axis, .start = start, .length = node.shape[axis]};
  }
  return {};
}

/// The elements of `count` windows that lie `stride` apart, with a row for each.
Value rows_of(Builder& builder, const Window& first, std::int64_t count, std::int64_t stride) {
  const Value base = builder[first.base];
  const Shape shape = base.shape();
  const std::int64_t lowest = std::min(first.start, first.start + (count - 1) * stride);
  const Value all = slice(base, first.axis, lowest, count * first.length, std::abs(stride) / first.length);
  const std::int64_t outer = shape.product(0, first.axis);
  const std::int64_t inner = first.length * shape.product(first.axis + 1, shape.size());
  const Value by_window = outer == 1 ? all : permute(reshape(all, {outer, count, inner}), {1, 0, 2});
  const Value rows = reshape(by_window, {count, outer * inner});
  return stride > 0 ? rows : slice(rows, 0, count - 1, count, -1);
}

/// Parts of the given `shape`, which are the `rows`, end to end along `axis`.
Value end_to_end(Value rows, const Shape& shape, std::int64_t axis) {
  const std::int64_t count = rows.shape()[0];
  const std::int64_t outer = shape.product(0, axis);
  if (outer > 1) rows = permute(reshape(rows, {count, outer, shape.numel() / outer}), {1, 0, 2});
  return reshape(rows, shape.with(axis, count * shape[axis]));
}

}  // namespace

std::vector<Value> merge_slices(std::span<const Value> parts, std::int64_t axis, FunctionRef<bool(Id)> is_observed) {
  std::vector<Window> windows;
  windows.reserve(parts.size());
  for (const Value part : parts) windows.push_back(window_of(part, is_observed));

  std::vector<Value> merged;
  for (std::size_t first = 0, end = 1; first < parts.size(); first = end++) {
    const Window& head = windows[first];
    const std::int64_t stride = end < parts.size() ? windows[end].start - head.start : 0;
    const bool can_merge = head.base != no_id && (head.length == 1 ? stride != 0 : std::abs(stride) == head.length);
    while (can_merge && end < parts.size() && windows[end].base == head.base && windows[end].axis == head.axis &&
           windows[end].length == head.length && windows[end].start - windows[end - 1].start == stride) {
      ++end;
    }
    const auto count = static_cast<std::int64_t>(end - first);
    const Value part = parts[first];
    merged.push_back(count == 1 ? part : end_to_end(rows_of(*part.builder, head, count, stride), part.shape(), axis));
  }
  return merged;
}

}  // namespace warmfuse::passes::roll
