// Each way in which a loop is laid out on threads, at sizes on both sides of its limits.

#include <bit>
#include <cmath>

#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

class Rows : public OnGpu, public ::testing::WithParamInterface<Shape> {};

// Less than a warp, a warp, several warps, a whole block, and more than registers hold; with and without vectors.
INSTANTIATE_TEST_SUITE_P(Sizes, Rows,
                         ::testing::Values(Shape{70, 3}, Shape{37, 128}, Shape{19, 65}, Shape{9, 768}, Shape{5, 1001},
                                           Shape{3, 4096}, Shape{3, 20000}, Shape{2, 16411}),
                         [](const auto& size) {
                           return std::to_string(size.param[0]) + "x" + std::to_string(size.param[1]);
                         });

TEST_P(Rows, ReductionsInTurnWithColumnAndTotalSums) {
  const Shape shape = GetParam();
  const auto body = [](const Tensors& in) {
    const Tensor normal = layer_norm(in[0], {in[0].size(1)}, in[1], in[2]);
    Tensors results = with_gradients(normal, in[3], in);
    results.push_back(log_softmax(in[3], 1).square().sum());
    return results;
  };
  expect_as_on_cpu(body, {sample(shape).requires_grad_(), sample({shape[1]}).requires_grad_(),
                          sample({shape[1]}).requires_grad_(), sample(shape)});
}

class Loops : public OnGpu {};

TEST_F(Loops, FoldsAreSplitOverBlocksAndCombined) {
  const auto body = [](const Tensors& in) {
    return Tensors{in[0].sum(1), amax(in[0], 1), in[0].square().sum(), amin(in[0])};
  };
  for (const Shape& shape : {Shape{1, 5000, 8}, Shape{3, 700, 37}, Shape{40, 3, 100}})
    expect_as_on_cpu(body, {sample(shape)});
}

TEST_F(Loops, ALongSumDoesNotDrift) {
  const Tensor tenth = full({1}, 0.1);
  expect_values(jit([](const Tensor& x) { return x.expand({3'000'000}).sum(); })(tenth), {300'000}, 1e-6);
  expect_values(jit([](const Tensor& x) { return x.expand({2, 1'500'000}).sum(1); })(tenth), {150'000, 150'000}, 1e-6);
}

TEST_F(Loops, ViewsThatBreakAlignmentAreReadRight) {
  const Tensor x = sample({6, 4, 16});
  const auto twice = jit([](const Tensor& a) { return a + a; });
  for (const Tensor& view :
       {x.flatten().slice(0, 1, 65), x.slice(2, 2, 10), x.permute({2, 0, 1}), x.slice(2, 0, 16, 2)}) {
    expect_matches_oracle(twice, view);
  }
  expect_as_on_cpu([](const Tensors& in) { return Tensors{flip(in[0], {0, 2}).slice(2, 3, 11) * 2}; }, {x});
}

TEST_F(Loops, OffsetsPastThirtyTwoBitsAreCountedWhole) {
  constexpr std::int64_t step = std::int64_t{3} << 31;
  const auto body = [](const Tensors&) {
    // Random numbers are addressed like memory, and take none.
    const Tensor few = rand({3, 2, 2 * step}).slice(2, 5, to_end, step + 1).transpose(0, 1);
    return Tensors{few + 1, softmax(few, 2)};
  };
  expect_as_on_cpu(body, {});
}

TEST_F(Loops, TransposesAreRightAtTheEdgesOfTheirTiles) {
  const auto body = [](const Tensors& in) {
    return Tensors{in[0][1][2].t().contiguous(), in[0].slice(3, 1).permute({1, 3, 0, 2}).contiguous(),
                   cat({in[0][0].transpose(1, 2), in[0][1].transpose(1, 2)}, 2)};
  };
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Int64})
    expect_as_on_cpu(body, {(sample({2, 3, 37, 70}) * 100).to(dtype)}, 0);
}

TEST_F(Loops, ManyRowsScatterToOnePlace) {
  const auto body = [](const Tensors& in) { return with_gradients(embedding(in[1], in[0]), in[2], in); };
  expect_as_on_cpu(body, {sample({3, 40}).requires_grad_(), (sample({500}) > 0).to(DType::Int64), sample({500, 40})});
}

TEST_F(Loops, ScansAndSortsOfEveryLength) {
  const auto body = [](const Tensors& in) {
    const Tensor coarse = floor(in[0] * 3);  // With many ties, to show that the sort is stable.
    const Tensor keys = where(coarse == 4, not_a_number, coarse);
    return Tensors{cumsum(in[0], 0), cumsum(in[0], 1), argsort(keys, 0), argsort(keys, 1, true)};
  };
  for (const Shape& shape : {Shape{3, 32}, Shape{33, 65}, Shape{2, 700}}) expect_as_on_cpu(body, {sample(shape)});
}

TEST_F(Loops, SineAndCosineAreRightAtEveryExponent) {
  std::vector<float> values{0.0F, -0.0F, 0x1.921fb6p+0F, 0x1.921fb6p+1F, 0x1.f37c8ap+95F, 0x1.47d0fep+34F};
  for (std::uint32_t bits = 1; bits < 0x7F800000; bits += 0x3FFF1)
    values.push_back(std::bit_cast<float>(bits | bits << 31));
  const std::vector<float> sines = sin(tensor(values)).to_vector<float>();
  const std::vector<float> cosines = cos(tensor(values)).to_vector<float>();
  const auto ulps = [](float got, double want) {
    return std::abs(got - want) / std::ldexp(1.0, std::max(std::ilogb(want), -126) - 23);
  };
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_LE(ulps(sines[i], std::sin(double{values[i]})), 2.5) << values[i];
    ASSERT_LE(ulps(cosines[i], std::cos(double{values[i]})), 2.5) << values[i];
  }
  EXPECT_TRUE(std::signbit(sines[1]));
  expect_values(sin(tensor({inf, -inf, not_a_number})), {not_a_number, not_a_number, not_a_number});
}

TEST_F(Loops, RandomNumbersHaveTheCpusBits) {
  expect_as_on_cpu([](const Tensors&) { return Tensors{rand({3, 1001}), rand({8, 8}).t() + 0}; }, {}, 0);
}

}  // namespace
}  // namespace warmfuse::test
