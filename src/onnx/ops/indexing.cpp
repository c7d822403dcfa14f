// The operators that take indices, or give them. ONNX counts a negative index from the end.

#include <algorithm>
#include <array>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

Outputs run_gather_elements(const Call& c) {
  const std::int64_t axis = c.axis(c.value(0).dim(), 0);
  return gather(c[0], axis, from_the_front(c[1], c.value(0).shape()[axis]));
}

Tensor scattered(const Call& c, const Tensor& x, std::int64_t axis, const Tensor& index, const Tensor& source) {
  using enum ScatterReduction;
  const std::string_view how = c.text("reduction", "none");
  if (how == "none") return scatter(x, axis, index, source);
  return scatter_reduce(x, axis, index, source, how == "add" ? Sum : how == "mul" ? Prod : how == "max" ? Amax : Amin);
}

Outputs run_scatter_elements(const Call& c) {
  const std::int64_t axis = c.axis(c.value(0).dim(), 0);
  return scattered(c, c[0], axis, from_the_front(c[1], c.value(0).shape()[axis]), c[2]);
}

/// The first input as rows, and the row that each tuple of the second names.
struct NamedRows {
  NamedRows(const Call& c, std::int64_t batch_axes) {
    const Shape shape = c.value(0).shape();
    const Tensor tuples = c[1];
    const std::int64_t length = tuples.size(-1);
    if (batch_axes < 0 || batch_axes >= tuples.dim() || length > shape.size() - batch_axes ||
        !std::equal(shape.begin(), shape.begin() + batch_axes, tuples.shape().begin())) {
      fail("the indices {} do not fit {} with {} batch dimensions", tuples.shape(), shape, batch_axes);
    }
    result = tuples.shape().erased(tuples.dim() - 1);
    Shape batch = Shape::filled(result.size(), 1);
    std::copy_n(shape.begin(), batch_axes, batch.begin());
    Tensor row = arange(batch.numel()).reshape(batch).expand(result);
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t size = shape[batch_axes + i];
      const Tensor along = from_the_front(tuples.select(-1, i), size);
      // -1 is refused as an index, where one that is too large for its axis would name another row.
      row = where((row >= 0) & (along >= 0) & (along < size), (row * size) + along, -1);
    }
    index = row.reshape({result.numel()});
    rows = c[0].reshape({shape.product(0, batch_axes + length), shape.product(batch_axes + length, shape.size())});
    for (std::int64_t axis = batch_axes + length; axis < shape.size(); ++axis) result.push_back(shape[axis]);
  }

  Tensor rows;
  Tensor index;
  /// Of what the tuples name.
  Shape result;
};

Outputs run_gather_nd(const Call& c) {
  const NamedRows named(c, c.integer("batch_dims", 0));
  return index_select(named.rows, 0, named.index).reshape(named.result);
}

Outputs run_scatter_nd(const Call& c) {
  const NamedRows named(c, 0);
  if (c.value(2).shape() != named.result) fail("the updates are {}, and must be {}", c.value(2).shape(), named.result);
  const Shape written{named.index.numel(), named.rows.size(1)};
  return scattered(c, named.rows, 0, named.index.unsqueeze(1).expand(written), c[2].reshape(written))
      .reshape(c.value(0).shape());
}

/// Writes a few steps into a cache of keys or values, at another place for each example.
Outputs run_tensor_scatter(const Call& c) {
  const Tensor cache = c[0];
  const Tensor update = c[1];
  const std::int64_t axis = c.axis(cache.dim(), -2);
  const Tensor steps = along_axis(arange(update.size(axis)), axis, cache.dim());
  const Tensor place = c.has(2) ? steps + along_axis(c[2], 0, cache.dim()) : steps;
  return scatter(cache, axis, (c.text("mode") == "circular" ? place % cache.size(axis) : place).expand(update.shape()),
                 update);
}

Outputs run_one_hot(const Call& c) {
  const std::int64_t depth = converted(c.value(1), DType::Int64).item().integer();
  if (depth < 0) fail("its depth cannot be {}", depth);
  const std::int64_t axis = c.axis(c.value(0).dim() + 1, -1);
  const Tensor given = c[0].to(DType::Int64).unsqueeze(axis);
  const Tensor wanted = c.node.opset < 11 ? given : from_the_front(given, depth);
  const Tensor is_hot = wanted == along_axis(arange(depth), axis, given.dim());
  const Tensor values = c[2];
  return where(is_hot, values[1], values[0]);
}

Outputs run_non_zero(const Call& c) { return nonzero(atleast_1d(c[0])).t().slice(0, 0, c.value(0).dim()); }

Outputs run_compress(const Call& c) {
  const Tensor x = c.node.attribute("axis") == nullptr ? c[0].reshape({-1}) : c[0];
  require_rank("the condition", c.value(1).shape(), 1, 1);
  return index_select(x, c.axis(x.dim(), 0), nonzero(c[1]).squeeze(1));
}

Outputs run_reverse_sequence(const Call& c) {
  const Tensor x = c[0];
  const Shape axes = axes_among({c.integer("time_axis", 0), c.integer("batch_axis", 1)}, x.dim());
  const Tensor time = along_axis(arange(x.size(axes[0])), axes[0], x.dim());
  const Tensor length = along_axis(c[1].reshape({x.size(axes[1])}), axes[1], x.dim());
  return gather(x, axes[0], where(time < length, length - 1 - time, time).expand(x.shape()));
}

constexpr auto indexing_table = std::to_array<Operator>({
    {"Gather", [](const Call& c) -> Outputs { return taken(c.value(0), c.axis(c.value(0).dim(), 0), c.value(1)); },
     "axis"},
    {"GatherElements", run_gather_elements, "axis"},
    {"GatherND", run_gather_nd, "batch_dims"},
    {"Scatter", run_scatter_elements, "axis"},
    {"ScatterElements", run_scatter_elements, "axis reduction=none|add|mul|max|min"},
    {"ScatterND", run_scatter_nd, "reduction=none|add|mul|max|min"},
    {"TensorScatter", run_tensor_scatter, "axis mode=linear|circular"},
    {"OneHot", run_one_hot, "axis", inputs_from(0)},
    {"NonZero", run_non_zero},
    {"Compress", run_compress, "axis"},
    {"ReverseSequence", run_reverse_sequence, "batch_axis time_axis"},
});

}  // namespace

std::span<const Operator> indexing_operators() { return indexing_table; }

}  // namespace warmfuse::onnx
