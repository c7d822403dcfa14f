#pragma once

#include "ir/builder.h"
#include "support/function_ref.h"

namespace warmfuse::ir {

/// Makes a new program from an old one, node by node. New nodes get the origin of the node that they replace.
class Rewriter {
 public:
  /// Returns the replacement of the old node `id`, or an empty Value to drop it.
  /// `node` is a copy of that node whose operands are already the new program's.
  using Rule = FunctionRef<Value(Id id, Node node)>;

  explicit Rewriter(const Program& program) : old_(program), map_(program.size(), no_id) {}

  Builder& builder() { return builder_; }
  /// The replacement of an old node that has been visited.
  Value operator[](Id old_id) { return builder_[map_[old_id]]; }

  /// Visits every node in order, and carries the outputs and updates over.
  void visit(Rule rule);
  Program finish() { return std::move(builder_.program); }

 private:
  const Program& old_;
  Builder builder_;
  PerNode<Id> map_;
};

}  // namespace warmfuse::ir
