#include "passes/batch/ways.h"

#include <algorithm>

#include "ir/queries.h"

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

/// From the first axis that a Broadcast stretches to the last.
Along stretched_axes(const Shape& from, const Shape& to) {
  Along axes{.first = 0, .last = to.size()};
  while (axes.first < axes.last && from[axes.first] == to[axes.first]) ++axes.first;
  while (axes.first < axes.last && from[axes.last - 1] == to[axes.last - 1]) --axes.last;
  return axes;
}

/// Whether the parts of `axis` lie end to end, and are more than parts of one example's features.
bool acts_as_rows(const Shape& shape, std::int64_t axis) {
  return shape.product(0, axis) == 1 && axis + 1 < shape.size();
}

bool is_window(const Node& node, const Shape& from) {
  if (node.origin.saving == Saving::Keep) return false;
  switch (node.op) {
    case Op::Alias:
    case Op::Reshape: return true;
    case Op::Broadcast: {
      const std::int64_t last = stretched_axes(from, node.shape).last;
      return last < from.size() && from.product(0, last) == 1;
    }
    case Op::Slice: {
      // A part of a vector of reals is a part of one example's features, such as a gate, and a view of the batch.
      const auto [axis, start, step] = node.attrs.as<attr::Slice>();
      return step == 1 && from.product(0, axis) == 1 &&
             (acts_as_rows(from, axis) || node.shape[axis] == 1 || !is_floating(node.dtype));
    }
    default: return false;
  }
}

}  // namespace

std::string_view to_string(Obstacle obstacle) {
  switch (obstacle) {
    case Obstacle::None: break;
    case Obstacle::Size: return "it is large, empty or has many dimensions";
    case Obstacle::NoRule: return "it has no batching rule";
    case Obstacle::Write: return "it writes or reads a part of a tensor that is changed in place";
    case Obstacle::Optimizer: return "it belongs to an optimizer";
    case Obstacle::Parameter: return "it converts a parameter, once for all examples";
    case Obstacle::Observed: return "a gradient starts or ends at it";
  }
  return "no other op is like it and ready at the same time";
}

Way way_for_shapes(const Node& node, const Shape& from) {
  if (node.shape.empty()) return Way::Stack;
  if (kind(node.op) == OpKind::Elementwise) return Way::Rows;
  const auto off_rows = [](std::int64_t axis, Way otherwise = Way::Stack) { return axis > 0 ? Way::Rows : otherwise; };
  const auto axis = [&] { return node.attrs.as<attr::Axis>().axis; };
  const auto moving_rows = [&](Way way) { return acts_as_rows(from, axis()) ? way : off_rows(axis(), way); };
  if (kind(node.op) == OpKind::Reduction) {
    const bool adds_rows = node.op == Op::Sum && from[0] <= max_summed_rows;
    return off_rows(node.attrs.as<attr::Axes>().first, adds_rows ? Way::RowSum : Way::Stack);
  }
  switch (node.op) {
    case Op::Alias:
    case Op::Graft:
    case Op::Broadcast:
    case Op::Check: return Way::Rows;
    case Op::Permute: return node.attrs.as<attr::Order>().values[0] == 0 ? Way::Rows : Way::Stack;
    case Op::Slice: return off_rows(node.attrs.as<attr::Slice>().axis);
    case Op::Argsort: return off_rows(node.attrs.as<attr::Sort>().axis);
    case Op::Cumsum: return off_rows(axis());
    case Op::Concat: return moving_rows(Way::Join);
    case Op::Gather: return moving_rows(Way::Lookup);
    case Op::ScatterAdd: return moving_rows(Way::Scatter);
    case Op::Matmul: return node.shape.size() > 2 ? Way::Rows : Way::Stack;
    default: return Way::Stack;
  }
}

std::optional<Along> along_of(const Node& node, const Shape& from, Way way) {
  const std::int64_t rank = node.shape.size();
  if (kind(node.op) == OpKind::Reduction) {
    const auto [first, last] = node.attrs.as<attr::Axes>();
    // A short segment is filled up with its last element, which would take a share of a maximum's gradient.
    const bool segments = (node.op == Op::Sum || !node.tracked) && from.product(first, last) <= max_summed_rows;
    return segments || way == Way::Rows ? std::optional(Along{first, last, segments}) : std::nullopt;
  }
  if (way != Way::Rows) return std::nullopt;
  if (kind(node.op) == OpKind::Elementwise || has(node.op, KeepsValue)) return Along{rank, rank};
  switch (node.op) {
    case Op::Broadcast: {
      const auto [first, last, _] = stretched_axes(from, node.shape);
      const bool is_one_run = from.product(first, last) == 1 && node.shape.product(first, last) <= max_summed_rows;
      return is_one_run ? std::optional(Along{first, last, true}) : std::nullopt;
    }
    case Op::Slice: return Along{node.attrs.as<attr::Slice>().axis, rank};
    case Op::Concat:
    case Op::Cumsum: return Along{node.attrs.as<attr::Axis>().axis, rank};
    default: return std::nullopt;
  }
}

Verdict way_of(const Program& program, const Node& node) {
  if (node.origin.role == Role::Optimizer) return {Way::Alone, Obstacle::Optimizer};
  if (node.op == Op::Put) return {Way::Alone, Obstacle::Write};
  if (!is_self_contained(node.op) || node.op == Op::TableRows) return {Way::Alone, Obstacle::NoRule};
  const auto is_odd = [](const Node& each) { return each.shape.numel() == 0 || each.shape.size() == max_rank; };
  if (is_odd(node) || std::ranges::any_of(node.inputs, [&](Id input) { return is_odd(program[input]); }))
    return {Way::Alone, Obstacle::Size};
  const Shape& from = program[node.inputs[0]].shape;
  return {is_window(node, from) ? Way::Window : way_for_shapes(node, from)};
}

}  // namespace warmfuse::passes::batch
