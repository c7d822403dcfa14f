#include "passes/head/logits.h"

#include <algorithm>

#include "ir/queries.h"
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
  if (std::ranges::any_of(result_nodes(program), is_wide)) return refuse(product, "the logits are read afterwards");
  if (!has_softmax) return std::nullopt;
  return head;
}

Builder builder_beside(Program program, Id product) {
  const Origin origin = program[product].origin;
  Builder builder(std::move(program));
  builder.origin = {.role = origin.role, .chunk = origin.chunk, .module = origin.module};
  return builder;
}

}  // namespace warmfuse::passes
