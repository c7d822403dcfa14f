#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// If `id` is a view of 16-bit values that were widened, the same view of those values themselves.
Value narrow_view(Builder& builder, Id id) {
  Node node = builder.program[id];
  if (node.op == Op::Cast && is_half(builder[node.inputs[0]].dtype())) return builder[node.inputs[0]];
  if (node.op != Op::Broadcast && node.op != Op::Reshape) return {};
  const Value source = narrow_view(builder, node.inputs[0]);
  return source ? builder.add(node.op, source.dtype(), node.shape, {source.id}, node.attrs) : Value();
}

}  // namespace

Program read_biases_narrow(Program program) {
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  rewriter.visit([&](Id, Node&& node) {
    if (node.op == Op::Add && builder.program[node.inputs[0]].op == Op::Matmul &&
        builder.program[node.inputs[1]].op == Op::Broadcast) {
      if (const Value bias = narrow_view(builder, node.inputs[1])) node.inputs[1] = cast(bias, node.dtype).id;
    }
    return builder.append(std::move(node));
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
