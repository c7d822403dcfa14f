#include "runtime/ops/indices.h"

namespace warmfuse::ops {

void check_index_fits(std::string_view op, const Shape& index, std::string_view what, const Shape& shape,
                      std::int64_t free_axis) {
  bool fits = index.size() == shape.size();
  for (int axis = 0; fits && axis < shape.size(); ++axis) fits = axis == free_axis || index[axis] <= shape[axis];
  if (!fits) fail("{}: the index {} does not fit within the {} {}", op, index, what, shape);
}

Value check_position(std::string_view op, Value index, std::int64_t size) {
  index = cast(index, DType::Int64);
  const Value zero = zero_like(index);
  const Value wrapped = index + scalar_like(index, size);
  const Value is_negative = call(Op::Less, index, zero);
  // One that is too negative stays, so that the message quotes it.
  const Value wraps = call(Op::And, is_negative, call(Op::LessEqual, zero, wrapped));
  return check_index(ir::intern(op), select(wraps, wrapped, index), size);
}

Value index_list(std::string_view op, const Tensor& index) {
  const Value v = index_value(op, index);
  if (v.rank() > 1) fail("{}: the index must have one dimension, got {}", op, v.shape());
  return at_least_1d(v);
}

Value spread(Value list, const Shape& shape, std::int64_t axis) {
  return broadcast(reshape(list, Shape::filled(shape.size(), 1).with(axis, shape[axis])), shape);
}

Value crop(Value x, const Shape& shape) {
  for (int axis = 0; axis < shape.size(); ++axis) x = slice(x, axis, 0, shape[axis]);
  return x;
}

Value source_value(std::string_view op, const Tensor& source, Value base) {
  const Value v = value_of(op, source);
  if (v.dtype() != base.dtype()) fail("{}: cannot put a source of {} into {}", op, v.dtype(), base.dtype());
  return at_least_1d(v);
}

}  // namespace warmfuse::ops
