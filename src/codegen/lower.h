#pragma once

#include <vector>

#include "codegen/loop_kernel.h"
#include "codegen/schedule.h"

namespace warmfuse::codegen {

/// What a kernel's operand stands for in one launch.
struct Binding {
  /// Its strides are over the launch's dimensions. A Scalar or Random node's key is a slot of the scalar table.
  ir::Layout layout;
  /// The stride of the axis that a gather or scatter indexes.
  std::int64_t index_stride = 0;
  /// Whether the address is only counted, for a Position or Random step, and never read.
  bool position = false;
  bool written = false;
  /// The operand collects a column or total reduction. A back end points it at partial results and combines those.
  bool folded = false;
};

/// A kernel with the sizes and places of one use.
struct Loop {
  LoopKernel kernel;
  /// At least two: the last are the kernel's rows and columns. After a matmul they are its shape.
  Shape dims;
  /// One per operand. After a matmul, the first is its product.
  std::vector<Binding> bindings;
  /// The rows that fold into each result of a column reduction; 0 if there is none.
  std::int64_t fold_rows = 0;
};

/// Turns a group into a loop. For a matmul it is the epilogue, which has no stores if there is none.
Loop lower(const ir::Program& program, const Schedule& schedule, const Group& group);

}  // namespace warmfuse::codegen
