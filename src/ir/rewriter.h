#pragma once

#include "ir/builder.h"
#include "support/function_ref.h"

namespace warmfuse::ir {

/// Makes a new program from an old one, node by node. New nodes get the origin of the node that they replace.
class Rewriter {
 public:
  /// Returns the replacement of the old node `id`, or an empty Value to drop it.
  /// `node` is a copy of that node whose operands are already the new program's.
  using Rule = FunctionRef<Value(Id id, Node&& node)>;

  /// Leaves `program` as it is, for rules that look at it.
  explicit Rewriter(const Program& program) : old_(program), map_(program.size(), no_id) {}
  /// Takes the nodes out of `program`, which saves an allocation for each.
  explicit Rewriter(Program&& program) : taken_(std::move(program)), old_(taken_), map_(old_.size(), no_id) {}

  Builder& builder() { return builder_; }
  /// The replacement of an old node that has been visited.
  Value operator[](Id old_id) { return builder_[map_[old_id]]; }

  /// Visits every node in order, and carries the outputs and updates over.
  void visit(Rule rule);
  Program finish();

  /// Frees what a large program has left on this thread for the next pass.
  static void trim_memory();

 private:
  Program taken_;
  const Program& old_;
  Builder builder_;
  PerNode<Id> map_;
};

}  // namespace warmfuse::ir
