#pragma once

#include <vector>

#include "jit/cpu/bound_loop.h"

namespace warmfuse::exec::cpu {

/// The column and total reductions of a loop. Each block of rows folds into a partial result of its own, and
/// those are then combined in order. Blocks depend on the shape alone, so the bits do not depend on the threads.
class Folds {
 public:
  /// A loop's rows are `spans` runs of `blocks` blocks; each run gives one row of a column reduction.
  struct Grid {
    std::int64_t spans = 1;
    std::int64_t blocks = 1;
    std::int64_t chunks = 1;  ///< The pieces that a block's columns are cut into, if there are total reductions.
  };
  /// Columns of one block.
  struct Cell {
    std::int64_t block;  ///< Counted through all spans.
    std::int64_t chunk;
    std::int64_t column;
    std::int64_t columns;
  };

  Folds() = default;
  Folds(const Context& context, const codegen::Loop& loop, const Grid& grid);

  bool empty() const { return folds_.empty(); }
  /// The size of one run's partial results, a multiple of 64.
  std::int64_t bytes() const { return bytes_; }
  /// Memory for one run's partial results, which belongs to the calling thread.
  Address reserve() const;
  /// Sets a cell's partial results to their starting values.
  void start(Frame frame, Address partials, const Cell& cell) const;
  /// Points the folding operands of `args` at a cell's partial results.
  void aim(Frame frame, Address partials, const Cell& cell, BoundLoop::Args& args) const;
  /// Combines the partial results once every cell is done.
  void finish(Frame frame, Address partials) const;

 private:
  struct Fold {
    int operand;
    ir::Op op;
    DType dtype;
    Place result;
    bool total;
    std::int64_t offset = 0;  ///< Of its first partial result.
    std::int64_t stride = 0;  ///< From one partial result to the next; 0 if the only one is the result itself.
  };

  Address address_of_cell(Frame frame, Address partials, const Fold& fold, const Cell& cell) const;

  std::vector<Fold> folds_;
  Grid grid_;
  std::int64_t columns_ = 0;
  std::int64_t bytes_ = 0;
};

/// Adds `count` reals at `from` to those at `to`.
void add_in_place(DType dtype, Address to, Address from, std::int64_t count);

}  // namespace warmfuse::exec::cpu
