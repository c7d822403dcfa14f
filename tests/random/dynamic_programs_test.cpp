// Random models that are written for one example, and run on examples of random shapes. Batched, they must give what
// the oracle gives for the ops one by one. WARMFUSE_TEST_PROGRAMS and WARMFUSE_TEST_SEED are as in programs_test.cpp.

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

constexpr std::int64_t features = 4;
constexpr std::int64_t vocabulary = 11;
constexpr DType reals = DType::Float64;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(engine_() % bound); }
  double real() { return static_cast<double>(below(2001) - 1000) / 1024 + 1e-3 * static_cast<double>(below(97)); }
  Tensor indices(std::int64_t count, std::int64_t bound) {
    std::vector<std::int64_t> values(count);
    for (std::int64_t& value : values) value = below(bound);
    return tensor(values);
  }
  Tensor data(const Shape& shape) {
    std::vector<double> values(shape.numel());
    for (double& value : values) value = real();
    return tensor(values, shape);
  }

 private:
  std::mt19937_64 engine_;
};

struct Weights {
  Tensor table;
  Tensor square;
  Tensor gates;
  Tensor bias;
  Tensor experts;
  Tensor rare;

  explicit Weights(Dice dice)
      : table(dice.data({vocabulary, features})),
        square(dice.data({features, features})),
        gates(dice.data({2 * features, features})),
        bias(dice.data({features})),
        experts(dice.data({3, features, features})),
        rare(dice.data({features})) {
    for (const Tensor& each : all()) each.requires_grad_();
  }
  Tensors all() const { return {table, square, gates, bias, experts, rare}; }
};

using Layer = std::int64_t;
constexpr Layer layers = 38;

/// From some rows of `features` to some rows. The dice are the example's.
Tensor apply_layer(Layer layer, const Tensor& x, const Weights& w, Dice& dice) {
  switch (layer) {
    case 0: return tanh(linear(x, w.square, w.bias));
    case 1: return t(matmul(w.square, t(x)));
    case 2: return x + matmul(w.square, select(x, 0, dice.below(x.size(0))));
    case 3: return matmul(x, select(w.experts, 0, dice.below(3)));
    case 4: {
      const Tensors parts = chunk(linear(x, w.gates), 2, 1);
      return sigmoid(parts[0]) * parts[1] + x;
    }
    case 5: {
      const Tensors parts = chunk(linear(mean(x, 0), w.gates), 2);
      return x * sigmoid(parts[0]) + parts[1];
    }
    case 6: return softmax(x, 0);
    case 7: return log_softmax(x, 1);
    case 8: return layer_norm(x, {features}, w.bias);
    case 9: return x / (1 + sum(square(x)));
    case 10: return x - 0.5 * amax(x, 0, true);
    case 11: return 0.3 * cumsum(cumsum(x, 0), 1);
    case 12: return sort(x + w.bias, 1).values;
    case 13: return flip(x, {0}) * flip(x, {1});
    case 14: return x * dice.real() + dice.real();
    case 15: return x * dice.data({x.size(0), features});
    case 16: return x + dice.data({1, 1}) * arange(x.size(0), reals).unsqueeze(1);
    case 17: return x + 0.1 * dropout(x, 0.3);
    case 18: return x + randn({features}, reals);
    case 19: return x + where(x > 0.1, sin(x), 0.5 * x.detach());
    case 20: return x + relu(x).to(DType::Int32).to(reals);
    case 21: return x + embedding(argmax(x + w.bias, 1), w.table);
    case 22: return x + select(w.table, 0, dice.below(vocabulary));
    case 23: return x + embedding(dice.indices(x.size(0), vocabulary), w.table, 0);
    case 24: return gather(x, 1, dice.indices(x.numel(), features).reshape(x.shape()));
    case 25: return gather(x, 0, dice.indices(x.numel(), x.size(0)).reshape(x.shape()));
    case 26: {
      const std::int64_t edges = dice.below(6);
      const Tensor messages = index_select(x, 0, dice.indices(edges, x.size(0)));
      return index_add(x, 0, dice.indices(edges, x.size(0)), tanh(matmul(messages, w.square)));
    }
    case 27: return narrow(cat({x, sum(x, 0, true), w.bias.unsqueeze(0)}), 0, dice.below(3), x.size(0));
    case 28: return slice(cat({x, -x}), 0, 1, to_end, 2);
    case 29: return matmul(softmax(matmul(x, t(x)), 1), x);
    case 30: return matmul(x.reshape({-1, 2, 2}), transpose(x.reshape({-1, 2, 2}), 1, 2)).reshape(x.shape());
    case 31: return sin(x.reshape({-1, 1, 1, 1, 1, 1, 2, 2})).reshape(x.shape());
    case 32: {
      Tensor total = x;
      for (std::int64_t i = dice.below(14); i > 0; --i) total = total + 0.1 * cos(x * i);
      return total;
    }
    case 33: {
      const Tensor written = clone(x);
      select(written, 0, dice.below(x.size(0))).mul_(w.bias);
      return written;
    }
    case 34: {
      const Tensor scale = [&] {
        const GradMode off(false);
        return cos(narrow(cat({x, x}), 0, 1, x.size(0)));
      }();
      return x * scale;
    }
    case 35: return checkpoint(std::function<Tensor()>([&] { return tanh(matmul(x, w.square)) * x; }));
    case 36: {
      const auto turn = [&](const Tensor& h, const Tensor& row) { return std::pair(tanh(h * w.bias + row), h + row); };
      return scan(turn, w.bias, x).second;
    }
    default: return dice.below(5) == 0 ? x * w.rare : x;
  }
}

