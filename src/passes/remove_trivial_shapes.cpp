#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program remove_trivial_shapes(Program program) {
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  const auto is_empty = [&](Id id) { return builder.program[id].shape.numel() == 0; };
  rewriter.visit([&](Id, Node&& node) {
    if (node.op == Op::Input || node.op == Op::Scan) return builder.append(std::move(node));
    if (node.shape.numel() == 0) return builder.constant(0, node.dtype, node.shape);
    if (has(node.op, KeepsValue)) return builder[node.inputs[0]];
    if (node.op == Op::Concat) {
      std::vector<Value> parts;
      for (const Id input : node.inputs) {
        if (!is_empty(input)) parts.push_back(builder[input]);
      }
      return concat(parts, node.attrs.as<attr::Axis>().axis);
    }
    if ((node.op == Op::ScatterAdd || node.op == Op::Put) && is_empty(node.inputs[1])) return builder[node.inputs[0]];
    // A sum of nothing, a product with inner size 0, or a gather whose check is bound to fail.
    if (!node.inputs.empty() && is_empty(node.inputs[0])) return builder.constant(0, node.dtype, node.shape);
    if (node.op == Op::GroupedMatmul && is_empty(node.inputs[2])) return builder.constant(0, node.dtype, node.shape);
    if (has(node.op, Convolves) && is_empty(node.inputs[1])) return builder.constant(0, node.dtype, node.shape);
    if (kind(node.op) == OpKind::Reduction && builder.program[node.inputs[0]].shape == node.shape) {
      return builder[node.inputs[0]];
    }
    return builder.append(std::move(node));
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
