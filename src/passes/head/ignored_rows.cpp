#include "passes/head/ignored_rows.h"

#include <algorithm>

#include "ir/queries.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// A row that is thrown away has a gradient of zero times what the row's derivative is. So it has no effect only if
/// that is finite, which this can tell of a cross entropy: from a bound on the logits, and on each other operand.
class IgnoredRowFinder {
 public:
  IgnoredRowFinder(const Program& program, const Head& head) : program_(program), head_(head), open_(program.size()) {}

  std::optional<IgnoredRows> find() {
    const auto is_open = [&](Id id) { return open_[id]; };
    for (const Id id : head_.nodes) {
      const Node& node = program_[id];
      if (id != head_.product && (std::ranges::none_of(node.inputs, is_open) || throws_away(id))) continue;
      if (!head_.uses[id].is_by_row() || (id != head_.product && !stays_finite(id))) return std::nullopt;
      found_.has_float16 = found_.has_float16 || node.dtype == DType::Float16;
      open_[id] = true;
    }
    if (found_.ignored == no_id || std::ranges::any_of(result_nodes(program_), is_open)) return std::nullopt;
    return found_;
  }

 private:
  bool is_given(Id id) const { return head_.uses[id].kind == LogitUse::Kind::None; }

  bool throws_away(Id id) {
    const Node& node = program_[id];
    if (node.op != Op::Select || head_.uses[id].kind != LogitUse::Kind::Narrow || !is_given(node.inputs[0]) ||
        !is_given(node.inputs[1])) {
      return false;
    }
    if (found_.ignored != no_id) return found_.ignored == node.inputs[0] && found_.rows == head_.uses[id].rows;
    found_.ignored = node.inputs[0];
    found_.rows = head_.uses[id].rows;
    return true;
  }

  /// Whether `id` is exp(x - max(x)), which is at most 1, and is 1 somewhere.
  bool is_power(Id id) const {
    if (program_[id].op != Op::Exp || program_[program_[id].inputs[0]].op != Op::Sub) return false;
    const IdList& terms = program_[program_[id].inputs[0]].inputs;
    const auto behind_views = [&](Id view) {
      while (program_[view].op == Op::Broadcast || program_[view].op == Op::Alias) view = program_[view].inputs[0];
      return view;
    };
    const Node& shift = program_[behind_views(terms[1])];
    return shift.op == Op::Max && behind_views(shift.inputs[0]) == behind_views(terms[0]);
  }

  bool stays_finite(Id id) {
    const Node& node = program_[id];
    const Node& first = program_[node.inputs[0]];
    // After the log, values are only added and scaled, so no derivative reads one that has no gradient itself.
    const bool cannot_fail =
        kind(node.op) == OpKind::Elementwise && (is_floating(first.dtype) || node.op == Op::Select);
    if (has_log_ && !node.tracked && cannot_fail) return true;
    if (node.op == Op::Exp) return !has_log_ && is_power(id);
    if (node.op == Op::Log) return has_log_ = first.op == Op::Sum && is_power(first.inputs[0]);
    if (kind(node.op) == OpKind::View || node.op == Op::Cast || node.op == Op::Neg) return is_floating(node.dtype);
    if (node.op == Op::Max) return !node.tracked;
    if (node.op == Op::Sum) return has_log_ || is_power(node.inputs[0]);
    if (node.op == Op::Select) return has_log_ && is_given(node.inputs[0]) && note_operands(node, 1);
    // Before the softmax, more terms than a bias and the shift could overflow.
    if (node.op == Op::Add || node.op == Op::Sub) return (has_log_ || ++early_sums_ <= 2) && note_operands(node, 0);
    if ((node.op != Op::Mul && node.op != Op::Div) || !has_log_ || !is_given(node.inputs[1])) return false;
    (node.op == Op::Mul ? found_.operands : found_.divisors).push_back(node.inputs[1]);
    return !program_[node.inputs[1]].tracked;
  }

  bool note_operands(const Node& node, std::size_t first) {
    for (const Id input : std::span(node.inputs).subspan(first)) {
      if (!open_[input] && !is_given(input)) return false;
      if (is_given(input) && !is_constant(program_[input], 0)) found_.operands.push_back(input);
    }
    return true;
  }

  const Program& program_;
  const Head& head_;
  /// The values that still depend on the rows that are thrown away.
  PerNode<bool> open_;
  IgnoredRows found_;
  bool has_log_ = false;
  int early_sums_ = 0;
};

/// The size of each distinct element.
Value sizes_of(Value x) {
  while (x.node().op == Op::Broadcast || has(x.node().op, Rearranges)) x = (*x.builder)[x.node().inputs[0]];
  if (has(x.node().op, Uniform)) x = x.builder->add(x.node().op, x.dtype(), {1, 1}, {}, x.node().attrs);
  return apply(Op::Abs, {cast(x, widened(x.dtype()))});
}

/// Max or Min of all elements, as [1, 1]. It is NaN if one is.
Value extreme_of(Op op, Value x) {
  const std::int64_t width = x.rank() == 0 ? 1 : x.shape().back();
  return reduce(op, reduce(op, reshape(x, {x.shape().numel() / width, width}), {1}), {0});
}

}  // namespace

std::optional<IgnoredRows> find_ignored_rows(const Program& program, const Head& head) {
  return IgnoredRowFinder(program, head).find();
}

void blank_ignored_rows(Builder& builder, const Head& head, const IgnoredRows& found) {
  const Node product = builder.program[head.product];
  const Value x = builder[product.inputs[0]];
  const double limit = found.has_float16 ? 1e4 : 1e12;
  const auto is_small = [&](Value size) { return apply(Op::Less, {size, constant_like(size, limit)}); };
  // The bound is on all rows, as a second derivative would carry a NaN from one to the others.
  const Value row_size = extreme_of(Op::Max, reduce(Op::Sum, apply(Op::Abs, {cast(x, product.dtype)}), {1}));
  const Value weight_size = extreme_of(Op::Max, sizes_of(builder[product.inputs[1]]));
  Value harmless = is_small(row_size * cast(weight_size, product.dtype));
  const auto require = [&](Value condition) { harmless = apply(Op::And, {harmless, condition}); };
  for (const Id id : found.operands) require(is_small(extreme_of(Op::Max, sizes_of(builder[id]))));
  for (const Id id : found.divisors) require(is_small(1 / extreme_of(Op::Min, sizes_of(builder[id]))));
  const Value unused = spread_rows(builder[found.ignored], found.rows, true);
  builder.tracking = true;
  const Value blank = apply(Op::And, {unused, broadcast(harmless, unused.shape())});
  builder.program.nodes.back().origin.saving = Saving::Keep;  // This is the promise: no other bool is marked so.
  const Value condition = broadcast(blank, x.shape());
  const Value blanked = select(condition, constant_like(x, 0), x);
  builder.program.nodes[head.product].inputs[0] = blanked.id;
}

Id blanked_rows(const Program& program, Id id) {
  if (program[id].op != Op::Select) return no_id;
  Id blank = program[id].inputs[0];
  if (program[blank].op == Op::Broadcast) blank = program[blank].inputs[0];
  return program[blank].op == Op::And && program[blank].origin.saving == Saving::Keep ? blank : no_id;
}

}  // namespace warmfuse::passes
