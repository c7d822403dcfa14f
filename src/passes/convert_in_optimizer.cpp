#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program convert_in_optimizer(Program program) {
  constexpr Id others = no_id - 1;
  // For each node: one of the optimizer's nodes that read it, directly or through reshapes; or that others read it.
  PerNode<Id> reader(program.size(), no_id);
  for (Id id = program.size() - 1; id >= 0; --id) {
    Node& node = program.nodes[static_cast<std::size_t>(id)];
    // A product is best rounded by its matmul, and an elementwise value by its own kernel.
    const bool follows =
        node.op == Op::Cast && node.origin.role == Role::Backward && reader[id] >= 0 &&
        node.origin.chunk == program[reader[id]].origin.chunk &&
        (is_half(program[node.inputs[0]].dtype) || (is_half(node.dtype) && program[node.inputs[0]].op == Op::Sum));
    if (follows) node.origin.role = Role::Optimizer;
    const Id as = has(node.op, KeepsOrder) ? reader[id] : node.origin.role == Role::Optimizer ? id : others;
    for (const Id input : node.inputs) {
      if (reader[input] != others && as != no_id) reader[input] = as;
    }
  }
  return program;
}

}  // namespace warmfuse::passes
