#pragma once

#include <cstdint>

#include "jit/cpu/gemm.h"

namespace warmfuse::exec::cpu {

struct MatmulSizes {
  std::int64_t batches;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  /// Whether its tasks may each take a step of the depth.
  bool may_slice = true;
};

/// How a matmul is cut into tasks. No choice changes the bits of the result.
struct MatmulSplit {
  std::int64_t batches = 1;  ///< Per task, as are the rows and columns.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t across = 1;  ///< The blocks in a row of them.
  std::int64_t blocks = 1;  ///< In one matrix.
  /// If more than 1, each of this many depth steps is a task with a product of its own, and those are added in order.
  std::int64_t slices = 1;
  std::int64_t tasks = 1;
};

/// The split that finishes soonest, with blocks of a multiple of `row_multiple` rows.
MatmulSplit choose_split(const Gemm& gemm, const MatmulSizes& sizes, std::int64_t row_multiple, bool packs_b);

}  // namespace warmfuse::exec::cpu
