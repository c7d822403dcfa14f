// What batching makes of models that are written for one example. tests/random has the wider search for wrong values.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

Tensor word_ids(const std::vector<std::int64_t>& ids) { return tensor(ids); }

/// A recursive network with a gate, on random trees of at most `max_depth` levels of joins.
struct TreeModel {
  Tensor table = randn({20, 8}).requires_grad_();
  Tensor weight = (0.3 * randn({16, 16})).requires_grad_();
  Tensor bias = randn({16}).requires_grad_();

  Tensor encode(int max_depth, std::mt19937& random) const {
    if (max_depth == 0 || random() % 4 == 0) return embedding(word_ids({static_cast<int>(random() % 20)}), table);
    const Tensor left = encode(max_depth - 1, random);
    const Tensor right = encode(max_depth - 1, random);
    const Tensors parts = chunk(linear(cat({left, right}, 1), weight, bias), 2, 1);
    return tanh(parts[0]) + sigmoid(parts[1]) * left;
  }
  Tensor loss(int trees, int max_depth, unsigned seed) const {
    std::mt19937 random(seed);
    Tensor total = zeros({});
    for (int i = 0; i < trees; ++i) total = total + sum(square(encode(max_depth, random)));
    return total;
  }
  Tensors gradients(int trees, int max_depth, unsigned seed) const {
    return grad(loss(trees, max_depth, seed), {table, weight, bias});
  }
};

/// What one call of a new compiled function launches.
Stats stats_of_call(const auto& body, const JitOptions& options = {}) {
  auto compiled = jit(body, options);
  compiled();
  return compiled.stats();
}

TEST(Batching, TreesTakeTwoMatmulsForEachLevelAndOneForTheWeight) {
  const TreeModel model;
  auto step = jit([&] { return model.gradients(30, 4, 1); });
  expect_matches_oracle(step);
  EXPECT_EQ(stats_of_call([&] { return model.gradients(30, 4, 1); }).matmul_launches, 4 + 4 + 1);
}

TEST(Batching, ABackwardPassOutsideTheFunctionIsBatchedTooOnCpu) {
  const TreeModel model;
  auto forward = jit([&] { return model.loss(30, 4, 1); });
  const Tensors grads = grad(forward(), {model.table, model.weight, model.bias});
  EXPECT_EQ(forward.stats().matmul_launches, 4 + 4 + 1);
  expect_close(grads, by_oracle([&] { return model.gradients(30, 4, 1); }));
}

TEST(Batching, TenTimesTheExamplesTakeNoMoreLaunchesAndTenTimesTheDepthTenTimesTheMemoryOnCpu) {
  const Tensor weight = (0.3 * randn({8, 8})).requires_grad_();
  const auto cost = [&](int examples, int depth) {
    return stats_of_call([&] {
      Tensors ends;
      for (int i = 0; i < examples; ++i) {
        // Each step reads the last state and one from further back, which differs between the examples.
        Tensors states{rand({1, 8})};
        for (int t = 0; t < depth; ++t) states.push_back(tanh(matmul(states[t] + states[t * (i % 4) / 4], weight)));
        ends.push_back(states.back());
      }
      return grad(sum(cat(ends)), weight);
    });
  };
  const Stats small = cost(8, 20);
  EXPECT_EQ(cost(80, 20).launches, small.launches);
  const Stats deep = cost(8, 200);
  EXPECT_LE(deep.launches, 11 * small.launches);
  EXPECT_LE(deep.workspace_bytes, 11 * small.workspace_bytes);
}

TEST(Batching, GraphsOfDifferentSizesShareTheirMatmulsOnCpu) {
  const Tensor weight = (0.3 * randn({8, 8})).requires_grad_();
  const auto step = [&] {
    Tensors means;
    for (std::int64_t nodes = 3; nodes < 23; ++nodes) {
      Tensor h = randn({nodes, 8});
      const Tensor senders = arange(2 * nodes) % nodes;
      const Tensor receivers = arange(2 * nodes) * 7 % nodes;
      for (int round = 0; round < 3; ++round)
        h = tanh(index_add(h, 0, receivers, index_select(matmul(h, weight), 0, senders)));
      means.push_back(mean(h, 0));
    }
    return grad(sum(square(stack(means))), weight);
  };
  expect_matches_oracle(jit(step));
  EXPECT_EQ(stats_of_call(step).matmul_launches, 3 + 2 + 1);
}

