#include "passes/passes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "ir/differentiate.h"
#include "warmfuse/error.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

class Passes : public ::testing::Test {
 protected:
  Program returning(std::initializer_list<Value> outputs) const {
    Program program = builder.program;
    for (const Value output : outputs) program.outputs.push_back(output.id);
    verify(program);
    return program;
  }

  static std::ptrdiff_t count(const Program& program, Op op) {
    verify(program);
    return std::ranges::count(program.nodes, op, &Node::op);
  }

  Builder builder;
  Value x = builder.input(DType::Float32, {2, 3}, {3, 1});
};

TEST_F(Passes, FoldEvaluatesConstantsAndCancelsViews) {
  const Value one = (constant_like(x, 3) - 1) * 0.5;
  const Value y = reshape(reshape(transpose(transpose(x)), {6}), {2, 3}) * one;
  const Program folded = eliminate_dead_code(fold(returning({-(-y)})));
  EXPECT_EQ(to_string(folded), "%0 = input f32[2, 3] [3, 1]\noutput %0\n");
}

TEST_F(Passes, FoldUndoesAWideningButNotARounding) {
  const auto there_and_back = [&](Value from, DType via) {
    return eliminate_dead_code(fold(returning({cast(reshape(transpose(cast(from, via)), {3, 1, 2}), from.dtype())})));
  };
  const Value narrow = builder.input(DType::BFloat16, {2, 3}, {3, 1});
  EXPECT_EQ(count(there_and_back(narrow, DType::Float32), Op::Cast), 0);
  EXPECT_EQ(count(there_and_back(narrow, DType::Float16), Op::Cast), 2);
  EXPECT_EQ(count(there_and_back(x, DType::BFloat16), Op::Cast), 2);
}

TEST_F(Passes, FoldKeepsWhatOnlyLooksLikeAnIdentity) {
  const Program folded = fold(returning({x + 0.0, x * 0.0, x - (-0.0), x + (-0.0)}));
  EXPECT_EQ(count(folded, Op::Add), 1);
  EXPECT_EQ(count(folded, Op::Mul), 1);
  EXPECT_EQ(count(folded, Op::Sub), 1);
  EXPECT_EQ(folded.outputs.back(), x.id);
}

TEST_F(Passes, EqualNodesMergeButEqualInputsDoNot) {
  const Value y = builder.input(DType::Float32, {2, 3}, {3, 1});
  const Program merged = eliminate_common_subexpressions(returning({x * 2, x * 2, y * 2, x * 3}));
  EXPECT_EQ(count(merged, Op::Mul), 3);
  EXPECT_EQ(merged.outputs[0], merged.outputs[1]);
}

TEST_F(Passes, DeadCodeGoesButChecksAndInputsStay) {
  apply(Op::Exp, {x});
  check_index(intern("gather"), builder.iota({4}), 3);
  const Program pruned = eliminate_dead_code(returning({}));
  EXPECT_EQ(count(pruned, Op::Exp), 0);
  EXPECT_EQ(count(pruned, Op::Check), 1);
  EXPECT_EQ(count(pruned, Op::Input), 1);
}

TEST_F(Passes, EachOfManyJoinedPartsGetsItsOwnSliceOfTheGradient) {
  builder.tracking = true;
  std::vector<Value> parts;
  std::vector<Id> wanted;
  for (int i = 0; i < 9000; ++i) {
    parts.push_back(builder.input(DType::Float32, {1 + (i % 3)}, {1}));
    builder.program.nodes.back().tracked = i % 3 == 1;
    if (i % 3 == 1) wanted.push_back(parts.back().id);
  }
  const Value joined = concat(parts, 0);
  const Seed seed{.value = joined.id, .grad = builder.input(DType::Float32, joined.shape(), {1}).id};
  std::int64_t start = 1;
  for (const Value grad : differentiate(builder, {&seed, 1}, wanted)) {
    ASSERT_EQ(grad.node().attrs.as<attr::Slice>().start, start);
    ASSERT_EQ(grad.shape(), Shape{2});
    start += 6;
  }
  EXPECT_EQ(start, joined.shape()[0] + 1);
}

TEST_F(Passes, TheBackwardRecomputesCheapValuesButNotMatmulOperands) {
  const Value cheap = apply(Op::Exp, {x});
  const Value operand = apply(Op::Tanh, {cheap});
  const Value product = matmul(operand, transpose(operand));
  builder.origin.role = Role::Backward;
  const Program result = rematerialise(returning({product, cheap * operand}));
  EXPECT_EQ(count(result, Op::Exp), 2);
  EXPECT_EQ(count(result, Op::Tanh), 1);
}

