#include "ir/builder.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "support/element.h"

namespace warmfuse::ir {
namespace {

Value at_least_32_bits(Value x) {
  if (size_of(x.dtype()) >= 4) return x;
  return cast(x, is_floating(x.dtype()) ? DType::Float32 : DType::Int32);
}

Value with_shape(Op op, Value x, const Shape& shape, const Attributes& attrs = no_attrs) {
  return x.builder->add(op, x.dtype(), shape, {x.id}, attrs);
}

Value unary(Op op, Value x, const Attributes& attrs) { return x.builder->add(op, {x.id}, attrs); }

Value check(Value x, const attr::Check& attrs) { return unary(Op::Check, cast(x, DType::Int64), attrs); }

/// A long recording writes to memory that has left the caches, too slowly for the processor to see a stream in that.
void prefetch_spare_node(const std::vector<Node>& nodes) {
  constexpr std::size_t ahead = 8;
  if (nodes.capacity() - nodes.size() <= ahead) return;
  const auto* const spare = reinterpret_cast<const std::byte*>(nodes.data() + nodes.size() + ahead);
  for (std::size_t line = 0; line < sizeof(Node); line += 64) __builtin_prefetch(spare + line, 1);
}

}  // namespace

Value Builder::add(Op op, IdList inputs, const Attributes& attrs) {
  const ValueType type = result_type(program, op, inputs, attrs);
  return add(op, type.dtype, type.shape, std::move(inputs), attrs);
}

Value Builder::add(Op op, DType dtype, const Shape& shape, IdList inputs, const Attributes& attrs) {
  const bool tracked = tracking && is_floating(dtype) && has(op, Differentiable) &&
                       std::ranges::any_of(inputs, [&](Id input) { return program[input].tracked; });
  // In place, as a node is large. The arguments may lie in the old nodes, which emplace_back allows for.
  program.nodes.emplace_back(op, dtype, shape, std::move(inputs), attrs, tracked, false, origin);
  prefetch_spare_node(program.nodes);
  return (*this)[program.size() - 1];
}

Value Builder::append(Node&& node) {
  program.nodes.push_back(std::move(node));
  return (*this)[program.size() - 1];
}

Value Builder::input(DType dtype, const Shape& shape, const Shape& strides) {
  return add(Op::Input, dtype, shape, {}, attr::Strides{strides});
}

Value Builder::constant(Scalar value, DType dtype, const Shape& shape) {
  return add(Op::Constant, dtype, shape, {}, attr::Constant{encode(value, dtype)});
}

Value Builder::iota(const Shape& shape) { return add(Op::Iota, DType::Int64, shape, {}); }

Value constant_like(Value like, Scalar value) { return like.builder->constant(value, like.dtype(), like.shape()); }

Value apply(Op op, std::initializer_list<Value> operands) {
  IdList inputs;
  for (const Value& operand : operands) inputs.push_back(operand.id);
  const Value& last = *std::prev(operands.end());
  return last.builder->add(op, elementwise_dtype(op, last.dtype()), last.node().shape, std::move(inputs));
}

Value cast(Value x, DType dtype) { return x.dtype() == dtype ? x : x.builder->add(Op::Cast, dtype, x.shape(), {x.id}); }

Value detach(Value x) {
  if (!x.node().tracked) return x;
  return x.builder->append(
      {.op = Op::Alias, .dtype = x.dtype(), .shape = x.shape(), .inputs = {x.id}, .origin = x.builder->origin});
}

Value graft(Value value, Value carrier) {
  const Value grafted = value.builder->add(Op::Graft, {detach(value).id, carrier.id});
  value.builder->program.nodes.back().tracked = true;
  return grafted;
}

Value reshape(Value x, const Shape& shape) { return x.node().shape == shape ? x : with_shape(Op::Reshape, x, shape); }

Value permute(Value x, const Shape& order) {
  return std::ranges::is_sorted(order) ? x : unary(Op::Permute, x, attr::Order{order});
}

Value transpose(Value x) {
  Shape order = x.shape();
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[order.size() - 1], order[order.size() - 2]);
  return permute(x, order);
}

Value broadcast(Value x, const Shape& shape) {
  Shape padded = x.shape();
  while (padded.size() < shape.size()) padded = padded.inserted(0, 1);
  x = reshape(x, padded);
  return padded == shape ? x : with_shape(Op::Broadcast, x, shape);
}

