#pragma once

#include <cstdint>
#include <vector>

#include "ir/program.h"

namespace warmfuse::codegen {

/// Consecutive groups over the same rows, in which each row needs only the same row of the earlier ones. So a tile
/// of rows can pass through all of them while it is in cache. They are loops, and matmuls of one matrix by another.
struct Chain {
  int first = 0;  ///< Among the schedule's groups.
  int count = 0;
  std::int64_t rows = 0;
  /// The stored values that nothing outside the chain touches. They need memory for a tile only. In order.
  std::vector<ir::Id> passing;
  /// Whether several of its matmuls have the same right operand, as the steps of a recurrence do.
  bool repeats_weights = false;
  /// Whether its right operands are the same in every turn of the scan that it is in, and so are packed once.
  bool keeps_weights = false;
};

}  // namespace warmfuse::codegen
