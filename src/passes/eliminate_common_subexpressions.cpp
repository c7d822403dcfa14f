#include <memory_resource>
#include <unordered_map>

#include "ir/rewriter.h"
#include "ir/scan.h"
#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program eliminate_common_subexpressions(Program program) {
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<cache::Key, Value, cache::KeyHash> seen(program.nodes.size(), &memory);
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();

  cache::Hasher hasher;
  rewriter.visit([&](Id, Node&& node) {
    if (node.op == Op::Input) return builder.append(std::move(node));
    hasher.clear();
    hasher.add(node.op).add(node.dtype).add(node.origin.chunk);
    node.attrs.hash_into(hasher);
    if (node.body) hasher.add(node.body->id);
    Value& first = seen[hasher.add_all(node.shape).add_all(node.inputs).finish()];
    if (!first) first = builder.append(std::move(node));
    return first;
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
