#pragma once

#include <vector>

#include "codegen/loop_kernel.h"
#include "ir/layout.h"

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

Access access_of(const Binding& binding);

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

/// Adds steps and operands to a loop. Equal ones are shared. Layouts are over the loop's dimensions.
class LoopBuilder {
 public:
  LoopBuilder(const ir::Program& program, const Shape& dims) : program_(program) { loop.dims = dims; }

  int add(Step step);
  int add_operand(const Binding& binding, DType dtype);
  /// An operand that the instruction points at memory of its own, such as a tile. It has no base.
  int add_private_operand(DType dtype, Access access);
  int load(int operand);
  /// The step for the elements of a layout, whether they are in memory or computed from their position.
  int read(const ir::Layout& layout);
  /// The first element of `base`, everywhere.
  ir::Layout unmoving(ir::Id base) const { return {.base = base, .strides = Shape::filled(loop.dims.size(), 0)}; }

  Loop loop;

 private:
  const ir::Program& program_;
};

}  // namespace warmfuse::codegen
