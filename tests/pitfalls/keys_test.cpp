// Calls that look alike must not get each other's code or values.

#include <algorithm>
#include <functional>
#include <thread>
#include <tuple>
#include <vector>

#include "modes.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Calls = std::vector<std::function<void()>>;

/// Each test runs in each mode, with its calls as written and reversed.
class Keys : public ::testing::TestWithParam<std::tuple<Mode, bool>> {
 protected:
  void SetUp() override { clear_core_cache(); }

  template <class Body>
  static auto function(const Body& body) {
    return in_mode(std::get<Mode>(GetParam()), body);
  }
  template <class T>
  static std::vector<T> ordered(std::vector<T> items) {
    if (std::get<bool>(GetParam())) std::ranges::reverse(items);
    return items;
  }
  /// Twice over, so that each call is also seen as a hit.
  static void run(const Calls& calls) {
    for (int round = 0; round < 2; ++round) {
      for (const auto& call : ordered(calls)) call();
    }
  }
};

TEST_P(Keys, ANewScalarGivesANewResultFromTheSameKernels) {
  const auto f = function([](const Tensor& x, double s) { return clamp(x, {}, s) * s; });
  const Tensor x = tensor({1.0F, 10.0F});
  std::vector<std::int64_t> made;
  for (const double s : ordered<double>({2, 3, 5})) {
    expect_values(f(x, s), {s, s * s});
    made.push_back(kernels_made());
  }
  EXPECT_EQ(made.front(), made.back());
}

TEST_P(Keys, ZeroAndNegativeZeroAreDifferentNumbers) {
  const auto scalar = function([](const Tensor& x, double k) { return 1 / (x * k); });
  const auto constant = function([](const Tensor& x, double k) { return 1 / times_constant(x, k); });
  const Tensor x = tensor({1.0F});
  run({[&] { expect_values(scalar(x, 0.0), {inf}); }, [&] { expect_values(scalar(x, -0.0), {-inf}); },
       [&] { expect_values(constant(x, 0.0), {inf}); }, [&] { expect_values(constant(x, -0.0), {-inf}); }});
}

TEST_P(Keys, AnIntegerAndAnEqualRealPromoteDifferently) {
  const auto f = function([](const Tensor& x, auto k) { return x * k; });
  const Tensor x = tensor({3, 4});
  run({[&] { expect_close(f(x, 1), x); }, [&] { expect_close(f(x, 1.0), tensor({3.0F, 4.0F})); }});
}

TEST_P(Keys, EachInputDtypeIsReadAsItself) {
  const auto f = function([](const Tensor& x) { return 2 * x.to(DType::Float32); });
  for (const Tensor& x : ordered<Tensor>({tensor({1, -2, 3}), tensor<std::int64_t>({1, -2, 3}),
                                          tensor({1.0, -2.0, 3.0}), tensor({1.0F, -2.0F, 3.0F})})) {
    expect_close(f(x), tensor({2.0F, -4.0F, 6.0F}));
  }
}

TEST_P(Keys, ViewsOfOneShapeKeepTheirOwnStridesAndOffsets) {
  const auto f = function([](const Tensor& v) { return 2 * v + 1; });
  const Tensor base = tensor<float>({0, 1, 2, 3, 4, 5});
  const Tensor square = base.slice(0, 0, 4).reshape({2, 2});
  run({[&] { expect_values(f(square), {1, 3, 5, 7}); }, [&] { expect_values(f(square.t()), {1, 5, 3, 7}); },
       [&] { expect_values(f(base.reshape({2, 3}).slice(1, 0, 3, 2)), {1, 5, 7, 11}); },
       [&] { expect_values(f(base.slice(0, 0, 2).expand({2, 2})), {1, 3, 1, 3}); },
       [&] { expect_values(f(base.slice(0, 0, 2).unsqueeze(1).expand({2, 2})), {1, 1, 3, 3}); },
       [&] { expect_values(f(base.slice(0, 1, 5).reshape({2, 2})), {3, 5, 7, 9}); }});
}

TEST_P(Keys, OneTensorPassedTwiceDiffersFromTwoTensors) {
  const auto f = function([](const Tensor& a, const Tensor& b) { return sum(a * b + a + b); });
  const auto aliased = [&] {
    const Tensor a = tensor({2.0F}).requires_grad_();
    const Tensor y = f(a, a);
    y.backward();
    expect_values(y, {8});
    expect_values(a.grad(), {6});
  };
  const auto distinct = [&] {
    const Tensor a = tensor({2.0F}).requires_grad_();
    const Tensor b = tensor({5.0F}).requires_grad_();
    const Tensor y = f(a, b);
    y.backward();
    expect_values(y, {17});
    expect_values(a.grad(), {6});
    expect_values(b.grad(), {3});
  };
  run({aliased, distinct});
}

