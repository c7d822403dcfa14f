#include <gmock/gmock.h>

#include <cstdlib>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

/// Settings are read once, so each body runs in a new process, whose standard error must match.
template <class Matcher>
void expect_report(const std::function<void()>& body, const Matcher& matcher) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    setenv("WARMFUSE_CHECK", "1", 1);
    body();
    std::exit(::testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), ::testing::Matcher<const std::string&>(matcher));
}

/// Calls a function of one tensor under a module's name.
struct Named : nn::ModuleOf<Named> {
  explicit Named(std::function<Tensor(const Tensor&)> body) : forward(std::move(body)) {}
  std::function<Tensor(const Tensor&)> forward;
};

TEST(CheckMode, ASoundTrainingRunReportsNothingAndTakesEachStepOnce) {
  expect_report(
      [] {
        const nn::Linear layer(8, 8);
        optim::SGD optimizer(layer.parameters(), {.lr = 0.1});
        const Tensor steps = zeros({1});
        const auto step = jit(
            [&](const Tensor& x) {
              optimizer.zero_grad();
              const Tensor h = dropout(layer(x), 0.1);
              scaled_dot_product_attention(h, h, h, {.is_causal = true}).square().mean().backward();
              optimizer.step();
              steps.add_(1);
            },
            {.capture = Capture::Once});
        for (int i = 0; i < 3; ++i) step(randn({2, 5, 8}));
        expect_values(steps, {3});
      },
      Not(HasSubstr("check:")));
}

TEST(CheckMode, ItNamesTheOpAndModuleThatFirstMakeANan) {
  expect_report(
      [] {
        nn::Sequential model;
        model.emplace_back<nn::Tanh>();
        model.emplace_back<Named>([](const Tensor& x) { return log(x) * 2; });
        model.emplace_back<nn::Tanh>();
        jit("f", [&](const Tensor& x) { return model(x); })(tensor({1.0F, -1.0F}));
      },
      ContainsRegex("f: check: the first NaN comes from %2 = log f32.2. .%1. in 1\n"));
}

TEST(CheckMode, ItNamesTheOpAndModuleThatFirstDifferOnCpu) {
  expect_report(
      [] {
        // The oracle's product is 1. A kernel adds in float32, and loses it.
        nn::Sequential model;
        model.emplace_back<nn::ReLU>();
        model.emplace_back<Named>([](const Tensor& x) { return exp(matmul(x, tensor({1.0F, 1.0F, -1.0F}, {3, 1}))); });
        jit("f", [&](const Tensor& x) { return model(x); })(tensor({1e9F, 1.0F, 1e9F}, {1, 3}));
      },
      ContainsRegex(
          "f: check: the first op that differs is %. = matmul .* in 1: element 0 is 0, and the oracle gives 1"));
}

TEST(CheckMode, ItReportsEachKindOfStaleCaptureAndGivesTheFreshResult) {
  expect_report(
      [] {
        int state = 0;
        const Tensors weights{ones({1}), full({1}, 2.0)};
        const auto twice = [&](const std::string& name, const auto& body) {
          const auto f = jit(name, body, {.capture = Capture::Once});
          state = 0;
          f(ones({1}));
          state = 1;
          expect_values(f(ones({1})), {2});
        };
        twice("number", [&](const Tensor& x) { return x + state; });
        twice("branch", [&](const Tensor& x) { return state == 0 ? x * x : x + x; });
        twice("tensor", [&](const Tensor& x) { return x * weights[state]; });
        twice("data", [&](const Tensor& x) { return x + tensor({static_cast<float>(state)}); });
        twice("sound", [&](const Tensor& x) { return x * weights[1]; });
      },
      AllOf(HasSubstr("number: check: its capture is stale: a number in the body has changed"),
            HasSubstr("branch: check: its capture is stale: the body now records other ops"),
            HasSubstr("tensor: check: its capture is stale: the body now uses other tensors"),
            HasSubstr("data: check: its capture is stale: the body now makes a tensor of other data"),
            Not(HasSubstr("sound"))));
}

}  // namespace
}  // namespace warmfuse::test
