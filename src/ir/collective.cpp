#include "ir/collective.h"

#include <algorithm>

#include "support/error.h"

namespace warmfuse::ir {

Ranks Ranks::of(const Node& node) {
  const Shape& a = node.attrs;
  return {.group = a[0], .size = a[1], .rank = a[2], .peer = a[3], .label = a[4], .early = a[5] != 0};
}

Shape exchanged_shape(Op op, const Shape& operand, const Ranks& ranks) {
  if (op == Op::AllGather) return operand.with(0, operand[0] * ranks.size);
  if (op == Op::ReduceScatter) return operand.with(0, operand[0] / ranks.size);
  return op == Op::Send ? Shape() : operand;
}

Value collective(Op op, Value x, Ranks ranks) {
  const Shape shape = exchanged_shape(op, x.shape(), ranks);
  if (op == Op::Replicate || x.shape().numel() > 0) return x.builder->add(op, x.dtype(), shape, {x.id}, ranks.attrs());
  // The ranks still have to agree, so zeros travel in its place, and the gradient passes through those.
  ranks.label = intern("in place of an empty tensor");
  const Value zero = reduce(Op::Sum, reshape(x, {0}), {0});
  const Value done = collective(op, op == Op::ReduceScatter ? broadcast(zero, {ranks.size}) : zero, ranks);
  return op == Op::Send ? done : reshape(slice(done, 0, 0, 0), shape);
}

Value collective_derivative(Value result, Value grad) {
  const Op op = result.node().op;
  const Ranks ranks = Ranks::of(result.node());
  const Shape operand = result.builder->program[result.node().inputs[0]].shape;
  const auto through = [&](Op next, Value x) { return collective(next, x, ranks); };
  switch (op) {
    case Op::Replicate: return through(Op::AllReduce, grad);
    case Op::AllReduce: return through(Op::Replicate, grad);
    case Op::AllGather: return slice(through(Op::Replicate, grad), 0, ranks.rank * operand[0], operand[0]);
    case Op::ReduceScatter: return through(Op::Replicate, through(Op::AllGather, grad));
    case Op::FromRoot: {
      // A selection on every rank, so that all have the same history.
      const Value is_root = result.builder->constant(ranks.rank == ranks.peer, DType::Bool, operand);
      const Value shared = through(Op::Replicate, grad);
      return select(is_root, shared, constant_like(grad, 0));
    }
    case Op::Send: return through(Op::Receive, broadcast(grad, operand));
    case Op::Receive: return broadcast(through(Op::Send, grad), operand);
    default: internal_error("{} is no collective", info(op).name);
  }
}

bool has_exchange(const Program& program) { return std::ranges::any_of(program.nodes, is_exchange, &Node::op); }

}  // namespace warmfuse::ir
