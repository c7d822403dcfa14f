#include "ir/collective.h"

#include <algorithm>

#include "support/error.h"

namespace warmfuse::ir {

Value collective(Op op, Value x, attr::Ranks ranks) {
  if (op == Op::Replicate || x.shape().numel() > 0) return x.builder->add(op, {x.id}, ranks);
  const Shape shape = result_type(x.builder->program, op, {x.id}, ranks).shape;
  // The ranks still have to agree, so zeros travel in its place, and the gradient passes through those.
  ranks.label = intern("in place of an empty tensor");
  const Value zero = reduce(Op::Sum, reshape(x, {0}), {0});
  const Value done = collective(op, op == Op::ReduceScatter ? broadcast(zero, {ranks.size}) : zero, ranks);
  return op == Op::Send ? done : reshape(slice(done, 0, 0, 0), shape);
}

Value collective_derivative(Value result, Value grad) {
  const Op op = result.node().op;
  const auto ranks = result.node().attrs.as<attr::Ranks>();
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
