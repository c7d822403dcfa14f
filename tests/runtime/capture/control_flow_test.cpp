#include <cmath>
#include <functional>
#include <stdexcept>

#include "modes.h"

// Under Capture::Always a body may do whatever eager code does: reading a value only ends a segment.
namespace warmfuse::test {
namespace {

TEST(ControlFlow, EachBranchOnDataHasItsOwnCachedCore) {
  clear_core_cache();
  const auto f = jit([](const Tensor& x) {
    const Tensor doubled = x * 2;
    return doubled.sum().item<float>() > 0 ? doubled * doubled : -doubled;
  });
  for (int round = 0; round < 3; ++round) {
    const Tensor positive = tensor({1.0F, 2.0F}).requires_grad_();
    const Tensor negative = tensor({-1.0F, -2.0F}).requires_grad_();
    (f(positive) + f(negative)).sum().backward();
    expect_values(cat({positive.grad(), negative.grad()}), {8, 16, -2, -2});
  }
  EXPECT_EQ(f.stats().misses, 3);
  EXPECT_EQ(f.stats().hits, 9);
}

TEST(ControlFlow, ALoopRunsUntilTheDataEndItAndReusesItsCores) {
  clear_core_cache();
  const auto root = [](const Tensor& x) {
    Tensor guess = x.clone();
    while (abs(guess * guess - x).item<double>() > 1e-9) guess = (guess + x / guess) / 2;
    guess.backward();
    return guess;
  };
  const auto f = jit(root);
  for (const double value : {4.0, 100.0, 10000.0}) {
    const Tensor x = tensor({value}).requires_grad_();
    expect_values(f(x), {std::sqrt(value)});
    expect_values(x.grad(), {0.5 / std::sqrt(value)});
  }
  EXPECT_LE(f.stats().misses, 5);
  EXPECT_GT(f.stats().hits, 15);
}

TEST(ControlFlow, RecursionOnDataMatchesEagerCode) {
  const Tensor w = randn({4, 4}).requires_grad_();
  std::function<Tensor(const Tensor&)> descend;
  const auto body = [&](const Tensor& rows) {
    if (rows.size(0) == 1) return rows;
    const auto pivot = 1 + argmax(rows.slice(0, 1).sum(1)).item<std::int64_t>();
    return tanh(matmul(descend(rows.slice(0, 0, pivot)) - descend(rows.slice(0, pivot)), w));
  };
  const Tensor rows = randn({9, 4});
  descend = body;
  const Tensor expected = descend(rows);
  descend = jit(body);
  const Tensor actual = descend(rows);
  expect_close(actual, expected);
  expect_close(grad(actual.sum(), w), grad(expected.sum(), w));
}

TEST(ControlFlow, ShapesMayDependOnData) {
  const auto f = jit([](const Tensor& x) {
    const Tensor kept = masked_select(x, x > 0);
    const Tensor places = nonzero(x > 0).flatten();
    const auto [largest, order] = topk(kept, std::min<std::int64_t>(2, kept.numel()));
    return Tensors{largest, index_select(places, 0, order), grad(largest.square().sum(), x)};
  });
  const Tensors found = f(tensor({1.0F, -2.0F, 5.0F, 3.0F}).requires_grad_());
  expect_values(found[0], {5, 3});
  expect_values(found[1], {2, 3});
  expect_values(found[2], {0, 0, 10, 6});
  const Tensors none = f(tensor({-1.0F, -2.0F, 0.0F, -3.0F}).requires_grad_());
  EXPECT_EQ(none[0].numel(), 0);
  expect_values(none[2], {0, 0, 0, 0});
}

TEST(ControlFlow, ReadingTheLossBeforeBackwardChangesNoStep) {
  const auto train = [](bool reads) {
    manual_seed(7);
    nn::Linear layer(6, 3);
    optim::Adam optimizer(layer.parameters(), {.lr = 0.1});
    const Tensor x = randn({5, 6});
    const auto step = jit([&] {
      optimizer.zero_grad();
      const Tensor loss = tanh(layer(x)).square().mean();
      if (reads && !std::isfinite(loss.item<float>())) return;
      loss.backward();
      optimizer.step();
    });
    for (int i = 0; i < 5; ++i) step();
    return layer.parameters();
  };
  expect_close(train(true), train(false));
}

TEST(ControlFlow, WhatWasRecordedBeforeAThrowStillRuns) {
  const Tensor counter = zeros({1});
  Tensor kept;
  const auto f = jit([&] {
    counter.add_(1);
    kept = counter * 10;
    throw std::out_of_range("the body's own error");
  });
  EXPECT_THROW(f(), std::out_of_range);
  EXPECT_THROW(f(), std::out_of_range);
  expect_values(cat({counter, kept}), {2, 20});
}

class Failure : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, Failure, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Failure, ABadLabelLeavesTheWeightsAndTheOptimizerAsTheyWere) {
  const auto train = [](bool stumbles) {
    manual_seed(1);
    nn::Linear layer(4, 3);
    optim::AdamW optimizer(layer.parameters(), {.lr = 0.1});
    const Tensor x = randn({2, 4});
    const auto step = function([&](const Tensor& labels) {
      optimizer.zero_grad();
      cross_entropy(layer(x), labels).backward();
      optimizer.step();
    });
    for (int i = 0; i < 3; ++i) {
      if (stumbles) {
        expect_error([&] { step(tensor<std::int64_t>({0, 3})); }, "cross_entropy: index 3 is out of range for size 3");
        EXPECT_FALSE(layer.weight.grad().defined());
      }
      step(tensor<std::int64_t>({0, 2}));
    }
    return layer.parameters();
  };
  expect_close(train(true), train(false), 0);
}

TEST_P(Failure, AGradientFromEarlierCallsSurvivesAFailedOne) {
  const Tensor w = zeros({1, 2}).requires_grad_();
  const auto step = function([&](const Tensor& label) {
    cross_entropy(w, label).backward();
    w.set_grad({});
  });
  for (int round = 0; round < 2; ++round) {
    w.set_grad(full({1, 2}, 3.0));
    expect_error([&] { step(tensor<std::int64_t>({2})); }, "index 2");
    expect_values(w.grad(), {3, 3});
    step(tensor<std::int64_t>({1}));
    EXPECT_FALSE(w.grad().defined());
  }
}

TEST(ControlFlow, ACheckThatComesLastStillPrecedesEveryWrite) {
  const nn::Linear layer(2, 2);
  const Tensor before = layer.weight.detach().clone();
  Tensor escaped;
  const auto f = jit([&](const Tensor& index) {
    const auto guard = no_grad();
    layer.weight.add_(1);
    escaped = index_select(layer.weight, 0, index + (layer.weight.sum() * 0).to(DType::Int64));
  });
  expect_error([&] { f(tensor<std::int64_t>({2})); }, "index_select: index 2");
  expect_close(layer.weight, before, 0);
  expect_error([&] { escaped.sum(); }, "the call that computes it failed");
  f(tensor<std::int64_t>({1}));
  expect_close(layer.weight, before + 1, 0);
}

}  // namespace
}  // namespace warmfuse::test