TEST_P(Keys, DropoutFollowsTheModeOfItsOwnModule) {
  nn::Sequential net;
  auto& nested = net.emplace_back<nn::Sequential>().emplace_back<nn::Dropout>(0.5);
  net.emplace_back<nn::ReLU>();
  const auto f = function([&](const Tensor& x) { return net(x); });
  const Tensor x = tensor(std::vector<float>(4096, 1));

  std::int64_t misses = 0;
  const auto expect_dropping = [&](bool outer, bool inner) {
    net.train(outer);
    nested.train(inner);
    misses -= stats().misses;
    const Tensor result = f(x);
    misses += stats().misses;
    const std::vector<float> y = result.to_vector<float>();
    if (inner) {
      EXPECT_EQ(std::ranges::count(y, 0) + std::ranges::count(y, 2), 4096);
      EXPECT_NEAR(static_cast<double>(std::ranges::count(y, 0)), 2048, 200);
    } else {
      EXPECT_EQ(std::ranges::count(y, 1), 4096);
    }
  };
  run({[&] { expect_dropping(true, true); }, [&] { expect_dropping(false, false); },
       [&] { expect_dropping(false, true); }, [&] { expect_dropping(true, false); }});
  EXPECT_EQ(misses, 2);
}

TEST_P(Keys, AChangedWeightIsSeenHoweverItChanged) {
  nn::Linear layer(1, 1, false);
  const auto f = function([&](const Tensor& x) { return layer(x); });
  const Tensor x = tensor({10.0F}, {1, 1});
  const auto fill = [&](double value) {
    const auto guard = no_grad();
    layer.weight.fill_(value);
  };
  const TemporaryFolder folder;
  fill(4);
  save_checkpoint(folder / "saved", layer, optim::SGD(layer.parameters()));
  expect_values(f(x), {40});

  const auto in_place = [&] {
    fill(2);
    expect_values(f(x), {20});
  };
  const auto replaced = [&] {
    layer.weight = tensor({3.0F}, {1, 1}).requires_grad_();
    expect_values(f(x), {30});
  };
  const auto loaded = [&] {
    optim::SGD optimizer(layer.parameters());
    load_checkpoint(folder / "saved", layer, optimizer);
    expect_values(f(x), {40});
  };
  run({in_place, replaced, loaded});
}

TEST_P(Keys, FunctionsThatKeepDifferentValuesGetDifferentKernels) {
  const auto both = function([](const Tensor& x) {
    const Tensor u = abs(x);
    return Tensors{u, u + 1};
  });
  const auto last = function([](const Tensor& x) { return Tensors{abs(x) + 1}; });
  const Tensor x = tensor({-1.0F, 2.0F});
  const Tensor u = tensor({1.0F, 2.0F});
  const Tensor v = tensor({2.0F, 3.0F});
  mul(x, 2);  // On a GPU, the first core that takes a scalar brings a kernel that all such cores share.
  const std::int64_t before = kernels_made();
  Tensors from_both;
  Tensors from_last;
  run({[&] { from_both = both(x); }, [&] { from_last = last(x); }});
  EXPECT_EQ(kernels_made() - before, 2);  // Eagerly too: one for each op.
  expect_close(from_both, {u, v});
  expect_close(from_last, {v});
}

TEST_P(Keys, AMatmulIsRoundedOnlyUnderAutocast) {
  const auto f = function([](const Tensor& a, const Tensor& b) { return matmul(a, b); });
  const auto expect_product = [&](bool mixed, DType dtype, float value) {
    const Autocast scope(mixed);
    expect_close(f(tensor({1 + 0x1p-9F}, {1, 1}), tensor({1.0F}, {1, 1})), tensor({value}, {1, 1}).to(dtype), 0);
  };
  run({[&] { expect_product(true, DType::BFloat16, 1); },
       [&] { expect_product(false, DType::Float32, 1.001953125F); }});
}

TEST_P(Keys, AFunctionInheritsNothingFromOneThatDiedAtItsAddress) {
  std::vector<std::jthread> threads;
  for (const int first : ordered<int>({0, 50, 100, 150})) {
    threads.emplace_back([first] {
      for (int k = first; k < first + 50; ++k) {
        const auto g = function([k](const Tensor& x) { return x + k; });
        EXPECT_EQ(g(tensor({0.0F})).item<float>(), static_cast<float>(k));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Keys, ::testing::Combine(all_modes(), ::testing::Bool()), [](const auto& test) {
  return ::testing::PrintToString(std::get<Mode>(test.param)) + (std::get<bool>(test.param) ? "Reversed" : "");
});

}  // namespace
}  // namespace warmfuse::test
