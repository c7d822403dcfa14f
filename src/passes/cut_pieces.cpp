#include "passes/cut_pieces.h"

#include <algorithm>
#include <span>

#include "ir/queries.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

// As many as one kernel takes.
constexpr int max_piece_nodes = 96;
// A cell joins its gates, and those fuse with the join. More parts are those of all steps of a loop.
constexpr std::size_t min_joined_parts = 7;

bool needs_whole_program(const Node& node) {
  return is_region(node.op) || is_collective(node.op) || node.op == Op::Scan || node.op == Op::Put;
}

/// The further operands of a view matter only to derivatives.
std::span<const Id> value_operands(const Node& node) {
  return std::span(node.inputs).first(kind(node.op) == OpKind::View ? 1 : node.inputs.size());
}

PerNode<bool> needed_values(const Program& program) {
  PerNode<bool> needed(program.size());
  for (const Id result : result_nodes(program)) needed[result] = true;
  for (Id id = program.size() - 1; id >= 0; --id) {
    if (has(program[id].op, HasEffects)) needed[id] = true;
    if (!needed[id]) continue;
    for (const Id input : value_operands(program[id])) needed[input] = true;
  }
  return needed;
}

Cutting::Kind piece_kind(const Node& node) {
  const bool joins = node.op == Op::Concat && node.inputs.size() >= min_joined_parts;
  if ((node.op != Op::ScatterAdd && !joins) || node.origin.role == Role::Optimizer ||
      node.attrs.as<attr::Axis>().axis != 0) {
    return Cutting::Kind::Plain;
  }
  return joins ? Cutting::Kind::Join : Cutting::Kind::Scatter;
}

class PieceCutter {
 public:
  explicit PieceCutter(const Program& program) : program_(program), is_waiting_(program.size()) {
    cutting_.bases = PerNode<Id>(program.size());
    cutting_.last_uses = PerNode<int>(program.size(), -1);
  }

  Cutting run() {
    const PerNode<bool> needed = needed_values(program_);
    for (Id id = 0; id < program_.size(); ++id) {
      const Node& node = program_[id];
      cutting_.bases[id] = kind(node.op) == OpKind::View ? cutting_.bases[node.inputs[0]] : id;
      if (needed[id] && kind(node.op) != OpKind::View && kind(node.op) != OpKind::Source) place(id);
    }
    if (!waiting_.empty()) close();
    cutting_.pieces.push_back({.kind = Cutting::Kind::Plain, .first = first_, .end = position()});
    for (const Update& update : program_.updates) cutting_.last_uses[cutting_.bases[update.value]] = position();
    for (const Id output : program_.outputs) cutting_.last_uses[cutting_.bases[output]] = Cutting::for_ever;
    return std::move(cutting_);
  }

 private:
  int position() const { return static_cast<int>(cutting_.order.size()); }

  void append(Id id) {
    for (const Id input : program_[id].inputs) cutting_.last_uses[cutting_.bases[input]] = position();
    cutting_.order.push_back(id);
  }

  void end_piece(Cutting::Kind kind) {
    if (first_ < position()) cutting_.pieces.push_back({.kind = kind, .first = first_, .end = position()});
    first_ = position();
  }

  void close() {
    end_piece(Cutting::Kind::Plain);
    for (const Id id : waiting_) {
      is_waiting_[id] = false;
      append(id);
      end_piece(Cutting::Kind::Scatter);
    }
    waiting_.clear();
  }

  void place(Id id) {
    const Node& node = program_[id];
    const Cutting::Kind own = piece_kind(node);
    if (own == Cutting::Kind::Scatter) {  // It waits for the end of the piece that it would otherwise cut in two.
      is_waiting_[id] = true;
      return waiting_.push_back(id);
    }
    const Role role = node.origin.role;
    const bool starts_piece =
        node.op == Op::Matmul || own == Cutting::Kind::Join || position() - first_ == max_piece_nodes;
    if ((starts_piece && role != Role::Optimizer) ||
        (first_ < position() && program_[cutting_.order.back()].origin.role != role) ||
        std::ranges::any_of(node.inputs, [&](Id input) { return is_waiting_[cutting_.bases[input]]; })) {
      close();
    }
    append(id);
    if (own == Cutting::Kind::Join) end_piece(own);
  }

  const Program& program_;
  Cutting cutting_;
  /// Where the open piece starts.
  int first_ = 0;
  std::vector<Id> waiting_;
  PerNode<bool> is_waiting_;
};

}  // namespace

std::optional<Cutting> cut_pieces(const Program& program) {
  if (program.optimised || std::ranges::any_of(program.nodes, needs_whole_program)) return std::nullopt;
  return PieceCutter(program).run();
}

}  // namespace warmfuse::passes
