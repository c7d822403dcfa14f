#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "passes/report.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// A slice or a gather that takes some of the whole rows of its operand.
struct RowChoice {
  Id id;
  int axis;
  /// The operand's sizes up to that axis. They count its rows.
  Shape leading;
  /// Of a gather: its index, before that is stretched along the rows.
  Id index = no_id;
};

std::optional<RowChoice> row_choice_at(const Program& program, Id id) {
  const Node& node = program[id];
  if (node.op != Op::Slice && node.op != Op::Gather) return std::nullopt;
  const Shape& from = program[node.inputs[0]].shape;
  const auto axis =
      static_cast<int>(node.op == Op::Slice ? node.attrs.as<attr::Slice>().axis : node.attrs.as<attr::Axis>().axis);
  // Unless a good share of the rows goes, taking them from several operands may cost more than it saves.
  if (axis + 1 >= from.size() || 4 * node.shape[axis] > 3 * from[axis]) return std::nullopt;
  RowChoice choice{.id = id, .axis = axis, .leading = {}};
  for (int i = 0; i <= axis; ++i) choice.leading.push_back(from[i]);
  if (node.op == Op::Slice) return choice;

  const Node& stretched = program[node.inputs[1]];
  if (stretched.op != Op::Broadcast) return std::nullopt;
  choice.index = stretched.inputs[0];
  const Shape& index = program[choice.index].shape;
  return index.product(axis + 1, index.size()) == 1 ? std::optional(choice) : std::nullopt;
}

/// How many of a node's first operands it reads row by row, when each is seen as `rows` rows. 0 if it mixes rows.
std::size_t operands_by_row(const Program& program, const Node& node, std::int64_t rows) {
  const auto has_rows = [&](const Shape& shape) {
    return !shape.empty() && shape.back() > 0 && shape.numel() % (rows * shape.back()) == 0;
  };
  if (node.inputs.empty() || !has_rows(node.shape)) return 0;
  const Shape& operand = program[node.inputs[0]].shape;
  if (kind(node.op) == OpKind::Elementwise) return node.inputs.size();
  if (node.op == Op::Matmul) return node.shape.size() == 2 ? 1 : 0;
  if (!has_rows(operand)) return 0;
  if (node.op == Op::Reshape) return 1;
  const bool along_last = operand.numel() / operand.back() == node.shape.numel() / node.shape.back();
  const bool reduces_last = kind(node.op) == OpKind::Reduction && node.shape.back() == 1;
  return along_last && (node.op == Op::Broadcast || reduces_last) ? 1 : 0;
}

class RowNarrower {
 public:
  explicit RowNarrower(const Program& program) : program_(program), readers_(count_uses(program)) {
    for (Id id = 0; id < program.size(); ++id) {
      const std::optional<RowChoice> choice = row_choice_at(program, id);
      if (!choice || readers_[program[id].inputs[0]] > 1) continue;
      std::vector<Id> nodes = only_for(*choice);
      if (std::ranges::any_of(nodes, [&](Id each) { return program[each].op == Op::Matmul; }))
        found_.emplace(id, Found{*choice, std::move(nodes)});
    }
  }

  bool has_found() const { return !found_.empty(); }

  Program run() {
    Rewriter rewriter(program_);
    rewriter.visit([&](Id id, Node&& node) {
      const auto found = found_.find(id);
      return found == found_.end() ? rewriter.builder().append(std::move(node)) : narrow(rewriter, found->second);
    });
    return eliminate_dead_code(rewriter.finish());
  }

 private:
  struct Found {
    RowChoice choice;
    std::vector<Id> nodes;  ///< In order.
  };

  /// The nodes that work row by row, and whose values reach nothing but the choice.
  std::vector<Id> only_for(const RowChoice& choice) const {
    const Origin& origin = program_[choice.id].origin;
    std::vector<Id> nodes;
    std::unordered_map<Id, int> reads;
    std::vector<Id> waiting = {program_[choice.id].inputs[0]};
    while (!waiting.empty()) {
      const Id id = waiting.back();
      waiting.pop_back();
      const Origin& own = program_[id].origin;
      if (++reads[id] < readers_[id] || own.role != origin.role || own.chunk != origin.chunk) continue;
      const std::size_t count = operands_by_row(program_, program_[id], choice.leading.numel());
      if (count > 0) nodes.push_back(id);
      for (std::size_t i = 0; i < count; ++i) waiting.push_back(program_[id].inputs[i]);
    }
    std::ranges::sort(nodes);
    return nodes;
  }

  /// The chosen rows of `whole`, as a matrix with its last dimension.
  Value take_rows(Rewriter& rewriter, const RowChoice& choice, Value whole) const {
    const Node& node = program_[choice.id];
    const Node source = whole.node();  // NOLINT(performance-unnecessary-copy-initialization): adding nodes moves it.
    Shape all = choice.leading;
    all.push_back(source.shape.numel() / choice.leading.numel());
    Shape some = all;
    some[choice.axis] = node.shape[choice.axis];
    const Shape matrix{some.numel() / source.shape.back(), source.shape.back()};
    if (has(source.op, Uniform)) return whole.builder->add(source.op, source.dtype, matrix, {}, source.attrs);
    if (node.op == Op::Slice) {
      const auto [axis, start, step] = node.attrs.as<attr::Slice>();
      return reshape(slice(reshape(whole, all), axis, start, some[choice.axis], step), matrix);
    }
    Shape column;
    for (int i = 0; i < some.size(); ++i) column.push_back(program_[choice.index].shape[i]);
    const Value index = broadcast(reshape(rewriter[choice.index], column), some);
    return reshape(gather(reshape(whole, all), index, choice.axis), matrix);
  }

  /// Adds the nodes again, for the chosen rows only.
  Value narrow(Rewriter& rewriter, const Found& found) const {
    const auto& [choice, nodes] = found;
    Builder& builder = rewriter.builder();
    const Shape& result = program_[choice.id].shape;
    const std::int64_t rows = result.product(0, choice.axis + 1);
    std::unordered_map<Id, Value> narrowed;
    for (const Id id : nodes) {
      const Node& node = program_[id];
      builder.origin = node.origin;
      const std::size_t by_row = operands_by_row(program_, node, choice.leading.numel());
      IdList inputs;
      for (const Id input : node.inputs) {
        const bool is_whole = inputs.size() >= by_row;
        if (!is_whole && !narrowed.contains(input)) narrowed[input] = take_rows(rewriter, choice, rewriter[input]);
        inputs.push_back((is_whole ? rewriter[input] : narrowed[input]).id);
      }
      const Shape shape{node.shape.numel() / choice.leading.numel() * rows / node.shape.back(), node.shape.back()};
      const Value first = builder[inputs[0]];
      narrowed[id] = node.op == Op::Reshape               ? reshape(first, shape)
                     : kind(node.op) == OpKind::Reduction ? reduce(node.op, first, {1})
                                                          : builder.add(node.op, node.dtype, shape, inputs, node.attrs);
    }
    report_fused(
        "narrow_rows", program_, choice.id,
        fmt::format("with {} ops, which now compute {} of {} rows", nodes.size(), rows, choice.leading.numel()));
    return reshape(narrowed[nodes.back()], result);
  }

  const Program& program_;
  PerNode<int> readers_;
  std::unordered_map<Id, Found> found_;
};

}  // namespace

Program narrow_rows(Program program) {
  if (!contains(program, Op::Matmul)) return program;
  RowNarrower narrower(program);
  return narrower.has_found() ? narrower.run() : std::move(program);
}

}  // namespace warmfuse::passes
