// Values that are chosen by their place in sorted order, and searches in such an order.

#include <cmath>
#include <functional>

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/statistics.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Is given sorted rows, with NaN last, and returns a column of positions in them.
using Chooser = FunctionRef<Value(Value)>;

/// How many of each row are not NaN.
Value count_numbers(Value rows) { return reduce(Op::Sum, cast(call(Op::Equal, rows, rows), DType::Int64), {1}); }

Value halved(Value n) { return call(Op::FloorDiv, n, constant_like(n, 2)); }

Value middle_or_nan(Value rows) {
  const Value numbers = count_numbers(rows);
  const Value size = scalar_like(numbers, rows.shape()[1]);
  return select(call(Op::Less, numbers, size), numbers, halved(size - 1.0));
}

Value middle_of_numbers(Value rows) {
  const Value numbers = count_numbers(rows);
  return halved(select(truth(numbers), numbers, scalar_like(numbers, rows.shape()[1])) - 1.0);
}

/// The end of the first longest run. All its other elements have come less far from their run's start.
Value end_of_longest_run(Value rows) {
  const Shape shape = rows.shape();
  const Value lengths =
      running(builder().constant(1, DType::Int64, shape), 1, [](Value a, Value b) { return a + b; }, rows);
  const Value is_longest = call(Op::Equal, lengths, broadcast(reduce(Op::Max, lengths, {1}), shape));
  return reduce(Op::Min, select(is_longest, positions(shape, 1), scalar_like(lengths, shape[1])), {1});
}

/// For each row, the position of the element that `choose` finds.
Value chosen_position(Value rows, Chooser choose) {
  const Value plain = comparable(detach(rows));
  const Value order = argsort(plain, 1, false);
  return gather(order, choose(gather(plain, order, 1)), 1);
}

ValuesAndIndices chosen_along(std::string_view op, const Tensor& x, std::int64_t dim, bool keepdim, Chooser choose) {
  return record([&] {
    const Value v = value_of(op, x);
    const Shape axes = axes_of(op, v.shape(), dim);
    if (count_over(v.shape(), axes) == 0) fail("{}: dimension {} of {} holds no elements", op, dim, v.shape());
    const Shape shape = reduced_shape(v.shape(), axes, keepdim);
    const Value rows = as_lines(v, axes);
    const Value index = chosen_position(rows, choose);
    return ValuesAndIndices{.values = tensor_of(reshape(gather(rows, index, 1), shape)),
                            .indices = tensor_of(reshape(index, shape))};
  });
}

Tensor median_of_all(std::string_view op, const Tensor& x, Chooser choose) {
  return compute([&] {
    const Value row = reshape(widen(value_of(op, x)), {1, shape_of(op, x).numel()});
    if (x.numel() == 0 && !is_floating(x.dtype())) fail("{}: {}{} holds no elements", op, x.dtype(), x.shape());
    if (x.numel() == 0) return cast(sum_all(row) + std::nan(""), x.dtype());
    Value middle = gather(detach(row), chosen_position(row, choose), 1);
    if (row.node().tracked && builder().tracking) {
      const Value all = broadcast(middle, row.shape());
      const Value ties = select(is_nan(all), is_nan(row), call(Op::Equal, row, all));
      const Value total = reduce(Op::Sum, select(ties, row, zero_like(row)), {1});
      middle = graft(middle, total / reduce(Op::Sum, cast(ties, row.dtype()), {1}));
    }
    return cast(reshape(middle, {}), x.dtype());
  });
}

Tensor quantile_of(std::string_view op, const Tensor& x, const Operand& q, std::optional<std::int64_t> dim,
                   bool keepdim, QuantileMode mode, bool skips_nan) {
  const Shape shares = q.is_tensor() ? shape_of(op, q.tensor()) : Shape();
  if (shares.size() > 1) fail("{}: q must be a number or a vector, got {}", op, shares);
  if (shape_of(op, x).numel() == 0) fail("{}: {} holds no elements", op, x.shape());
  return record([&] {
    const Shape axes = axes_of(op, x.shape(), dim ? Dims(*dim) : Dims());
    const Value rows = as_lines(widen(floating_value(op, x)), axes);
    const Shape grid = {rows.shape()[0], shares.numel()};
    // As in PyTorch, a rank is rounded to the input's dtype, while that can tell the positions apart.
    const DType real = rows.shape()[1] <= 1 << 24 ? rows.dtype() : DType::Float64;
    const Value share = operand_value(op, q, real, shares);
    check_condition(
        ir::intern(fmt::format("{}: q is not between 0 and 1", op)),
        call(Op::And, call(Op::LessEqual, zero_like(share), share), call(Op::LessEqual, share, one_like(share))));
    const Value numbers = broadcast(cast(count_numbers(rows), real), grid);
    const Value last = scalar_like(numbers, rows.shape()[1] - 1);
    Value rank = broadcast(share, grid) * (numbers - 1.0);
    rank = skips_nan ? select(truth(numbers), rank, last) : select(call(Op::Less, last, numbers), rank, last);

    const Value order = argsort(detach(rows), 1, false);
    const Shape kept = reduced_shape(x.shape(), axes, keepdim);
    const auto as_result = [&](Value v) {
      return tensor_of(reshape(transpose(cast(v, rows.dtype())), shares.empty() ? kept : kept.inserted(0, shares[0])));
    };
    const auto at = [&](Value whole) {
      return as_result(gather(rows, gather(order, check_index(ir::intern(op), whole, rows.shape()[1]), 1), 1));
    };
    const Value below = call(Op::Floor, detach(rank));
    const Value above = -call(Op::Floor, -detach(rank));
    if (mode == QuantileMode::Linear || mode == QuantileMode::Midpoint) {
      const Tensor weight = as_result(mode == QuantileMode::Linear ? rank - below : constant_like(rank, 0.5));
      const Tensor start = at(below);
      return lerp(start, at(above), weight).to(x.dtype());
    }
    return at(mode == QuantileMode::Lower    ? below
              : mode == QuantileMode::Higher ? above
                                             : call(Op::Round, rank))
        .to(x.dtype());
  });
}