/// The launches of the gradient of `loss_of(words, weight)`, summed over sentences of 3 to `longest` words.
std::int64_t launches_for_sentences(const auto& loss_of, std::int64_t longest) {
  const Tensor table = randn({40, 8}).requires_grad_();
  const Tensor weight = (0.3 * randn({8, 8})).requires_grad_();
  const auto step = [&] {
    Tensors losses;
    for (std::int64_t words = 3; words <= longest; ++words)
      losses.push_back(loss_of(embedding(arange(words), table), weight));
    return grad(sum(stack(losses)), {table, weight});
  };
  expect_close(jit(step)(), by_oracle(step), 1e-4);
  return stats_of_call(step).launches;
}

TEST(Batching, AttentionOverSentencesOfAnyLengthsIsOneBatchOnCpu) {
  const auto attend = [](const Tensor& words, const Tensor& weight) {
    Tensor state = narrow(words, 0, 0, 1);
    for (int turn = 0; turn < 2; ++turn)
      state = tanh(matmul(matmul(softmax(matmul(state, t(words)), 1), words), weight));
    return sum(matmul(t(words), softmax(matmul(words, state.squeeze(0)), 0)));
  };
  EXPECT_EQ(launches_for_sentences(attend, 30), launches_for_sentences(attend, 15));
}

TEST(Batching, ALeadingDimensionOfOneIsNoObstacleOnCpu) {
  const auto pool = [](const Tensor& words, const Tensor& weight) {
    const Tensors gates = chunk(layer_norm(linear(words.unsqueeze(0), weight), {8}, select(weight, 0, 0)), 2, 2);
    return sum(square(max(sigmoid(gates[0]) * log_softmax(gates[1], 1), 1).values));
  };
  EXPECT_EQ(launches_for_sentences(pool, 30), launches_for_sentences(pool, 15));
}

TEST(Batching, AHitTakesTheNewDataNumbersAndRandomKeys) {
  const auto body = [](const Tensors& examples, double scale) {
    Tensors results;
    for (const Tensor& x : examples) results.push_back(dropout(x * (scale += 1), 0.5) + x);
    return results;
  };
  auto compiled = jit(body);
  for (const double scale : {1.0, -70.0}) {
    Tensors examples;
    for (int i = 0; i < 40; ++i) examples.push_back(tensor(std::vector<float>(1 + i % 3, i + scale)));
    const Tensors expected = by_oracle(body, examples, scale);
    expect_close(compiled(examples, scale), expected, 0);
  }
  EXPECT_EQ(compiled.stats().hits, 1);
  EXPECT_LE(compiled.stats().launches, 2 * 2);
}

TEST(Batching, AReplayDrawsNewNumbersOnCpu) {
  const auto body = [](const Tensor& x) {
    Tensors rows;
    for (const Tensor& row : unbind(x)) rows.push_back(dropout(exp(row), 0.5));
    return stack(rows);
  };
  auto compiled = jit(body, {.capture = Capture::Once});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = randn({40, 5});
    const Tensor expected = by_oracle(body, x);
    expect_close(compiled(x), expected);
  }
  EXPECT_EQ(compiled.stats().replays, 2);
  EXPECT_LE(compiled.stats().launches, 3 * 2);
}

TEST(Batching, AnExampleThatIsLeftOutOfTheLossSpoilsNoGradientOnCpu) {
  const Tensor weight = randn({4, 4}).requires_grad_();
  const auto step = [&] {
    Tensors kept;
    Tensors logged;
    for (int i = 0; i < 60; ++i) {
      const Tensor y = sum(exp(matmul(full({1, 4}, i == 7 ? inf : 0.01 * i), weight)));
      (i == 7 ? logged : kept).push_back(y);
    }
    return Tensors{grad(sum(stack(kept)), weight), logged[0].detach()};
  };
  EXPECT_TRUE(all(isfinite(jit(step)()[0])).item<bool>());
  expect_matches_oracle(jit(step));
  EXPECT_LE(stats_of_call(step).matmul_launches, 3);
}

