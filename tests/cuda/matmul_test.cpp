// What cuBLASLt is given, and what happens where it refuses.

#include <cublasLt.h>

#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

using simulator::Algorithms;

constexpr double bf16_tolerance = 2e-2;

Tensor tanh_gelu(const Tensor& x) { return gelu(x, Approximate::Tanh); }
Tensor exact_gelu(const Tensor& x) { return gelu(x); }

/// Two layers with all their gradients. A core is kept for each size, so each test has rows of its own.
void expect_block_as_on_cpu(Tensor (*activation)(const Tensor&), std::int64_t rows, std::int64_t hidden,
                            bool mixed = false) {
  const auto body = [=](const Tensors& in) {
    const Autocast autocast(mixed);
    return with_gradients(linear(activation(linear(in[0], in[1], in[2])), in[3], in[4]), in[5], in);
  };
  Tensors inputs{sample({rows, 7}), sample({hidden, 7}), sample({hidden}), sample({5, hidden}), sample({5})};
  for (const Tensor& input : inputs) input.requires_grad_();
  inputs.push_back(sample({rows, 5}));
  expect_as_on_cpu(body, inputs, mixed ? bf16_tolerance : default_tolerance);
}

class Matmul : public OnGpu {
 protected:
  void expect_epilogues(const std::map<int, std::int64_t>& expected) const {
    if (!calls) return;
    // Each is also tried once when it is planned.
    for (const auto& [epilogue, count] : expected) EXPECT_EQ(calls.of_epilogue(epilogue), 2 * count) << epilogue;
  }

  void offer(Algorithms algorithms) const {
    if (calls) simulator::control()->set_algorithms(algorithms);
  }
  void TearDown() override { offer(Algorithms::All); }

  Calls calls;
};

TEST_F(Matmul, TanhGeluIsFusedInBothDirectionsWithBothBiasGradients) {
  expect_block_as_on_cpu(tanh_gelu, 9, 24);
  expect_epilogues({{CUBLASLT_EPILOGUE_GELU_AUX_BIAS, 1},
                    {CUBLASLT_EPILOGUE_BIAS, 1},
                    {CUBLASLT_EPILOGUE_DGELU_BGRAD, 1},
                    {CUBLASLT_EPILOGUE_BGRADB, 1}});
}

TEST_F(Matmul, SoItIsInBfloat16) {
  expect_block_as_on_cpu(tanh_gelu, 10, 24, true);
  expect_epilogues({{CUBLASLT_EPILOGUE_GELU_AUX_BIAS, 1}, {CUBLASLT_EPILOGUE_BIAS, 1}, {CUBLASLT_EPILOGUE_DGELU, 1}});
}

TEST_F(Matmul, TheExactGeluIsNeverTakenForTheLibrarys) {
  expect_block_as_on_cpu(exact_gelu, 11, 24);
  expect_epilogues({{CUBLASLT_EPILOGUE_GELU_AUX_BIAS, 0},
                    {CUBLASLT_EPILOGUE_GELU_BIAS, 0},
                    {CUBLASLT_EPILOGUE_DGELU_BGRAD, 0},
                    {CUBLASLT_EPILOGUE_BIAS, 2}});
}

TEST_F(Matmul, ASavedValueWhoseRowsTheLibraryCannotStepOverIsLeftToAKernel) {
  expect_block_as_on_cpu(tanh_gelu, 12, 21);
  expect_epilogues({{CUBLASLT_EPILOGUE_GELU_AUX_BIAS, 0}, {CUBLASLT_EPILOGUE_DGELU_BGRAD, 0}});
}

TEST_F(Matmul, ReluIsFusedWithItsMask) {
  offer(Algorithms::ExactRelu);
  expect_block_as_on_cpu(relu, 13, 21);
  expect_epilogues({{CUBLASLT_EPILOGUE_RELU_AUX_BIAS, 1}, {CUBLASLT_EPILOGUE_DRELU_BGRAD, 1}});
}

