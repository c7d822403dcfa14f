#include "modes.h"

namespace warmfuse::test {
namespace {

class MixedPrecision : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, MixedPrecision, all_modes(), ::testing::PrintToStringParamName());

TEST_P(MixedPrecision, OneFunctionRoundsOnlyInsideTheScope) {
  const auto f = function([](const Tensor& a, const Tensor& b) { return matmul(a, b); });
  const Tensor a = full({1, 1}, 1 + 0x1p-9);
  for (const bool enabled : {true, false, true, false}) {
    const Autocast scope(enabled);
    const Tensor product = f(a, ones({1, 1}));
    EXPECT_EQ(product.dtype(), enabled ? DType::BFloat16 : DType::Float32);
    expect_values(product, {enabled ? 1.0 : 1.001953125}, 0);
  }
}

TEST_P(MixedPrecision, SumsLossesAndGradientsKeepFloat32) {
  const Tensor w = ones({2, 1024}).requires_grad_();
  const Tensors results = function([&](const Tensor& x) {
    const Autocast scope;
    const Tensor y = linear(x, w);  // A sum kept in bfloat16 would stop at 256.
    const Tensor loss = cross_entropy(y, zeros({1}, DType::Int64));
    return Tensors{y, loss, mse_loss(y, y), grad(loss, w), scaled_dot_product_attention(x, x, x)};
  })(ones({1, 1024}));
  expect_close(results[0], full({1, 2}, 1024, DType::BFloat16), 0);
  expect_close(results[1], log(full({}, 2.0)));
  expect_close(results[2], zeros({}));
  expect_close(results[3], tensor({-0.5F, 0.5F}, {2, 1}).expand({2, 1024}));
  expect_close(results[4], ones({1, 1024}, DType::BFloat16), 0);
}

}  // namespace
}  // namespace warmfuse::test