TEST_F(Passes, ACopyIsMadeOnlyWhereStridesCannotReshape) {
  EXPECT_EQ(count(insert_copies(returning({reshape(x, {3, 2})})), Op::Copy), 0);
  EXPECT_EQ(count(insert_copies(returning({reshape(transpose(x), {6})})), Op::Copy), 1);
}

TEST_F(Passes, NewNodesInheritTheOriginOfWhatTheyReplace) {
  builder.origin = {.role = Role::Optimizer, .chunk = 3, .module = intern("blocks.0")};
  const Program result = insert_copies(returning({reshape(transpose(x), {6})}));
  const Origin origin = std::ranges::find(result.nodes, Op::Copy, &Node::op)->origin;
  EXPECT_EQ(origin.role, Role::Optimizer);
  EXPECT_EQ(origin.chunk, 3);
  EXPECT_EQ(text_of(origin.module), "blocks.0");
}

TEST_F(Passes, NothingFusesAcrossChunks) {
  const Value first = apply(Op::Exp, {x});
  EXPECT_EQ(fuse_loops(eliminate_dead_code(returning({first * 2})), true).groups.size(), 1);
  builder.origin.chunk = 1;
  EXPECT_EQ(fuse_loops(eliminate_dead_code(returning({first * 2})), true).groups.size(), 2);
}

TEST_F(Passes, TheVerifierRejectsMalformedNodes) {
  const auto rejects = [&](const Node& node) {
    Program program = builder.program;
    program.nodes.push_back(node);
    EXPECT_THROW(verify(program), InternalError) << to_string(program);
  };
  rejects({.op = Op::Add, .shape = {2, 3}, .inputs = {0}});
  rejects({.op = Op::Neg, .shape = {2, 3}, .inputs = {1}});
  rejects({.op = Op::Neg, .shape = {3, 2}, .inputs = {0}});
  rejects({.op = Op::Neg, .dtype = DType::Float64, .shape = {2, 3}, .inputs = {0}});
  rejects({.op = Op::And, .shape = {2, 3}, .inputs = {0, 0}});
  rejects({.op = Op::Broadcast, .shape = {4, 3}, .inputs = {0}});
  rejects({.op = Op::Slice, .shape = {2, 2}, .inputs = {0}, .attrs = attr::Slice{1, 1, 2}});
  rejects({.op = Op::Slice, .shape = {2, 2}, .inputs = {0}, .attrs = attr::Put{1, 1}});
  rejects({.op = Op::Neg, .shape = {2, 3}, .inputs = {0}, .attrs = attr::Axis{0}});
  rejects({.op = Op::Permute, .shape = {2, 3}, .inputs = {0}, .attrs = attr::Order{{1, 0}}});
  rejects({.op = Op::Sum, .shape = {2, 1}, .inputs = {0}, .attrs = attr::Axes{0, 1}});
  rejects({.op = Op::Concat, .shape = {2, 5}, .inputs = {0, 0}, .attrs = attr::Axis{1}});
  rejects({.op = Op::Argsort, .shape = {2, 3}, .inputs = {0}, .attrs = attr::Sort{1, true}});
  rejects({.op = Op::Matmul, .shape = {2, 3}, .inputs = {0, 0}});
}

TEST_F(Passes, AttributesAreReadOnlyAsWhatTheyWereMadeOf) {
  const Attributes attrs = slice(x, 1, 2, 2, -1).node().attrs;
  const auto [axis, start, step] = attrs.as<attr::Slice>();
  EXPECT_EQ((Shape{axis, start, step}), (Shape{1, 2, -1}));
  EXPECT_EQ(to_string(attrs), "[1, 2, -1]");
  EXPECT_THROW(attrs.as<attr::Axis>(), InternalError);
  EXPECT_FALSE(attrs == (attr::Order{{1, 2, -1}}));
}

TEST_F(Passes, TheProgramIdIgnoresModuleNamesAndNothingElse) {
  const Program program = returning({x * 2});
  Program renamed = program;
  renamed.nodes.back().origin.module = intern("other");
  EXPECT_EQ(hash(renamed), hash(program));
  const auto differs = [&](const auto& change) {
    Program changed = program;
    change(changed);
    EXPECT_NE(hash(changed), hash(program));
  };
  differs([](Program& p) { p.nodes[0].attrs = attr::Strides{{1, 2}}; });
  differs([](Program& p) { p.nodes[0].tracked = true; });
  differs([](Program& p) { p.nodes[1].attrs = attr::Constant{p.nodes[1].attrs.as<attr::Constant>().bits ^ 1}; });
  differs([](Program& p) { p.nodes[2].origin.role = Role::Backward; });
  differs([](Program& p) { p.nodes[2].inputs = {1, 0}; });
  differs([](Program& p) { p.outputs.push_back(0); });
}

}  // namespace
}  // namespace warmfuse::passes