TEST_F(Matmul, ReluPassesNanAndHasNoGradientAtZero) {
  const auto body = [](const Tensors& in) {
    return with_gradients(linear(relu(linear(in[0], in[1])), in[2]), in[3], in);
  };
  const Tensor x = tensor({0.0F, 0.0F, not_a_number, 1.0F, 1.0F, -2.0F}, {3, 2});
  std::int64_t hidden = 3;
  for (const Algorithms algorithms : {Algorithms::All, Algorithms::ExactRelu}) {
    offer(algorithms);
    ++hidden;
    expect_as_on_cpu(body, {x.requires_grad_(), sample({hidden, 2}), sample({2, hidden}), sample({3, 2})});
  }
}

TEST_F(Matmul, AResidualEntersOnlyBeforeTheActivation) {
  const Tensors inputs{sample({14, 7}), sample({9, 7}), sample({9}), sample({14, 9})};
  const auto expect_kernels = [&](std::int64_t kernels, Tensor (*function)(const Tensors&)) {
    const Calls own;
    expect_as_on_cpu([=](const Tensors& in) { return Tensors{function(in)}; }, inputs);
    if (own) {
      EXPECT_EQ(own.of(&simulator::Counters::launches), kernels);
    }
  };
  expect_kernels(0, [](const Tensors& in) { return tanh_gelu(in[3] + linear(in[0], in[1], in[2])); });
  expect_kernels(1, [](const Tensors& in) { return in[3] + tanh_gelu(linear(in[0], in[1], in[2])); });
}

TEST_F(Matmul, AnExplicitRoundingIsNotSkipped) {
  const auto body = [](const Tensors& in) { return Tensors{matmul(in[0], in[1]).to(DType::Float32) + in[2]}; };
  const Tensor a = tensor({1.0F, 0x1p-10F, 1.0F, 0x1p-10F}, {2, 2}).to(DType::BFloat16);
  expect_as_on_cpu(body, {a, ones({2, 2}, DType::BFloat16), zeros({2})}, 0);
}

TEST_F(Matmul, AFloat32BiasIsNotRoundedBeforeItIsAdded) {
  const auto body = [](const Tensors& in) {
    return Tensors{(matmul(in[0], in[0]).to(DType::Float32) + in[1]).to(DType::BFloat16)};
  };
  expect_as_on_cpu(body, {full({4, 4}, 8, DType::BFloat16), full({4}, -255.75)}, 0);
}

TEST_F(Matmul, AMaskIsNotUsedForValuesThatAScatterHasChanged) {
  offer(Algorithms::ExactRelu);
  const auto body = [](const Tensors& in) {
    const Tensor changed = index_add(relu(linear(in[0], in[1])), 0, arange(6), in[2]);
    return Tensors{where(changed <= zeros({}), zeros({}), linear(in[0] * 2, in[1]))};
  };
  expect_as_on_cpu(body, {sample({6, 3}), sample({8, 3}), sample({6, 8})});
}

TEST_F(Matmul, AnOperandMayLieBeforeItsInputsFirstElement) {
  const auto f = jit([](const Tensor& x, const Tensor& w, const Tensor& b) { return linear(flip(x, {0}), w, b); });
  expect_matches_oracle(f, flip(sample({4, 3}), {0}), sample({5, 3}), sample({5}));
}

TEST_F(Matmul, WhatTheLibraryRefusesOrGetsWrongIsDoneByAKernel) {
  std::int64_t rows = 20;
  for (const Algorithms algorithms :
       {Algorithms::Plain, Algorithms::Late, Algorithms::InPlace, Algorithms::WrongBias, Algorithms::None}) {
    offer(algorithms);
    for (const auto activation : {tanh_gelu, relu}) expect_block_as_on_cpu(activation, ++rows, 24);
    expect_as_on_cpu([](const Tensors& in) { return Tensors{matmul(in[0], in[1]) + in[2]}; },
                     {sample({rows, 3}), sample({3, 5}), sample({rows, 5})});
  }
}

