// Random long loops. Rolled into scans, they must give what the oracle gives for the ops one by one.
// WARMFUSE_TEST_PROGRAMS and WARMFUSE_TEST_SEED are as in programs_test.cpp.

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "random/dynamic_layers.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// How each turn gets its input.
enum class Feeding : std::uint8_t { Rows, Columns, Reversed, Strided, Windows, List, Leaves, Tokens, Nothing, Count };
/// What becomes of each turn's result.
enum class Keeping : std::uint8_t { Last, Stacked, Joined, Summed, Written, Some, Detached, SecondLoop, Count };
/// How a step gets its gradients.
enum class Learning : std::uint8_t {
  Inside,
  Outside,
  Retained,
  TwiceInside,
  TwiceOutside,
  AtAState,
  AtAStateOutside,
  Truncated,
  None,
  Count
};

/// A recurrent network with two states, whose values are a few rows each.
class LoopedModel {
 public:
  explicit LoopedModel(std::uint64_t seed) : seed_(seed) {
    Dice dice(seed);
    learning_ = static_cast<Learning>(seed % static_cast<int>(Learning::Count));
    feeding_ = static_cast<Feeding>(dice.below(static_cast<int>(Feeding::Count)));
    keeping_ = static_cast<Keeping>(dice.below(static_cast<int>(Keeping::Count)));
    for (std::int64_t i = dice.below(3); i >= 0; --i) cell_.push_back(dice.below(layers));
    rows_ = 1 + dice.below(3);
    lag_ = 1 + dice.below(3);
    has_own_biases_ = dice.below(5) == 0;
    turns_ = 74 + dice.below(8);
    special_ = dice.below(2) == 0 ? 1 : turns_ - 3;
    if (learning_ == Learning::Truncated) turns_ *= 2;
  }

  /// The results and the gradients of one step.
  Tensors step(const JitOptions& options) const {
    manual_seed(seed_);
    const Weights w(Dice(seed_ + 1));
    Dice dice(seed_ + 2);
    Data data{.all = dice.data({2 * turns_, rows_, features}).requires_grad_(),
              .tokens = dice.indices((turns_ + 1) * rows_, vocabulary).reshape({rows_, turns_ + 1}),
              .each = {}};
    for (std::int64_t turn = 0; turn < turns_; ++turn)
      data.each.push_back(dice.data({rows_, features}).requires_grad_(feeding_ != Feeding::List));

    Tensors results = jit([&] { return body(w, data); }, options)();
    const Tensor loss = results[0];
    if (learning_ == Learning::Retained) (2 * loss).backward({}, true);
    if (learning_ == Learning::Outside || learning_ == Learning::Retained) loss.backward();
    if (learning_ == Learning::TwiceOutside) with_penalty(loss, w).backward();
    if (learning_ == Learning::AtAStateOutside) results.push_back(grad(loss, results[1]));
    for (Tensor& result : results) result = result.detach();
    for (const Tensors& leaves : {w.all(), data.each, Tensors{data.all}}) {
      for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
    }
    return results;
  }

 private:
  struct Data {
    Tensor all;
    Tensor tokens;
    Tensors each;
  };

  static Tensor with_penalty(const Tensor& loss, const Weights& w) {
    return loss + sum(square(grad(loss, w.gates, {.create_graph = true})));
  }

  Tensor input(std::int64_t turn, const Weights& w, const Data& data) const {
    switch (feeding_) {
      case Feeding::Rows: return select(data.all, 0, turn);
      case Feeding::Columns: return narrow(data.all.reshape({rows_, -1}), 1, turn * features, features);
      case Feeding::Reversed: return select(transpose(data.all, 0, 1), 1, turns_ - 1 - turn);
      case Feeding::Strided: return select(data.all, 0, 2 * turn + 1);
      case Feeding::Windows: return sum(narrow(data.all, 0, turn, 2), 0);
      case Feeding::List:
      case Feeding::Leaves: return data.each[turn];
      case Feeding::Tokens: return embedding(select(data.tokens, 1, turn), w.table);
      default: return ones({rows_, features}, reals);
    }
  }

  /// A term of the loss, from all turns' results.
  Tensor total_of(const Tensors& kept, const Weights& w) const {
    const auto weighed = [](const Tensor& x) { return sum(x * sin(arange(x.numel(), reals)).reshape(x.shape())); };
    const Tensors reversed(kept.rbegin(), kept.rend());
    if (keeping_ == Keeping::Joined) return weighed(cat(reversed, 1));
    if (keeping_ != Keeping::SecondLoop) return weighed(stack(kept, seed_ % 3));
    Tensor state = kept[0];
    for (const Tensor& x : reversed) state = 0.9 * state + tanh(matmul(x + 0.02 * state, w.square));
    return weighed(state);
  }