TEST(Batching, ABadIndexInOneExampleIsNamedAndChangesNothing) {
  const Tensor table = ones({5, 4}).requires_grad_();
  auto step = jit([&](int last) {
    Tensors rows;
    for (int i = 0; i < 40; ++i) rows.push_back(embedding(word_ids({i < 39 ? i % 5 : last}), table));
    sum(cat(rows)).backward();
    const GradMode off(false);
    table.sub_(table.grad());
  });
  expect_error([&] { step(5); }, "embedding: index 5 is out of range for size 5");
  expect_values(table, std::vector<double>(20, 1));
  step(4);
  expect_values(table, std::vector<double>(20, -7));
}

TEST(Batching, SixteenBitValuesAndSignedZerosPassThroughAPoolUnchangedOnCpu) {
  const auto body = [](DType dtype) {
    Tensors ends;
    for (int i = 0; i < 12; ++i) {
      Tensors states{tensor({-0.0F, 0.0F, inf, 1.0F + static_cast<float>(i) / 8}).to(dtype)};
      for (int t = 0; t < 12; ++t) states.push_back(minimum(states[t], states[t * (i % 4) / 4]));
      ends.push_back(1 / states.back());
    }
    return stack(ends);
  };
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32})
    expect_close(jit(body)(dtype), by_oracle(body, dtype), 0);
}

TEST(Batching, LeavesALoopOverAWholeBatchAsItIsOnCpu) {
  const Tensor weight = (0.1 * randn({32, 32})).requires_grad_();
  const Tensor xs = randn({30, 16, 32});
  const auto step = [&] {
    Tensor h = zeros({16, 32});
    for (const Tensor& x : unbind(xs)) h = tanh(x + matmul(h, weight));
    return grad(sum(h), weight);
  };
  EXPECT_EQ(stats_of_call(step).launches, stats_of_call(step, {.disable_passes = {"batch_examples"}}).launches);
}

TEST(Batching, LeavesALoopOverParametersAsItIsOnCpu) {
  std::deque<nn::Linear> layers;
  for (int i = 0; i < 30; ++i) layers.emplace_back(8, 8);
  const auto decay = [&] {
    const GradMode off(false);
    for (const nn::Linear& layer : layers) {
      for (const Tensor& p : layer.parameters()) p.copy_(0.9 * p + 0.1 * sign(p));
    }
  };
  const auto penalty = [&] {
    Tensor total = zeros({});
    for (const nn::Linear& layer : layers) {
      for (const Tensor& p : layer.parameters()) total = total + sum(square(p));
    }
    return total;
  };
  const JitOptions unbatched{.disable_passes = {"batch_examples"}};
  EXPECT_EQ(stats_of_call(decay).launches, stats_of_call(decay, unbatched).launches);
  EXPECT_EQ(stats_of_call(penalty).launches, stats_of_call(penalty, unbatched).launches);
}

TEST(Batching, TheTraceSaysWhatWasLeftOutAndWhyOnCpu) {
  const TemporaryFolder folder;
  {
    const Profiler profiler(folder / "trace.json");
    jit([] {
      Tensors rows;
      for (int i = 0; i < 50; ++i) rows.push_back(sin(exp(rand({3}))));
      return cos(exp(rand({1 << 17}))) + sum(cat(rows));
    })();
  }
  const std::string trace = read_bytes(folder / "trace.json");
  EXPECT_THAT(trace, ::testing::HasSubstr(R"("op":"cos","module":"","reason":"it is large)"));
  EXPECT_THAT(trace, ::testing::HasSubstr(R"("ops":106,"batches":8)"));
  EXPECT_THAT(trace, ::testing::ContainsRegex(R"("ops_recorded":1[0-9][0-9],"ops_launched":[1-9][,}])"));
}

}  // namespace
}  // namespace warmfuse::test