Value slice(Value x, std::int64_t axis, std::int64_t start, std::int64_t length, std::int64_t step) {
  if (length <= 1) step = 1;
  if (length == x.node().shape[axis] && step == 1) return x;
  return with_shape(Op::Slice, x, x.shape().with(axis, length), attr::Slice{axis, start, step});
}

Value concat(std::span<const Value> parts, std::int64_t axis) {
  if (parts.size() == 1) return parts[0];
  IdList inputs;
  for (const Value part : parts) inputs.push_back(part.id);
  return parts[0].builder->add(Op::Concat, std::move(inputs), attr::Axis{axis});
}

Value put(Value x, Value part, std::int64_t axis, std::int64_t start, std::int64_t step) {
  const Shape shape = x.shape();
  const std::int64_t length = part.shape()[axis];
  if (length == shape[axis]) return part;
  if (step <= 1 || length <= 1) return x.builder->add(Op::Put, {x.id, part.id}, attr::Put{axis, start});

  // In rows of `step` elements the slice is a column, but for its last element if the last row is short.
  const Shape in_rows{shape.product(0, axis), shape[axis] / step, step, shape.product(axis + 1, shape.size())};
  const std::int64_t first_row = start / step;
  const std::int64_t rows = std::min(length, in_rows[1] - first_row);
  const Value grid = reshape(slice(x, axis, 0, in_rows[1] * step), in_rows);
  const Value column = reshape(slice(part, axis, 0, rows), in_rows.with(1, rows).with(2, 1));
  const Value block = put(slice(grid, 1, first_row, rows), column, 2, start % step);
  x = put(x, reshape(put(grid, block, 1, first_row), shape.with(axis, in_rows[1] * step)), axis, 0);
  return rows == length ? x : put(x, slice(part, axis, rows, 1), axis, start + rows * step);
}

Value reduce(Op op, Value x, const Shape& axes) {
  const DType dtype = x.dtype();
  const auto reduced = [&](int axis) { return axis >= 0 && std::ranges::find(axes, axis) != axes.end(); };
  // One node per run of neighbouring axes, the innermost first, as that one fuses with what computes x.
  for (int last = x.rank(); last > 0; --last) {
    int first = last;
    while (reduced(first - 1)) --first;
    if (first == last) continue;
    x = unary(op, at_least_32_bits(x), attr::Axes{first, last});
    last = first;
  }
  return cast(x, dtype);
}

Value cumsum(Value x, std::int64_t axis) {
  return cast(unary(Op::Cumsum, at_least_32_bits(x), attr::Axis{axis}), x.dtype());
}

Value argsort(Value x, std::int64_t axis, bool descending) {
  return unary(Op::Argsort, at_least_32_bits(x), attr::Sort{axis, descending});
}

Value scatter_add(Value base, Value index, Value source, std::int64_t axis) {
  const Value wide_base = at_least_32_bits(base);
  const Value wide_source = at_least_32_bits(source);
  return cast(base.builder->add(Op::ScatterAdd, {wide_base.id, index.id, wide_source.id}, attr::Axis{axis}),
              base.dtype());
}

Value matmul(Value a, Value b) { return cast(wide_matmul(a, b), a.dtype()); }

Value wide_matmul(Value a, Value b) { return a.builder->add(Op::Matmul, {a.id, b.id}); }

Value gather(Value x, Value index, std::int64_t axis) {
  return x.builder->add(Op::Gather, {x.id, index.id}, attr::Axis{axis});
}

Value check_index(Label op, Value index, std::int64_t bound, std::optional<std::int64_t> exempt) {
  // Without an exempt value, 0 stands in; under a bound of 0 the least integer does, as no index may pass.
  const std::int64_t none = bound > 0 ? 0 : std::numeric_limits<std::int64_t>::min();
  return check(index, {op, attr::Check::Kind::Index, bound, exempt.value_or(none)});
}

void check_condition(Label message, Value condition) { check(condition, {message, attr::Check::Kind::Condition}); }

Value check_divisor(Label op, Value divisor) {
  return cast(check(divisor, {op, attr::Check::Kind::Divisor}), divisor.dtype());
}

}  // namespace warmfuse::ir
