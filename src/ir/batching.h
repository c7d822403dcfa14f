#pragma once

#include <span>

#include "ir/builder.h"

// Batching rules: how a primitive is computed for many examples at once.
namespace warmfuse::ir {

/// An operand for a batch: one value that all examples share, or each example's, stacked along a new first axis.
struct BatchOperand {
  Value value;
  bool is_stacked = false;
};

/// The operand with a first axis of `size` examples.
Value stacked(const BatchOperand& operand, std::int64_t size);

/// The examples of a stack, end to end along what is `axis` of each.
Value join_examples(Value stack, std::int64_t axis);

/// What `node` gives for each of `size` examples, stacked. `operands` take the place of the node's own, and a Random
/// draws other numbers for each example. Empty if the op has no rule.
Value batch(Builder& builder, const Node& node, std::span<const BatchOperand> operands, std::int64_t size);

}  // namespace warmfuse::ir
