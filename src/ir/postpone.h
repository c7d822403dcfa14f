#pragma once

#include <span>

#include "ir/program.h"

namespace warmfuse::ir {

struct Delay {
  Id node;
  Id after;
};

/// Moves each delayed node, with whatever is computed from it, to just behind the place that `after` had. The other
/// nodes keep their order. A delayed node may have an operand that comes after it but not after `after`, provided
/// that operand does not itself move so far.
Program postpone(Program program, std::span<const Delay> delays);

/// Sorts the nodes by `places`, stably. No node may have a lesser place than an operand.
Program reorder(Program program, const PerNode<std::int64_t>& places);

}  // namespace warmfuse::ir