/// Runs a body in a compiled function.
using Compile = std::function<Tensors(const std::function<Tensors()>& body)>;

Compile compiler(const JitOptions& options) {
  return jit([](const std::function<Tensors()>& body) { return body(); }, options);
}

/// How a step gets its gradients.
enum class Training : std::uint8_t { Inside, Outside, TwiceInside, TwiceOutside, EachExample, TwoResults, None, Count };

/// A recursive network over trees, whose values are a few rows each.
class DynamicModel {
 public:
  explicit DynamicModel(std::uint64_t seed) : seed_(seed) {
    Dice dice(seed);
    training_ = static_cast<Training>(seed % static_cast<int>(Training::Count));
    for (std::vector<Layer>* stage : {&at_leaves_, &at_joins_, &at_roots_}) {
      for (std::int64_t i = dice.below(3); i >= 0; --i) stage->push_back(dice.below(layers));
    }
    max_rows_ = 1 + dice.below(3);
    join_ = dice.below(3);
  }

  /// The results and the gradients of one step.
  Tensors step(const Compile& compile) const {
    manual_seed(seed_);
    const Weights w(Dice(seed_ + 1));
    Tensors results = compile([&] { return body(w); });
    if (training_ == Training::Outside) results[0].backward();
    if (training_ == Training::TwiceOutside) penalty(results[0], w).backward();
    if (training_ == Training::TwoResults) results[1].backward();
    for (Tensor& result : results) result = result.detach();
    for (const Tensor& weight : w.all()) results.push_back(weight.grad());
    return results;
  }

 private:
  static constexpr int examples = 24;

  static Tensor through(const std::vector<Layer>& stage, Tensor x, const Weights& w, Dice& dice) {
    for (const Layer layer : stage) x = apply_layer(layer, x, w, dice);
    return x;
  }

  Tensor encode(std::int64_t leaves, const Weights& w, Dice& dice) const {
    if (leaves == 1)
      return through(at_leaves_, embedding(dice.indices(1 + dice.below(max_rows_), vocabulary), w.table), w, dice);
    const std::int64_t on_left = 1 + dice.below(leaves - 1);
    const Tensor left = encode(on_left, w, dice);
    const Tensor right = encode(leaves - on_left, w, dice);
    const Tensor joined = join_ == 0   ? left * mean(right, 0)
                          : join_ == 1 ? narrow(cat({narrow(left, 0, 0, 1), right}), 0, 0, right.size(0)) + right
                                       : matmul(cat({expand(narrow(left, 0, 0, 1), right.shape()), right}, 1), w.gates);
    return tanh(through(at_joins_, joined, w, dice));
  }

  static Tensor penalty(const Tensor& loss, const Weights& w) {
    return loss + sum(square(grad(loss, w.table, {.create_graph = true})));
  }

