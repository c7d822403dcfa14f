#include <algorithm>

#include "ir/differentiate.h"
#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program expand_gradients(Program program) {
  if (!contains(program, Op::Backward)) return program;
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  std::vector<Value> gradients;  // Of the latest marker, which its Gradient nodes follow directly.
  rewriter.visit([&](Id, Node&& node) -> Value {
    if (node.op == Op::Gradient)
      return detach(gradients.at(static_cast<std::size_t>(node.attrs.as<attr::Number>().number)));
    if (node.op != Op::Backward) return builder.append(std::move(node));

    const auto count = static_cast<std::size_t>(node.attrs.as<attr::Backward>().outputs);
    std::vector<Seed> seeds;
    seeds.reserve(count);
    for (std::size_t i = 0; i < count; ++i) seeds.push_back({.value = node.inputs[i], .grad = node.inputs[count + i]});
    gradients = differentiate(builder, seeds, std::span(node.inputs).subspan(2 * count));
    return {};
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
