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

/// Appends the reverse-mode derivative, and returns the gradient of each of `wanted`: empty where none arrives.
/// New nodes take the builder's role, and the module and chunk of the node that they differentiate.
std::vector<Value> differentiate(Builder& builder, std::span<const Seed> seeds, std::span<const Id> wanted);

}  // namespace warmfuse::ir
