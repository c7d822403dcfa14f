#include <algorithm>
#include <unordered_map>

#include "ir/rewriter.h"
#include "ir/scan_derivative.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program save_turns(Program program) {
  const auto has_derivative = [](const Node& node) { return node.op == Op::Scan && node.tracked; };
  if (std::ranges::none_of(program.nodes, has_derivative)) return program;
  std::unordered_map<cache::Key, std::vector<Id>, cache::KeyHash> saved;
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  builder.tracking = true;
  rewriter.visit([&](Id, Node&& node) {
    const Value value = builder.append(std::move(node));
    if (!has_derivative(value.node())) return value;
    cache::Hasher form;
    value.node().attrs.hash_into(form);
    const auto [entry, is_new] = saved.try_emplace(form.add(value.node().body->id).finish());
    if (is_new) entry->second = saved_by_scan(value.node());
    for (const Id id : entry->second) stack_of(value, id);
    return value;
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
