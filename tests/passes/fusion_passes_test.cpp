// What the fusion passes do with chunks and collectives, and what they report.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "ir/collective.h"
#include "ir/differentiate.h"
#include "passes/pipeline.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using ::testing::AllOf;
using ::testing::ContainsRegex;

class FusionPasses : public ::testing::Test {
 protected:
  FusionPasses() { builder.tracking = true; }

  Value leaf(const Shape& shape) {
    return builder.append(
        {.op = Op::Input, .shape = shape, .attrs = attr::Strides{dense_strides(shape)}, .tracked = true});
  }
  Value project(Value input, std::int64_t width) { return matmul(input, leaf({input.shape().back(), width})); }
  Value add_bias(Value product) { return product + broadcast(leaf({product.shape().back()}), product.shape()); }
  static Value silu(Value h) { return h * apply(Op::Sigmoid, {h}); }

  /// `output`, and the gradient of every leaf.
  Program with_gradients(Value output) {
    const std::vector<Id> leaves = inputs_of(builder.program);
    std::vector<Id> operands{output.id,
                             builder.input(output.dtype(), output.shape(), dense_strides(output.shape())).id};
    operands.insert(operands.end(), leaves.begin(), leaves.end());
    builder.origin = {.role = Role::Backward};
    const Value marker = builder.add(Op::Backward, output.dtype(), {}, operands, attr::Backward{1});
    builder.program.outputs = {output.id};
    for (int i = 0; i < std::ssize(leaves); ++i) {
      const Shape shape = builder[leaves[i]].shape();
      builder.program.outputs.push_back(
          builder.add(Op::Gradient, output.dtype(), shape, {marker.id}, attr::Number{i}).id);
    }
    return prepare(builder.program, 0);
  }

  /// Settings are read once, so the passes run in a fresh process.
  void expect_report(Value output, const ::testing::Matcher<const std::string&>& lines) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto run = [&] {
      builder.program.outputs.push_back(output.id);
      schedule(prepare(builder.program, 0), {}, 0);
      std::exit(0);
    };
    setenv("WARMFUSE_LOG", "passes", 1);
    EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), lines);
    unsetenv("WARMFUSE_LOG");
  }
  static auto says(const std::string& pass, const std::string& outcome) {
    return ContainsRegex(pass + ": [^\n]*: " + outcome);
  }

  Builder builder;
  Value x = leaf({96, 8});
};

TEST_F(FusionPasses, InstructionsAndChainsKeepToOneRoleAndChunk) {
  const Value hidden = add_bias(project(x, 16));
  builder.origin.chunk = 1;
  const Work work = schedule(with_gradients(add_bias(project(silu(project(-hidden, 32)), 8))), {}, 0);
  const Program& program = *work.program;
  verify(program);
  const codegen::Schedule& groups = work.schedule;
  const std::vector<codegen::Chain>& found = work.chains;
  const auto job_of = [&](Id id) { return std::pair(program[id].origin.role, program[id].origin.chunk); };

  std::map<std::pair<Role, std::int16_t>, int> matmuls;
  for (const codegen::Group& group : groups.groups) {
    for (const Id id : group.nodes) EXPECT_EQ(job_of(id), job_of(group.nodes[0]));
    if (group.anchor == no_id) continue;
    ++matmuls[job_of(group.anchor)];
    for (const Id sum : groups.placement.results(group.anchor)) EXPECT_EQ(job_of(sum), job_of(group.anchor));
  }
  using enum Role;
  EXPECT_EQ(matmuls, (decltype(matmuls){{{Forward, 0}, 1}, {{Forward, 1}, 2}, {{Backward, 1}, 4}, {{Backward, 0}, 2}}));
  ASSERT_EQ(found.size(), 2U);
  for (const codegen::Chain& chain : found) {
    for (int i = 0; i < chain.count; ++i) EXPECT_EQ(job_of(groups.groups[chain.first + i].nodes[0]).second, 1);
  }
}

