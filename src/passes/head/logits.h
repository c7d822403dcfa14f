#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "ir/builder.h"

// A head is a matmul with many columns, its logits, and a softmax along those. This follows the logits through a
// program, for the two passes that keep them out of memory.
namespace warmfuse::passes {

/// Which heads are worth cutting into chunks of rows.
struct HeadLimits {
  /// Each chunk reads the whole weight twice and adds to its gradient, which so many rows must hide.
  std::int64_t chunk_rows;
  std::int64_t min_logits = 8 << 20;
  /// Whether the device skips rows of zeros, and turns that have only those.
  bool skips_rows;
};
inline constexpr HeadLimits cpu_head_limits{.chunk_rows = 256, .skips_rows = true};
inline constexpr HeadLimits gpu_head_limits{.chunk_rows = 4096, .skips_rows = false};

/// Some rows of the logits: seen as [outer, size, inner], those whose middle index is in a range.
struct RowRange {
  std::int64_t outer = 1;
  std::int64_t size = 0;
  std::int64_t inner = 1;
  std::int64_t start = 0;
  std::int64_t length = 0;

  std::int64_t count() const { return outer * length * inner; }
  bool is_all() const { return length == size; }
  friend auto operator<=>(const RowRange&, const RowRange&) = default;
};
/// A value with a row for each of `range`, as a matrix with all the rows. The others are `fill`.
ir::Value spread_rows(ir::Value value, const RowRange& range, Scalar fill);

/// What a node has to do with the logits.
struct LogitUse {
  enum class Kind : std::uint8_t {
    None,
    Wide,        ///< Each row is about as long as one of the logits, and is computed from that one alone.
    Transposed,  ///< Of a wide matrix.
    Narrow,      ///< One element for each row.
    Projected,   ///< A shorter row for each wide one, such as the input's gradient.
    Total,       ///< A sum over the rows of a wide value, such as the weight's gradient.
    Later,       ///< It needs all the rows of one of the last three.
  };
  Kind kind = Kind::None;
  /// How often all rows must have been gone through before it can be computed.
  int round = 0;
  RowRange rows = {};

  bool is_wide() const { return kind == Kind::Wide || kind == Kind::Transposed; }
  bool is_by_row() const { return is_wide() || kind == Kind::Narrow; }
};

struct Head {
  ir::Id product;
  std::int64_t rows;
  std::int64_t classes;
  ir::PerNode<LogitUse> uses;
  /// The live nodes that are computed from the logits, in order, starting with the product.
  std::vector<ir::Id> nodes = {};
  /// Those of them that read wide values, and are not wide.
  std::vector<ir::Id> results = {};

  bool is_wide(const Shape& shape) const { return shape.size() >= 2 && 2 * shape.back() > classes; }
};

/// The matmuls whose shapes are those of a head.
std::vector<ir::Id> large_products(const ir::Program& program, const HeadLimits& limits);
/// Empty if there is no softmax, or if something needs all of a wide value. The log then says what, under `pass`.
std::optional<Head> follow_logits(const ir::Program& program, ir::Id product, std::string_view pass);

/// Goes on from a program, with new nodes in the role, the chunk and the module of a head's product.
ir::Builder builder_beside(ir::Program program, ir::Id product);

}  // namespace warmfuse::passes
