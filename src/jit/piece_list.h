#pragma once

#include <memory>
#include <span>
#include <vector>

#include "jit/core.h"

namespace warmfuse::exec {

/// The cores of a program's pieces, in order, and the memory through which they pass their values. For the CPU.
struct PieceList {
  /// Memory for one input or result of a piece.
  struct Block {
    std::int64_t bytes = 0;
    /// In the whole program's frame, if it is one of that program's inputs or results.
    int slot = zero_slot;
    /// The block that it is a part of, if any, and where it starts there.
    int whole = -1;
    std::int64_t offset = 0;
  };
  struct Port {
    int block;
    std::int64_t offset;
  };
  struct Step {
    std::shared_ptr<const Core> core;
    /// It has so many of `ports`, for its inputs and then its results, and so many of `slots`.
    int ports;
    int slots;
  };

  /// The whole program's inputs come first.
  std::vector<Block> blocks;
  std::vector<Step> steps;
  std::vector<Port> ports;
  /// For each slot of a piece's scalar table, the whole program's.
  std::vector<std::int64_t> slots;

  /// The same place, in a block that is no part of another.
  Port outermost(Port port) const;
};

/// Gives the executable and the report.
Built link_pieces(PieceList list);

}  // namespace warmfuse::exec
