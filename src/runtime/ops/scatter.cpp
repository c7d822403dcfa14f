// Writing by tensors of indices. The one primitive adds, so a value is stored by adding it to a zero.

#include <functional>

#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "runtime/ops/lines.h"
#include "runtime/ops/reals.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/ops/indexing.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Where the elements of a source go. `index` is checked, and broadcasts to the source's shape off the axis.
/// Lines that share it are sorted and counted once.
struct Targets {
  Value index;
  std::int64_t axis;

  Value add(Value base, Value source) const {
    return scatter_add(base, broadcast(index, source.shape()), source, axis);
  }
  Value read(Value base, const Shape& source) const { return gather(base, broadcast(index, source), axis); }

  /// How many go to each element of a base of `shape`.
  Value counts(const Shape& shape) const {
    const DType dtype = index.shape()[axis] < iinfo(DType::Int32).max ? DType::Int32 : DType::Int64;
    const Value none = builder().constant(0, dtype, index.shape().with(axis, shape[axis]));
    return broadcast(add(none, builder().constant(1, dtype, index.shape())), shape);
  }
  Value reached(const Shape& shape) const { return truth(counts(shape)); }
};

/// Computes a new base from the old one and a source.
using Scatterer = FunctionRef<Value(Value, const Targets&, Value)>;

/// Adding it changes nothing, not even the sign of a zero.
Value nothing_like(Value like) { return constant_like(like, -0.0); }

/// Whether each of the sorted `keys` is the last of its run.
Value ends_run(Value keys, std::int64_t axis) {
  const Value next = slice(pad_axis(keys, axis, 0, 1, -1), axis, 1, keys.shape()[axis]);
  return negation(call(Op::Equal, keys, next));
}

Value keep_last(Value base, const Targets& to, Value source) {
  Value kept = source;
  if (source.shape()[to.axis] > 1) {
    const Value order = argsort(to.index, to.axis, false);
    const Value ends = ends_run(gather(to.index, order, to.axis), to.axis);
    const Value is_last = scatter_add(zero_like(ends), order, ends, to.axis);
    kept = with_gradient_of(source, select(broadcast(is_last, source.shape()), source, nothing_like(source)));
  }
  return to.add(select(to.reached(base.shape()), nothing_like(base), base), kept);
}

/// Combines the values for each element of `base`. Sorted by their targets, they are runs.
Value combine_into(Value base, const Targets& to, Value source, bool include_self, Combine combine, Scalar identity) {
  const Shape shape = source.shape();
  const Value order = argsort(to.index, to.axis, false);
  const Targets sorted = {.index = gather(to.index, order, to.axis), .axis = to.axis};
  const Value values = gather(source, broadcast(order, shape), to.axis);
  const Value so_far = running(values, to.axis, combine, broadcast(sorted.index, shape), identity);
  const Value totals = select(broadcast(ends_run(sorted.index, to.axis), shape), so_far, nothing_like(so_far));
  const Value reached = to.reached(base.shape());
  const Value found = sorted.add(nothing_like(base), totals);
  return select(reached, include_self ? combine(base, found) : found, base);
}

Value extreme_into(Op which, Value base, const Targets& to, Value source, bool include_self) {
  const bool rises = which == Op::Maximum;
  const DType dtype = base.dtype();
  const Scalar worst =
      is_floating(dtype) ? Scalar(rises ? -infinity : infinity) : Scalar(rises ? iinfo(dtype).min : iinfo(dtype).max);
  const auto better = [&](Value a, Value b) { return call(which, a, b); };
  const Value best = combine_into(detach(base), to, detach(source), include_self, better, worst);
  if (!base.node().tracked && !source.node().tracked) return best;

  // Nothing equals a NaN, so there are no winners, and as in PyTorch each share of that gradient is 0 / 0.
  const Value source_wins = cast(call(Op::Equal, source, to.read(best, source.shape())), dtype);
  const Value base_wins = cast(call(Op::Equal, base, best), dtype);
  const auto of_winners = [&](Value own, Value others) {
    own = own * base_wins;
    if (!include_self) own = select(to.reached(base.shape()), nothing_like(base), own);
    return to.add(own, others * source_wins);
  };
  const Value winners = detach(of_winners(one_like(base), one_like(source)));
  return with_gradient_of(of_winners(base, source) / winners, best);
}

Value reduce_into(Value base, const Targets& to, Value source, ScatterReduction reduction, bool include_self) {
  const auto total = [&] {
    return to.add(include_self ? base : select(to.reached(base.shape()), nothing_like(base), base), source);
  };
  switch (reduction) {
    case ScatterReduction::Sum: return total();
    case ScatterReduction::Prod:
      return combine_into(base, to, source, include_self, [](Value a, Value b) { return a * b; }, 1);
    case ScatterReduction::Amax: return extreme_into(Op::Maximum, base, to, source, include_self);
    case ScatterReduction::Amin: return extreme_into(Op::Minimum, base, to, source, include_self);
    case ScatterReduction::Mean: break;
  }
  const Value counts = to.counts(base.shape());
  const Value terms = cast(include_self ? counts + 1.0 : call(Op::Maximum, counts, one_like(counts)), base.dtype());
  return call(is_floating(base.dtype()) ? Op::Div : Op::FloorDiv, total(), terms);
}

/// `x` with `change` applied to the corner that has `shape`.
Value change_corner(Value x, const Shape& shape, FunctionRef<Value(Value)> change, int axis = 0) {
  if (axis == shape.size()) return change(x);
  return put(x, change_corner(slice(x, axis, 0, shape[axis]), shape, change, axis + 1), axis, 0);
}

