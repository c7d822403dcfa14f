#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "ir/builder.h"
#include "ir/differentiate.h"
#include "ir/layout.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

class ChainOfWrites : public ::testing::Test {
 protected:
  static constexpr std::int64_t steps = 200;

  ChainOfWrites() {
    builder_.tracking = true;
    builder_.program.nodes[row_.id].tracked = true;
  }

  /// The elements that the forward and the backward write, over those of the buffer.
  double traffic(Value buffer) {
    const Value loss = reduce(Op::Sum, buffer * buffer, {0});
    const std::array seeds{Seed{.value = loss.id, .grad = constant_like(loss, 1).id}};
    const Value gradient = differentiate(builder_, seeds, std::array{row_.id})[0];
    builder_.program.outputs = {loss.id, gradient.id};
    const Program resolved = eliminate_dead_code(resolve_writes(builder_.program));
    verify(resolved);
    EXPECT_EQ(std::ranges::count(resolved.nodes, Op::Put, &Node::op), 0);
    std::int64_t written = 0;
    for (const Node& node : resolved.nodes)
      written += kind(node.op) == OpKind::View || kind(node.op) == OpKind::Source ? 0 : node.shape.numel();
    return static_cast<double>(written) / static_cast<double>(buffer.shape().numel());
  }

  Builder builder_;
  Value row_ = builder_.input(DType::Float32, {1, 4}, dense_strides({1, 4}));
};

TEST_F(ChainOfWrites, ThatReadsEachSliceBackCostsTheSlices) {
  Value buffer = put(builder_.constant(0, DType::Float32, {steps, 4}), row_, 0, 0);
  for (std::int64_t t = 1; t < steps; ++t) buffer = put(buffer, apply(Op::Tanh, {slice(buffer, 0, t - 1, 1)}), 0, t);
  EXPECT_LT(traffic(buffer), 20);
}

TEST_F(ChainOfWrites, ThroughAReshapeCostsTheSlices) {
  Value buffer = builder_.constant(0, DType::Float32, {4, steps});
  for (std::int64_t t = 0; t < steps; ++t)
    buffer = reshape(put(reshape(buffer, {steps, 4}), row_, 0, t), buffer.shape());
  EXPECT_LT(traffic(buffer), 20);
}

TEST_F(ChainOfWrites, AlongTwoAxesCostsTheSlices) {
  Value buffer = builder_.constant(0, DType::Float32, {2, 4 * steps});
  for (std::int64_t t = 0; t < 2 * steps; ++t)
    buffer = put(buffer, put(slice(buffer, 0, t % 2, 1), row_, 1, t / 2 * 4), 0, t % 2);
  EXPECT_LT(traffic(buffer), 20);
}

}  // namespace
}  // namespace warmfuse::passes
