#include <unordered_map>

#include "ir/attention.h"
#include "ir/rewriter.h"
#include "ir/scan.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program expand_regions(const Program& whole) {
  const Program program = change_bodies(whole, [](const Program& body) { return expand_regions(body); });
  Rewriter rewriter(program);
  std::unordered_map<Id, std::vector<Value>> results;
  rewriter.visit([&](Id id, Node&& node) {
    if (node.op == Op::Result)
      return results.at(program[id].inputs[0]).at(static_cast<std::size_t>(node.attrs.as<attr::Number>().number));
    if (!is_region(node.op)) return rewriter.builder().append(std::move(node));
    return (results[id] = attention_composition(rewriter.builder(), node)).front();
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
