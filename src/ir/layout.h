#pragma once

#include <optional>
#include <span>

#include "ir/program.h"

namespace warmfuse::ir {

/// Where a value's elements are: element `i` is at `offset + dot(i, strides)` of the node `base`.
/// Iota and Random are addressed like memory, so views of them cost nothing either.
struct Layout {
  Id base = no_id;
  std::int64_t offset = 0;
  Shape strides = {};
};

/// The operands that are computed straight into the node's own buffer.
inline std::span<const Id> placed_operands(const Node& node) {
  return std::span(node.inputs).first(node.op == Op::Concat ? node.inputs.size() : node.op == Op::ScatterAdd ? 1 : 0);
}

/// Row-major strides. Dimensions of size 1 get 0, so that equal layouts have equal strides.
Shape dense_strides(const Shape& shape);
/// `strides` with 0 for each dimension of size 1.
Shape normalised_strides(const Shape& shape, Shape strides);
bool is_dense(const Shape& shape, const Shape& strides);

/// How far a layout's elements spread in memory: before the first of them, and from that one on.
struct Reach {
  std::int64_t before = 0;
  std::int64_t after = 0;
};
Reach reach_of(const Shape& shape, const Shape& strides);

/// `values[order[0]], values[order[1]], ...`
Shape permuted(const Shape& values, const Shape& order);
Shape inverse_permutation(const Shape& order);

/// A layout in the fewest dimensions: those of size 1 are dropped, and neighbours that step evenly are merged.
struct Runs {
  Shape sizes;
  Shape strides;

  /// The stride of a dimension whose step passes `elements` elements in row-major order.
  std::int64_t stride_at(std::int64_t elements) const;
};
Runs collapse(const Shape& shape, const Shape& strides);

/// The strides that show the same elements in the shape `to`, if there are any.
std::optional<Shape> restride(const Shape& from, const Shape& strides, const Shape& to);

/// The layout of node `id`, given those of earlier nodes. Empty for a reshape that strides cannot express.
std::optional<Layout> layout_of(const Program& program, Id id, const PerNode<Layout>& layouts);

/// Whether a node's elements are computed from their position, and have no memory.
inline bool is_virtual(const Node& node) { return kind(node.op) == OpKind::Source && node.op != Op::Input; }

}  // namespace warmfuse::ir