  Tensors body(const Weights& w) const {
    Dice dice(seed_ + 2);
    Tensors outputs;
    std::vector<Tensor> totals(2, zeros({}, reals));
    for (int i = 0; i < examples; ++i) {
      const Tensor root = through(at_roots_, encode(1 + dice.below(6), w, dice), w, dice);
      const Tensor loss = cross_entropy(root, dice.indices(root.size(0), features));
      if (training_ == Training::EachExample && i % 12 == 11) {
        (totals[0] + loss).backward();
        totals[0] = zeros({}, reals);
        continue;
      }
      Tensor& total = totals[training_ == Training::TwoResults ? i % 2 : 0];
      if (i % 7 != 6) total = total + loss;
      if (i % 3 == 0) outputs.push_back(root.detach());
    }
    if (training_ == Training::Inside) totals[0].backward();
    if (training_ == Training::TwiceInside) penalty(totals[0], w).backward();
    if (training_ == Training::None) totals[0] = totals[0].detach();
    totals.insert(totals.end(), outputs.begin(), outputs.end());
    return totals;
  }

  std::uint64_t seed_;
  Training training_;
  std::vector<Layer> at_leaves_;
  std::vector<Layer> at_joins_;
  std::vector<Layer> at_roots_;
  std::int64_t max_rows_;
  std::int64_t join_;
};

std::uint64_t number_from(const char* variable, std::uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoull(text) : otherwise;
}

Tensors oracle_step(const DynamicModel& model) {
  const DeviceScope on_cpu(Device::cpu());
  const OracleScope oracle;
  return model.step(compiler({}));
}

/// A gradient may be 0 but for rounding, so errors are measured against 1 at least.
void expect_same_step(const Tensors& actual, const Tensors& expected) {
  const auto beside_one = [](const Tensor& x) {
    std::vector<double> values = x.defined() ? x.to_vector<double>() : std::vector<double>();
    values.push_back(1);
    return values;
  };
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(all_close(beside_one(actual[i]), beside_one(expected[i]), 1e-10)) << "in tensor " << i;
}

TEST(DynamicPrograms, EqualTheOracleWhenBatched) {
  const std::uint64_t first = number_from("WARMFUSE_TEST_SEED", 0);
  const Compile fused = compiler({});
  for (std::uint64_t seed = first; seed < first + number_from("WARMFUSE_TEST_PROGRAMS", 7) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const DynamicModel model(seed);
    expect_same_step(model.step(fused), oracle_step(model));
  }
}

// Unfused kernels are few and are shared, so this can try many more programs.
TEST(DynamicPrograms, EqualTheOracleUnfusedAndMostlyTakeHalfTheLaunches) {
  const std::uint64_t first = 1000 + number_from("WARMFUSE_TEST_SEED", 0);
  const std::uint64_t count = number_from("WARMFUSE_TEST_PROGRAMS", 35);
  std::uint64_t halved = 0;
  for (std::uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const DynamicModel model(seed);
    const Tensors expected = oracle_step(model);
    const auto launches_without = [&](const std::vector<std::string>& passes) {
      const std::int64_t before = stats().launches;
      expect_same_step(model.step(compiler({.disable_passes = passes})), expected);
      return stats().launches - before;
    };
    halved += 2 * launches_without({"fuse_loops"}) < launches_without({"fuse_loops", "batch_examples"}) ? 1 : 0;
  }
  EXPECT_GT(2 * halved, count);
}

TEST(DynamicPrograms, EqualTheOracleUnfusedAndInPieces) {
  const std::uint64_t first = 2000 + number_from("WARMFUSE_TEST_SEED", 0);
  // One function runs all the models, so it soon expects no program to come back.
  const Compile batched = compiler({.disable_passes = {"fuse_loops"}});
  const Compile plain = compiler({.disable_passes = {"fuse_loops", "batch_examples"}});
  for (std::uint64_t seed = first; seed < first + number_from("WARMFUSE_TEST_PROGRAMS", 35) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const DynamicModel model(seed);
    expect_same_step(model.step(seed % 4 == 3 ? plain : batched), oracle_step(model));
  }
}

}  // namespace
}  // namespace warmfuse::test
