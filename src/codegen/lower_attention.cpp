#include "codegen/lower_attention.h"

#include <algorithm>
#include <limits>

#include "ir/attention.h"

namespace warmfuse::codegen {
namespace {

using namespace ir;

class TileLowering final : public Algebra {
 public:
  TileLowering(const Program& program, const Placement& placement, const Node& region, const Shape& dims)
      : builder_(program, dims), placement_(placement), region_(region), form_(AttentionForm::of(region)) {
    builder_.add_private_operand(region.dtype, Access::Dense);
    builder_.add_private_operand(DType::Int32, Access::Dense);
  }

  Loop forward() {
    for (int operand = TileOperand::maximum; operand <= TileOperand::shrink; ++operand) {
      builder_.add_private_operand(region_.dtype, Access::Row);
    }
    const int scores = form_.scores(*this, builder_.load(TileOperand::scores));
    const int earlier = builder_.load(TileOperand::maximum);
    const int maximum = apply(Op::Maximum, {earlier, over_row(Op::Maximum, scores)});
    // Until a row has met an unmasked key, there is nothing to shift by.
    const int empty = apply(Op::Equal, {maximum, constant(-std::numeric_limits<double>::infinity())});
    const int shift = apply(Op::Select, {empty, constant(0), maximum});
    const int powers = shifted_exp(scores, shift);
    const int shrink = shifted_exp(earlier, shift);
    const int total =
        apply(Op::Add, {apply(Op::Mul, {builder_.load(TileOperand::total), shrink}), over_row(Op::Add, powers)});
    builder_.loop.kernel.stores = {{TileOperand::scores, form_.weights(*this, powers)},
                                   {TileOperand::maximum, maximum},
                                   {TileOperand::total, total},
                                   {TileOperand::shrink, shrink}};
    return std::move(builder_.loop);
  }

  Loop backward() {
    builder_.add_private_operand(region_.dtype, Access::Dense);
    const int scores = form_.scores(*this, builder_.load(TileOperand::scores));
    const int powers = shifted_exp(scores, per_row(AttentionOperand::statistics, 0));
    const int probabilities = apply(Op::Mul, {powers, per_row(AttentionOperand::statistics, 1)});
    const int slopes = form_.product_gradient(*this, probabilities, builder_.load(TileOperand::slopes),
                                              per_row(AttentionOperand::delta, 0));
    builder_.loop.kernel.stores = {{TileOperand::scores, form_.weights(*this, probabilities)},
                                   {TileOperand::slopes, slopes}};
    return std::move(builder_.loop);
  }

  /// Each step is monotonic, so a score lies between those of the least and the greatest product.
  Loop sight(std::int64_t key_width) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    constexpr double underflow = 800;  // Past this, exp gives 0 in float64 too.
    for (int operand = TileOperand::maximum; operand <= TileOperand::last; ++operand) {
      builder_.add_private_operand(region_.dtype, Access::Row);
    }
    const double bound = 2 * masked_factor_limit * masked_factor_limit * static_cast<double>(key_width);
    const int one = form_.scores(*this, constant(bound));
    const int other = form_.scores(*this, constant(-bound));
    const int upper = apply(Op::Maximum, {one, other});
    const int floor = apply(
        Op::Maximum, {builder_.load(TileOperand::maximum), over_row(Op::Maximum, apply(Op::Minimum, {one, other}))});

    // Dropout leaves a 0 as it is, and its random numbers would be those of one head.
    AttentionForm form = form_;
    if (std::ranges::count(form.after, AttentionStep::Dropout) == std::ssize(form.after)) form.after.clear();
    const int zero = constant(0);
    const int spoilt = apply(Op::Add, {form.weights(*this, zero), form.product_gradient(*this, zero, zero, zero)});
    const int score = apply(Op::Add, {upper, spoilt});  // It is NaN if a factor of the 0 is not finite.
    const int is_nothing = apply(Op::Equal, {score, constant(-infinity)});
    const int is_tiny = apply(Op::Less, {apply(Op::Sub, {score, floor}), constant(-underflow)});
    const auto column_unless_hidden = [&](double filler) {
      const int column = apply(Op::Select, {is_tiny, constant(filler), builder_.load(TileOperand::scores)});
      return apply(Op::Select, {is_nothing, constant(filler), column});
    };
    builder_.loop.kernel.stores = {{TileOperand::maximum, floor},
                                   {TileOperand::first, over_row(Op::Minimum, column_unless_hidden(infinity))},
                                   {TileOperand::last, over_row(Op::Maximum, column_unless_hidden(-1))}};
    return std::move(builder_.loop);
  }

  int apply(Op op, std::initializer_list<int> operands) override {
    return builder_.add({.kind = Step::Kind::Compute,
                         .dtype = is_comparison(op) ? DType::Bool : region_.dtype,
                         .op = op,
                         .args = operands});
  }
  int constant(double value) override {
    return builder_.add({.dtype = region_.dtype, .bits = encode(value, region_.dtype)});
  }
  int side(int index) override { return builder_.read(placement_.layout(sides_of(region_)[index])); }
  int is_past() override {
    return apply(Op::LessEqual, {builder_.load(TileOperand::future), builder_.add({.dtype = DType::Int32})});
  }

 private:
  int shifted_exp(int x, int shift) { return apply(Op::Exp, {apply(Op::Sub, {x, shift})}); }
  int over_row(Op op, int x) {
    return builder_.add({.kind = Step::Kind::Reduce, .dtype = region_.dtype, .op = op, .args = {x}});
  }

  /// One column of an operand, repeated along the row.
  int per_row(std::size_t operand, std::int64_t column) {
    Layout layout = placement_.layout(region_.inputs[operand]);
    layout.offset += column * layout.strides.back();
    layout.strides[layout.strides.size() - 1] = 0;
    return builder_.read(layout);
  }

  LoopBuilder builder_;
  const Placement& placement_;
  const Node& region_;
  AttentionForm form_;
};

Shape shape_of_scores(const Program& program, const Node& region) {
  const std::int64_t keys = program[region.inputs[AttentionOperand::key]].shape[-2];
  return program[region.inputs[AttentionOperand::query]].shape.with(-1, keys);
}

}  // namespace

Loop lower_attention_tile(const Program& program, const Placement& placement, Id region) {
  const Node& node = program[region];
  TileLowering lowering(program, placement, node, shape_of_scores(program, node));
  return node.op == Op::Attention ? lowering.forward() : lowering.backward();
}

Loop lower_attention_sight(const Program& program, const Placement& placement, Id region) {
  const Node& node = program[region];
  return TileLowering(program, placement, node, shape_of_scores(program, node))
      .sight(program[node.inputs[AttentionOperand::key]].shape.back());
}

Loop lower_row_scaling(const Program& program, DType dtype) {
  LoopBuilder builder(program, {1, 1});
  const int rows = builder.load(builder.add_private_operand(dtype, Access::Dense));
  const int factors = builder.load(builder.add_private_operand(dtype, Access::Row));
  const int scaled = builder.add({.kind = Step::Kind::Compute, .dtype = dtype, .op = Op::Mul, .args = {rows, factors}});
  builder.loop.kernel.stores = {{builder.add_private_operand(dtype, Access::Dense), scaled}};
  return std::move(builder.loop);
}

}  // namespace warmfuse::codegen
