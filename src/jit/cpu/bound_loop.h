#pragma once

#include <array>
#include <vector>

#include "jit/cpu/instructions.h"

namespace warmfuse::exec::cpu {

/// `strides`, counted in bytes.
Shape in_bytes(Shape strides, std::int64_t element_bytes);
/// The offset of the `index`th position, in row-major order, of the first `rank` of `dims`.
std::int64_t offset_of(std::int64_t index, const Shape& dims, const Shape& strides, int rank);

/// A loop kernel with its machine code and its operands' places, to be run on any block of rows and columns.
class BoundLoop {
 public:
  /// The fuser's limits keep a kernel below this.
  using Args = std::array<codegen::cpu::OperandArgs, 160>;

  BoundLoop(const Context& context, const codegen::Loop& loop);

  const Shape& dims() const { return dims_; }
  /// Points `args` at one element. `row` counts through all dimensions but the last.
  void locate(Frame frame, std::int64_t row, std::int64_t column, Args& args) const;
  /// Lists the memory of a block, in the operands that have rows of their own and may be far away.
  void announce(Frame frame, std::int64_t row, std::int64_t rows, std::int64_t column, std::int64_t columns,
                Regions& regions) const;
  /// The rows must not run past the end of the second-last dimension.
  void run(const Args& args, std::int64_t rows, std::int64_t columns) const;

 private:
  /// The arguments for the loop's first element, with an address that is relative to a slot of the frame.
  struct Operand {
    codegen::cpu::OperandArgs args;
    int slot;
    bool streams;
  };

  Address offset_of_row(std::size_t operand, std::int64_t row) const;

  KernelHandle code_;
  Shape dims_;
  std::vector<Operand> operands_;
  std::vector<Shape> strides_;  ///< For each operand, if there are more than two dimensions.
  std::int64_t stashes_;
};

}  // namespace warmfuse::exec::cpu
