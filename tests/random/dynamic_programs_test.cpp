// Random models that are written for one example, and run on examples of random shapes. Batched, they must give what
// the oracle gives for the ops one by one. WARMFUSE_TEST_PROGRAMS and WARMFUSE_TEST_SEED are as in programs_test.cpp.

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "random/dynamic_layers.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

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

Tensors oracle_step(const DynamicModel& model) {
  const DeviceScope on_cpu(Device::cpu());
  const OracleScope oracle;
  return model.step(compiler({}));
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