TEST_F(Matmul, ASumIsNotSplitWhereTheLibraryIsKnownToLoseItsEnd) {
  offer(Algorithms::WrongSplit);
  for (const std::int64_t depth : {16, 17, 19, 33}) {
    expect_as_on_cpu([](const Tensors& in) { return Tensors{matmul(in[0], in[1])}; },
                     {sample({4, depth}), sample({depth, 4})});
  }
}

TEST_F(Matmul, SixteenBitLogitsAndTheirBiasNeedNoKernelAndNoFloat32Copy) {
  const auto f = jit([](const Tensors& in) {
    const Tensor logits = linear(in[0], in[1], in[2]).to(DType::Float32);
    return grad(logsumexp(logits, {1}).sum(), in[0]);
  });
  constexpr std::int64_t rows = 32;
  constexpr std::int64_t classes = 256;
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    const Calls own;
    f(Tensors{sample({rows, 8}, dtype).requires_grad_(), sample({classes, 8}, dtype), sample({classes}, dtype)});
    // The logits and their gradient, and little else.
    EXPECT_LT(f.stats().workspace_bytes, 5 * rows * classes);
    if (own) {
      EXPECT_EQ(own.of_epilogue(CUBLASLT_EPILOGUE_BIAS), 2);
      EXPECT_EQ(own.of(&simulator::Counters::launches), 3);  // The rows twice, and a division between.
    }
  }
}

TEST_F(Matmul, AGeneratedKernelCoversManyTiles) {
  offer(Algorithms::None);
  expect_as_on_cpu([](const Tensors& in) { return Tensors{matmul(in[0], in[1])}; },
                   {sample({2, 33, 37}), sample({2, 37, 18})});
  if (calls) {
    EXPECT_EQ(calls.of(&simulator::Counters::matmuls), 0);
  }
}

TEST_F(Matmul, ANewShapeIsNotWaitedForIfItsAlgorithmsHaveBeenChecked) {
  const Tensors inputs{sample({40, 7}), sample({24, 7}), sample({24})};
  const auto run = [&](std::int64_t rows) { return linear(inputs[0].slice(0, 0, rows), inputs[1], inputs[2]); };
  run(40);
  const Calls later;
  for (const std::int64_t rows : {39, 38, 37}) run(rows);
  if (later) {
    EXPECT_EQ(later.of_epilogue(CUBLASLT_EPILOGUE_BIAS), 2 * 3);
    EXPECT_EQ(later.of(&simulator::Counters::downloads), 0);
  }
}

TEST_F(Matmul, TakesEveryLayoutOfItsOperands) {
  const auto body = [](const Tensors& in) {
    const Tensor& a = in[0];  // [2, 3, 6, 5]
    const Tensor& b = in[1];  // [2, 3, 5, 7]
    return Tensors{matmul(a, b),
                   matmul(b.transpose(2, 3), a.transpose(2, 3)),
                   matmul(a.transpose(0, 1), b.transpose(0, 1)),
                   matmul(a, b.slice(0, 0, 1).slice(1, 0, 1)),
                   matmul(a.slice(3, 1, 4), b.slice(2, 2, 5).slice(3, 1)).transpose(1, 2).contiguous(),
                   matmul(a[0][0][0].expand({4, 5}), b[1][1]),
                   matmul(a[0][0].slice(1, 0, 1), b[0][0].slice(0, 0, 1)),
                   matmul(a[0][0][0], b[0][0]) + 1};
  };
  for (const DType dtype : {DType::Float32, DType::Float64, DType::BFloat16, DType::Float16}) {
    for (const Algorithms algorithms : {Algorithms::All, Algorithms::None}) {
      offer(algorithms);
      clear_core_cache();
      expect_as_on_cpu(body, {sample({2, 3, 6, 5}, dtype), sample({2, 3, 5, 7}, dtype)},
                       is_half(dtype) ? bf16_tolerance : default_tolerance);
    }
  }
}

TEST_F(Matmul, MoreBatchesThanOneCallTakes) {
  expect_as_on_cpu([](const Tensors& in) { return Tensors{matmul(in[0], in[1])}; },
                   {sample({65'540, 1, 2}), sample({65'540, 2, 2})});
}

}  // namespace
}  // namespace warmfuse::test
