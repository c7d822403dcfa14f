#include "runtime/tensor/view.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/layout.h"

namespace warmfuse::runtime {
namespace {

using ir::Op;
using ir::Value;

Shape order_of(const ViewOp& step) { return step.attrs.as<ir::attr::Order>().values; }

/// A Slice's result before its axis is dropped.
Shape with_its_axis(const ViewOp& slice, const Shape& from) {
  return slice.shape.size() == from.size() ? slice.shape : from.with(slice.attrs.as<ir::attr::Slice>().axis, 1);
}

bool stretches(const ViewStep* step) {
  return step->op == Op::Broadcast && (!step->before || step->before->shape.numel() != step->shape.numel());
}

/// Finds each element's source by position. No op undoes a Broadcast of which a later step takes one copy.
Value put_by_position(Value whole, const Steps& steps, Value part) {
  ir::Builder& builder = *whole.builder;
  const Shape all{whole.shape().numel()};
  const Shape some{part.shape().numel()};
  Value positions = builder.iota(whole.shape());
  for (const ViewStep* step : steps) positions = (*step)(positions);
  const Value sources =
      scatter_add(builder.constant(-1, DType::Int64, all), reshape(positions, some), builder.iota(some) + 1, 0);
  const Value first = constant_like(sources, 0);
  const Value found = gather(reshape(part, some), ir::apply(Op::Maximum, {sources, first}), 0);
  return reshape(select(ir::apply(Op::Less, {sources, first}), reshape(whole, all), found), whole.shape());
}

}  // namespace

bool ViewOp::changes(const Shape& from) const {
  return op == Op::Permute ? !std::ranges::is_sorted(order_of(*this)) : shape != from;
}

std::optional<ViewOp> ViewOp::then(const ViewOp& next) const {
  if (op != next.op || op == Op::Broadcast) return std::nullopt;
  if (op == Op::Reshape) return next;
  if (op == Op::Permute) return ViewOp{op, next.shape, ir::attr::Order{ir::permuted(order_of(*this), order_of(next))}};
  const auto [axis, start, step] = attrs.as<ir::attr::Slice>();
  const auto inner = next.attrs.as<ir::attr::Slice>();
  const bool keeps_axis = step != 0;
  if (!keeps_axis || axis != inner.axis || next.shape.numel() == 0) return std::nullopt;
  return ViewOp{op, next.shape, ir::attr::Slice{axis, start + inner.start * step, step * inner.step}};
}

Value ViewOp::operator()(Value x) const {
  if (op == Op::Reshape) return reshape(x, shape);
  if (op == Op::Permute) return permute(x, order_of(*this));
  if (op == Op::Broadcast) return broadcast(x, shape);
  const auto [axis, start, step] = attrs.as<ir::attr::Slice>();
  return reshape(slice(x, axis, start, with_its_axis(*this, x.shape())[axis], step), shape);
}

std::optional<Placement> ViewOp::operator()(const Shape& from, Placement placement) const {
  Shape& strides = placement.strides;
  if (shape.numel() == 0) return Placement{.strides = ir::dense_strides(shape)};
  if (op == Op::Reshape) {
    const std::optional<Shape> found = ir::restride(from, strides, shape);
    if (!found) return std::nullopt;
    strides = *found;
  } else if (op == Op::Permute) {
    strides = ir::permuted(strides, order_of(*this));
  } else if (op == Op::Broadcast) {
    while (strides.size() < shape.size()) strides = strides.inserted(0, 0);
  } else {
    const auto [axis, start, step] = attrs.as<ir::attr::Slice>();
    placement.offset += start * strides[axis];
    strides = shape.size() < from.size() ? strides.erased(axis)
                                         : strides.with(axis, shape[axis] == 1 ? 0 : strides[axis] * step);
  }
  return placement;
}

ViewStep::ViewStep(const ViewOp& view_op, View earlier, const std::optional<Placement>& result, std::uint64_t made_in)
    : ViewOp(view_op), before(std::move(earlier)), placement(result), segment(made_in), length(length_of(before) + 1) {}

ViewStep::~ViewStep() {
  while (before.use_count() == 1) before = View(std::move(before->before));
}

Steps steps_of(const View& view, int skipped) {
  Steps steps(static_cast<std::size_t>(length_of(view) - skipped));
  const ViewStep* step = view.get();
  for (const ViewStep*& place : steps | std::views::reverse) place = std::exchange(step, step->before.get());
  return steps;
}

bool repeats_elements(const View& view) {
  if (!view || view->shape.numel() == 0) return false;
  if (!view->placement) return std::ranges::any_of(steps_of(view), stretches);
  for (int axis = 0; axis < view->shape.size(); ++axis) {
    if (view->shape[axis] > 1 && view->placement->strides[axis] == 0) return true;
  }
  return false;
}

Value put_through(Value whole, const Steps& steps, Value part) {
  if (part.shape().numel() == 0) return whole;
  // Undoing a slice costs all of its operand, so a long chain of them would cost the square of its length.
  constexpr std::ptrdiff_t most_slices = 16;
  if (std::ranges::count(steps, Op::Slice, &ViewStep::op) > most_slices) return put_by_position(whole, steps, part);
  std::vector<Value> operands;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const Value operand = operands.emplace_back(i == 0 ? whole : (*steps[i - 1])(operands.back()));
    if (steps[i]->op == Op::Broadcast && steps[i]->shape.numel() != operand.shape().numel())
      return put_by_position(whole, steps, part);
  }
  for (std::size_t i = steps.size(); i-- > 0;) {
    const ViewOp& step = *steps[i];
    const Shape from = operands[i].shape();
    if (step.op == Op::Slice) {
      const auto at = step.attrs.as<ir::attr::Slice>();
      part = put(operands[i], reshape(part, with_its_axis(step, from)), at.axis, at.start, at.step);
    } else {
      part = step.op == Op::Permute ? permute(part, ir::inverse_permutation(order_of(step))) : reshape(part, from);
    }
  }
  return part;
}

}  // namespace warmfuse::runtime
