#include "ir/grouped_matmul.h"

namespace warmfuse::ir {
namespace {

Value rows_in_order(Value matrix, Value order) {
  return gather(matrix, broadcast(reshape(order, {order.shape()[0], 1}), matrix.shape()), 0);
}

}  // namespace

GroupedSizes GroupedSizes::of(const Shape& a, const Shape& b, const Shape& ends) {
  return {.by_rows = b.size() > a.size(),
          .batch = ends.erased(ends.size() - 1),
          .groups = ends.back(),
          .rows = a[a.size() - 2],
          .columns = b.back(),
          .depth = a.back()};
}

GroupedSizes GroupedSizes::of(const Program& program, const IdList& operands) {
  return of(program[operands[0]].shape, program[operands[1]].shape, program[operands[2]].shape);
}

Shape GroupedSizes::result() const {
  Shape shape = batch;
  if (!by_rows) shape.push_back(groups);
  shape.push_back(rows);
  shape.push_back(columns);
  return shape;
}

Value wide_grouped_matmul(Value a, Value b, Value ends) {
  return a.builder->add(Op::GroupedMatmul, {a.id, b.id, ends.id});
}

Value grouped_matmul_by_shared(Value a, Value b, Value ends) {
  const Shape shape = a.shape();
  const std::int64_t groups = ends.shape()[1];
  const std::int64_t all_rows = shape[0] * shape[1];
  // A row's group is the number of groups that end before it. Sorting by that brings each group's rows together.
  const Shape pairs = shape.with(2, groups);
  const Value row = broadcast(a.builder->iota({shape[1], 1}), pairs);
  const Value passed = apply(Op::LessEqual, {broadcast(reshape(ends, pairs.with(1, 1)), pairs), row});
  const Value order = argsort(reshape(reduce(Op::Sum, cast(passed, DType::Int64), {2}), {all_rows}), 0, false);
  const Value sorted = rows_in_order(reshape(a, {all_rows, shape[2]}), order);
  const Value product = wide_grouped_matmul(sorted, b, reshape(reduce(Op::Sum, ends, {0}), {groups}));
  return reshape(rows_in_order(product, argsort(order, 0, false)), shape.with(2, b.shape().back()));
}

}  // namespace warmfuse::ir
