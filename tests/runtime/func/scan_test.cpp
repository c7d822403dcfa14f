// scan and subprogram. python/tests/test_scan.py compares many more bodies with PyTorch's loops.

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <utility>

#include "modes.h"

namespace warmfuse::test {
namespace {

using State = std::pair<Tensor, Tensor>;

/// An LSTM of an odd width, so that a GPU cannot read or write a step where it lies.
struct Recurrence {
  std::pair<State, Tensor> operator()(const State& state, const Tensor& x) const {
    const Tensors gates = (x + hidden(state.first)).chunk(4, -1);
    const Tensor c = sigmoid(gates[1]) * state.second + sigmoid(gates[0]) * tanh(gates[2]);
    const Tensor h = sigmoid(gates[3]) * tanh(c);
    return {{h, c}, h * 0.5};
  }

  Tensor by_scan(const Tensor& xs) const {
    const auto [last, ys] = scan(*this, start(), xs);
    return sum(square(ys)) + sum(last.second);
  }

  Tensor by_loop(const Tensor& xs) const {
    std::optional<State> state = start();
    Tensors ys;
    for (const Tensor& x : xs.unbind(0)) {
      const auto [next, y] = (*this)(*state, x);
      state.emplace(next);
      ys.push_back(y);
    }
    return sum(square(stack(ys))) + sum(state->second);
  }

  static State start() { return {zeros({3, 5}), zeros({3, 5})}; }

