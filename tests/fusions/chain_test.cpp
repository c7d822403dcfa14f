#include <cstdlib>
#include <random>

#include "testing.h"
#include "warmfuse/warmfuse.h"

// How the CPU cuts matmuls and chains among threads and tiles. A GPU runs the same programs without either.
namespace warmfuse::test {
namespace {

Tensor parameter(const Shape& shape) { return (randn(shape) / std::sqrt(shape.back())).requires_grad_(); }

Tensors loss_and_gradients(const Tensor& loss, const Tensors& leaves) {
  Tensors results = grad({loss}, leaves, {.allow_unused = true});
  results.push_back(loss.detach());
  return results;
}

TEST(Chains, ARecurrenceIsRightForAnyNumberOfRowsOnCpu) {
  const Tensor weight = parameter({72, 18});
  const Tensor gain = parameter({72});
  const auto step = jit([&](const Tensor& inputs) {
    Tensor h = zeros({inputs.size(1), 18});
    for (const Tensor& x : inputs.unbind(0)) {
      const Tensors gates = layer_norm(x + linear(h, weight), {72}, gain).chunk(4, 1);
      h = sigmoid(gates[0]) * h + sigmoid(gates[1]) * tanh(gates[2]) + gates[3];
    }
    return loss_and_gradients(h.square().mean(), {weight, gain, inputs});
  });
  for (const int rows : {1, 2, 7, 16, 31, 50, 200}) {
    SCOPED_TRACE(rows);
    expect_matches_oracle(step, randn({4, rows, 72}).requires_grad_());
  }
}

TEST(Chains, ARecurrenceWithoutGradientsNeedsNoMemoryPerStepOnCpu) {
  const Tensor weight = randn({32, 32}) / 6;
  const auto run = jit([&](Tensor h) {
    for (int i = 0; i < 40; ++i) h = softmax(matmul(h, weight), 1) + h;
    return h;
  });
  expect_matches_oracle(run, randn({32, 32}));
  EXPECT_EQ(run.stats().workspace_bytes, 0);
}

TEST(Chains, WhatWaitsForALongRecurrenceTakesBoundedMemoryOnCpu) {
  const Tensor gates = randn({16, 32}) / 4;
  const Tensor head = randn({16, 1000});
  const auto workspace = [&](int steps) {
    const auto body = [&](Tensor h) {
      Tensor total = zeros({});
      for (int i = 0; i < steps; ++i) {
        const Tensors halves = matmul(h, gates).chunk(2, 1);
        h = tanh(halves[0]) * sigmoid(halves[1]);
        total = total + cumsum(matmul(h, head), 1).mean();
      }
      return total;
    };
    const auto run = jit(body, {.disable_passes = {"roll_loops"}});
    run(randn({64, 16}));
    return run.stats().workspace_bytes;
  };
  EXPECT_LT(workspace(200), workspace(50) * 5 / 4);
}

TEST(Chains, ALargeWeightIsChainedOnlyForManyRowsOnCpu) {
  const auto workspace = [](int rows, int width) {
    const auto block =
        jit([](const Tensor& x, const Tensor& up, const Tensor& down) { return matmul(relu(matmul(x, up)), down); });
    block(ones({rows, 128}), ones({128, width}), ones({width, 8}));
    return block.stats().workspace_bytes;  // What passes through a chain needs none.
  };
  EXPECT_EQ(workspace(100, 1024), 0);
  EXPECT_GT(workspace(100, 2048), 0);
  EXPECT_EQ(workspace(768, 2048), 0);
}

/// Layers over square weights, half of which mix the rows and so must end a chain or wait for it.
Tensor random_layers(unsigned seed, const Tensor& x, const Tensors& weights, const Tensor& bias) {
  std::mt19937 dice(seed);
  Tensors values = {x};
  for (int layer = 0; layer < 14; ++layer) {
    const Tensor h = values.back();
    const Tensor other = values[dice() % values.size()];
    const Tensor& weight = weights[dice() % weights.size()];
    const std::int64_t half = h.size(1) / 2;
    const std::vector<std::function<Tensor()>> menu = {
        [&] { return tanh(matmul(h, weight)); },
        [&] { return gelu(linear(other, weight, bias)) + h; },
        [&] { return matmul(h, weight * 0.5); },
        [&] { return matmul(h, weight.transpose(0, 1)) * sigmoid(other); },
        [&] { return layer_norm(h + other, {h.size(1)}, bias + 1); },
        [&] { return cat({h.slice(1, half), other.slice(1, 0, half)}, 1); },
        [&] { return dropout(h, 0.25); },
        [&] { return checkpoint([&] { return tanh(matmul(sin(matmul(h, weight)), weight)); }); },
        [&] { return h - 0.5 * other.mean(0); },
        [&] { return h + flip(other, {0}); },
        [&] { return h + other.select(0, 0); },
        [&] { return cat({h.slice(0, 1), other.slice(0, 0, 1)}, 0); },
        [&] { return tanh(matmul(h, matmul(other.transpose(0, 1), h) / static_cast<double>(h.numel()))); },
        [&] { return h * cos(other.mean()); },
    };
    values.push_back(menu[dice() % (dice() % 2 == 0 ? 4 : menu.size())]());
  }
  return values.back();
}

// WARMFUSE_TEST_PROGRAMS tries more.
TEST(Chains, RandomLayersMatchTheOracleOnCpu) {
  const char* const wanted = std::getenv("WARMFUSE_TEST_PROGRAMS");
  for (unsigned seed = 0; seed < (wanted != nullptr ? std::stoul(wanted) : 8); ++seed) {
    SCOPED_TRACE(seed);
    constexpr auto sizes =
        std::to_array<std::array<int, 2>>({{1, 6}, {6, 6}, {32, 10}, {50, 4}, {13, 26}, {200, 4}, {16, 16}});
    const auto [rows, width] = sizes[seed % sizes.size()];
    const Tensors weights = {parameter({width, width}), parameter({width, width})};
    const Tensor bias = parameter({width});
    const auto step = jit([&](const Tensor& x) {
      const Tensor y =
          random_layers(seed, x.to(DType::Float64), {weights[0].to(DType::Float64), weights[1].to(DType::Float64)},
                        bias.to(DType::Float64));
      return loss_and_gradients((y * x).sum(), {x, weights[0], weights[1], bias});
    });
    expect_matches_oracle(step, randn({rows, width}).requires_grad_());
  }
}

TEST(Matmuls, ASmallProductOfAGreatDepthKeepsItsEpilogueAndSumsOnCpu) {
  for (const auto& [rows, columns] : {std::pair(1, 40), {29, 3}, {50, 33}}) {
    const auto f = jit([](const Tensor& a, const Tensor& b, const Tensor& c) {
      const Tensor product = matmul(a.transpose(0, 1), b);
      return Tensors{product, (product * c).sum(0), a.sum(0), matmul(a.transpose(0, 1).contiguous(), b) + c};
    });
    expect_matches_oracle(f, randn({2100, rows}), randn({2100, columns}), randn({rows, columns}));
  }
}

TEST(Matmuls, ALargeProductIsRightInEveryStretchOfItsColumnsOnCpu) {
  // Each column of `b` is a multiple of the first, and whole numbers make the sums exact.
  const auto f = jit([](const Tensor& a, const Tensor& b) { return Tensors{matmul(a, b), matmul(a, b * 2) + 1}; });
  const Tensor first = floor(rand({790, 1}) * 3);
  const Tensor factors = arange(1900).to(DType::Float32);
  for (const Tensor& a : {floor(rand({900, 790}) * 3), floor(rand({790, 900}) * 3).transpose(0, 1)}) {
    const Tensor expected = (a * first.transpose(0, 1)).sum(1, true) * factors;
    const Tensors products = f(a, first * factors);
    EXPECT_EQ((abs(products[0] - expected) + abs(products[1] - 2 * expected - 1)).sum().item<double>(), 0);
  }
}

TEST(Matmuls, AFewRowsByALargeMatrixAreRightInEveryLayoutOnCpu) {
  const auto f = jit([](const Tensor& a, const Tensor& b, const Tensor& bias) {
    const Tensor shifted = matmul(a * 2, b) + bias;
    return Tensors{matmul(a, b), shifted, shifted.sum(0)};
  });
  const auto check = [&](int rows, int depth, int columns, DType dtype) {
    SCOPED_TRACE(to_string(Shape{rows, depth, columns}));
    // Sums of these are exact, in bfloat16 too.
    const auto sparse = [&](const Shape& shape) { return trunc(rand(shape) * 2.4 - 1.2).to(dtype); };
    const Tensor a = sparse({rows, depth});
    const Tensor bias = sparse({columns});
    for (const Tensor& b : {sparse({depth, columns}), sparse({columns, depth}).transpose(0, 1)}) {
      b.select(0, depth - 1).select(0, columns - 2).fill_(inf);
      expect_close(f(a, b, bias), by_oracle(f, a, b, bias), 0);
    }
  };
  check(1, 500, 275, DType::Float32);
  check(1, 260, 4111, DType::BFloat16);
  check(3, 2052, 257, DType::Float32);
  check(4, 501, 263, DType::Float64);
  check(6, 300, 441, DType::Float32);
  const auto batched = jit([](const Tensor& a, const Tensor& b) { return tanh(matmul(a, b) / 20); });
  expect_matches_oracle(batched, randn({3, 2, 400}), randn({3, 400, 333}));
}

TEST(Matmuls, EverySizeOfTheLastTileIsRightOnCpu) {
  const auto f = jit([](const Tensor& a, const Tensor& b) { return matmul(a, b); });
  for (int rows = 1; rows <= 13; ++rows) {
    for (const int columns : {8, 9, 16, 17, 33, 48, 49, 65, 81, 96}) {
      expect_matches_oracle(f, randn({rows, 21}), randn({21, columns}));
      expect_matches_oracle(f, randn({21, rows}).transpose(0, 1), randn({21, columns}));
    }
  }
}

}  // namespace
}  // namespace warmfuse::test
