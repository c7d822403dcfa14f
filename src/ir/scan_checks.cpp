#include "ir/scan_checks.h"

namespace warmfuse::ir {
namespace {

Value passes_check(Value x, const attr::Check& check) {
  const Value zero = constant_like(x, 0);
  if (check.kind != attr::Check::Kind::Index)
    return apply(Op::Or, {apply(Op::Less, {x, zero}), apply(Op::Less, {zero, x})});
  const Value below = apply(Op::Less, {x, constant_like(x, check.bound)});
  const Value within = apply(Op::And, {apply(Op::LessEqual, {zero, x}), below});
  return apply(Op::Or, {within, apply(Op::Equal, {x, constant_like(x, check.exempt)})});
}

/// For each turn, as [turns, 1]: whether all checks passed in the turns before it.
Value turns_reached(std::span<const StackedCheck> checks) {
  const std::int64_t count = checks[0].stack.shape()[0];
  const Value turns = checks[0].stack.builder->iota({count, 1});
  Value failing = constant_like(turns, count);
  for (const auto& [stack, check] : checks) {
    const Value own = select(passes_check(stack, check), constant_like(stack, count), broadcast(turns, stack.shape()));
    failing = apply(Op::Minimum, {failing, reduce(Op::Min, own, {1})});
  }
  return apply(Op::LessEqual, {turns, broadcast(reduce(Op::Min, failing, {0}), turns.shape())});
}

}  // namespace

Value harmless(Value x, const attr::Check& check) {
  if (check.kind != attr::Check::Kind::Index) return x;
  const Value passes = passes_check(x, check);
  return select(passes, x, constant_like(x, 0));
}

void check_turns(std::span<const StackedCheck> checks) {
  const Value reached = checks.size() > 1 ? turns_reached(checks) : Value();
  for (auto [stack, check] : checks) {
    if (reached) {
      const Value passing = constant_like(stack, check.kind == attr::Check::Kind::Index ? check.exempt : 1);
      stack = select(broadcast(reached, stack.shape()), stack, passing);
    }
    stack.builder->add(Op::Check, {stack.id}, check);
  }
}

}  // namespace warmfuse::ir
