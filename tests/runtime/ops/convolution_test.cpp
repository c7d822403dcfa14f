// Convolutions against the oracle, and how their networks are compiled. The Python tests compare them with PyTorch's.

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "modes.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// Small integers, whose sums are exact in any order.
Tensor small_leaf(const Shape& shape, DType dtype) { return randint(-2, 3, shape).to(dtype).requires_grad_(); }

struct ConvCase {
  Shape image;
  Shape weight;
  ConvOptions options;
};

TEST(Convolution, TheOutputAndBothGradientsAreTheOracles) {
  const std::vector<ConvCase> cases = {
      {{2, 45, 9, 7}, {70, 45, 3, 3}, {.padding = 1}},
      {{1, 3, 17, 30}, {5, 3, 5, 4}, {.stride = {2, 3}, .padding = {3, 1}, .dilation = {1, 2}}},
      {{2, 6, 7, 8}, {4, 3, 1, 1}, {.stride = 2, .groups = 2}},
      {{2, 6, 7, 8}, {4, 6, 1, 1}, {}},
      {{2, 19, 9, 8}, {19, 1, 4, 3}, {.stride = 2, .padding = 2, .groups = 19}},
      {{1, 3, 2, 300}, {3, 1, 2, 3}, {.stride = {1, 2}, .padding = {2, 140}, .groups = 3}},
      {{2, 6, 5, 6}, {6, 2, 2, 3}, {.padding = 1, .dilation = 2, .groups = 3}},
      {{1, 20, 6, 19}, {20, 4, 3, 3}, {.stride = 2, .padding = 1, .groups = 5}},
      {{2, 24, 4, 5}, {24, 8, 3, 3}, {.padding = 1, .groups = 3}},
      {{2, 5, 6, 5}, {15, 1, 3, 2}, {.stride = 2, .padding = 1, .groups = 5}},
      {{2, 8, 4, 5}, {16, 4, 2, 2}, {.groups = 2}},
  };
  for (const DType dtype : {DType::Float32, DType::Float64, DType::BFloat16}) {
    for (const ConvCase& each : cases) {
      SCOPED_TRACE(to_string(each.weight));
      const auto all = [&](const Tensor& x, const Tensor& weight) {
        const Tensor y = conv2d(x, weight, {}, each.options);
        const Tensors gradients = grad({(y * sign(y.detach())).sum()}, {x, weight});
        return Tensors{y, gradients[0], gradients[1]};
      };
      expect_matches_oracle(all, small_leaf(each.image, dtype), small_leaf(each.weight, dtype));
    }
  }
}

TEST(Convolution, ASmallOneByHand) {
  const Tensor line = tensor({1.0F, 2.0F, 3.0F, 4.0F}).reshape({1, 4});
  const Tensor kernel = tensor({1.0F, 10.0F}).reshape({1, 1, 2});
  expect_values(conv1d(line, kernel), {21, 32, 43});
  expect_values(conv1d(line, kernel, tensor({0.5F}), {.padding = "same"}), {21.5, 32.5, 43.5, 4.5});
  expect_values(conv_transpose1d(line, kernel, {}, {.stride = 2}), {1, 10, 2, 20, 3, 30, 4, 40});
  expect_values(nn::MaxPool1d(3, {.stride = 2, .padding = 1})(line), {2, 4});
  expect_values(nn::AvgPool1d(2)(line), {1.5, 3.5});
  expect_values(nn::AdaptiveAvgPool1d(3)(line), {1.5, 2.5, 3.5});
  expect_values(nn::Upsample({.size = 8})(line.unsqueeze(0)), {1, 1, 2, 2, 3, 3, 4, 4});
  expect_values(pad(line, {2, 1}, PadMode::Reflect), {3, 2, 1, 2, 3, 4, 3});
}

struct ConvNetwork : nn::ModuleOf<ConvNetwork> {
  ConvNetwork() {
    register_module("first", first);
    register_module("norm", norm);
    register_module("depthwise", depthwise);
    register_module("last", last);
  }
  Tensor forward(const Tensor& x) const {
    const Tensor hidden = max_pool2d(relu(norm(first(x))), 2);
    return last(hidden + depthwise(hidden));
  }

  nn::Conv2d first{3, 8, 3, {.padding = 1}};
  nn::BatchNorm2d norm{8};
  nn::Conv2d depthwise{8, 8, 3, {.padding = "same", .groups = 8}};
  nn::ConvTranspose2d last{8, 4, 2, {.stride = 2}};
};

TEST(Convolution, ANetworkStaysChannelsLastAndKeepsItsValues) {
  const ConvNetwork network;
  const Tensor x = randn({2, 3, 10, 12});
  const auto gradients = [&] { return grad({network(x).square().mean()}, {network.first.weight, network.norm.bias}); };
  const auto sunk = jit(gradients);
  const auto plain = jit(gradients, {.disable_passes = {"sink_permutes"}});
  expect_close(sunk(), plain(), 1e-4);
  EXPECT_LT(sunk.stats().launches, plain.stats().launches);
  EXPECT_EQ(network.norm.num_batches_tracked.item<std::int64_t>(), 2);
}

TEST(Convolution, AReluAfterANormSavesNoImageOfItsOwn) {
  const nn::BatchNorm2d norm(8);
  const Tensor x = randn({4, 8, 16, 16}).requires_grad_();
  const auto pooled = [&](const Tensor& image) { return max_pool2d(relu(norm(image)), 4); };
  const auto compiled = jit(pooled);
  const Tensor y = compiled(x);
  EXPECT_LT(compiled.stats().saved_bytes, x.numel() * 4);
  expect_close(grad({y.square().sum()}, {x, norm.weight}), grad({pooled(x).square().sum()}, {x, norm.weight}), 1e-4);
}

TEST(Convolution, ANewImageSizeCompilesNoKernel) {
  const ConvNetwork network;
  const auto step = jit([&](const Tensor& x) { return grad({network(x).square().mean()}, network.parameters()); });
  const Tensors images{randn({2, 3, 16, 16}), randn({3, 3, 21, 10}), randn({2, 3, 12, 30})};
  step(images[0]);
  const std::int64_t kernels = kernels_made();
  for (const Tensor& x : images) step(x);
  EXPECT_EQ(kernels_made(), kernels);
}

}  // namespace
}  // namespace warmfuse::test
