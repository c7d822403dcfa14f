#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program eliminate_dead_code(Program program) {
  const PerNode<bool> live = live_nodes(program);
  Rewriter rewriter(std::move(program));
  rewriter.visit([&](Id id, Node&& node) {
    return live[id] || node.op == Op::Input ? rewriter.builder().append(std::move(node)) : Value();
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
