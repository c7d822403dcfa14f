#pragma once

#include <span>
#include <vector>

#include "ir/builder.h"

namespace warmfuse::ir {

/// A value, and the gradient that it starts with.
struct Seed {
  Id value;
  Id grad;
  /// The seed is the value's whole gradient: what its users pass back is dropped.
  bool whole = false;
};

/// The tracked nodes that a gradient reaches from `roots`.
PerNode<bool> reached_by_gradient(const Program& program, std::span<const Id> roots);

/// The tracked nodes from which a gradient flows on to one of `wanted`.
PerNode<bool> leading_to(const Program& program, std::span<const Id> wanted);

/// The nodes whose saved values a pass from `reached` to `wanted` frees, unless it retains the graph.
PerNode<bool> used_up(const Program& program, const PerNode<bool>& reached, std::span<const Id> wanted);
/// The `marked` nodes, and those whose gradient would have to pass one.
PerNode<bool> behind(const Program& program, PerNode<bool> marked);

/// Appends the reverse-mode derivative, and returns the gradient of each of `wanted`: empty where none arrives.
/// New nodes take the builder's role, and the module and chunk of the node that they differentiate.
std::vector<Value> differentiate(Builder& builder, std::span<const Seed> seeds, std::span<const Id> wanted);

}  // namespace warmfuse::ir