  nn::Linear hidden{5, 20};
};

class Scans : public EachMode {};
INSTANTIATE_TEST_SUITE_P(Each, Scans, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Scans, AnLstmHasTheValuesAndGradientsOfItsLoop) {
  const Recurrence cell;
  const auto with_gradients = [&](const Tensor& loss, const Tensor& xs) {
    Tensors results = grad({loss}, {xs, cell.hidden.weight, cell.hidden.bias});
    results.push_back(loss.detach());
    return results;
  };
  const auto forward = function([&](const Tensor& xs) { return cell.by_scan(xs); });
  const auto whole = function([&](const Tensor& given) {
    const Tensor xs = given.detach().requires_grad_();
    return with_gradients(cell.by_scan(xs), xs);
  });
  for (int call = 0; call < 2; ++call) {
    const Tensor xs = random_leaf({4, 3, 20});
    const Tensors expected = by_oracle([&] { return with_gradients(cell.by_loop(xs), xs); });
    expect_close(with_gradients(forward(xs), xs), expected);
    expect_close(whole(xs), expected);
    expect_close(by_oracle(whole, xs), expected);
  }
}

TEST_P(Scans, AProductHasDerivativesOfAnyOrder) {
  const auto fifth_power = function([](const Tensor& x) {
    const auto multiply = [&](const Tensor& product, std::tuple<> none) { return std::pair(product * x, none); };
    return scan(multiply, ones({1}), std::tuple(), {.length = 5}).first;
  });
  const Tensor x = leaf(2);
  std::optional<Tensor> derivative = fifth_power(x);
  for (const double expected : {80, 160, 240, 240}) {
    derivative.emplace(grad(*derivative, x, {.create_graph = true}));
    expect_values(*derivative, {expected});
  }
}

TEST_P(Scans, InReverseEachResultStandsWhereItsInputDid) {
  const auto sums = function([](const Tensor& xs) {
    const auto add = [](const Tensor& total, const Tensor& x) { return std::pair(total + x, total); };
    return scan(add, zeros({}, DType::Int64), xs, {.reverse = true});
  });
  const auto [total, before] = sums(arange(1, 5));
  expect_values(total, {10});
  expect_values(before, {9, 7, 4, 0});
}

TEST_P(Scans, ABadIndexInAnyStepIsAnErrorAndChangesNoParameter) {
  const nn::Linear layer(1, 1, false);
  const Tensor before = layer.weight.detach().clone();
  const auto follow = function([&](const Tensor& given) {
    const Tensor links = given.to(DType::Int64);
    const auto step = [&](const Tensor& at, std::tuple<>) { return std::pair(index_select(links, 0, at), at); };
    const Tensor path = scan(step, zeros({1}, DType::Int64), std::tuple(), {.length = 4}).second;
    const auto guard = no_grad();
    if (GetParam() != Mode::Eager) layer.weight.add_(1);
    return path;
  });
  expect_error([&] { follow(tensor({2, 0, 1'000'000'000})).to_vector<double>(); },
               "index_select: index 1000000000 is out of range for size 3");
  expect_close(layer.weight, before);
  expect_values(follow(tensor({2, 0, 1})), {0, 2, 1, 0});
}

TEST(Scan, TheLengthChangesNeitherTheKernelsNorTheInstructions) {
  const Recurrence cell;
  const auto step = jit([&](const Tensor& xs) { return grad(cell.by_scan(xs), cell.hidden.weight); });
  const auto launches_for = [&](std::int64_t length) {
    const Tensor xs = randn({length, 3, 20});
    const std::int64_t before = step.stats().launches;
    step(xs);
    return step.stats().launches - before;
  };
  const std::int64_t short_one = launches_for(16);
  const std::int64_t kernels = step.stats().kernels_compiled + step.stats().kernels_loaded;
  EXPECT_EQ(launches_for(48), short_one);
  EXPECT_EQ(step.stats().kernels_compiled + step.stats().kernels_loaded, kernels);
}

TEST(Scan, AWeightsGradientIsOneMatmulOverAllSteps) {
  const Recurrence cell;
  const auto step = jit([&](const Tensor& xs) { return grad(cell.by_scan(xs), cell.hidden.weight); });
  step(randn({10, 3, 20}));
  EXPECT_EQ(step.stats().matmul_launches, 10 + 10 + 1);
}

TEST(Scan, MisuseIsAnErrorThatNamesTheCause) {
  const Tensor outside = zeros({2});
  const Tensor xs = ones({3, 2});
  const auto run = [&](const auto& body) { return [&, body] { scan(body, zeros({2}), xs); }; };
  expect_error(run([](const Tensor& c, const Tensor& x) { return std::pair(sum(c), x); }),
               "scan: tensor 0 of the carry is f32[2], and the body returns f32[] for it");
  expect_error(run([](const Tensor& c, const Tensor& x) { return std::pair(c * sum(x).item<float>(), x); }),
               "item: cannot read a value that is computed in the body of scan");
  expect_error(run([&](const Tensor& c, const Tensor& x) { return std::pair(c + outside.add_(1), x); }),
               "add_: the body of scan cannot write to a tensor from outside");
  const auto keep = [](const Tensor& c, const auto& /*x*/) { return std::pair(c, c); };
  expect_error([&] { scan(keep, outside, Tensors{xs, ones({4})}); }, "scan: there are 3 steps, but [4] has 4");
  expect_error([&] { scan(keep, outside, Tensors()); }, "scan: needs a tensor to go through, or a length");
  expect_error([&] { scan(keep, outside, ones({})); }, "scan: cannot go through a 0-d tensor");
  expect_values(outside, {0, 0});
}

class Subprograms : public EachMode {};
INSTANTIATE_TEST_SUITE_P(Each, Subprograms, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Subprograms, LayersHaveTheValuesGradientsAndMasksOfPlainCalls) {
  const std::array layers{nn::Linear(6, 6), nn::Linear(6, 6), nn::Linear(6, 6)};
  const auto block = [](const nn::Linear& layer, const Tensor& x) { return x + dropout(tanh(layer(x)), 0.25); };
  const auto loss_by = [&](const auto& call, const Tensor& x) {
    return sum(square(call(layers[2], call(layers[1], call(layers[0], x)))));
  };
  const Tensors weights{layers[0].weight, layers[1].bias, layers[2].weight};
  const auto nested = function([&](const Tensor& x) { return grad({loss_by(subprogram(block), x)}, weights); });
  for (int call = 0; call < 2; ++call) {
    const Tensor x = randn({4, 6});
    const Tensors expected = by_oracle([&] { return grad({loss_by(block, x)}, weights); });
    expect_close(nested(x), expected);
  }
}

}  // namespace
}  // namespace warmfuse::test
