#pragma once

#include <span>
#include <vector>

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

/// Sorts a program whose first `old_size` nodes were in order, until some got later nodes as operands. It moves them
/// no further than they must go, and renames the nodes in `watched`.
void restore_order(Program& program, Id old_size, std::vector<Id>& watched);
/// Has the outputs, the updates and the first `old_size` nodes read each node's stand-in, unless that is `no_id`.
void redirect(Program& program, Id old_size, const PerNode<Id>& stand_ins);

}  // namespace warmfuse::ir
