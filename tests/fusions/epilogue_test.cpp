#include "modes.h"

namespace warmfuse::test {
namespace {

/// Holds `body` to the oracle, and expects it to run as so many matmuls and `others`.
template <class Body>
void expect_instructions(const Body& body, std::int64_t matmuls, std::int64_t others = 0,
                         const JitOptions& options = {}) {
  const auto f = jit(body, options);
  expect_matches_oracle(f);
  EXPECT_EQ(f.stats().matmul_launches, matmuls);
  EXPECT_EQ(f.stats().launches, matmuls + others);
}

Tensors with_gradients(const Tensor& y, const Tensors& leaves, const Tensor& seed) {
  Tensors all = grad({y}, leaves, {.grad_outputs = {seed}});
  all.push_back(y);
  return all;
}

class Epilogues : public ::testing::Test {
 protected:
  Tensor network() const { return linear(gelu(linear(leaves[0], leaves[1], leaves[2])), leaves[3], leaves[4]); }

  Tensors leaves{random_leaf({2, 25, 12}), random_leaf({30, 12}), random_leaf({30}), random_leaf({7, 30}),
                 random_leaf({7})};
  Tensor seed = randn({2, 25, 7});
};

TEST_F(Epilogues, LinearGeluLinearWithAllGradientsIsSixMatmuls) {
  expect_instructions([&] { return with_gradients(network(), leaves, seed); }, 6);
  expect_instructions([&] { return with_gradients(network(), leaves, seed); }, 6, 0,
                      {.disable_passes = {"fuse_feedforward"}});
}

TEST_F(Epilogues, TheForwardAlsoWritesWhatABackwardOutsideNeeds) {
  const auto forward = jit([&] { return network(); });
  const Tensors expected = by_oracle([&] { return with_gradients(network(), leaves, seed); });
  const Stats before = stats();
  const Tensor y = forward();
  EXPECT_EQ(stats().launches - before.launches, 2);
  const Tensors results = with_gradients(y, leaves, seed);
  EXPECT_EQ(stats().launches - before.launches, 6);
  EXPECT_EQ(stats().matmul_launches - before.matmul_launches, 6);
  expect_close(results, expected);
}

TEST_F(Epilogues, AnySubsetOfInputWeightAndBiasMayBeFrozen) {
  for (int wanted = 1; wanted < 8; ++wanted) {
    SCOPED_TRACE(wanted);
    Tensors used;
    Tensors trained;
    for (int i = 0; i < 3; ++i) {
      used.push_back((wanted >> i & 1) != 0 ? leaves[i] : leaves[i].detach());
      if (used.back().requires_grad()) trained.push_back(used.back());
    }
    const Tensor gradient = randn({2, 25, 30});
    // With the weight frozen, no matmul sums along the rows, so the bias gradient is a kernel of its own.
    expect_instructions([&] { return with_gradients(linear(used[0], used[1], used[2]), trained, gradient); },
                        1 + (wanted & 1) + (wanted >> 1 & 1), (wanted & 6) == 4 ? 1 : 0);
  }
}

TEST_F(Epilogues, TakeEitherOrderAllTransposesAndAnyRank) {
  const Tensor bias = random_leaf({9});
  for (int form = 0; form < 8; ++form) {
    SCOPED_TRACE(form);
    const Tensor x = random_leaf((form & 1) != 0 ? Shape{5, 11} : Shape{11, 5});
    const Tensor w = random_leaf((form & 2) != 0 ? Shape{9, 5} : Shape{5, 9});
    const auto layer = [&] {
      const Tensor product = matmul((form & 1) != 0 ? x.t() : x, (form & 2) != 0 ? w.t() : w);
      return (form & 4) != 0 ? bias + product : product + bias;
    };
    const Tensor gradient = randn({11, 9});
    expect_instructions([&] { return relu(layer()); }, 1);
    expect_instructions([&] { return with_gradients(layer(), {x, w, bias}, gradient); }, 3);
  }
  const Tensor x = randn({2, 3, 4, 5});
  for (const Tensor& w : {randn({5, 9}), randn({2, 3, 5, 9})})
    expect_instructions([&] { return gelu(matmul(x, w) + bias, Approximate::Tanh); }, 1);
}

TEST_F(Epilogues, ABiasGoesByItsShapeAndAxis) {
  const Tensor x = random_leaf({8, 8});
  const Tensor w = random_leaf({8, 8});
  const Tensor gradient = randn({8, 8});
  for (const Shape& shape : {Shape{8}, Shape{1, 8}, Shape{8, 1}, Shape{1}}) {
    SCOPED_TRACE(to_string(shape));
    const Tensor bias = random_leaf(shape);
    expect_instructions([&] { return with_gradients(matmul(x, w) + bias, {x, w, bias}, gradient); }, 3,
                        shape.back() == 8 ? 0 : 1);
  }
}

TEST_F(Epilogues, AProductWithASecondUseKeepsItsValue) {
  expect_instructions(
      [&] {
        const Tensor product = linear(leaves[0], leaves[1]);
        return Tensors{relu(product + leaves[2]), product};
      },
      1);
}

TEST_F(Epilogues, TakeAnyElementwiseCode) {
  const Tensor other = randn({2, 25, 30});
  expect_instructions([&] { return where(other > 0, exp(linear(leaves[0], leaves[1]) * 0.1), other); }, 1);
  expect_instructions([&] { return dropout(maximum(sin(linear(leaves[0], leaves[1])), other)); }, 1);
}

TEST_F(Epilogues, AnOperandsSumDoesNotOverwriteWhatTheEpilogueReads) {
  const Tensor state = runtime::make_state({5}, DType::Float32, 100);
  const auto f = jit([&](const Tensor& a, const Tensor& b) {
    Tensor result = matmul(a, b) + state;
    state.copy_(b.sum(0));
    return result;
  });
  expect_values(f(ones({3, 4}), ones({4, 5})), std::vector<double>(15, 104));
  expect_values(state, std::vector<double>(5, 4));
}

TEST_F(Epilogues, TheColumnsOfATallProductAreSummedWhole) {
  const auto sums = jit([](const Tensor& a, const Tensor& b) { return sum(square(matmul(a, b)), {0}); });
  // Whole numbers, so that every order of adding gives the same.
  const auto whole = [](const Shape& shape) { return randint(-1, 2, shape).to(DType::Float32); };
  for (const Shape& size : {Shape{3100, 16, 70}, Shape{20011, 32, 16}, Shape{5000, 1100, 3}}) {
    const Tensor a = whole({size[0], size[1]});
    const Tensor b = whole({size[1], size[2]});
    for (const Tensor& rows : {a, a * (rand({size[0], 1}) < 0.2)})
      expect_close(sums(rows, b), sum(square(matmul(rows, b)), {0}), 0);
  }
}

TEST_F(Epilogues, AMatmulSumsEitherOperandOverManyBlocks) {
  for (const DType dtype : {DType::Float32, DType::Float64, DType::BFloat16}) {
    const Tensor g = randint(-2, 3, {601, 103}, dtype);
    const Tensor x = randint(-2, 3, {601, 3}, dtype);
    const auto total = [](const Tensor& t) { return t.to(promote_types(t.dtype(), DType::Float32)).sum(0); };
    expect_instructions([&] { return Tensors{total(g), matmul(g.t(), x)}; }, 1);
    expect_instructions([&] { return Tensors{matmul(x.t(), g) * 2, total(g)}; }, 1);
  }
}

TEST_F(Epilogues, AMatmulDoesNotGiveASumThatItNeeds) {
  const Tensor a = randn({9, 4});
  const Tensor b = randn({9, 4});
  expect_instructions([&] { return matmul(a.t(), b - a.sum(0)); }, 1, 2);
  expect_matches_oracle(jit([&] {
    const Tensor from_a = b - a.sum(0);
    const Tensor from_b = a - b.sum(0);
    return Tensors{matmul(a.t(), from_b), matmul(b.t(), from_a)};
  }));
  expect_instructions([&] { return matmul(a.t(), b) + a.sum(0); }, 1, 1);
}

}  // namespace
}  // namespace warmfuse::test
