#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ir/program.h"

namespace warmfuse::passes::batch {

/// Past this many elements in a value, an op keeps the processor busy by itself, and copying it would cost more than a
/// launch.
inline constexpr std::int64_t max_member_elements = 1 << 16;

/// How several nodes, the members of a batch, become one. The result has the members' elements end to end.
enum class Way : std::uint8_t {
  Source,  ///< It has no operand, and is made where it is read.
  Window,  ///< It shows a run of its operand's elements, perhaps repeated, and so is only a way to read that.
  Alone,   ///< It stays a node of its own.

  Stack,  ///< The members have equal shapes, and take the batching rule of `vmap`.
  // For the others, the members may differ in the size of the first axis, their rows.
  Rows,     ///< The op treats each row by itself.
  Product,  ///< Rows times a matrix that all members share.
  RowDots,  ///< Each member's rows times a vector of its own. The survey lists the rows first.
  RowMix,   ///< The same, where the vector weighs the rows and they are added up.
  Lookup,   ///< A Gather of rows.
  Scatter,  ///< A ScatterAdd of rows.
  RowSum,   ///< A Sum over the rows.
  Join,     ///< A Concat of any number of parts along the rows.
  Total,    ///< The sum of any number of terms, which was recorded as that many Adds.
};

/// Why a node stays alone.
enum class Obstacle : std::uint8_t { None, Size, NoRule, Write, Optimizer, Parameter, Observed };
std::string_view to_string(Obstacle obstacle);

struct Verdict {
  Way way;
  Obstacle obstacle = Obstacle::None;
};

/// For a node that has operands. It goes by the node, and by its operands' dtypes and shapes.
Verdict way_of(const ir::Program& program, const ir::Node& node);

/// The same for a node that cannot be a Window.
Way way_for_shapes(const ir::Node& node, const Shape& first_operand);

/// Rows are added one by one, so more of them would let a float sum drift from the blocked one.
inline constexpr std::int64_t max_summed_rows = 512;

/// The axes in [first, last) along which an op works, or none. Members may differ in all sizes before those, which
/// then count as rows. If the axes are `segments`, the members may differ in their sizes too, as sentences do under a
/// softmax over their words.
struct Along {
  std::int64_t first;
  std::int64_t last;
  bool segments = false;
};
/// Empty if the members may differ only as their `way` says.
std::optional<Along> along_of(const ir::Node& node, const Shape& first_operand, Way way);

/// 0, unless a Join, a Lookup or a Scatter has axes of size 1 before the one that it works along.
inline std::int64_t axis_of_rows(const ir::Node& node, Way way) {
  return way == Way::Join || way == Way::Lookup || way == Way::Scatter ? node.attrs.as<ir::attr::Axis>().axis : 0;
}
/// The elements behind one position of `axis`.
inline std::int64_t step_of(const Shape& shape, std::int64_t axis) { return shape.product(axis + 1, shape.size()); }
/// The elements of one row.
inline std::int64_t width_of(const Shape& shape) { return step_of(shape, 0); }

}  // namespace warmfuse::passes::batch