/// For each of `values`, by bisection, the first position in its row of `sorted` at which `is_reached(element, value)`.
Value bisect(Value sorted, Value values, Combine is_reached) {
  const std::int64_t size = sorted.shape()[1];
  Value start = builder().constant(0, DType::Int64, values.shape());
  Value end = scalar_like(start, size);
  const Value last = end - 1.0;
  for (auto left = static_cast<std::uint64_t>(size); left > 0; left /= 2) {
    const Value middle = halved(start + end);
    const Value is_done = call(Op::Equal, start, end);
    const Value goes_left =
        call(Op::Or, is_done, is_reached(gather(sorted, call(Op::Minimum, middle, last), 1), values));
    start = select(goes_left, start, middle + 1.0);
    end = select(goes_left, middle, end);
  }
  return start;
}

/// `operand` in its own shape, in a dtype that orders it together with `other`.
Value comparable_with(std::string_view op, const Operand& operand, const Operand& other) {
  const Shape shape = operand.is_tensor() ? shape_of(op, operand.tensor()) : Shape();
  const DType dtype = operand.is_tensor() && other.is_tensor() && other.tensor().defined()
                          ? promote_types(operand.tensor().dtype(), other.tensor().dtype())
                          : join(op, {&operand, &other}).dtype;
  return comparable(detach(operand_value(op, operand, dtype, shape)));
}

Tensor places_among(std::string_view op, const Tensor& sorted, const Operand& values, bool right) {
  return compute([&] {
    const Value table = comparable_with(op, sorted, values);
    const Value wanted = comparable_with(op, values, sorted);
    const Shape shape = wanted.shape();
    if (table.rank() == 0 || (table.rank() > 1 && (shape.empty() || shape.erased(-1) != table.shape().erased(-1))))
      fail("{}: cannot look for {} in {}: all but the last sizes must agree, or that be a vector", op, shape,
           table.shape());
    const Value rows = as_lines(table, {table.rank() - 1});
    const Value found =
        bisect(rows, reshape(wanted, {rows.shape()[0], table.rank() == 1 ? shape.numel() : shape.back()}),
               [&](Value element, Value value) { return call(right ? Op::Less : Op::LessEqual, value, element); });
    return reshape(found, shape);
  });
}

}  // namespace

Tensor median(const Tensor& x) { return median_of_all("median", x, std::ref(middle_or_nan)); }
Tensor nanmedian(const Tensor& x) { return median_of_all("nanmedian", x, std::ref(middle_of_numbers)); }

ValuesAndIndices median(const Tensor& x, std::int64_t dim, bool keepdim) {
  return chosen_along("median", x, dim, keepdim, std::ref(middle_or_nan));
}

ValuesAndIndices nanmedian(const Tensor& x, std::int64_t dim, bool keepdim) {
  return chosen_along("nanmedian", x, dim, keepdim, std::ref(middle_of_numbers));
}

ValuesAndIndices kthvalue(const Tensor& x, std::int64_t k, std::int64_t dim, bool keepdim) {
  return chosen_along("kthvalue", x, dim, keepdim, [&](Value rows) {
    if (k < 1 || k > rows.shape()[1]) fail("kthvalue: dimension {} of {} has no element number {}", dim, x.shape(), k);
    return runtime_scalar(k - 1, DType::Int64, rows.shape().with(1, 1));
  });
}

ValuesAndIndices mode(const Tensor& x, std::int64_t dim, bool keepdim) {
  return chosen_along("mode", x, dim, keepdim, std::ref(end_of_longest_run));
}

Tensor quantile(const Tensor& x, const Operand& q, std::optional<std::int64_t> dim, bool keepdim,
                QuantileMode interpolation) {
  return quantile_of("quantile", x, q, dim, keepdim, interpolation, false);
}

Tensor nanquantile(const Tensor& x, const Operand& q, std::optional<std::int64_t> dim, bool keepdim,
                   QuantileMode interpolation) {
  return quantile_of("nanquantile", x, q, dim, keepdim, interpolation, true);
}

Tensor searchsorted(const Tensor& sorted, const Operand& values, bool right) {
  return places_among("searchsorted", sorted, values, right);
}

Tensor bucketize(const Operand& values, const Tensor& boundaries, bool right) {
  if (shape_of("bucketize", boundaries).size() != 1)
    fail("bucketize: the boundaries must be a vector, got {}", boundaries.shape());
  return places_among("bucketize", boundaries, values, right);
}

Tensor isin(const Operand& elements, const Operand& test_elements) {
  return compute([&] {
    const auto as_row = [](Value v) { return reshape(v, {1, v.shape().numel()}); };
    const Value given = comparable_with("isin", elements, test_elements);
    const Value tests = as_row(comparable_with("isin", test_elements, elements));
    const std::int64_t count = tests.shape()[1];
    if (count == 0) return builder().constant(false, DType::Bool, given.shape());
    const Value sorted = gather(tests, argsort(tests, 1, false), 1);
    const Value wanted = as_row(given);
    const Value place =
        bisect(sorted, wanted, [](Value element, Value value) { return negation(call(Op::Less, element, value)); });
    const Value found = gather(sorted, call(Op::Minimum, place, scalar_like(place, count - 1)), 1);
    return reshape(call(Op::Equal, found, wanted), given.shape());
  });
}

}  // namespace warmfuse
