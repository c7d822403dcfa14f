// What becomes of long recorded loops. tests/random has the wider search for wrong values.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// Of the first call of a compiled `body`.
std::int64_t first_launches(const std::function<Tensors()>& body, const JitOptions& options = {}) {
  auto compiled = jit(body, options);
  compiled();
  return compiled.stats().launches;
}

bool is_rolled(const std::function<Tensors()>& body) {
  return first_launches(body) != first_launches(body, {.disable_passes = {"roll_loops"}});
}

struct LeakyCell {
  Tensor weight = (0.3 * randn({8, 4})).requires_grad_();

  Tensor next(const Tensor& state, const Tensor& x) const {
    return 0.9 * state + 0.1 * tanh(matmul(cat({x, state}, 1), weight));
  }
  /// The state after each of `xs`.
  Tensors states(const Tensor& xs) const {
    Tensors all;
    for (const Tensor& x : xs.unbind(0)) all.push_back(next(all.empty() ? zeros({2, 4}) : all.back(), x));
    return all;
  }
};

TEST(Rolling, ALongLoopTakesAsManyLaunchesAtAnyLength) {
  const LeakyCell first;
  const LeakyCell second;
  std::vector<std::int64_t> launches;
  for (const int length : {80, 240}) {
    const Tensor xs = randn({length, 2, 4}).requires_grad_();
    const auto step = [&] {
      const Tensor outputs = stack(second.states(dropout(stack(first.states(xs)), 0.2)), 1);
      return grad({sum(square(outputs))}, {first.weight, second.weight, xs});
    };
    expect_matches_oracle(jit(step));
    launches.push_back(first_launches(step));
  }
  EXPECT_EQ(launches[0], launches[1]);
}

TEST(Rolling, AShortLoopAndOneWithoutAMatmulStayAsTheyAreOnCpu) {
  const LeakyCell model;
  EXPECT_FALSE(is_rolled([&] { return Tensors{model.states(ones({60, 2, 4})).back()}; }));
  EXPECT_TRUE(is_rolled([&] { return Tensors{model.states(ones({70, 2, 4})).back()}; }));
  EXPECT_FALSE(is_rolled([&] {
    Tensor x = model.states(ones({40, 2, 4})).back() + model.states(zeros({40, 2, 4})).back();
    for (int i = 0; i < 70; ++i) x = x * x;
    return Tensors{x};
  }));
}

TEST(Rolling, EachCallBringsItsOwnNumbersAndDraws) {
  const LeakyCell model;
  for (const Capture capture : {Capture::Always, Capture::Once}) {
    const auto body = [&](const Tensor& start) {
      Tensor state = start;
      for (int turn = 0; turn < 70; ++turn) state = model.next(state, rand({2, 4}) * (0.01 * turn));
      return state.detach();
    };
    auto compiled = jit(body, {.capture = capture});
    for (int call = 0; call < 3; ++call) {
      const Tensor start = randn({2, 4});
      const Tensor expected = by_oracle(body, start);
      expect_close(compiled(start), expected);
    }
    EXPECT_LE(compiled.stats().misses, 1);
    EXPECT_LT(compiled.stats().launches, 3 * 20);
  }
}

TEST(Rolling, TheErrorIsThatOfTheFirstBadIndexAndNothingChanges) {
  const LeakyCell model;
  const Tensor table = ones({5, 4});
  const auto body = [&](const Tensor& words, const Tensor& labels) {
    Tensor state = zeros({2, 4});
    Tensor loss = zeros({});
    for (int turn = 0; turn < 70; ++turn) {
      state = model.next(state, embedding(select(words, 0, turn), table));
      loss = loss + cross_entropy(state, select(labels, 0, turn));
    }
    table.add_(loss.detach());
  };
  // Where operands are evaluated from the left, this would be batched instead, and a batch may name any bad index.
  const auto step = jit(body, {.disable_passes = {"batch_examples"}});
  const auto with = [](int turn, std::int64_t bad) {
    std::vector<std::int64_t> values(140);
    values[2 * turn + 1] = bad;
    values[2 * (turn + 5)] = 2 * bad;
    return tensor(values).reshape({70, 2});
  };
  expect_error([&] { step(with(30, 1000000), with(31, -7)); }, "embedding: index 1000000 is out of range for size 5");
  expect_error([&] { step(with(30, 9), with(30, 8)); }, "embedding: index 9 is out of range for size 5");
  expect_error([&] { step(with(31, 9), with(30, 8)); }, "cross_entropy: index 8 is out of range for size 4");
  expect_values(table, std::vector<double>(20, 1));
  step(with(0, 1), with(0, 1));
  EXPECT_LT(step.stats().launches, 4 * 70);
}

