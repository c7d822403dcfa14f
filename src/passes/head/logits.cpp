#include "passes/head/logits.h"

#include <algorithm>

#include "ir/postpone.h"
#include "passes/report.h"

namespace warmfuse::passes {

using namespace ir;

namespace {

class LogitFollower {
 public:
  using Kind = LogitUse::Kind;

  LogitFollower(const Program& program, const Head& head) : program_(program), head_(head) {}

  /// For a node that reads something of the logits. It is `Later` if its rows cannot be computed one by one.
  LogitUse use_of(const Node& node) const {
    LogitUse use{.kind = Kind::Later};
    const LogitUse* by_row = nullptr;
    bool lines_up = node.origin.chunk == program_[head_.product].origin.chunk;
    for (const Id input : node.inputs) {
      const LogitUse& operand = head_.uses[input];
      const bool ends_round = operand.kind == Kind::Projected || operand.kind == Kind::Total;
      use.round = std::max(use.round, operand.round + (ends_round ? 1 : 0));
      if (!operand.is_by_row()) continue;
      lines_up = lines_up && (by_row == nullptr || by_row->rows == operand.rows) &&
                 (operand.kind != Kind::Transposed || node.op == Op::Matmul);
      by_row = &operand;
    }
    if (by_row == nullptr) return use;
    use.rows = by_row->rows;
    if (lines_up) use.kind = kind_of(node, by_row->kind, use.rows);
    if (use.kind != Kind::Later) return use;
    for (const Id input : node.inputs) {
      if (head_.uses[input].is_by_row()) use.round = std::max(use.round, head_.uses[input].round + 1);
    }
    return use;
  }

  /// Whether it is exp(x - a number for each row).
  bool starts_softmax(const Node& node) const {
    if (node.op != Op::Exp || program_[node.inputs[0]].op != Op::Sub) return false;
    const IdList& terms = program_[node.inputs[0]].inputs;
    const Node& shift = program_[terms[1]];
    return is(terms[0], Kind::Wide) && shift.op == Op::Broadcast &&
           program_[shift.inputs[0]].shape == shift.shape.with(-1, 1);
  }

 private:
  bool is(Id id, Kind kind) const { return head_.uses[id].kind == kind; }

  Kind kind_of(const Node& node, Kind operands, RowRange& rows) const {
    if (kind(node.op) == OpKind::Elementwise || node.op == Op::Alias) return operands;
    const Shape& from = program_[node.inputs[0]].shape;
    const auto wide_if = [&](bool holds) { return holds && head_.is_wide(node.shape) ? Kind::Wide : Kind::Later; };
    const auto is_last = [&](std::int64_t axis) { return axis == from.size() - 1; };
    const bool reads_wide = is(node.inputs[0], Kind::Wide);
    switch (node.op) {
      case Op::Reshape:
        return !reads_wide ? operands : wide_if(head_.is_wide(node.shape) && node.shape.back() == from.back());
      case Op::Broadcast: return wide_if(!reads_wide && from == node.shape.with(-1, 1));
      case Op::Permute: return reads_wide && from.size() == 2 ? Kind::Transposed : Kind::Later;
      case Op::Slice: return wide_if(reads_wide && (is_last(node.attrs.as<attr::Slice>().axis) || narrows(node, rows)));
      case Op::Concat:
        return wide_if(operands == Kind::Wide && (is_last(node.attrs.as<attr::Axis>().axis) || widens(node, rows)));
      case Op::ScatterAdd:
        return wide_if(is_last(node.attrs.as<attr::Axis>().axis) && !is(node.inputs[1], Kind::Wide) &&
                       head_.is_wide(from) && from.numel() == rows.count() * from.back());
      case Op::Gather:
        if (!reads_wide || !is_last(node.attrs.as<attr::Axis>().axis)) return Kind::Later;
        return node.shape.back() == 1 ? Kind::Narrow : head_.is_wide(node.shape) ? Kind::Wide : Kind::Projected;
      case Op::Matmul: return product_kind(node);
      default: break;
    }
    if (kind(node.op) != OpKind::Reduction || !reads_wide) return Kind::Later;
    const auto [first, last] = node.attrs.as<attr::Axes>();
    if (is_last(first)) return Kind::Narrow;
    return node.op == Op::Sum && first == 0 && last >= from.size() - 1 ? Kind::Total : Kind::Later;
  }

