#include "ir/batching.h"

#include <algorithm>

#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/layout.h"
#include "ir/scan.h"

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

/// The order that moves the first axis of a stack to just before what is `axis` of each example.
Shape examples_before(std::int64_t axis, int rank) {
  Shape order;
  for (int i = 1; i < rank; ++i) order.push_back(i);
  return order.inserted(axis, 0);
}

/// The examples of a stack of matrices as the rows of one, times a matrix that they share.
Value tall_product(Value stack, Value matrix) {
  const Value product = wide_matmul(join_examples(stack, 0), matrix);
  return reshape(product, stack.shape().with(2, matrix.shape()[1]));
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
  const Shape order = examples_before(axis, indices.rank());
  const Value taken = gather(table, join_examples(indices, axis), axis);
  return permute(reshape(taken, permuted(indices.shape(), order)), inverse_permutation(order));
}

/// A body in which the carries and the `stacked` operands have all examples. Its further outputs are the nodes of the
/// old body, each for all examples, which is how a ScanStack finds its own.
BodyPtr batch_body(const Body& body, std::span<const BatchOperand> operands, std::int64_t size) {
  Builder inner;
  PerNode<BatchOperand> made;
  std::size_t inputs = 0;
  for (Node node : body.program.nodes) {
    std::vector<BatchOperand> own;
    for (Id& input : node.inputs) input = own.emplace_back(made[input]).value.id;
    inner.origin = node.origin;
    inner.tracking = node.tracked;
    const bool is_input = node.op == Op::Input;
    const bool is_stacked = is_input ? inputs < body.carried || operands[inputs].is_stacked
                                     : std::ranges::any_of(own, &BatchOperand::is_stacked);
    inputs += is_input ? 1 : 0;
    if (is_input && is_stacked) {
      node.shape = node.shape.inserted(0, size);
      node.attrs = attr::Strides{dense_strides(node.shape)};
    }
    const Value value = is_stacked && !is_input ? batch(inner, node, own, size) : inner.append(std::move(node));
    made.push_back({.value = value, .is_stacked = is_stacked});
  }

  inner.tracking = true;
  std::vector<Id> outputs;
  outputs.reserve(body.carried + body.program.nodes.size());
  for (std::size_t i = 0; i < body.carried; ++i) outputs.push_back(stacked(made[body.program.outputs[i]], size).id);
  for (Id id = 0; id < body.program.size(); ++id) outputs.push_back(stacked(made[id], size).id);
  inner.program.outputs = std::move(outputs);
  return make_body(std::move(inner.program), body.carried, body.scanned);
}

Value batch_scan(Builder& builder, const Node& node, std::span<const BatchOperand> operands, std::int64_t size) {
  std::vector<Value> given;
  for (const BatchOperand& operand : operands) {
    const Feed feed = node.body->feed(given.size());
    Value value = feed == Feed::Carried ? stacked(operand, size) : operand.value;
    if (feed == Feed::Scanned && operand.is_stacked) value = join_examples(value, 1);
    given.push_back(value);
  }
  return scan(builder, batch_body(*node.body, operands, size), given, node.attrs.as<attr::Scan>());
}

Value batch_stack(const Node& node, Value scan, std::int64_t size) {
  const Value stack = stack_of(scan, scan.node().body->further_outputs()[number_of(node)]);
  return permute(by_turn(stack, {size, node.shape[1]}), {1, 0, 2});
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

Value join_examples(Value stack, std::int64_t axis) {
  const Shape shape = stack.shape();
  return reshape(permute(stack, examples_before(axis, shape.size())),
                 shape.erased(0).with(axis, shape[0] * shape[axis + 1]));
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
    case Op::GroupedMatmul: {
      const BatchOperand& b = operands[1];
      if (b.is_stacked || b.value.rank() != 3 || node.shape.size() != 2) return same_op();
      const Value a = stacked(operands[0], size);
      return grouped_matmul_by_shared(a, b.value, stacked(operands[2], size));
    }
    case Op::Convolution:
    case Op::ConvolutionImage:
    case Op::ConvolutionWeight: return batch_convolution(node, operands, size);
    case Op::Scan: return batch_scan(builder, node, operands, size);
    case Op::ScanCarry: return final_carry(operands[0].value, number_of(node));
    case Op::ScanStack: return batch_stack(node, operands[0].value, size);
    default: return {};  // Other sources are the same for all examples; and what ranks exchange has a fixed shape.
  }
}

}  // namespace warmfuse::ir
