#pragma once

#include "codegen/loop_builder.h"
#include "codegen/schedule.h"

// The loops that run on one tile of an attention region's scores, between its matmuls. Their dimensions are the
// scores', and their first operands, listed here, are the instruction's own.
namespace warmfuse::codegen {

struct TileOperand {
  /// The tile of q·kᵀ, which becomes the weights.
  static constexpr int scores = 0;
  /// i32, positive where the key comes after the query.
  static constexpr int future = 1;
  /// Forward, per row: the greatest score and the sum of powers so far, and the factor by which this tile
  /// shrinks what earlier ones gave.
  static constexpr int maximum = 2;
  static constexpr int total = 3;
  static constexpr int shrink = 4;
  /// Backward: the tile of gradient·vᵀ, which becomes the gradient of the product.
  static constexpr int slopes = 2;
  /// For the sight, per row: the first and the last column that may have a weight.
  static constexpr int first = 3;
  static constexpr int last = 4;
};

/// The sight holds for queries and keys whose elements are smaller than this. It is low enough that -1e9 is a mask.
inline constexpr double masked_factor_limit = 1024;

/// One step of the online softmax for an Attention node, or the derivative of a tile for an AttentionGradient.
Loop lower_attention_tile(const ir::Program& program, const Placement& placement, ir::Id region);

/// Finds which keys of a tile are in sight: those that may get a weight, or pass a gradient, other than 0. It takes the
/// numbers of the columns in place of the scores, and `maximum` is the least that the row's greatest score can be.
/// A row with no key in sight has a negative `last`.
Loop lower_attention_sight(const ir::Program& program, const Placement& placement, ir::Id region);

/// Writes its first operand, times its second, which has one element per row, to its third.
Loop lower_row_scaling(const ir::Program& program, DType dtype);

}  // namespace warmfuse::codegen
