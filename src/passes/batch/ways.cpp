#include "passes/batch/ways.h"

#include <algorithm>

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

// Rows are added one by one, so more of them would let a float sum drift from the blocked one.
constexpr std::int64_t max_summed_rows = 512;

bool is_window(const Node& node, const Shape& from) {
  if (node.origin.saving == Saving::Keep) return false;
  switch (node.op) {
    case Op::Alias:
    case Op::Reshape: return true;
    case Op::Broadcast: return from.size() > 1 && width_of(from) == width_of(node.shape);
    case Op::Slice: {
      // A part of a vector of reals is a part of one example's features, such as a gate, and a view of the batch.
      const auto [axis, start, step] = node.attrs.as<attr::Slice>();
      return axis == 0 && step == 1 && (from.size() > 1 || node.shape[0] == 1 || !is_floating(node.dtype));
    }
    default: return false;
  }
}

bool has_batching_rule(Op op) {
  return !is_collective(op) && !is_region(op) && !has(op, FurtherResult) && op != Op::Scan && op != Op::Replicate &&
         op != Op::TableRows && op != Op::Backward && op != Op::Gradient;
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
    case Op::Concat: return off_rows(axis(), Way::Join);
    case Op::Gather: return off_rows(axis(), Way::Lookup);
    case Op::ScatterAdd: return off_rows(axis(), Way::Scatter);
    case Op::Matmul: return node.shape.size() > 2 ? Way::Rows : Way::Stack;
    default: return Way::Stack;
  }
}

Verdict way_of(const Program& program, const Node& node) {
  if (node.origin.role == Role::Optimizer) return {Way::Alone, Obstacle::Optimizer};
  if (node.op == Op::Put) return {Way::Alone, Obstacle::Write};
  if (!has_batching_rule(node.op)) return {Way::Alone, Obstacle::NoRule};
  const auto is_odd = [](const Node& each) { return each.shape.numel() == 0 || each.shape.size() == max_rank; };
  if (is_odd(node) || std::ranges::any_of(node.inputs, [&](Id input) { return is_odd(program[input]); }))
    return {Way::Alone, Obstacle::Size};
  const Shape& from = program[node.inputs[0]].shape;
  return {is_window(node, from) ? Way::Window : way_for_shapes(node, from)};
}

}  // namespace warmfuse::passes::batch