  Kind product_kind(const Node& node) const {
    const Id a = node.inputs[0];
    const Id b = node.inputs[1];
    if (node.shape.size() != 2 || head_.uses[a].is_by_row() == head_.uses[b].is_by_row()) return Kind::Later;
    if (is(a, Kind::Transposed) || is(b, Kind::Wide)) return Kind::Total;
    return is(a, Kind::Wide) && !head_.is_wide(node.shape) ? Kind::Projected : Kind::Later;
  }

  /// A slice of the rows, as in the shift of a language model's logits against its labels.
  bool narrows(const Node& node, RowRange& rows) const {
    const auto [axis, start, step] = node.attrs.as<attr::Slice>();
    if (!rows.is_all() || step != 1 || node.shape[axis] == 0) return false;
    const Shape& from = program_[node.inputs[0]].shape;
    rows = {from.product(0, axis), from[axis], from.product(axis + 1, from.size() - 1), start, node.shape[axis]};
    return true;
  }

  /// The derivative of that: zeros in place of the other rows.
  bool widens(const Node& node, RowRange& rows) const {
    const std::int64_t axis = node.attrs.as<attr::Axis>().axis;
    const Shape& to = node.shape;
    RowRange filled{to.product(0, axis), to[axis], to.product(axis + 1, to.size() - 1), 0, 0};
    for (const Id part : node.inputs) {
      if (is(part, Kind::Wide) && filled.length == 0) {
        filled.length = program_[part].shape[axis];
      } else if (!is_constant(program_[part], 0)) {
        return false;
      } else if (filled.length == 0) {
        filled.start += program_[part].shape[axis];
      }
    }
    if (filled != rows) return false;
    rows = head_.uses[head_.product].rows;
    return true;
  }

  const Program& program_;
  const Head& head_;
};

}  // namespace

Value spread_rows(Value value, const RowRange& range, Scalar fill) {
  const std::int64_t width = value.shape().numel() / range.count();
  if (range.is_all()) return reshape(value, {range.count(), width});
  const Shape shape{range.outer, range.length, range.inner * width};
  std::vector<Value> parts;
  const auto pad = [&](std::int64_t length) {
    if (length > 0) parts.push_back(value.builder->constant(fill, value.dtype(), shape.with(1, length)));
  };
  pad(range.start);
  parts.push_back(reshape(value, shape));
  pad(range.size - range.start - range.length);
  return reshape(concat(parts, 1), {range.outer * range.size * range.inner, width});
}

std::vector<Id> large_products(const Program& program, const HeadLimits& limits) {
  // With fewer classes for each feature, the logits are no larger than other layers' values.
  constexpr std::int64_t min_widening = 4;
  std::vector<Id> products;
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    if (node.op != Op::Matmul || node.shape.size() != 2 || node.shape.numel() < limits.min_logits) continue;
    const std::int64_t depth = program[node.inputs[0]].shape[1];
    if (node.shape[0] > limits.chunk_rows && depth > 0 && node.shape[1] >= min_widening * depth) products.push_back(id);
  }
  return products;
}