  Tensors body(const Weights& w, const Data& data) const {
    Dice dice(seed_ + 3);
    Tensors states(lag_, dice.data({rows_, features}));
    Tensor memory = expand(w.bias, {rows_, features});
    Tensor loss = zeros({}, reals);
    const Tensor buffer = zeros({turns_, rows_, features}, reals);
    Tensors kept;
    for (std::int64_t turn = 0; turn < turns_; ++turn) {
      Tensor x = matmul(cat({input(turn, w, data), states[turn]}, 1), w.gates);
      if (has_own_biases_) x = x + data.each[turn];
      for (const Layer layer : cell_) x = apply_layer(layer, x, w, dice);
      // Slow changes keep the first turns' gradients from vanishing, and rounding errors from growing.
      memory = 0.97 * memory + 0.03 * sin(x);
      const Tensor state = states.emplace_back(0.9 * states.back() + 0.1 * tanh(memory));

      if (keeping_ == Keeping::Summed) {
        loss = loss + cross_entropy(linear(state, w.table), select(data.tokens, 1, turn + 1));
      } else if (keeping_ == Keeping::Written) {
        select(buffer, 0, turn).copy_(state);
      } else if (keeping_ == Keeping::Some ? turn == special_ : keeping_ != Keeping::Last) {
        kept.push_back(keeping_ == Keeping::Detached ? x.detach() : state);
      }
      if (learning_ == Learning::Truncated && turn == turns_ / 2) {
        (loss + sum(state)).backward();
        for (Tensors* list : {&states, &kept}) {
          for (Tensor& each : *list) each = each.detach();
        }
        memory = memory.detach();
        loss = loss.detach();
        buffer.detach_();
      }
    }
    loss = loss + sum(square(states.back())) + sum(square(buffer));
    if (!kept.empty()) loss = loss + total_of(kept, w);

    const Tensor& special = states[lag_ + special_];
    if (learning_ == Learning::AtAState) return {loss.detach(), grad(loss, special)};
    if (learning_ == Learning::AtAStateOutside) return {loss, special};
    if (learning_ == Learning::Inside || learning_ == Learning::Truncated) loss.backward();
    if (learning_ == Learning::TwiceInside) with_penalty(loss, w).backward();
    return {learning_ == Learning::None ? loss.detach() : loss, memory.detach(), special.detach()};
  }

  std::uint64_t seed_;
  Learning learning_;
  Feeding feeding_;
  Keeping keeping_;
  std::vector<Layer> cell_;
  std::int64_t rows_;
  /// How old the state is that a turn multiplies.
  std::int64_t lag_;
  bool has_own_biases_;
  std::int64_t turns_;
  /// A turn whose state is used once more.
  std::int64_t special_;
};

Tensors oracle_loop(const LoopedModel& model) {
  const DeviceScope on_cpu(Device::cpu());
  const OracleScope oracle;
  return model.step({});
}

TEST(LoopedPrograms, EqualTheOracleWhenRolled) {
  const std::uint64_t first = number_from("WARMFUSE_TEST_SEED", 0);
  for (std::uint64_t seed = first; seed < first + number_from("WARMFUSE_TEST_PROGRAMS", 3) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const LoopedModel model(seed);
    expect_same_step(model.step({.disable_passes = {"batch_examples"}}), oracle_loop(model));
  }
}

// Unfused kernels are few and are shared, so this can try many more programs.
TEST(LoopedPrograms, EqualTheOracleUnfusedAndOftenTakeFewerLaunches) {
  const std::uint64_t first = 1000 + number_from("WARMFUSE_TEST_SEED", 0);
  const std::uint64_t count = number_from("WARMFUSE_TEST_PROGRAMS", 27);
  std::uint64_t rolled = 0;
  for (std::uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const LoopedModel model(seed);
    const Tensors expected = oracle_loop(model);
    const auto launches_without = [&](const std::vector<std::string>& passes) {
      const std::int64_t before = stats().launches;
      expect_same_step(model.step({.disable_passes = passes}), expected);
      return stats().launches - before;
    };
    const std::int64_t unrolled = launches_without({"fuse_loops", "batch_examples", "roll_loops"});
    rolled += launches_without({"fuse_loops", "batch_examples"}) < unrolled ? 1 : 0;
  }
  EXPECT_GT(3 * rolled, count);
}

}  // namespace
}  // namespace warmfuse::test