TEST(Rolling, TurnsThatNoGradientReachesCannotSpoilIt) {
  const LeakyCell model;
  const Tensor xs = cat({randn({70, 2, 4}), full({70, 2, 4}, not_a_number)});
  const auto step = [&] {
    const Tensors states = model.states(xs);
    return Tensors{grad(sum(states[69]), model.weight), states.back().detach()};
  };
  EXPECT_TRUE(all(isfinite(jit(step)()[0])).item<bool>());
  expect_matches_oracle(jit(step));
  EXPECT_LT(first_launches(step), 70);
}

TEST(Rolling, EveryStateCanHaveItsGradientOnCpu) {
  const LeakyCell model;
  const Tensor xs = randn({70, 2, 4});
  const auto inside = [&] {
    const Tensors states = model.states(xs);
    return grad({sum(states.back())}, states);
  };
  expect_matches_oracle(jit(inside));
  auto forward = jit([&] { return model.states(xs); });
  const Tensors states = forward();
  expect_close(grad({sum(states.back())}, states), by_oracle(inside));
}

TEST(Rolling, ABackwardPassUsesUpOnlyWhatItWouldEagerlyOnCpu) {
  const LeakyCell first;
  const LeakyCell second;
  const Tensor bias = zeros({2, 4}).requires_grad_();
  const auto body = [&](bool both) {
    Tensors states{zeros({2, 4}), zeros({2, 4})};
    Tensors shifted;
    for (int turn = 0; turn < 70; ++turn) {
      states = {first.next(states[0], ones({2, 4})), second.next(states[1], ones({2, 4}))};
      shifted.push_back(states[0] + bias);
    }
    return both ? states : Tensors{stack(shifted)};
  };
  const Tensors ends = jit(body)(true);
  sum(ends[0]).backward();
  sum(ends[1]).backward();
  expect_close(second.weight.grad(), grad(sum(body(true)[1]), second.weight));

  EXPECT_TRUE(is_rolled([&] { return body(false); }));
  const Tensor total = sum(jit(body)(false)[0]);
  for (int pass = 0; pass < 2; ++pass) expect_values(grad(total, bias), std::vector<double>(8, 70));
  total.backward();
  EXPECT_THROW(total.backward(), Error);
}

TEST(Rolling, ManySmallLayersBecomeOneScanOverTheirWeights) {
  Tensors weights;
  for (int layer = 0; layer < 70; ++layer) weights.push_back(randn({4, 4}).requires_grad_());
  const Tensor start = randn({2, 4});
  const auto step = [&] {
    Tensor x = start;
    for (const Tensor& weight : weights) x = x + 0.1 * tanh(linear(x, weight));
    return grad({sum(square(x))}, weights);
  };
  expect_matches_oracle(jit(step));
  EXPECT_LT(first_launches(step), 2 * 70);
}

TEST(Rolling, TheTraceNamesTheLoopsModuleAndSaysWhyOneStaysOnCpu) {
  struct Decoder : nn::ModuleOf<Decoder> {
    Decoder() { register_module("cell", cell); }
    Tensor forward(Tensor x) const {
      for (int turn = 0; turn < 70; ++turn) x = tanh(cell(x));
      return x;
    }
    nn::Linear cell{4, 4};
  };
  const TemporaryFolder folder;
  {
    const Decoder decoder;
    const Profiler profiler(folder / "trace.json");
    for (const int rows : {2, 100}) jit([&] { return decoder(ones({rows, 4})).detach(); })();
  }
  const std::string trace = read_bytes(folder / "trace.json");
  EXPECT_THAT(trace, ::testing::ContainsRegex(R"("module":"[A-Za-z.]*cell","ops":"scan")"));
  EXPECT_THAT(trace, ::testing::ContainsRegex(R"(cell","turns":6[0-9],"ops":6,"refusal":"its turns are large")"));
}

}  // namespace
}  // namespace warmfuse::test
