#pragma once

#include <span>

#include "ir/builder.h"

// A body has no effects. So it stacks what it would check, and the checks follow the scan.
namespace warmfuse::ir {

/// What a turn goes on with in place of a Check's result.
Value harmless(Value x, const attr::Check& check);

struct StackedCheck {
  /// [turns, elements], with the first turn's at the top.
  Value stack;
  attr::Check check;
};

/// Adds the checks that each turn would have made in this order. The error is that of the first turn to fail.
void check_turns(std::span<const StackedCheck> checks);

}  // namespace warmfuse::ir
