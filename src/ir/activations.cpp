#include "ir/activations.h"

#include <numbers>

namespace warmfuse::ir {

Value unless_at_most_zero(Value x, Value value) {
  return select(apply(Op::LessEqual, {x, constant_like(x, 0)}), constant_like(value, 0), value);
}

bool is_relu(const Program& program, Id id) {
  const Node& node = program[id];
  if (node.op != Op::Select) return false;
  const Node& condition = program[node.inputs[0]];
  const auto is_zero = [&](Id operand) {
    return program[operand].op == Op::Constant && program[operand].attrs.as<attr::Constant>().bits == 0;
  };
  return condition.op == Op::LessEqual && condition.inputs[0] == node.inputs[2] && is_zero(condition.inputs[1]) &&
         is_zero(node.inputs[1]);
}

bool is_relu_by_result(const Program& program, Id id) {
  if (!is_relu(program, id)) return false;
  const auto ends_in_broadcast = [&](Id value, Op op) {
    return program[value].op == op && program[program[value].inputs[1]].op == Op::Broadcast;
  };
  Id scaled = program[id].inputs[2];
  if (ends_in_broadcast(scaled, Op::Add)) scaled = program[scaled].inputs[0];
  return !ends_in_broadcast(scaled, Op::Mul) || !program[program[scaled].inputs[1]].tracked;
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
Value tanh_gelu(Value x) {
  constexpr double slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * apply(Op::Sigmoid, {x * (x * x * (slope * 0.044715) + slope)});
}

}  // namespace warmfuse::ir
