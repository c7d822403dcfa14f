// Python's `x[i, j]` for tensors of positions: a choice among the slices of a table, into one axis of which the
// indexed dimensions are merged.

#include <vector>

#include "ir/layout.h"
#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "warmfuse/ops/indexing.h"

namespace warmfuse {

using namespace ops;

namespace {

/// `indices` with the positions of each mask in its place. It reads their count.
Tensors without_masks(std::string_view op, const Shape& shape, const Tensors& indices) {
  Tensors plain;
  for (const Tensor& index : indices) {
    const bool is_mask = index.defined() && index.dtype() <= DType::UInt8;  // As in PyTorch, bytes are a mask too.
    const auto first = static_cast<int>(plain.size());
    if (first + (is_mask ? index.dim() : 1) > shape.size()) fail("{}: too many indices for {}", op, shape);
    if (!is_mask) {
      plain.push_back(index);
      continue;
    }
    if (index.dim() == 0 || index.shape() != Shape(std::span(shape.begin() + first, index.dim())))
      fail("{}: a mask of {} does not fit {} at dimension {}", op, index.shape(), shape, first);
    for (const Tensor& column : nonzero(index).unbind(1)) plain.push_back(column);
  }
  return plain;
}

struct SliceChoice {
  SliceChoice(std::string_view op, Value x, const Tensors& indices) {
    const Shape shape = x.shape();
    Shape indexed;
    Shape others;
    Shape joint;
    for (int dim = 0; dim < shape.size(); ++dim) {
      const bool is_given = dim < std::ssize(indices) && indices[dim].defined();
      (is_given ? indexed : others).push_back(dim);
      if (is_given) joint = broadcast_shapes(op, joint, indices[dim].shape());
    }
    if (indexed.empty()) fail("{}: needs at least one index", op);
    // The positions' dimensions take the place of those that they index, or come first if those are apart.
    axis = indexed.back() - indexed[0] < indexed.size() ? indexed[0] : 0;
    order = others;
    Shape merged = ir::permuted(shape, others);
    chosen = merged;
    for (int i = 0; i < indexed.size(); ++i) order = order.inserted(axis + i, indexed[i]);
    for (int i = 0; i < joint.size(); ++i) chosen = chosen.inserted(axis + i, joint[i]);
    check_shape(op, chosen);
    table = reshape(permute(x, order), merged.inserted(axis, count_over(shape, indexed)));

    for (const std::int64_t dim : indexed) {
      // Each is checked by itself, as a wrong one may still give a joint position in range.
      const Value own = broadcast(check_position(op, index_value(op, indices[dim]), shape[dim]), joint);
      list = list ? list * scalar_like(own, shape[dim]) + own : own;
    }
    list = reshape(list, {joint.numel()});
  }

  /// The shape of the chosen slices of the table.
  Shape slices() const { return table.shape().with(axis, list.shape()[0]); }

  Shape order;  ///< Of the dimensions of `x` in the table.
  Value table;
  std::int64_t axis;
  Value list;    ///< The chosen positions of that axis.
  Shape chosen;  ///< The shape of `x[indices]`.
};

}  // namespace

Tensor Tensor::index(const Tensors& indices) const {
  constexpr std::string_view op = "index";
  const Tensors plain = without_masks(op, shape_of(op, *this), indices);
  return compute([&] {
    const SliceChoice choice(op, value_of(op, *this), plain);
    const Value found = ir::gather(choice.table, spread(choice.list, choice.slices(), choice.axis), choice.axis);
    return ir::reshape(found, choice.chosen);
  });
}

Tensor index_put(const Tensor& x, const Tensors& indices, const Tensor& values, bool accumulate) {
  constexpr std::string_view op = "index_put";
  const Tensors plain = without_masks(op, shape_of(op, x), indices);
  return compute([&] {
    const SliceChoice choice(op, value_of(op, x), plain);
    const Value given = source_value(op, values, choice.table);
    Shape own = values.shape();
    while (own.size() > choice.chosen.size() && own[0] == 1) own = own.erased(0);
    if (!broadcasts_to(own, choice.chosen))
      fail("{}: cannot assign a value of {} to elements of {}", op, values.shape(), choice.chosen);
    const Value source = reshape(broadcast(reshape(given, own), choice.chosen), choice.slices());
    const Value table =
        accumulate ? scatter_add(choice.table, spread(choice.list, source.shape(), choice.axis), source, choice.axis)
                   : overwrite_slices(choice.table, choice.axis, choice.list, source);
    return permute(reshape(table, ir::permuted(x.shape(), choice.order)), ir::inverse_permutation(choice.order));
  });
}

}  // namespace warmfuse