/// `index` with size 1 wherever it only repeats itself off `axis`, as one that was expanded over features does.
Value without_copies(Value index, std::int64_t axis) {
  const ir::Node& node = index.node();
  Shape shape = node.shape;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const bool repeats = node.op == Op::Input
                             ? node.attrs.as<ir::attr::Strides>().values[dim] == 0
                             : node.op == Op::Broadcast && builder().program[node.inputs[0]].shape[dim] == 1;
    if (repeats && dim != axis) shape[dim] = 1;
  }
  return crop(index, shape);
}

/// An op whose index names a place for each element of the source.
Tensor by_elements(std::string_view op, const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& source,
                   Scatterer scatterer) {
  return compute([&] {
    const Value base = at_least_1d(value_of(op, x));
    const Value wanted = at_least_1d(index_value(op, index));
    const Shape shape = base.shape();
    const Shape used = wanted.shape();
    if (!source.is_tensor()) check_fits(op, source.scalar(), base.dtype());
    const Value given = source.is_tensor() ? source_value(op, source.tensor(), base)
                                           : runtime_scalar(source.scalar(), base.dtype(), used);
    const std::int64_t axis = axis_of(op, shape, dim);
    if (used.numel() == 0) return reshape(base, x.shape());
    check_index_fits(op, used, "input", shape, axis);
    check_index_fits(op, used, "source", given.shape(), -1);
    const Targets to = {.index = check_index(ir::intern(op), without_copies(wanted, axis), shape[axis]), .axis = axis};
    const auto change = [&](Value corner) { return cast(scatterer(corner, to, crop(given, used)), base.dtype()); };
    return reshape(change_corner(base, used.with(axis, shape[axis]), change), x.shape());
  });
}

Targets slices_at(Value list, int rank, std::int64_t axis) {
  return {.index = reshape(list, Shape::filled(rank, 1).with(axis, list.shape()[0])), .axis = axis};
}

/// An op whose index names a place for each slice of the source.
Tensor by_slices(std::string_view op, const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                 Scatterer scatterer) {
  return compute([&] {
    const Value base = at_least_1d(value_of(op, x));
    const Value list = index_list(op, index);
    const Value given = source_value(op, source, base);
    const std::int64_t axis = axis_of(op, base.shape(), dim);
    const Shape needed = base.shape().with(axis, list.shape()[0]);
    if (given.shape() != needed) {
      fail("{}: the source is {}, but {} indices into dimension {} of {} need {}", op, given.shape(), needed[axis], dim,
           base.shape(), needed);
    }
    const Targets to = slices_at(check_index(ir::intern(op), list, base.shape()[axis]), base.rank(), axis);
    return reshape(needed[axis] == 0 ? to.add(base, given) : cast(scatterer(base, to, given), x.dtype()), x.shape());
  });
}

Value add_all(Value base, const Targets& to, Value source) { return to.add(base, source); }

auto reducing(ScatterReduction reduction, bool include_self) {
  return [=](Value base, const Targets& to, Value source) {
    const Value wide = comparable(base);
    return reduce_into(wide, to, comparable(source), reduction, include_self);
  };
}

}  // namespace

Value ops::overwrite_slices(Value base, std::int64_t axis, Value list, Value source) {
  return keep_last(base, slices_at(list, base.rank(), axis), source);
}

Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  return by_elements("scatter_add", x, dim, index, source, std::ref(add_all));
}

Tensor index_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  return by_slices("index_add", x, dim, index, source, std::ref(add_all));
}

Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& source) {
  return by_elements("scatter", x, dim, index, source, [&](Value base, const Targets& to, Value given) {
    if (source.is_tensor()) return keep_last(base, to, given);
    const Value reached = to.reached(base.shape());
    return select(reached, scalar_like(base, source.scalar()), base);
  });
}

Tensor index_copy(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  return by_slices("index_copy", x, dim, index, source, std::ref(keep_last));
}

Tensor scatter_reduce(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                      ScatterReduction reduction, bool include_self) {
  return by_elements("scatter_reduce", x, dim, index, source, reducing(reduction, include_self));
}

Tensor index_reduce(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                    ScatterReduction reduction, bool include_self) {
  return by_slices("index_reduce", x, dim, index, source, reducing(reduction, include_self));
}

Tensor index_fill(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& value) {
  constexpr std::string_view op = "index_fill";
  return compute([&] {
    const Value base = at_least_1d(value_of(op, x));
    const Shape shape = base.shape();
    const std::int64_t axis = axis_of(op, shape, dim);
    if (!value.is_tensor()) check_fits(op, value.scalar(), base.dtype());
    const Value filling = broadcast(operand_value(op, value, base.dtype(), {}), shape);
    const Targets to = slices_at(check_position(op, index_list(op, index), shape[axis]), base.rank(), axis);
    return reshape(select(to.reached(shape), filling, base), x.shape());
  });
}

Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source) {
  constexpr std::string_view op = "masked_scatter";
  return compute_contiguous([&] {
    const Value base = value_of(op, x);
    const Value chosen = mask_value(op, mask);
    const Shape shape = broadcast_shapes(op, base.shape(), chosen.shape());
    const Value flags = reshape(broadcast(chosen, shape), {shape.numel()});
    const Value ranks = cumsum(cast(flags, DType::Int64), 0);
    const Value available = scalar_like(ranks, shape_of(op, source).numel());
    check_condition(ir::intern("masked_scatter: the source has fewer elements than the mask chooses"),
                    call(Op::LessEqual, ranks, available));
    // The ranks count from 1, and those before the first that is chosen are 0.
    const Value values = pad_axis(reshape(source_value(op, source, base), {source.numel()}), 0, 1, 0, 0);
    const Value taken = gather(values, call(Op::Minimum, ranks, available), 0);
    return reshape(select(flags, taken, reshape(broadcast(base, shape), flags.shape())), shape);
  });
}

}  // namespace warmfuse
