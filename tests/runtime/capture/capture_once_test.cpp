#include <map>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

template <class Body>
auto once(Body body) {
  return jit("f", std::move(body), {.capture = Capture::Once});
}

TEST(CaptureOnce, TheBodyRunsOncePerSignature) {
  int runs = 0;
  const auto f = once([&](const Tensor& x, int times) { return ++runs, x * times; });
  for (int round = 0; round < 3; ++round) {
    expect_values(f(full({2}, 1.0 + round), 2), {2.0 + 2 * round, 2.0 + 2 * round});
    expect_values(f(ones({2}), 3), {3, 3});
    expect_values(f(ones({1}), 3), {3});
    expect_values(f(ones({1}, DType::Int32), 3), {3});
    EXPECT_TRUE(f(ones({1}).requires_grad_(), 3).requires_grad());
    const auto guard = no_grad();
    EXPECT_FALSE(f(ones({1}).requires_grad_(), 3).requires_grad());
  }
  EXPECT_EQ(runs, 6);
  EXPECT_EQ(f.stats().calls, 18);
  EXPECT_EQ(f.stats().replays, 12);
}

TEST(CaptureOnce, ArgumentsAndResultsMayBeTrees) {
  using Batch = std::map<std::string, std::vector<Tensor>>;
  const auto f =
      once([](const Batch& batch, const std::tuple<Tensor, double>& scale, const std::optional<Tensor>& shift) {
        std::map<std::string, std::pair<Tensor, std::size_t>> sums;
        for (const auto& [name, parts] : batch) {
          const Tensor sum = cat(parts).sum() * std::get<0>(scale) * std::get<1>(scale);
          sums[name] = {shift ? sum + *shift : sum, parts.size()};
        }
        return sums;
      });
  for (const double k : {1.0, 2.0}) {
    const std::tuple scale(full({}, k), 0.5);
    auto sums = f(Batch{{"a", {ones({2}), ones({4})}}, {"b", {ones({8})}}}, scale, std::optional<Tensor>());
    expect_values(stack({sums["a"].first, sums["b"].first}), {3 * k, 4 * k});
    EXPECT_EQ(sums["a"].second, 2);
    sums = f(Batch{{"a", {ones({2})}}, {"c", {ones({4}), ones({8})}}}, scale, std::optional(ones({})));
    expect_values(stack({sums.at("a").first, sums.at("c").first}), {k + 1, 6 * k + 1});
  }
  EXPECT_EQ(f.stats().replays, 2);
}

TEST(CaptureOnce, AReplayedStepFollowsRatesModesAndRandomNumbers) {
  const auto train = [](Capture capture) {
    manual_seed(5);
    nn::Sequential model;
    model.emplace_back<nn::Linear>(4, 8);
    auto& drop = model.emplace_back<nn::Dropout>(0.25);
    auto& head = model.emplace_back<nn::Linear>(8, 2);
    optim::AdamW optimizer(model.parameters());
    const auto step = jit(
        [&](const Tensor& x, bool updates) {
          model(x).square().mean().backward();
          if (!updates) return;
          optim::clip_grad_norm_(model.parameters(), 0.1);
          optimizer.step();
          optimizer.zero_grad();
        },
        {.capture = capture});
    for (int i = 0; i < 60; ++i) {
      optimizer.set_lr(0.01 / (1 + i));
      model.train(i % 5 != 0);
      if (i == 20) head.requires_grad_(false);
      if (i == 30) drop.set_p(0.5);
      if (i == 40) optimizer.set_hyperparameter("weight_decay", 0.5);
      step(randn({3, 4}), i % 3 == 2);
    }
    EXPECT_EQ(step.stats().replays > 30, capture == Capture::Once);
    return model.parameters();
  };
  expect_close(train(Capture::Once), train(Capture::Always), 0);
}

TEST(CaptureOnce, CapturedTensorsAreReadAndWrittenAfresh) {
  const Tensor total = zeros({1});
  Tensor front = ones({1});
  Tensor back = full({1}, 10.0);
  const auto f = once([&] { return total.add_(front); });
  EXPECT_TRUE(f().is_same(total));
  const Tensor earlier = total.clone();
  front.mul_(2);
  expect_values(f(), {3});
  expect_values(earlier, {1});
  EXPECT_EQ(f.stats().replays, 1);
  std::swap(front, back);
  expect_values(f(), {13});
}

TEST(CaptureOnce, AReplayedWriteDropsTheOldHistory) {
  const Tensor w = ones({1}).requires_grad_();
  const Tensor state = zeros({1});
  const auto reset = once([&] { state.zero_(); });
  for (int round = 0; round < 3; ++round) {
    state.add_(w);
    reset();
    EXPECT_FALSE(state.requires_grad());
  }
  EXPECT_EQ(reset.stats().replays, 2);
}

TEST(CaptureOnce, BodiesThatCopyAHandleDoNotOutdateEachOther) {
  const Tensor x = ones({1});
  const auto body = [&] {
    Tensor h = x;
    h = h + 1;
    return h;
  };
  const auto f = once(body);
  const auto g = once(body);
  for (int round = 0; round < 5; ++round) expect_values(f() + g(), {4});
  EXPECT_EQ(f.stats().replays + g.stats().replays, 8);
}

TEST(CaptureOnce, AModuleThatGainsAMemberIsRecordedAgain) {
  nn::Sequential model;
  auto& layer = model.emplace_back<nn::Linear>(1, 1, false);
  nn::init::ones_(layer.weight);
  const Tensor x = ones({1});
  const auto f = once([&] { return model(x); });
  expect_values(f(), {1});
  expect_values(model(x), {1});
  expect_values(f(), {1});
  EXPECT_EQ(f.stats().replays, 1);
  layer.bias = full({1}, -10.0);
  expect_values(f(), {-9});
  model.emplace_back<nn::ReLU>();
  expect_values(f(), {0});
}