TEST_F(FusionPasses, TheLastBiasGradientIsAnOperandSumOfTheWeightGradient) {
  const Work work = schedule(with_gradients(add_bias(project(x, 16))), {}, 0);
  const Program& program = *work.program;
  const codegen::Schedule& groups = work.schedule;
  const Id weight_gradient = groups.placement.layout(program.outputs[2]).base;
  const std::optional<codegen::OperandSum> sum = groups.placement.operand_sum(weight_gradient);
  ASSERT_TRUE(sum.has_value());
  EXPECT_EQ(sum.value_or(codegen::OperandSum()).operand, 1);
  EXPECT_EQ(sum.value_or(codegen::OperandSum()).result, groups.placement.layout(program.outputs[3]).base);
  EXPECT_EQ(groups.groups.size(), 3U);
}

TEST_F(FusionPasses, AModelParallelBlockKeepsItsCommunicatorBothWays) {
  const Value hidden = silu(add_bias(project(collective(Op::Replicate, x * x, {.group = 7}), 16)));
  const Program program = with_gradients(add_bias(collective(Op::AllReduce, project(hidden, 8), {.group = 7})));
  std::vector<Role> reduced;
  for (const Node& node : program.nodes) {
    if (node.op != Op::AllReduce) continue;
    reduced.push_back(node.origin.role);
    EXPECT_EQ(node.attrs.as<attr::Ranks>().group, 7);
    // Before the bias in the forward, and before the gradient of what precedes the block in the backward.
    EXPECT_EQ(program[node.inputs[0]].op, Op::Matmul);
    EXPECT_EQ(node.shape, x.shape());
  }
  EXPECT_EQ(reduced, (std::vector{Role::Forward, Role::Backward}));
  EXPECT_EQ(program[hidden.id].origin.saving, Saving::Recompute);
}

TEST_F(FusionPasses, ReportWhatTheyFused) {
  const Value gate = silu(project(x, 16));
  const Value gated = project(gate * project(x, 16), 8);
  expect_report(project(silu(add_bias(project(gated, 16))), 8),
                AllOf(says("fuse_feedforward", "fused a gated block"), says("fuse_feedforward", "fused a block"),
                      says("fuse_gemm_epilogues", "fused add, sigmoid, mul"),
                      says("chain_rows", "fused instructions 0 to 4 over 96 rows")));
}

TEST_F(FusionPasses, ReportWhyABlockStayedApart) {
  const Value gate = project(x, 8);
  const Value crossed = project(gate * project(x * x, 8), 8);
  const Value scaled = project(silu(project(crossed, 8)) * x, 8);
  const Value large = silu(project(project(scaled, 2048), 4096));
  builder.origin.chunk = 1;
  expect_report(project(large, 8),
                AllOf(says("fuse_feedforward", "not fused, as its projections have different inputs"),
                      says("fuse_feedforward", "not fused, as its activation has another full-size operand"),
                      says("fuse_feedforward", "not fused, as it lies in two chunks"),
                      says("chain_rows", "not fused, as the weights would not stay in cache")));
}

TEST_F(FusionPasses, ReportWhyAnOpIsNoEpilogue) {
  builder.program.outputs.push_back(reduce(Op::Sum, project(x, 5), {1}).id);
  builder.program.outputs.push_back((-slice(project(x, 6), 1, 0, 2)).id);
  const Value product = project(x, 7);
  builder.origin.chunk = 1;
  expect_report(-product,
                AllOf(says("fuse_gemm_epilogues", "not fused, as it needs whole rows"),
                      says("fuse_gemm_epilogues", "not fused, as it does not read the product element for element"),
                      says("fuse_gemm_epilogues", "not fused, as it lies in another chunk")));
}

TEST_F(FusionPasses, ReportOnAttention) {
  const auto attend = [&](bool shows_weights) {
    const Value scores = matmul(x, transpose(x));
    const Value powers = apply(Op::Exp, {scores - broadcast(reduce(Op::Max, detach(scores), {1}), scores.shape())});
    const Value weights = powers * broadcast(1.0 / reduce(Op::Sum, powers, {1}), scores.shape());
    if (shows_weights) builder.program.outputs.push_back(weights.id);
    return matmul(weights, x);
  };
  expect_report(attend(false) + attend(true),
                AllOf(says("fuse_attention", "fused attention"),
                      says("fuse_attention", "not fused, as its scores or weights have another use")));
}

}  // namespace
}  // namespace warmfuse::passes
