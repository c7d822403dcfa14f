#include "ir/attention.h"

#include <array>
#include <limits>
#include <numeric>
#include <ranges>

#include "ir/layout.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

using Steps = std::vector<AttentionStep>;
constexpr double infinity = std::numeric_limits<double>::infinity();

int sides_taken(AttentionStep step) {
  switch (step) {
    case AttentionStep::Causal: return 0;
    case AttentionStep::Multiply:
    case AttentionStep::Divide:
    case AttentionStep::Add:
    case AttentionStep::Mask: return 1;
    case AttentionStep::Keep:
    case AttentionStep::Fill: return 2;
    case AttentionStep::Dropout: return 3;
  }
  return 0;
}

int sides_taken(const Steps& steps) {
  return std::accumulate(steps.begin(), steps.end(), 0,
                         [](int sum, AttentionStep step) { return sum + sides_taken(step); });
}

/// One step, whose sides start at `side`; or, `backward`, what it does to a gradient.
int apply_step(Algebra& in, AttentionStep step, int side, int x, bool backward) {
  const auto filler = [&] { return backward ? in.constant(0) : in.side(side + 1); };
  switch (step) {
    case AttentionStep::Multiply: return in.apply(Op::Mul, {x, in.side(side)});
    case AttentionStep::Divide: return in.apply(Op::Div, {x, in.side(side)});
    case AttentionStep::Add: return backward ? x : in.apply(Op::Add, {x, in.side(side)});
    case AttentionStep::Mask:
      if (backward) return x;
      return in.apply(Op::Add, {x, in.apply(Op::Select, {in.side(side), in.constant(0), in.constant(-infinity)})});
    case AttentionStep::Keep: return in.apply(Op::Select, {in.side(side), x, filler()});
    case AttentionStep::Fill: return in.apply(Op::Select, {in.side(side), filler(), x});
    case AttentionStep::Causal: return in.apply(Op::Select, {in.is_past(), x, in.constant(backward ? 0 : -infinity)});
    case AttentionStep::Dropout: break;
  }
  const int kept = in.apply(Op::LessEqual, {in.side(side), in.side(side + 1)});
  return in.apply(Op::Mul, {x, in.apply(Op::Select, {kept, in.side(side + 2), in.constant(0)})});
}

int forward_through(Algebra& in, const Steps& steps, int side, int x) {
  for (const AttentionStep step : steps) {
    x = apply_step(in, step, side, x, false);
    side += sides_taken(step);
  }
  return x;
}

int back_through(Algebra& in, const Steps& steps, int side_end, int grad) {
  for (const AttentionStep step : steps | std::views::reverse) {
    side_end -= sides_taken(step);
    grad = apply_step(in, step, side_end, grad, true);
  }
  return grad;
}

class NodeAlgebra final : public Algebra {
 public:
  NodeAlgebra(Value scores, std::span<const Id> sides) : scores_(scores), sides_(sides) {}

  int apply(Op op, std::initializer_list<int> operands) override {
    const DType dtype = is_comparison(op) ? DType::Bool : scores_.dtype();
    return scores_.builder->add(op, dtype, scores_.shape(), operands).id;
  }
  int constant(double value) override { return constant_like(scores_, value).id; }
  int side(int index) override { return sides_[index]; }
  int is_past() override {
    return apply(Op::LessEqual, {positions(scores_.rank() - 1), positions(scores_.rank() - 2)});
  }

 private:
  int positions(int axis) const {
    const Shape shape = scores_.shape();
    return broadcast(scores_.builder->iota(Shape::filled(shape.size(), 1).with(axis, shape[axis])), shape).id;
  }

  Value scores_;
  std::span<const Id> sides_;
};

Value replace(Value x, double from, double to) {
  return select(apply(Op::Equal, {x, constant_like(x, from)}), constant_like(x, to), x);
}

Value result_of(Value region, std::int64_t index, const Shape& shape) {
  return region.builder->add(Op::Result, region.dtype(), shape, {region.id}, attr::Number{index});
}

Value swap_heads(Value x) { return permute(x, heads_inside(x.rank())); }
Shape swap_heads(const Shape& shape) { return permuted(shape, heads_inside(shape.size())); }

/// Adds up each `group` of neighbouring heads in a result of the region.
Value sum_heads(Value x, std::int64_t group) {
  if (group == 1) return x;
  const Shape shape = x.shape();
  const auto axis = static_cast<int>(heads_inside(shape.size())[-3]);
  const Shape grouped = {shape.product(0, axis + 1) / group, group, shape.product(axis + 1, shape.size())};
  return reshape(reduce(Op::Sum, reshape(x, grouped), {1}), shape.with(axis, shape[axis] / group));
}

}  // namespace

AttentionForm AttentionForm::of(const Node& node) {
  const auto unpack = [](std::int64_t digits) {
    Steps steps;
    for (; digits != 0; digits >>= 4) steps.push_back(static_cast<AttentionStep>(digits & 15));
    return steps;
  };
  const auto [before, after, zero_empty_rows] = node.attrs.as<attr::Attention>();
  return {.before = unpack(before), .after = unpack(after), .zero_empty_rows = zero_empty_rows};
}

Attributes AttentionForm::attrs() const {
  const auto pack = [](const Steps& steps) {
    std::int64_t digits = 0;
    for (const AttentionStep step : steps | std::views::reverse) digits = digits << 4 | static_cast<std::int64_t>(step);
    return digits;
  };
  return attr::Attention{pack(before), pack(after), zero_empty_rows};
}

