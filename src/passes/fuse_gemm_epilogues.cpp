#include <algorithm>
#include <optional>
#include <unordered_map>

#include "ir/queries.h"
#include "ir/reorder.h"
#include "passes/edges.h"
#include "passes/passes.h"
#include "support/disjoint_sets.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using codegen::Placement;
using codegen::ReductionForm;

// How far a matmul may move to let an epilogue finish. It bounds how much longer its operands stay alive.
constexpr Id max_delay = 256;

/// The nodes that could share a kernel with a reduction that needs whole rows.
PerNode<bool> near_row_reductions(const Program& program, const Placement& placement) {
  DisjointSets kernels(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    if (!is_loop_node(program[id])) continue;
    for (std::size_t i = 0; i < placement.operands(id).size(); ++i) {
      const Edge edge = edge_of(program, placement, id, i);
      if (edge.kind != Edge::Kind::Memory && !has(program[edge.producer].op, AnchorsEpilogue))
        kernels.merge(edge.producer, id);
    }
  }
  PerNode<bool> near(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    if (needs_whole_rows(program, placement, id)) near[kernels.find(id)] = true;
  }
  for (Id id = 0; id < program.size(); ++id) near[id] = near[kernels.find(id)];
  return near;
}

PerNode<int> count_readers(const Program& program, const Placement& placement) {
  PerNode<int> readers(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    if (kind(program[id].op) == OpKind::View) continue;
    for (const Id operand : placement.operands(id)) ++readers[placement.layout(operand).base];
  }
  for (const Id output : program.outputs) ++readers[placement.layout(output).base];
  return readers;
}

void mark_epilogues(Program& program, const Placement& placement, bool for_library) {
  const PerNode<bool> near_rows = near_row_reductions(program, placement);
  const PerNode<int> readers = count_readers(program, placement);

  PerNode<bool> in_chain(program.size());  // A matmul, or the only reader of a value in the chain.
  for (Id id = 0; id < program.size(); ++id) {
    in_chain[id] = has(program[id].op, AnchorsEpilogue);
    if (!is_loop_node(program[id]) || needs_whole_rows(program, placement, id)) continue;
    for (std::size_t i = 0; i < placement.operands(id).size(); ++i) {
      const Edge edge = edge_of(program, placement, id, i);
      if (edge.kind == Edge::Kind::Same && in_chain[edge.producer] && readers[edge.producer] == 1) in_chain[id] = true;
    }
    // A library can round a product, but not widen it again. A row kernel can read the 16 bits as well.
    const bool widens = for_library && program[id].op == Op::Cast && is_half(program[program[id].inputs[0]].dtype);
    const bool is_bias = widens && program[program[id].inputs[0]].op == Op::Broadcast;
    if (widens && near_rows[id]) in_chain[id] = false;
    // Before a row kernel, an epilogue that branches would store several tensors for it where one will do.
    program.nodes[static_cast<std::size_t>(id)].epilogue = in_chain[id] || is_bias || !near_rows[id];
  }
}

/// A recomputed activation shares its work with the activation's gradient, in the epilogue of the input gradient's
/// matmul. So the weight gradients, which read them, come after all of that elementwise code.
Program finish_recomputation_first(Program program) {
  const auto in_epilogue = [&](Id id) {
    const Node& node = program[id];
    return node.origin.role == Role::Backward && node.op != Op::Broadcast &&
           (kind(node.op) == OpKind::Elementwise || kind(node.op) == OpKind::View || node.op == Op::Sum);
  };
  const auto recomputes = [&](Id id) { return program[id].origin.saving == Saving::Recompute; };
  DisjointSets pieces(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    for (const Id input : program[id].inputs) {
      if (in_epilogue(id) && in_epilogue(input) && program[input].op != Op::Sum) pieces.merge(input, id);
    }
  }
  PerNode<Id> last(program.size(), no_id);
  PerNode<bool> has_recomputed(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    if (!in_epilogue(id) || kind(program[id].op) == OpKind::View) continue;
    last[pieces.find(id)] = id;
    if (recomputes(id)) has_recomputed[pieces.find(id)] = true;
  }
  std::vector<Delay> delays;
  for (Id id = 0; id < program.size(); ++id) {
    if (!has(program[id].op, AnchorsEpilogue) || recomputes(id)) continue;
    for (const Id input : program[id].inputs) {
      const Id piece = pieces.find(input);
      if (has_recomputed[piece] && last[piece] > id && last[piece] <= id + max_delay)
        delays.push_back({.node = id, .after = last[piece]});
    }
  }
  return postpone(std::move(program), delays);
}

