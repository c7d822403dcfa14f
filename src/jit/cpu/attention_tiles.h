#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "jit/cpu/bound_loop.h"
#include "jit/cpu/tiles.h"

// The tiles of queries by keys into which attention cuts its scores, and which parts of them a mask hides.
namespace warmfuse::exec::cpu {

// Fewer queries would skip more of a causal mask, but they are the depth of the keys' and values' gradients.
inline constexpr std::int64_t tile_queries = 48;
inline constexpr std::int64_t tile_keys = 256;

inline void aim(codegen::cpu::OperandArgs& operand, const Matrix& matrix) {
  operand.address = matrix.address;
  operand.row_stride = matrix.row_stride;
}

/// One of the loops of codegen/lower_attention.h.
class TileLoop : public BoundLoop {
 public:
  TileLoop(const Context& context, const codegen::Loop& loop);

  /// Points `args` at the tile whose first element is that of `query` and `key`.
  void locate_tile(Frame frame, std::int64_t batch, std::int64_t query, std::int64_t key, const Matrix& scores,
                   Args& args) const;

 private:
  std::vector<std::int32_t> future_;
};

struct KeyRange {
  std::int64_t first = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - first; }
};

/// Finds, for each tile, the keys to which one of its queries may give a weight other than 0. Skipping the others
/// changes no result, provided that the head's operands are finite: 0 times NaN is not 0.
class Sight {
 public:
  /// What a mask leaves of each tile in one run.
  using Survey = std::vector<KeyRange>;

  /// A range starts at a multiple of `panel_width`.
  Sight(const Context& context, ir::Id region, const Shape& scores, std::int64_t panel_width);

  /// Whether more than their positions decides which keys the queries see.
  bool has_mask() const { return loop_.has_value(); }
  Survey survey(Frame frame) const;

  /// All keys of the tile that starts at `key`.
  KeyRange whole(std::int64_t key) const;
  /// Those in sight, in the tile that starts at `query` and `key`.
  KeyRange seen(const Survey& survey, std::int64_t batch, std::int64_t query, std::int64_t key) const;
  bool hides_any(const Survey& survey, std::int64_t batch) const;

 private:
  template <class T>
  void survey_row(Frame frame, std::int64_t batch, std::int64_t query, KeyRange* ranges) const;

  DType dtype_;
  bool is_causal_;
  std::int64_t queries_;
  std::int64_t keys_;
  std::int64_t query_tiles_;
  std::int64_t key_tiles_;
  std::int64_t panel_width_;
  std::int64_t heads_per_mask_ = 1;
  std::int64_t masks_ = 0;
  std::optional<TileLoop> loop_;
};

/// Whether all elements are numbers of a magnitude below `limit`. The columns must be neighbours.
bool all_below(const Matrix& matrix, std::int64_t rows, std::int64_t columns, DType dtype, double limit);

}  // namespace warmfuse::exec::cpu
