#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "ir/program.h"

namespace warmfuse::passes {

/// A differentiated program as a row of **pieces**: short runs of nodes, cut where little would fuse anyway, so that
/// programs that differ as a whole still share them. Views and sources belong to each piece that reads them.
struct Cutting {
  enum class Kind : std::uint8_t {
    Plain,
    Scatter,  ///< One ScatterAdd of rows.
    Join,     ///< One Concat of many parts along the first axis.
  };
  /// The nodes at the positions in [first, end).
  struct Piece {
    Kind kind;
    int first;
    int end;
  };
  static constexpr int for_ever = std::numeric_limits<int>::max();

  /// The live nodes that compute something.
  std::vector<ir::Id> order;
  /// The last is plain, perhaps empty, and makes all updates.
  std::vector<Piece> pieces;
  /// The node behind any views.
  ir::PerNode<ir::Id> bases;
  /// Of a base: the position of its last reader. Updates come after all positions, and outputs last for ever.
  ir::PerNode<int> last_uses;
};

/// Empty for a program that needs its passes to see all of it: one with regions, scans, exchanges or writes to slices.
std::optional<Cutting> cut_pieces(const ir::Program& program);

}  // namespace warmfuse::passes