/// Finds the column sums that have no kernel to join, and a matmul that sums along the same rows.
class OperandSums {
 public:
  OperandSums(const Program& program, const Placement& placement)
      : program_(program), placement_(placement), taken_(program.size()) {
    for (Id id = 0; id < program.size(); ++id) {
      if (program[id].op != Op::Matmul || program[id].shape.size() != 2) continue;
      for (const Id input : program[id].inputs) readers_[placement.layout(input).base].push_back(id);
    }
  }

  struct Match {
    Id sum;
    Id matmul;
    int operand;
    Id after;  ///< The sum's users wait for this node, so that they leave the matmul its epilogue.
  };

  std::vector<Match> find() {
    std::vector<Match> matches;
    PerNode<Id> waits_for(program_.size(), no_id);
    for (Id id = 0; id < program_.size(); ++id) {
      for (const Id input : program_[id].inputs) waits_for[id] = std::max(waits_for[id], waits_for[input]);
      if (const std::optional<Match> match = match_at(id)) {
        matches.push_back(*match);
        waits_for[id] = std::max(waits_for[id], match->after);
      }
    }
    // A matmul that needs a postponed sum cannot also give one.
    std::erase_if(matches, [&](const Match& match) { return waits_for[match.matmul] >= match.matmul; });
    return matches;
  }

 private:
  std::optional<Match> match_at(Id sum) {
    if (program_[sum].op != Op::Sum) return std::nullopt;
    const Shape& domain = placement_.domain(sum);
    const ReductionForm form = codegen::reduction_form(program_[sum], domain);
    if (form.kind != ReductionForm::Kind::Column || form.span != domain.numel()) return std::nullopt;
    Id reader = sum;
    if (const Edge edge = edge_of(program_, placement_, sum, 0);
        edge.kind == Edge::Kind::Same && program_[edge.producer].op == Op::Cast) {
      reader = edge.producer;
    }
    if (edge_of(program_, placement_, reader, 0).kind != Edge::Kind::Memory) return std::nullopt;

    const Layout layout = placement_.read_layout(reader, 0);
    const Shape shape{form.span / form.row, form.row};
    const std::optional<Shape> strides = restride(placement_.domain(reader), layout.strides, shape);
    if (!strides || strides->back() != 1 || (*strides)[0] == 1) return std::nullopt;
    for (const Id matmul : readers_[layout.base]) {
      const Node& node = program_[matmul];
      if (taken_[matmul] || node.dtype != program_[sum].dtype || node.origin.role != program_[sum].origin.role ||
          node.origin.chunk != program_[sum].origin.chunk) {
        continue;
      }
      for (const int operand : {0, 1}) {
        const Shape order = operand == 0 ? Shape{1, 0} : Shape{0, 1};
        const Layout& read = placement_.layout(node.inputs[operand]);
        if (read.base != layout.base || read.offset != layout.offset || permuted(read.strides, order) != *strides ||
            permuted(program_[node.inputs[operand]].shape, order) != shape) {
          continue;
        }
        taken_[matmul] = true;
        return Match{.sum = sum, .matmul = matmul, .operand = operand, .after = end_of_epilogue(matmul)};
      }
    }
    return std::nullopt;
  }

  /// The last of the nearby nodes that follow from the product element by element.
  Id end_of_epilogue(Id matmul) const {
    constexpr Id reach = 32;
    std::vector<Id> follow{matmul};
    for (Id id = matmul + 1; id < std::min(program_.size(), matmul + reach); ++id) {
      const Node& node = program_[id];
      const bool may_join = is_loop_node(node) || kind(node.op) == OpKind::View;
      if (may_join && node.origin.role == program_[matmul].origin.role &&
          std::ranges::find_first_of(node.inputs, follow) != node.inputs.end()) {
        follow.push_back(id);
      }
    }
    return follow.back();
  }

  const Program& program_;
  const Placement& placement_;
  std::unordered_map<Id, std::vector<Id>> readers_;
  PerNode<bool> taken_;
};

Program fuse_epilogues(Program program, bool for_library) {
  program = finish_recomputation_first(std::move(program));
  const Placement placement(program);
  mark_epilogues(program, placement, for_library);
  if (!contains(program, Op::Matmul)) return program;

  std::vector<Delay> delays;
  for (const auto& [sum, matmul, operand, after] : OperandSums(program, placement).find()) {
    Node& node = program.nodes[static_cast<std::size_t>(sum)];
    node.op = Op::Result;
    node.inputs = {matmul};
    node.attrs = attr::Number{operand + 1};
    delays.push_back({.node = sum, .after = after});
  }
  if (delays.empty()) return program;
  return eliminate_dead_code(postpone(std::move(program), delays));
}

}  // namespace

Program fuse_gemm_epilogues(Program program) { return fuse_epilogues(std::move(program), false); }
Program fuse_library_epilogues(Program program) { return fuse_epilogues(std::move(program), true); }

}  // namespace warmfuse::passes
