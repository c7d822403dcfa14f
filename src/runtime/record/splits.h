#pragma once

#include <cstdint>
#include <vector>

#include "ir/builder.h"

// Which values differ between the ranks of a tensor-parallel group: those that are computed from a shard or from a
// `replicate`, until a collective makes them equal again. A value's split is that group's id, or 0.
namespace warmfuse::runtime {

struct Recording;

/// Those of a recording's first nodes.
struct Splits {
  std::vector<int> of_nodes;
  std::size_t inputs = 0;  ///< Among those nodes.
};

/// One for each output of the recorded program, or none if all are 0.
std::vector<int> splits_of_outputs(Recording& r);

/// `random_values` for a dropout of `x`. Ranks that have other examples, or another part of `x`, get other values.
ir::Value dropout_values(ir::Value x);

}  // namespace warmfuse::runtime
