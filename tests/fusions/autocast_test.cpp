#include <cmath>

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

// These also run with the processor's bfloat16 dot product emulated.

TEST(BFloat16, MatmulsOfEveryLayoutAndBlockingAreExact) {
  const auto f = jit([](const Tensor& a, const Tensor& b) { return matmul(a, b); });
  // Sums of small integers are exact in float32, whatever their order.
  const auto matrix = [](std::int64_t rows, std::int64_t columns, bool transposed) {
    const Tensor stored = randint(-9, 10, transposed ? Shape{columns, rows} : Shape{rows, columns}, DType::BFloat16);
    return transposed ? stored.t() : stored;
  };
  for (const Shape& size :
       std::vector<Shape>{{1, 1, 1}, {1, 9, 40}, {7, 1, 3}, {31, 18, 1}, {13, 1101, 35}, {101, 33, 70}}) {
    for (int layout = 0; layout < 4; ++layout) {
      SCOPED_TRACE(to_string(size) + std::to_string(layout));
      const Tensor a = matrix(size[0], size[1], (layout & 1) != 0);
      const Tensor b = matrix(size[1], size[2], (layout & 2) != 0);
      expect_close(f(a, b), by_oracle(f, a, b), 0);
    }
  }
}

TEST(BFloat16, WhatLiesPastAnOddDepthIsNotRead) {
  const Tensor padded = cat({ones({4, 3}), full({4, 1}, not_a_number)}, 1).to(DType::BFloat16);
  const Tensor stored = padded.t().contiguous();
  for (const Tensor& a : {padded.slice(1, 0, 3), stored.slice(0, 0, 3).t()})
    expect_close(matmul(a, a.t()), full({4, 4}, 3, DType::BFloat16), 0);
}

TEST(BFloat16, AnEpilogueSeesTheFloat32Sum) {
  const Tensor x = tensor({256.0F, 1.0F}, {1, 2}).to(DType::BFloat16);
  const Tensor bias = full({1}, -256, DType::BFloat16);
  expect_values(linear(x, ones({1, 2}, DType::BFloat16), bias), {1}, 0);  // 257 would round to 256.
}

TEST(BFloat16, AttentionFusesWhetherCalledOrWrittenOut) {
  const Tensors qkv{randn({2, 50, 5}).requires_grad_(), randn({2, 261, 5}).requires_grad_(),
                    randn({2, 261, 7}).requires_grad_()};
  const Tensor future = triu(ones({50, 261}), 1) > 0;
  const Tensor seed = randn({2, 50, 7});
  const auto called = [&] { return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {.is_causal = true}); };
  const auto written = [&] {
    const Tensor scores = matmul(qkv[0], qkv[1].transpose(1, 2)) / std::sqrt(5);
    return matmul(softmax(masked_fill(scores, future, -inf), -1), qkv[2]);
  };
  const auto with_gradients = [&](const std::function<Tensor()>& attend, bool mixed) {
    const Autocast scope(mixed);
    const Tensor result = attend().to(DType::Float32);
    Tensors all = grad({result}, qkv, {.grad_outputs = {seed}});
    all.push_back(result);
    return all;
  };
  const Tensors expected = with_gradients(called, false);
  for (const auto& attend : std::vector<std::function<Tensor()>>{called, written}) {
    const auto f = jit([&] { return with_gradients(attend, true); });
    expect_close(f(), expected, 0x1p-5);  // Three operands and the gradient are each rounded to 8 bits.
    EXPECT_EQ(f.stats().matmul_launches, 0);
    EXPECT_LT(f.stats().workspace_bytes, 2 * 50 * 261 * 2);
  }
}

TEST(BFloat16, AttentionTakesMasksDropoutGroupsAndASecondDerivative) {
  const Tensors qkv{randn({1, 4, 9, 6}).requires_grad_(), randn({1, 2, 11, 6}).requires_grad_(),
                    randn({1, 2, 11, 3}).requires_grad_()};
  const AttentionOptions options{.attn_mask = randn({9, 11}, DType::BFloat16), .dropout_p = 0.5, .enable_gqa = true};
  for (const bool second : {false, true}) {
    const auto f = jit([&] {
      const Autocast mixed;
      const Tensor loss =
          scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], options).to(DType::Float32).square().sum();
      return second ? grad({grad(loss, qkv[0], {.create_graph = true}).square().sum()}, qkv) : grad({loss}, qkv);
    });
    const Tensors expected = by_oracle(f);
    expect_close(f(), expected, 0x1p-5);
    EXPECT_EQ(f.stats().matmul_launches > 0, second);
  }
}

TEST(BFloat16, AFloat32AttentionKeepsARoundingThatItAsksFor) {
  const Tensor x = randn({2, 9, 4});
  const auto f =
      jit([&] { return matmul(softmax(matmul(x, x.transpose(1, 2)).to(DType::BFloat16).to(DType::Float32), -1), x); });
  f();
  EXPECT_EQ(f.stats().matmul_launches, 2);
}

}  // namespace
}  // namespace warmfuse::test
