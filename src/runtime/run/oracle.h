#pragma once

#include <span>
#include <vector>

#include "ir/oracle.h"
#include "jit/instruction.h"

// Running recorded programs on the oracle.
namespace warmfuse::runtime {

/// The elements of every node of a program that has no dead code.
ir::PerNode<ir::Elements> values_by_oracle(const ir::Program& live, std::span<const exec::Address> inputs,
                                           std::span<const Bits> scalars);
/// The ids of those nodes.
std::vector<ir::Id> all_nodes(const ir::Program& program);

}  // namespace warmfuse::runtime
