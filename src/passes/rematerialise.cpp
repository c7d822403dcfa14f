#include <algorithm>
#include <ranges>

#include "ir/recompute.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program rematerialise(Program program) {
  const auto in_role = [&](Role role) {
    return std::ranges::any_of(program.nodes, [&](const Node& node) { return node.origin.role == role; });
  };
  if (!in_role(Role::Forward) || !in_role(Role::Backward)) return program;
  const PerNode<bool> recomputed = choose_recomputed(program);
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();

  // By new id: the node that the backward reads in its place, or `no_id` until the copy is made.
  PerNode<Id> for_backward;
  const auto missing = [&](Id id) { return for_backward[id] == no_id; };
  const auto append = [&](Node&& node, bool is_recomputed) {
    if (node.origin.role == Role::Backward) {
      for (Id& input : node.inputs) input = for_backward[input];
    }
    const Value value = builder.append(std::move(node));
    for_backward.push_back(is_recomputed ? no_id : value.id);
    return value;
  };

  rewriter.visit([&](Id id, Node&& node) {
    // Each copy is made just before its first use. The stack is explicit, as a checkpointed block can be deep.
    std::vector<Id> stack;
    const auto push_missing = [&](const Node& reader) {
      const std::size_t before = stack.size();
      std::ranges::copy_if(reader.inputs | std::views::reverse, std::back_inserter(stack), missing);
      return stack.size() > before;
    };
    if (node.origin.role == Role::Backward) push_missing(node);
    while (!stack.empty()) {
      const Node& original = builder.program[stack.back()];
      if (push_missing(original)) continue;
      if (missing(stack.back())) {
        Node copy = original;
        copy.origin.role = Role::Backward;
        const Id made = append(std::move(copy), false).id;
        for_backward[stack.back()] = made;
      }
      stack.pop_back();
    }
    return append(std::move(node), recomputed[id]);
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
