// Python's `x[i, j]` for tensors of positions: a choice among the slices of a table, into one axis of which the
// indexed dimensions are merged.

#include <algorithm>
#include <optional>
#include <vector>

#include "ir/layout.h"
#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "runtime/record/recorder.h"
#include "warmfuse/grad_mode.h"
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

/// The shapes of a lookup by indices that are no masks.
struct LookupShapes {
  LookupShapes(std::string_view op, const Shape& shape, const Tensors& indices) {
    for (int dim = 0; dim < shape.size(); ++dim) {
      const bool is_given = dim < std::ssize(indices) && indices[dim].defined();
      (is_given ? indexed : order).push_back(dim);
      if (is_given) joint = broadcast_shapes(op, joint, indices[dim].shape());
    }
    if (indexed.empty()) fail("{}: needs at least one index", op);
    // The positions' dimensions take the place of those that they index, or come first if those are apart.
    axis = indexed.back() - indexed[0] < indexed.size() ? indexed[0] : 0;
    chosen = ir::permuted(shape, order);
    slices = chosen.inserted(axis, joint.numel());
    for (int i = 0; i < indexed.size(); ++i) order = order.inserted(axis + i, indexed[i]);
    for (int i = 0; i < joint.size(); ++i) chosen = chosen.inserted(axis + i, joint[i]);
    check_shape(op, chosen);
  }

  /// The shape of values that are to be written, without the leading ones that `chosen` has no place for.
  Shape fitted(std::string_view op, const Shape& values) const {
    Shape own = values;
    while (own.size() > chosen.size() && own[0] == 1) own = own.erased(0);
    if (!broadcasts_to(own, chosen)) fail("{}: cannot assign a value of {} to elements of {}", op, values, chosen);
    return own;
  }

  Shape indexed;      ///< The dimensions that have an index.
  Shape joint;        ///< What the indices broadcast to.
  Shape order;        ///< Of the dimensions in the table.
  std::int64_t axis;  ///< Of the table, into which the indexed ones are merged.
  Shape slices;       ///< The shape of the chosen slices of the table.
  Shape chosen;       ///< The shape of `x[indices]`.
};

struct SliceChoice : LookupShapes {
  SliceChoice(std::string_view op, Value x, const Tensors& indices) : LookupShapes(op, x.shape(), indices) {
    const Shape shape = x.shape();
    table = reshape(permute(x, order), slices.with(axis, count_over(shape, indexed)));
    for (const std::int64_t dim : indexed) {
      // Each is checked by itself, as a wrong one may still give a joint position in range.
      const Value own = broadcast(check_position(op, index_value(op, indices[dim]), shape[dim]), joint);
      list = list ? list * scalar_like(own, shape[dim]) + own : own;
    }
    list = reshape(list, {joint.numel()});
  }

  Value table;
  Value list;  ///< The chosen positions of its axis.
};

/// A recorded `index_put` passes over all of `x`. Eagerly, a few positions are read instead, and each slice is written
/// by itself. Returns false where that is not the way, and for arguments that the op itself will refuse.
bool write_slices(std::string_view op, const Tensor& x, const Tensors& indices, const Tensor& values, bool wraps) {
  constexpr std::int64_t elements_per_write = 1 << 16;  // A pass over these takes as long as one eager write.
  if (runtime::recording().depth > 0 || shape_of(op, x).numel() < elements_per_write || !x.device().is_cpu())
    return false;
  const auto is_plain = [](const Tensor& t) {
    return t.device().is_cpu() && !(is_grad_enabled() && t.requires_grad());
  };
  const auto is_position = [&](const Tensor& t) { return !t.defined() || (category(t.dtype()) == 1 && is_plain(t)); };
  if (!values.defined() || values.dtype() != x.dtype() || !is_plain(x) || !is_plain(values) ||
      !runtime::is_writable(*x.impl()) || !std::ranges::all_of(indices, is_position)) {
    return false;
  }
  // Through a view that strides cannot express, each write would copy all.
  if (!x.impl()->storage->window(x.impl()->view)) return false;
  const LookupShapes lookup(op, x.shape(), indices);
  const std::int64_t count = lookup.joint.numel();
  if (count > x.numel() / elements_per_write) return false;
  std::vector<std::vector<std::int64_t>> places;
  for (const std::int64_t dim : lookup.indexed) {
    const auto is_within = [&](std::int64_t place) {
      return place < x.size(dim) && place >= (wraps ? -x.size(dim) : 0);
    };
    places.push_back(indices[dim].expand(lookup.joint).to_vector<std::int64_t>());
    if (!std::ranges::all_of(places.back(), is_within)) return false;
  }
  const Shape fitted = lookup.fitted(op, values.shape());
  // A copy, as the values may be a part of `x`.
  const Tensor source = record([&] { return values.view(fitted).expand(lookup.chosen).view(lookup.slices).clone(); });
  const Tensor table = x.permute(lookup.order);
  for (std::int64_t i = 0; i < count; ++i) {
    std::optional<Tensor> part = table;
    for (const std::vector<std::int64_t>& along : places) part.emplace(part->select(lookup.axis, along[i]));
    part->copy_(source.select(lookup.axis, i));
  }
  return true;
}

}  // namespace

Tensor Tensor::index(const Tensors& indices) const {
  constexpr std::string_view op = "index";
  const Tensors plain = without_masks(op, shape_of(op, *this), indices);
  return compute([&] {
    const SliceChoice choice(op, value_of(op, *this), plain);
    const Value found = ir::gather(choice.table, spread(choice.list, choice.slices, choice.axis), choice.axis);
    return ir::reshape(found, choice.chosen);
  });
}

Tensor index_put(const Tensor& x, const Tensors& indices, const Tensor& values, bool accumulate) {
  constexpr std::string_view op = "index_put";
  const Tensors plain = without_masks(op, shape_of(op, x), indices);
  return compute([&] {
    const SliceChoice choice(op, value_of(op, x), plain);
    const Value given = source_value(op, values, choice.table);
    const Shape own = choice.fitted(op, values.shape());
    const Value source = reshape(broadcast(reshape(given, own), choice.chosen), choice.slices);
    const Value table =
        accumulate ? scatter_add(choice.table, spread(choice.list, source.shape(), choice.axis), source, choice.axis)
                   : overwrite_slices(choice.table, choice.axis, choice.list, source);
    return permute(reshape(table, ir::permuted(x.shape(), choice.order)), ir::inverse_permutation(choice.order));
  });
}

const Tensor& Tensor::index_put_(const Tensors& indices, const Tensor& values, bool accumulate) const {
  constexpr std::string_view op = "index_put_";
  const Tensors plain = without_masks(op, shape_of(op, *this), indices);
  if (!accumulate && write_slices(op, *this, plain, values, true)) return *this;
  return update(op, *this, [&] { return index_put(*this, plain, values, accumulate); });
}

const Tensor& Tensor::index_copy_(std::int64_t dim, const Tensor& index, const Tensor& source) const {
  constexpr std::string_view op = "index_copy_";
  if (!shape_of(op, *this).empty() && shape_of(op, index).size() == 1) {
    const std::int64_t axis = axis_of(op, shape(), dim);
    Tensors indices(static_cast<std::size_t>(axis));
    indices.push_back(index);
    if (shape_of(op, source) == shape().with(axis, index.numel()) && write_slices(op, *this, indices, source, false))
      return *this;
  }
  return update(op, *this, [&] { return index_copy(*this, dim, index, source); });
}

}  // namespace warmfuse