TEST(CaptureOnce, ItTakesTextAndReturnsValuesWithIndices) {
  const auto f = once([](const Tensor& x, const std::string& which) { return topk(x, 1, -1, which == "most"); });
  for (int round = 0; round < 2; ++round) {
    expect_values(f(tensor({1.0F, 3.0F}), "most").values, {3});
    expect_values(f(tensor({1.0F, 3.0F}), "last").indices, {0});
  }
  EXPECT_EQ(f.stats().replays, 2);
}

TEST(CaptureOnce, AnArgumentIsNotConfusedWithACapturedTensor) {
  const Tensor w = full({1}, 2.0);
  const auto f = once([&](const Tensor& x) { return x * 10 + w; });
  expect_values(f(w), {22});
  expect_values(f(full({1}, 3.0)), {32});
  EXPECT_EQ(f.stats().replays, 1);
}

TEST(CaptureOnce, DataFromTheBodyStartsTheSameOnEachCall) {
  const auto f = once([](const Tensor& x) { return Tensors{tensor({1.0F}).add_(x), tensor({5.0F})}; });
  for (int call = 0; call < 3; ++call) {
    const Tensors results = f(ones({1}));
    expect_values(cat(results), {2, 5});
    results[1].zero_();
  }
}

TEST(CaptureOnce, EachArgumentCollectsItsOwnGradient) {
  const auto f = once([](const Tensor& x) {
    (x * x).backward();
    return x.grad() * 10;
  });
  const Tensor a = tensor({1.0F}).requires_grad_();
  const Tensor b = tensor({2.0F}).requires_grad_();
  for (int round = 1; round <= 3; ++round) expect_values(cat({f(a), f(b)}), {20.0 * round, 40.0 * round});
  expect_values(cat({a.grad(), b.grad()}), {6, 12});
}

TEST(CaptureOnce, AnEvictedCoreIsRecordedAgain) {
  const auto f = once([](const Tensor& x) { return x + 1; });
  f(ones({1}));
  clear_core_cache();
  expect_values(f(ones({1})), {2});
  expect_values(f(zeros({1})), {1});
  EXPECT_EQ(f.stats().replays, 1);
}

TEST(CaptureOnce, ThreadsMayReplayOneFunctionTogether) {
  const nn::Linear layer(16, 16);
  const auto f = once([&](const Tensor& x) { return softmax(layer(x), -1); });
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 1; t <= 4; ++t) {
    threads.emplace_back([&, t] {
      const Tensor x = full({t, 16}, 0.1 * t);
      const Tensor expected = softmax(layer(x), -1);
      for (int call = 0; call < 200; ++call) expect_close(f(x), expected);
    });
  }
}

TEST(CaptureOnce, ABodyThatCannotBeReplayedIsRefusedWithTheCause) {
  const Tensor x = ones({1});
  const Tensor w = ones({1}).requires_grad_();
  nn::Dropout module;
  Tensor outside = zeros({1});
  const auto refused = [&](auto body, std::string_view cause) {
    const auto f = once(body);
    expect_error([&] { f(x); }, "f: Capture::Once cannot replay this function");
    expect_error([&] { f(x); }, cause);
  };
  refused([](const Tensor& a) { return a * a.item<float>(); }, "reads a tensor's value (item)");
  refused([&](const Tensor& a) { return a * outside.item<float>(); }, "reads a tensor's value (item)");
  refused([](const Tensor& a) { return nonzero(a); }, "reads a tensor's value");
  refused([](const Tensor& a) { a.add_(1); }, "changes an argument in place (add_)");
  refused([&](const Tensor& a) { return outside = outside + a; }, "assigns a tensor to an outside variable");
  refused([&](const Tensor& a) { outside = a.detach(); }, "assigns a tensor to an outside variable");
  Tensor other = zeros({1});
  refused([&](const Tensor&) { std::swap(outside, other); }, "assigns a tensor to an outside variable");
  Tensors kept;
  refused([&](const Tensor& a) { kept.push_back(a + 1); }, "keeps a new f32[1] in an outside variable");
  refused([&](const Tensor& a) { kept.push_back(a); }, "keeps an argument in an outside variable");
  int count = 0;
  expect_error([&] { once([](int& counter) { ++counter; })(count); }, "changes an argument that it takes by reference");
  refused([&](const Tensor&) { module.eval(); }, "it changes");
  refused([](const Tensor&) { manual_seed(1); }, "random generator");
  refused([](const Tensor& a) { return nn::Linear(1, 1)(a); }, "creates a module");
  refused([](const Tensor& a) { return a.requires_grad_() * 2; }, "requires_grad_");
  refused([&](const Tensor& a) { (a * w).register_hook([](const Tensor& g) { return g; }); }, "registers a hook");
  const Tensor square = w * w;
  refused([&](const Tensor& a) { (a * square).backward(); }, "history from before the call");
  expect_values(x, {1});

  refused([&](const Tensor& a) { return x.add_(0) + a; }, "also an argument");
  const auto f = once([](const int* pointer) { return ones({*pointer}); });
  const int size = 1;
  expect_error([&] { f(&size); }, "takes and returns only tensors");
}

TEST(CaptureOnce, AHookAddedLaterIsNotSkipped) {
  const Tensor w = ones({1}).requires_grad_();
  const auto f = once([&] { return grad(w * w, w); });
  f();
  f();
  w.register_hook([](const Tensor& g) { return g * 2; });
  expect_error([&] { f(); }, "calls a hook");
}

}  // namespace
}  // namespace warmfuse::test
