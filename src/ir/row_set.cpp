#include "ir/row_set.h"

#include <array>

namespace warmfuse::ir {

DType row_set_dtype(DType table, std::int64_t rows) {
  return rows > std::int64_t{1} << 24 ? DType::Float64 : widened(table);
}

Value row_set(Value ids, Value values, DType dtype) {
  const std::array parts{cast(ids, dtype), cast(values, dtype)};
  return concat(parts, 1);
}

Value RowEntries::valid() const {
  return broadcast(apply(Op::LessEqual, {constant_like(ids, 0), ids}), values.shape());
}

Value RowEntries::positions() const {
  return broadcast(apply(Op::Maximum, {ids, constant_like(ids, 0)}), values.shape());
}

RowEntries entries_of(Value set) {
  return {.ids = cast(slice(set, 1, 0, 1), DType::Int64), .values = slice(set, 1, 1, set.shape()[1] - 1)};
}

RowEntries merge_repeats(const RowEntries& entries) {
  const Shape shape = entries.values.shape();
  if (shape[0] == 0) return entries;
  Builder& builder = *entries.ids.builder;
  const Value order = argsort(entries.ids, 0, false);
  const Value sorted = gather(entries.ids, order, 0);
  const std::array before{builder.constant(-2, DType::Int64, {1, 1}), slice(sorted, 0, 0, shape[0] - 1)};
  const Value is_first = cast(apply(Op::Less, {concat(before, 0), sorted}), DType::Int64);
  const Value slots = cumsum(is_first, 0) - 1;

  const Value valid = entries.valid();
  const Value counted = select(valid, entries.values, constant_like(entries.values, 0));
  const Value values = gather(counted, broadcast(order, shape), 0);
  const Value ids = (sorted + 1) * is_first;
  return {.ids = scatter_add(constant_like(ids, -1), slots, ids, 0),
          .values = scatter_add(constant_like(values, 0), broadcast(slots, shape), values, 0)};
}

Value spread_rows(const RowEntries& entries, std::int64_t rows) {
  const Value values = entries.values;
  const Value valid = entries.valid();
  const Value counted = select(valid, values, constant_like(values, 0));
  const Value positions = entries.positions();
  return scatter_add(values.builder->constant(0, values.dtype(), values.shape().with(0, rows)), positions, counted, 0);
}

}  // namespace warmfuse::ir
