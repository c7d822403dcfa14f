#pragma once

#include <span>
#include <vector>

#include "ir/builder.h"
#include "support/function_ref.h"

// A part of a program as a program of its own, and back.
namespace warmfuse::ir {

struct Excerpt {
  /// Its inputs are dense. Scalars keep their slots.
  Program program;
  /// The node of the whole that each input stands for.
  std::vector<Id> inputs;
};

/// What computes `outputs` from the nodes that `is_input` picks, and from those that were inputs already.
Excerpt excerpt_of(const Program& whole, std::span<const Id> outputs, FunctionRef<bool(Id)> is_input);

/// Adds the nodes of `program` as if they were recorded now, with `inputs` for its inputs. Returns its outputs.
std::vector<Value> splice(Builder& builder, const Program& program, std::span<const Value> inputs);

}  // namespace warmfuse::ir
