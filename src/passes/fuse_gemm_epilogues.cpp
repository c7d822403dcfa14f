#include "passes/edges.h"
#include "passes/passes.h"
#include "support/disjoint_sets.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using codegen::Placement;
using codegen::ReductionForm;

/// A tile holds only part of a row, so it can feed column reductions but no others.
bool needs_whole_rows(const Program& program, const Placement& placement, Id id) {
  return kind(program[id].op) == OpKind::Reduction &&
         codegen::reduction_form(program[id], placement.domain(id)).kind != ReductionForm::Kind::Column;
}

/// The nodes that could share a kernel with a reduction that needs whole rows.
PerNode<bool> near_row_reductions(const Program& program, const Placement& placement) {
  DisjointSets kernels(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    if (!is_loop_node(program[id])) continue;
    for (std::size_t i = 0; i < placement.operands(id).size(); ++i) {
      const Edge edge = edge_of(program, placement, id, i);
      if (edge.kind != Edge::Kind::Memory && program[edge.producer].op != Op::Matmul) kernels.merge(edge.producer, id);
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

}  // namespace

Program fuse_gemm_epilogues(Program program) {
  const Placement placement(program);
  const PerNode<bool> near_rows = near_row_reductions(program, placement);
  const PerNode<int> readers = count_readers(program, placement);

  PerNode<bool> in_chain(program.size());  // A matmul, or the only reader of a value in the chain.
  for (Id id = 0; id < program.size(); ++id) {
    in_chain[id] = program[id].op == Op::Matmul;
    if (!is_loop_node(program[id]) || needs_whole_rows(program, placement, id)) continue;
    for (std::size_t i = 0; i < placement.operands(id).size(); ++i) {
      const Edge edge = edge_of(program, placement, id, i);
      if (edge.kind == Edge::Kind::Same && in_chain[edge.producer] && readers[edge.producer] == 1) in_chain[id] = true;
    }
    // Before a row kernel, an epilogue that branches would store several tensors for it where one will do.
    program.nodes[static_cast<std::size_t>(id)].epilogue = in_chain[id] || !near_rows[id];
  }
  return program;
}

}  // namespace warmfuse::passes
