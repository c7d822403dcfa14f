// A parameter is the same one after its module has been converted or loaded.

#include <gmock/gmock.h>

#include "modes.h"

namespace warmfuse::test {
namespace {

using ::testing::ElementsAre;

class Conversion : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, Conversion, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Conversion, AfterTheOptimizerIsMadeLetsTrainingGoOn) {
  nn::Linear model(1, 1);
  optim::Adam optimizer(model.parameters(), {.lr = 0.2});
  const auto step = function([&](const Tensor& x) {
    optimizer.zero_grad();
    Tensor loss = mse_loss(model(x), x * 3);
    loss.backward();
    optimizer.step();
    return loss;
  });
  const Tensor x = linspace(-1, 1, 8).unsqueeze(1);
  const auto first = step(x).item<double>();
  model.to(DType::Float64);
  for (int i = 0; i < 100; ++i) step(x.to(DType::Float64));
  EXPECT_LT(step(x.to(DType::Float64)).item<double>(), first / 1000);
}

TEST(ConvertedParameters, KeepTheirHandlesGradientsAndHooks) {
  nn::Linear model(2, 1);
  const Tensor weight = model.weight;
  weight.register_hook([](const Tensor& g) { return g * 10; });
  model(ones({1, 2})).backward();
  const Tensor gradient = weight.grad();
  const Tensor earlier_loss = model(ones({1, 2}));
  const Tensor before = weight.detach();

  model.to(DType::Float64);
  EXPECT_TRUE(model.weight.is_same(weight));
  EXPECT_EQ(before.dtype(), DType::Float32);
  model(ones({1, 2}, DType::Float64)).backward();
  earlier_loss.backward();
  expect_close(gradient, full({1, 2}, 30, DType::Float64));
}

TEST(ConvertedParameters, ThatSharedElementsStillDo) {
  struct Tied : nn::Module {
    Tied() {
      register_parameter("table", table);
      register_parameter("head", head);
    }
    Tensor table = zeros({2, 3});
    Tensor head = table.detach().t();
  } model;
  model.to(DType::Float64);
  nn::init::ones_(model.table[1]);
  expect_close(model.head, tensor({0.0, 1.0, 0.0, 1.0, 0.0, 1.0}, {3, 2}));
}

TEST(ConvertedParameters, KeepASparseGradient) {
  nn::Embedding table(4, 1, {}, true);
  table(tensor<std::int64_t>({1, 1})).sum().backward();
  table.to(DType::Float64);
  table(tensor<std::int64_t>({3})).sum().backward();
  expect_close(table.weight.grad(), tensor({0.0, 2.0, 0.0, 1.0}, {4, 1}));
}

TEST(LoadStateDict, ReturnsTheNamesThatItLeftOut) {
  nn::Linear model(1, 1);
  const nn::IncompatibleKeys keys = model.load_state_dict({{"net.weight", ones({1, 1})}, {"bias", ones({1})}}, false);
  EXPECT_THAT(keys.missing_keys, ElementsAre("weight"));
  EXPECT_THAT(keys.unexpected_keys, ElementsAre("net.weight"));
}

}  // namespace
}  // namespace warmfuse::test
