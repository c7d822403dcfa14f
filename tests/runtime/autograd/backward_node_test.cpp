#include <cmath>
#include <numbers>
#include <tuple>

#include "modes.h"
#include "warmfuse/warmfuse.h"

// A compiled forward is one node of the autograd graph, with `backward()` called outside.
namespace warmfuse::test {
namespace {

/// Saves computed values for its backward: the sum of each row.
Tensor curved(const Tensor& x) { return sin(x * sum(x * x, -1, true)); }

class BackwardNode : public ::testing::TestWithParam<Capture> {
 protected:
  void SetUp() override { clear_core_cache(); }

  template <class Body>
  static auto compile(const Body& body) {
    return jit("f", body, {.capture = GetParam()});
  }
};
INSTANTIATE_TEST_SUITE_P(, BackwardNode, ::testing::Values(Capture::Always, Capture::Once),
                         [](const auto& mode) { return mode.param == Capture::Once ? "Once" : "Always"; });

TEST_P(BackwardNode, StepsOfOneSignatureShareTwoCoresAndOneLease) {
  const nn::Linear layer(4, 3);
  const auto f = compile([&](const Tensor& x) { return curved(layer(x)).sum(); });
  for (int step = 0; step < 100; ++step) f(randn({5, 4})).backward();
  const Stats stats = f.stats();
  EXPECT_EQ(stats.misses, 1);
  EXPECT_EQ(stats.hits, 99);
  EXPECT_EQ(stats.backward_misses, 1);
  EXPECT_EQ(stats.backward_hits, 99);
  EXPECT_EQ(stats.leases_peak, 1);
  EXPECT_EQ(stats.leases_live, 0);
}

TEST_P(BackwardNode, TwoLiveCallsHaveALeaseEachAndAccumulate) {
  for (const bool swapped : {false, true}) {
    clear_core_cache();
    const Tensor w = leaf(3);
    const Tensor b = leaf(1);
    const auto f = compile([&](const Tensor& x) { return w * x + b; });
    const Tensor y1 = f(tensor({1.0F}));
    const Tensor y2 = f(tensor({2.0F}));
    EXPECT_EQ(f.stats().leases_live, 2);
    (swapped ? 2 * y2 + y1 : y1 + 2 * y2).backward();
    expect_values(w.grad(), {5});
    expect_values(b.grad(), {3});
    EXPECT_EQ(f.stats().misses, 1);
    EXPECT_EQ(f.stats().backward_misses, 1);
    EXPECT_EQ(f.stats().leases_live, 0);
  }
}

TEST_P(BackwardNode, DroppingTheOutputReturnsTheLease) {
  const auto f = compile(curved);
  Tensor y = f(random_leaf({3, 8}));
  EXPECT_EQ(f.stats().leases_live, 1);
  EXPECT_GT(f.stats().saved_bytes, 0);
  y = Tensor();
  EXPECT_EQ(f.stats().leases_live, 0);
  EXPECT_EQ(f.stats().saved_bytes, 0);
}

TEST_P(BackwardNode, WithoutGradientsThereIsNoNodeAndNoLease) {
  const auto f = compile(curved);
  EXPECT_FALSE(f(randn({3, 8})).requires_grad());
  const Tensor x = random_leaf({3, 8});
  const auto guard = no_grad();
  EXPECT_FALSE(f(x).requires_grad());
  EXPECT_EQ(f.stats().leases_peak, 0);
}

TEST_P(BackwardNode, ADyingNodeFreesNothingOfALaterCall) {
  const auto f = compile(curved);
  const Tensor a = random_leaf({3, 8});
  const Tensor b = random_leaf({3, 8});
  Tensor y1 = f(a);
  expect_close(grad(y1.sum(), a), grad(curved(a).sum(), a));
  const Tensor y2 = f(b);
  y1 = Tensor();
  EXPECT_EQ(f.stats().leases_live, 1);
  f(a);  // Takes whatever memory is free.
  y2.sum().backward();
  expect_close(b.grad(), grad(curved(b).sum(), b));
}

TEST_P(BackwardNode, APassThatNeverRanTheNodeFreesNothing) {
  const auto f = compile(curved);
  const Tensor a = random_leaf({3, 8});
  const Tensor b = random_leaf({3, 8});
  const Tensor z = (f(a) * b).sum();
  expect_close(grad(z, b, {.retain_graph = true}), curved(a));
  EXPECT_EQ(f.stats().leases_live, 1);
  EXPECT_EQ(f.stats().backward_misses, 0);
  z.backward();
  expect_close(Tensors{a.grad(), b.grad()}, grad({(curved(a) * b).sum()}, {a, b}));
}

TEST_P(BackwardNode, ASecondPassNeedsTheFirstToRetain) {
  const auto f = compile([](const Tensor& x) { return curved(x).sum(); });
  const Tensor x = random_leaf({3, 8});
  const Tensor y = f(x);
  y.backward({}, true);
  const Tensor other = f(random_leaf({3, 8}));
  y.backward();
  const Tensor doubled = 2 * grad(curved(x).sum(), x);
  expect_close(x.grad(), doubled);
  expect_error([&] { y.backward(); }, "retain_graph");
  expect_close(x.grad(), doubled);
}

TEST_P(BackwardNode, DerivativesOfAnyOrderAreCompiled) {
  const auto three_derivatives = [](const auto& f, float at) {
    Tensors found;
    for (const bool first_time : {true, false}) {
      const Tensor x = leaf(at);
      found = {f(x)};
      for (int order = 1; order <= 3; ++order) {
        const Stats before = f.stats();
        found.push_back(grad(found.back(), x, {.create_graph = true}));
        EXPECT_EQ(f.stats().backward_misses > before.backward_misses, first_time);
        EXPECT_GT(f.stats().launches, before.launches);
      }
    }
    return cat({found.begin() + 1, found.end()});
  };
  constexpr double e = std::numbers::e;
  expect_values(three_derivatives(compile([](const Tensor& x) { return x * x * x; }), 2), {12, 12, 6});
  expect_values(three_derivatives(compile([](const Tensor& x) { return exp(x * x); }), 1), {2 * e, 6 * e, 20 * e});
}

TEST_P(BackwardNode, AParameterBehindADetachIsLeftAlone) {
  const Tensor used = leaf(1);
  const Tensor detached = leaf(1);
  int hook_calls = 0;
  detached.register_hook([&](const Tensor&) { return ++hook_calls, Tensor(); });
  optim::SGD optimizer({used, detached}, {.lr = 0.1, .weight_decay = 0.1});
  compile([&](const Tensor& x) { return used * x * detached.detach(); })(tensor({2.0F})).backward();
  optimizer.step();
  EXPECT_FALSE(detached.grad().defined());
  EXPECT_EQ(hook_calls, 0);
  expect_values(cat({used, detached}), {0.79, 1});
}

TEST_P(BackwardNode, AnUnusedOutputGivesItsParameterNoGradient) {
  const Tensor p = leaf(1);
  const Tensor q = leaf(1);
  optim::SGD optimizer({p, q}, {.lr = 0.1, .weight_decay = 0.1});
  const auto [first, second] = compile([&](const Tensor& x) { return std::pair(p * x, q * x); })(tensor({2.0F}));
  first.backward();
  optimizer.step();
  EXPECT_FALSE(q.grad().defined());
  expect_values(cat({p, q}), {0.79, 1});
  second.backward();  // It shares nothing with the first, so eagerly this works too.
  expect_values(q.grad(), {2});
}

TEST_P(BackwardNode, AnOutputThatFeedsAnotherGetsBothContributions) {
  const auto f = compile([](const Tensor& x) {
    const Tensor square = x * x;
    return std::pair(square, 3 * square * x);
  });
  const Tensor x = leaf(2);
  const auto [square, cube] = f(x);
  const Tensor loss = square + cube;
  expect_values(grad(loss, x, {.retain_graph = true}), {4 + 36});
  expect_values(grad(loss, square, {.retain_graph = true}), {1 + 6});
  expect_values(grad(cube, square, {.retain_graph = true}), {6});
  square.register_hook([](const Tensor& whole) { return whole * 10; });
  expect_values(grad(loss, x), {70 * 4 + 12});
}

TEST_P(BackwardNode, OddArgumentsAndResultsMatchEagerCode) {
  const auto inner = compile(curved);
  const auto body = [&](const Tensor& a, const Tensor& b) { return Tensors{a * inner(b) + a, a, b.t()}; };
  const auto f = compile(body);
  const Tensor x = random_leaf({4, 4});
  for (const Tensor& b : {x, x.t(), x.slice(1, 0, 1).expand({4, 4})}) {
    const auto outcome = [&](Tensors results) {
      results.push_back(grad((results[0] * results[1] * results[2]).sum(), x, {.retain_graph = true}));
      return results;
    };
    expect_close(outcome(f(x, b)), outcome(body(x, b)));
  }
  EXPECT_TRUE(f(x, x)[1].is_same(x));

  const auto empty = compile([] {});
  empty();
  empty();
  EXPECT_EQ(empty.stats().calls, 2);
  EXPECT_EQ(empty.stats().launches, 0);
}

TEST_P(BackwardNode, ItOutlivesTheEvictionOfItsCoresAndTheDeathOfItsFunction) {
  const Tensor x = random_leaf({3, 8});
  const Tensor y = compile(curved)(x).sum();
  clear_core_cache();
  y.backward();
  expect_close(x.grad(), grad(curved(x).sum(), x));
}

TEST_P(BackwardNode, ItSeesAParameterAsItWasBeforeAnUpdate) {
  const Tensor w = leaf(3);
  optim::SGD optimizer({w}, {.lr = 1});
  const Tensor x = leaf(2);
  const Tensor y = compile([&](const Tensor& input) { return w * input; })(x);
  w.set_grad(tensor({1.0F}));
  optimizer.step();
  expect_values(w, {2});
  expect_values(grad(y, x), {3});
}

TEST_P(BackwardNode, CheapValuesAndMasksAreNotSaved) {
  const Tensor x = random_leaf({16, 64});
  const auto f = compile([](const Tensor& input) { return dropout(gelu(input), 0.5) * 2 + 1; });
  manual_seed(1);
  const Tensor y = f(x);
  EXPECT_EQ(f.stats().saved_bytes, 0);
  manual_seed(1);
  const Tensor expected = grad((dropout(gelu(x), 0.5) * 2).sum(), x);
  expect_close(grad(y.sum(), x), expected);
}

TEST_P(BackwardNode, ACheckpointedBlockSavesOnlyItsResult) {
  const Tensor w = (randn({32, 32}) / 6).requires_grad_();
  const auto block = [&](Tensor h) {
    for (int layer = 0; layer < 6; ++layer) h = dropout(tanh(matmul(h, w)), 0.25);
    return h;
  };
  const auto plain = compile([&](const Tensor& x) { return block(block(x)).sum(); });
  const auto thrifty = compile([&](const Tensor& x) {
    const Tensor middle = checkpoint([&] { return block(x); });
    return checkpoint([&] { return block(middle); }).sum();
  });
  const Tensor x = randn({64, 32});
  manual_seed(3);
  const Tensor plain_loss = plain(x);
  manual_seed(3);
  const Tensor thrifty_loss = thrifty(x);
  EXPECT_EQ(thrifty.stats().saved_bytes, x.numel() * 4);
  EXPECT_GE(plain.stats().saved_bytes, 11 * x.numel() * 4);
  expect_close(grad(thrifty_loss, w), grad(plain_loss, w));
}

}  // namespace
}  // namespace warmfuse::test