int AttentionForm::side_count() const { return sides_taken(before) + sides_taken(after); }

int AttentionForm::scores(Algebra& algebra, int product) const { return forward_through(algebra, before, 0, product); }

int AttentionForm::weights(Algebra& algebra, int probabilities) const {
  return forward_through(algebra, after, sides_taken(before), probabilities);
}

int AttentionForm::product_gradient(Algebra& algebra, int probabilities, int weights_gradient, int delta) const {
  const int centred = algebra.apply(Op::Sub, {back_through(algebra, after, side_count(), weights_gradient), delta});
  return back_through(algebra, before, sides_taken(before), algebra.apply(Op::Mul, {probabilities, centred}));
}

std::span<const Id> sides_of(const Node& node) {
  return std::span(node.inputs)
      .subspan(1 + (node.op == Op::Attention ? AttentionOperand::value : AttentionOperand::delta));
}

std::int64_t heads_per_key(const Program& program, const Node& node) {
  const Shape& query = program[node.inputs[AttentionOperand::query]].shape;
  return query.size() < 3 ? 1 : query[-3] / program[node.inputs[AttentionOperand::key]].shape[-3];
}

Value repeat_heads(Value x, std::int64_t times) {
  if (times == 1) return x;
  const Shape shape = x.shape();
  const Shape grouped = {shape.product(0, shape.size() - 2), times, shape[-2], shape[-1]};
  return reshape(broadcast(reshape(x, grouped.with(1, 1)), grouped), shape.with(-3, shape[-3] * times));
}

Shape heads_inside(int rank) {
  Shape order = Shape::filled(rank, 0);
  std::iota(order.begin(), order.end(), 0);
  if (rank >= 4) std::swap(order[rank - 3], order[rank - 2]);
  return order;
}

Value attention(const AttentionForm& form, Value query, Value key, Value value, std::span<const Id> sides) {
  const int last = query.rank() - 1;
  std::vector<Id> operands{query.id, key.id, value.id};
  operands.insert(operands.end(), sides.begin(), sides.end());
  const Value region = query.builder->add(Op::Attention, operands, form.attrs());
  result_of(region, 1, query.shape().with(last, 2));
  return swap_heads(region);
}

Value attention_derivative(Value result, std::size_t operand, Value grad) {
  Builder& builder = *result.builder;
  Node node = result.node();
  if (builder.program[result.id + 1].op != Op::Result) internal_error("an attention region has lost its statistics");
  const Value delta = swap_heads(reduce(Op::Sum, grad * result, {result.rank() - 1}));
  const DType dtype = builder[node.inputs[operand]].dtype();
  const Value narrow = swap_heads(cast(grad, dtype));
  node.op = Op::AttentionGradient;
  std::vector<Id> operands(node.inputs.begin(), node.inputs.end());
  operands.insert(operands.begin() + AttentionOperand::gradient, {narrow.id, result.id + 1, delta.id});
  node.inputs = operands;
  const std::int64_t group = operand == AttentionOperand::query ? 1 : heads_per_key(builder.program, node);
  const auto finish = [&](Value by_head) { return swap_heads(cast(sum_heads(by_head, group), dtype)); };
  if (builder.tracking) return finish(attention_composition(builder, node)[operand]);

  // One node per operand; they are equal, and merge later.
  const Value region = builder.add(node.op, node.inputs, node.attrs);
  if (operand == AttentionOperand::query) return finish(region);
  Shape shape = builder[node.inputs[operand]].shape();
  if (group > 1) shape[-3] *= group;
  return finish(result_of(region, static_cast<std::int64_t>(operand), swap_heads(shape)));
}

std::vector<Value> attention_composition(Builder& builder, const Node& node) {
  const AttentionForm form = AttentionForm::of(node);
  const Value query = builder[node.inputs[AttentionOperand::query]];
  const std::int64_t group = heads_per_key(builder.program, node);
  const Value key = repeat_heads(builder[node.inputs[AttentionOperand::key]], group);
  const Value value = repeat_heads(builder[node.inputs[AttentionOperand::value]], group);
  const Value product = wide_matmul(query, transpose(key));
  const Shape shape = product.shape();
  const int last = shape.size() - 1;
  NodeAlgebra algebra(product, sides_of(node));

  const Value scores = builder[form.scores(algebra, product.id)];
  const Value shift = replace(reduce(Op::Max, detach(scores), {last}), -infinity, 0);
  const Value powers = apply(Op::Exp, {scores - broadcast(shift, shape)});
  const Value total = reduce(Op::Sum, powers, {last});
  const Value scale = 1 / (form.zero_empty_rows ? replace(total, 0, 1) : total);
  const Value probabilities = powers * broadcast(scale, shape);
  const Value weights = cast(builder[form.weights(algebra, probabilities.id)], value.dtype());
  if (node.op == Op::Attention)
    return {swap_heads(wide_matmul(weights, value)), concat(std::array{shift, scale}, last)};

  const Value grad = builder[node.inputs[AttentionOperand::gradient]];
  const Value delta = broadcast(builder[node.inputs[AttentionOperand::delta]], shape);
  const Value slope =
      cast(builder[form.product_gradient(algebra, probabilities.id, wide_matmul(grad, transpose(value)).id, delta.id)],
           key.dtype());
  return {swap_heads(wide_matmul(slope, key)), swap_heads(wide_matmul(transpose(slope), query)),
          swap_heads(wide_matmul(transpose(weights), grad))};
}

}  // namespace warmfuse::ir
