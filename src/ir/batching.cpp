#include "ir/batching.h"

#include "ir/layout.h"

namespace warmfuse::ir {
namespace {

/// `attrs`, with each axis that they name one further on.
Attributes behind_batch_axis(const Attributes& attrs) {
  const auto next_axis = [](auto fields) {
    ++fields.axis;
    return Attributes(fields);
  };
  switch (attrs.tag()) {
    case attr::Tag::Axis: return next_axis(attrs.as<attr::Axis>());
    case attr::Tag::Slice: return next_axis(attrs.as<attr::Slice>());
    case attr::Tag::Put: return next_axis(attrs.as<attr::Put>());
    case attr::Tag::Sort: return next_axis(attrs.as<attr::Sort>());
    case attr::Tag::Axes: return attr::Axes{attrs.as<attr::Axes>().first + 1, attrs.as<attr::Axes>().last + 1};
    case attr::Tag::Order: {
      Shape order{0};
      for (const attr::Order example = attrs.as<attr::Order>(); const std::int64_t axis : example.values)
        order.push_back(axis + 1);
      return attr::Order{order};
    }
    default: return attrs;
  }
}

/// The examples of a stack of matrices as the rows of one, times a matrix that they share.
Value tall_product(Value stack, Value matrix) {
  const Shape shape = stack.shape();
  const Value product = wide_matmul(reshape(stack, {shape[0] * shape[1], shape[2]}), matrix);
  return reshape(product, shape.with(2, matrix.shape()[1]));
}

Value batch_matmul(const Node& node, const BatchOperand& a, const BatchOperand& b, std::int64_t size) {
  if (node.shape.size() == 2 && !b.is_stacked) return tall_product(stacked(a, size), b.value);
  if (node.shape.size() == 2 && !a.is_stacked) return transpose(tall_product(transpose(b.value), transpose(a.value)));
  const Value left = stacked(a, size);
  const Value right = stacked(b, size);
  // Outer and inner products, such as one example's gradient of a weight, are loops: a tile would be all edges.
  const Shape shape = node.shape.inserted(0, size);
  const auto widen = [&](Value x) { return cast(x, node.dtype); };
  if (left.shape().back() == 1) {
    const Value columns = broadcast(widen(left), shape);
    return columns * broadcast(widen(right), shape);
  }
  if (shape[-1] != 1 || shape[-2] != 1) return wide_matmul(left, right);
  const Value row = widen(left);
  return reduce(Op::Sum, row * widen(transpose(right)), {shape.size() - 1});
}

/// All examples' indices go end to end, so that neither a table nor its gradient is repeated for each.
Value gather_from_shared(Value table, Value indices, std::int64_t axis) {
  const std::int64_t size = indices.shape()[0];
  const Shape example = indices.shape().erased(0);
  Shape order;
  for (int i = 1; i <= example.size(); ++i) order.push_back(i);
  order = order.inserted(axis, 0);
  const Value joined = reshape(permute(indices, order), example.with(axis, size * example[axis]));
  return permute(reshape(gather(table, joined, axis), example.inserted(axis, size)), inverse_permutation(order));
}

}  // namespace

Value stacked(const BatchOperand& operand, std::int64_t size) {
  const Value x = operand.value;
  if (operand.is_stacked) return x;
  const Shape shape = x.shape().inserted(0, size);
  // Passes and derivatives recognise a number only as such, and not behind views.
  const Op op = x.node().op;
  if (has(op, Uniform) && !x.node().tracked) return x.builder->add(op, x.dtype(), shape, {}, x.node().attrs);
  return broadcast(x, shape);
}

Value batch(Builder& builder, const Node& node, std::span<const BatchOperand> operands, std::int64_t size) {
  const auto same_op = [&] {
    IdList inputs;
    for (const BatchOperand& operand : operands) inputs.push_back(stacked(operand, size).id);
    return builder.add(node.op, node.dtype, node.shape.inserted(0, size), std::move(inputs),
                       behind_batch_axis(node.attrs));
  };
  if (kind(node.op) == OpKind::Elementwise || kind(node.op) == OpKind::Reduction) return same_op();

  switch (node.op) {
    case Op::Gather:
      if (!operands[0].is_stacked)
        return gather_from_shared(operands[0].value, stacked(operands[1], size), node.attrs.as<attr::Axis>().axis);
      [[fallthrough]];
    case Op::Random:
    case Op::Alias:
    case Op::Graft:
    case Op::Reshape:
    case Op::Permute:
    case Op::Broadcast:
    case Op::Slice:
    case Op::Concat:
    case Op::Put:
    case Op::ScatterAdd:
    case Op::Cumsum:
    case Op::Argsort:
    case Op::Check: return same_op();
    case Op::Matmul: return batch_matmul(node, operands[0], operands[1], size);
    default: return {};  // Other sources are the same for all examples; and what ranks exchange has a fixed shape.
  }
}

}  // namespace warmfuse::ir
