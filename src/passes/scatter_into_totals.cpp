#include <utility>

#include "ir/builder.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program scatter_into_totals(Program program) {
  const auto is_total = [&](Id id, const Node& scatter) {
    while (program[id].op == Op::Cast || program[id].op == Op::Permute) id = program[id].inputs[0];
    // A small table is better added in the matmul's epilogue, where its update can follow.
    const bool is_sparse = program[scatter.inputs[2]].shape.numel() < scatter.shape.numel();
    return program[id].op == Op::ScanCarry || (program[id].op == Op::Matmul && is_sparse);
  };
  bool changed = false;
  for (Node& node : program.nodes) {
    for (std::size_t side = 0; node.op == Op::Add && side < 2; ++side) {
      const Node& scatter = program[node.inputs[side]];
      const Id total = node.inputs[1 - side];
      if (scatter.op != Op::ScatterAdd || !is_constant(program[scatter.inputs[0]], 0) ||
          scatter.origin.chunk != node.origin.chunk || !is_total(total, scatter)) {
        continue;
      }
      node.op = Op::ScatterAdd;
      node.attrs = scatter.attrs;
      node.inputs = {total, scatter.inputs[1], scatter.inputs[2]};
      changed = true;
    }
  }
  if (!changed) return program;
  return eliminate_dead_code(std::move(program));
}

}  // namespace warmfuse::passes
