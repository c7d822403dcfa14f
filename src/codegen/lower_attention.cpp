#include "codegen/lower_attention.h"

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

}  // namespace

Loop lower_attention_tile(const Program& program, const Placement& placement, Id region) {
  const Node& node = program[region];
  const Shape& query = program[node.inputs[AttentionOperand::query]].shape;
  const std::int64_t keys = program[node.inputs[AttentionOperand::key]].shape[query.size() - 2];
  TileLowering lowering(program, placement, node, query.with(query.size() - 1, keys));
  return node.op == Op::Attention ? lowering.forward() : lowering.backward();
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