std::optional<Head> follow_logits(const Program& program, Id product, std::string_view pass) {
  const PerNode<bool> live = live_nodes(program);
  if (!live[product]) return std::nullopt;
  const Shape& shape = program[product].shape;
  Head head{.product = product, .rows = shape[0], .classes = shape[1], .uses = PerNode<LogitUse>(program.size())};
  head.uses[product] = {.kind = LogitUse::Kind::Wide, .rows = {.size = head.rows, .length = head.rows}};
  head.nodes = {product};
  const LogitFollower follower(program, head);
  const auto is_wide = [&](Id id) { return head.uses[id].is_wide(); };
  const auto is_unrelated = [&](Id id) { return head.uses[id].kind == LogitUse::Kind::None; };
  bool has_softmax = false;
  const auto refuse = [&](Id id, std::string_view reason) {
    if (has_softmax) report_refused(pass, program, id, reason);
    return std::nullopt;
  };
  for (Id id = product + 1; id < program.size(); ++id) {
    const Node& node = program[id];
    if (!live[id] || std::ranges::all_of(node.inputs, is_unrelated)) continue;
    head.uses[id] = follower.use_of(node);
    head.nodes.push_back(id);
    has_softmax = has_softmax || follower.starts_softmax(node);
    if (is_wide(id) || std::ranges::none_of(node.inputs, is_wide)) continue;
    if (head.uses[id].kind == LogitUse::Kind::Later) return refuse(id, "it needs all the logits at once");
    head.results.push_back(id);
  }
  if (std::ranges::any_of(program.outputs, is_wide) || std::ranges::any_of(program.updates, is_wide, &Update::value))
    return refuse(product, "the logits are read afterwards");
  if (!has_softmax) return std::nullopt;
  return head;
}

// The promise is the `Saving::Keep` of the conjunction, which no other bool has.
Value blank_rows(Value x, Value unused, Value harmless) {
  const Value blank = apply(Op::And, {unused, harmless});
  x.builder->program.nodes.back().origin.saving = Saving::Keep;
  const Value condition = broadcast(blank, x.shape());
  return select(condition, constant_like(x, 0), x);
}

Id blanked_rows(const Program& program, Id id) {
  if (program[id].op != Op::Select) return no_id;
  Id blank = program[id].inputs[0];
  if (program[blank].op == Op::Broadcast) blank = program[blank].inputs[0];
  return program[blank].op == Op::And && program[blank].origin.saving == Saving::Keep ? blank : no_id;
}

void restore_order(Program& program, Id old_size, std::vector<Id>& watched) {
  // A node goes behind the last old node that it needs. Among those that go there, a search from the readers decides.
  PerNode<Id> behind(program.size());
  PerNode<std::int64_t> places(program.size(), -1);
  const auto is_open = [&](Id id) { return places[id] < 0; };
  std::int64_t visited = 0;
  for (Id root = 0; root < program.size(); ++root) {
    for (std::vector<Id> stack{(root + old_size) % program.size()}; !stack.empty();) {
      const Id id = stack.back();
      const IdList& inputs = program[id].inputs;
      if (std::ranges::any_of(inputs, is_open)) {
        std::ranges::copy_if(inputs, std::back_inserter(stack), is_open);
        continue;
      }
      stack.pop_back();
      if (!is_open(id)) continue;
      behind[id] = id < old_size ? id : 0;
      for (const Id input : inputs) behind[id] = std::max(behind[id], behind[input]);
      places[id] = std::int64_t{behind[id]} * program.size() + visited++;
    }
  }
  const std::size_t outputs = program.outputs.size();
  program.outputs.insert(program.outputs.end(), watched.begin(), watched.end());
  program = reorder(std::move(program), places);
  std::ranges::copy(std::span(program.outputs).subspan(outputs), watched.begin());
  program.outputs.resize(outputs);
}

void redirect(Program& program, Id old_size, const PerNode<Id>& stand_ins) {
  const auto replace = [&](Id& id) {
    if (id < old_size && stand_ins[id] != no_id) id = stand_ins[id];
  };
  for (Node& node : std::span(program.nodes).first(old_size)) std::ranges::for_each(node.inputs, replace);
  std::ranges::for_each(program.outputs, replace);
  for (Update& update : program.updates) replace(update.value);
}

}  // namespace warmfuse::passes
