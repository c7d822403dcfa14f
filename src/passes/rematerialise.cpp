#include <algorithm>

#include "ir/recompute.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program rematerialise(const Program& program) {
  const PerNode<bool> recomputed = choose_recomputed(program);
  Rewriter rewriter(program);
  PerNode<Id> copies(program.size(), no_id);
  const auto for_backward = [&](Id id) { return recomputed[id] ? copies[id] : rewriter[id].id; };
  const auto missing = [&](Id id) { return recomputed[id] && copies[id] == no_id; };

  // Each copy is made just before its first use. The stack is explicit, as a checkpointed block can be deep.
  const auto make_copy = [&](Id wanted) {
    for (std::vector<Id> stack{wanted}; !stack.empty();) {
      const Node& original = program[stack.back()];
      if (const auto input = std::ranges::find_if(original.inputs, missing); input != original.inputs.end()) {
        stack.push_back(*input);
        continue;
      }
      Node copy = original;
      copy.origin.role = Role::Backward;
      for (Id& input : copy.inputs) input = for_backward(input);
      copies[stack.back()] = rewriter.builder().append(std::move(copy)).id;
      stack.pop_back();
    }
  };

  rewriter.visit([&](Id id, Node node) {
    if (node.origin.role == Role::Backward) {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        const Id input = program[id].inputs[i];
        if (missing(input)) make_copy(input);
        node.inputs[i] = for_backward(input);
      }
    }
    return rewriter.builder().append(std::move(node));
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
