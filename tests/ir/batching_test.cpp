// The batching rule and the forward derivative of each primitive, against a loop over the batch and its gradient.

#include "ir/batching.h"

#include <gtest/gtest.h>

#include <set>

#include "primitive_cases.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

constexpr std::int64_t example_count = 2;

/// Those that work on what one rank has, and not on a table's row set.
bool has_examples(const PrimitiveCase& primitive) {
  return primitive.op != ir::Op::Replicate && primitive.op != ir::Op::TableRows;
}

Tensor examples_for(const PrimitiveCase& primitive, const Shape& shape) {
  if (primitive.takes(DType::Float64)) return rand(shape, DType::Float64) + 0.5;
  if (primitive.takes(DType::Float32)) return rand(shape) + 0.5;
  return randint(1, 8, shape);
}

/// Bit `i` of `mapped` says whether operand `i` has examples.
void expect_as_in_a_loop(const PrimitiveCase& primitive, unsigned mapped, const Shape& shape) {
  SCOPED_TRACE(primitive.name + to_string(shape) + ", mapped operands " + std::to_string(mapped));
  Tensors operands;
  std::vector<MapDim> dims;
  for (int i = 0; i < primitive.operands; ++i) {
    dims.push_back((mapped >> i & 1U) != 0 ? MapDim(0) : std::nullopt);
    operands.push_back(examples_for(primitive, dims.back() ? shape.inserted(0, example_count) : shape));
  }
  Tensors looped;
  for (std::int64_t example = 0; example < example_count; ++example) {
    Tensors one;
    for (const Tensor& operand : operands) one.push_back(dims[one.size()] ? operand[example] : operand);
    looped.push_back(by_oracle(primitive, one));
  }
  const auto flat = [&](const Tensors& one) { return detail::Results{.outputs = {primitive(one)}, .dims = {0}}; };
  expect_close(detail::vmap("vmap", flat, operands, dims, Randomness::Same)[0], stack(looped), 1e-12);
}

TEST(Batching, EachPrimitiveIsAsInALoop) {
  const OracleScope oracle;
  for (const PrimitiveCase& primitive : primitive_cases()) {
    if (!has_examples(primitive)) continue;
    for (unsigned mapped = 1; mapped < 1U << primitive.operands; ++mapped) {
      // The thin shapes make outer and inner products of matmuls.
      for (const Shape& shape : {Shape{3, 4}, Shape{1, 4}, Shape{3, 1}}) expect_as_in_a_loop(primitive, mapped, shape);
    }
  }
}

TEST(Batching, EachRuleHasACaseAndEachComputingPrimitiveARule) {
  std::set<ir::Op> covered;
  for (const PrimitiveCase& primitive : primitive_cases()) {
    if (has_examples(primitive)) covered.insert(primitive.op);
  }
  // Exchanges, and what only passes make, have none.
  const std::set without{ir::Op::Replicate, ir::Op::TableRows, ir::Op::Backward, ir::Op::Gradient, ir::Op::Result};
  for (const ir::OpInfo& row : ir::op_table::rows) {
    const bool has_rule = !is_collective(row.op) && !is_region(row.op) && !without.contains(row.op);
    EXPECT_EQ(covered.contains(row.op), has_rule) << row.name;
    ir::Builder builder;
    if (!has_rule) {
      EXPECT_FALSE(batch(builder, {.op = row.op}, {}, example_count)) << row.name;
    }
  }
}

TEST(Batching, ARandomSourceDrawsForEachExample) {
  const OracleScope oracle;
  const auto draw = [](const Tensor& x) { return rand(x.shape()); };
  const Tensor expected = by_oracle(draw, zeros({3, 4}));
  expect_close(vmap(draw, {.randomness = Randomness::Different})(zeros({3, 4})), expected, 0);
}

TEST(Batching, ForwardModeOfEachPrimitiveIsTheTransposeOfReverseMode) {
  const OracleScope oracle;
  for (const PrimitiveCase& primitive : primitive_cases()) {
    if (!has_examples(primitive) || !has(primitive.op, ir::Differentiable) || primitive.op == ir::Op::Cast) continue;
    SCOPED_TRACE(primitive.name);
    Tensors point;
    for (int i = 0; i < primitive.operands; ++i) point.push_back(examples_for(primitive, {2, 3}));
    const auto function = [&](const Tensors& operands) { return primitive(operands); };
    expect_close(jacfwd(function)(point), jacrev(function)(point), 1e-12);
  }
}

}  // namespace
}  // namespace warmfuse::test
