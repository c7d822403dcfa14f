#include <algorithm>

#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program keep_rounded_products(Program program) {
  const auto is_product = [&](Id id) { return program[id].op == Op::Matmul; };
  for (Node& node : program.nodes) {
    if (node.op != Op::Cast || !is_half(node.dtype) || node.origin.saving != Saving::Auto) continue;
    const Node& source = program[node.inputs[0]];
    if (source.op == Op::Matmul || (source.op == Op::Add && std::ranges::any_of(source.inputs, is_product)))
      node.origin.saving = Saving::Keep;
  }
  return program;
}

}  // namespace warmfuse::passes
