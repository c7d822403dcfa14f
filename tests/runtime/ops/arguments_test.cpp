// Type promotion, and the errors for arguments that make no sense.

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>

#include "testing.h"
#include "warmfuse/warmfuse.h"

#define EXPECT_REFUSED(expression, message) expect_error([&] { expression; }, message)

namespace warmfuse::test {
namespace {

using enum DType;

constexpr std::array all_dtypes = {Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64};
constexpr std::int64_t huge = std::numeric_limits<std::int64_t>::max();

using Table = std::array<std::array<DType, all_dtypes.size()>, all_dtypes.size()>;

void expect_promotion(const Shape& first, const Shape& second, const Table& table) {
  for (std::size_t i = 0; i < all_dtypes.size(); ++i) {
    for (std::size_t j = 0; j < all_dtypes.size(); ++j) {
      const Tensor a = ones(first, all_dtypes[i]);
      const Tensor b = ones(second, all_dtypes[j]);
      EXPECT_EQ((a * b).dtype(), table[i][j]) << a << " and " << b;
      EXPECT_EQ(result_type(b, a), table[i][j]) << b << " and " << a;
    }
  }
}

TEST(Promotion, TensorsOfOneClassTakeTheWiderDtype) {
  const Table table = {{{Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64},
                        {UInt8, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64},
                        {Int32, Int32, Int32, Int64, Float16, BFloat16, Float32, Float64},
                        {Int64, Int64, Int64, Int64, Float16, BFloat16, Float32, Float64},
                        {Float16, Float16, Float16, Float16, Float16, Float32, Float32, Float64},
                        {BFloat16, BFloat16, BFloat16, BFloat16, Float32, BFloat16, Float32, Float64},
                        {Float32, Float32, Float32, Float32, Float32, Float32, Float32, Float64},
                        {Float64, Float64, Float64, Float64, Float64, Float64, Float64, Float64}}};
  expect_promotion({2}, {2}, table);
  expect_promotion({}, {}, table);
}

TEST(Promotion, ZeroDimensionalTensorsCountOnlyInAHigherCategory) {
  expect_promotion({2}, {},
                   {{{Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64},
                     {UInt8, UInt8, UInt8, UInt8, Float16, BFloat16, Float32, Float64},
                     {Int32, Int32, Int32, Int32, Float16, BFloat16, Float32, Float64},
                     {Int64, Int64, Int64, Int64, Float16, BFloat16, Float32, Float64},
                     {Float16, Float16, Float16, Float16, Float16, Float16, Float16, Float16},
                     {BFloat16, BFloat16, BFloat16, BFloat16, BFloat16, BFloat16, BFloat16, BFloat16},
                     {Float32, Float32, Float32, Float32, Float32, Float32, Float32, Float32},
                     {Float64, Float64, Float64, Float64, Float64, Float64, Float64, Float64}}});
}

TEST(Promotion, NumbersCountOnlyInAHigherCategory) {
  for (const DType dtype : all_dtypes) {
    for (const Shape& shape : {Shape{}, Shape{2}}) {
      const Tensor x = ones(shape, dtype);
      EXPECT_EQ(result_type(x, true), dtype);
      EXPECT_EQ(result_type(x, 2), dtype == Bool ? Int64 : dtype);
      EXPECT_EQ(result_type(2.0, x), is_floating(dtype) ? dtype : Float32);
    }
  }
}

TEST(Promotion, NumbersKeepTheirPrecision) {
  EXPECT_EQ((ones({}, Float64) * 0.1).item<double>(), 0.1);
  EXPECT_EQ((ones({}, Int64) + (huge - 1)).item<std::int64_t>(), huge);
  EXPECT_EQ(arange(huge - 3, huge, 2).to_vector<std::int64_t>(), (std::vector{huge - 3, huge - 1}));
}

TEST(Promotion, BFloat16CompositesRoundOnce) {
  const Tensor x = randn({4, 33}, BFloat16);
  const Tensor wide = x.to(Float32);
  expect_close(softmax(x, -1), softmax(wide, -1).to(BFloat16), 0);
  expect_close(layer_norm(x, {33}), layer_norm(wide, {33}).to(BFloat16), 0);
  expect_close(gelu(x), gelu(wide).to(BFloat16), 0);
  expect_close(mean(x), mean(wide).to(BFloat16), 0);
}

class Refusals : public ::testing::Test {
 protected:
  Tensor x = ones({2, 3});
  Tensor ints = ones({2, 3}, Int64);
  Tensor flags = ones({2, 3}, Bool);
};

TEST_F(Refusals, Creation) {
  EXPECT_REFUSED(zeros({2, -1}), "zeros: shape [2, -1] has a negative size");
  EXPECT_REFUSED(ones({huge, 2}), "ones: shape [9223372036854775807, 2] has too many elements");
  EXPECT_REFUSED(randn({0, 1LL << 40, 1LL << 40}), "has too many elements");
  EXPECT_REFUSED(full({2}, 256, UInt8), "full: 256 does not fit in u8");
  EXPECT_REFUSED(full_like(ints, inf), "full_like: inf does not fit in i64");
  EXPECT_REFUSED(zeros_like(Tensor()), "zeros_like: the tensor is undefined");
  EXPECT_REFUSED(arange(0, 5, 0), "arange: cannot go from 0 to 5 in steps of 0");
  EXPECT_REFUSED(arange(5, 0), "arange: cannot go from 5 to 0");
  EXPECT_REFUSED(arange(-huge, huge), "too many elements");
  EXPECT_REFUSED(linspace(0, 1, -1), "linspace: shape [-1]");
  EXPECT_REFUSED(tril(x[0]), "tril: needs at least 2 dimensions, got [3]");
  EXPECT_REFUSED(one_hot(ints, 1), "one_hot: ");
  EXPECT_REFUSED(rand({2}, Int32), "rand: needs a floating-point dtype, got i32");
  EXPECT_REFUSED(randint(3, 3, {2}), "randint: the range [3, 3) is empty");
  EXPECT_REFUSED(randint(-huge, huge, {2}), "is too wide");
  EXPECT_REFUSED(randint(300, {2}, UInt8), "randint: 299 does not fit in u8");
  EXPECT_REFUSED(bernoulli(x * 2), "bernoulli: a probability is not between 0 and 1");
  EXPECT_REFUSED(multinomial(x, 4), "multinomial: cannot draw 4 of 3 without replacement");
  EXPECT_REFUSED(multinomial(-x, 1), "multinomial: a ");
  EXPECT_REFUSED(multinomial(x * 0, 1, true), "multinomial: a row has too few positive weights");
}

TEST_F(Refusals, Elementwise) {
  EXPECT_REFUSED(x + ones({4}), "add: cannot broadcast [2, 3] with [4]: sizes 3 and 4 differ");
  EXPECT_REFUSED(x * Tensor(), "mul: the tensor is undefined");
  EXPECT_REFUSED(flags - flags, "sub: is not defined on bool");
  EXPECT_REFUSED(-flags, "neg: is not defined on bool");
  EXPECT_REFUSED(x & x, "bitwise_and: needs bool or integers, got f32");
  EXPECT_REFUSED(ints % 0, "remainder: integer division by zero");
  EXPECT_REFUSED(floor_divide(ints, ints - 1), "floor_divide: ");
  EXPECT_REFUSED(floor_divide(ints.to(UInt8), 256), "floor_divide: ");
  EXPECT_REFUSED(pow(ints, -1), "pow: cannot raise integers to the negative power -1");
  EXPECT_REFUSED(clamp(x, {}, {}), "clamp: needs a min, a max or both");
  EXPECT_REFUSED(where(x, 1, 2), "where: the mask must be bool, got f32[2, 3]");
  EXPECT_REFUSED(masked_fill(ints, flags, -inf), "masked_fill: -inf does not fit in i64");
  EXPECT_REFUSED(gelu(ints), "gelu: needs a floating-point tensor, got i64[2, 3]");
  EXPECT_REFUSED(dropout(x, 1.5), "dropout: the probability 1.5 is not between 0 and 1");
}

TEST_F(Refusals, ReductionsAndProducts) {
  EXPECT_REFUSED(sum(x, 2), "sum: dimension 2 is out of range for [2, 3]");
  EXPECT_REFUSED(sum(x, {1, -1}), "sum: dimension -1 comes twice in [1, -1]");
  EXPECT_REFUSED(mean(ints), "mean: needs a floating-point tensor");
  EXPECT_REFUSED(argmax(ones({2, 0}), 1), "argmax: dimensions [1] of [2, 0] hold no elements");
  EXPECT_REFUSED(softmax(x, -3), "softmax: dimension -3 is out of range for [2, 3]");
  EXPECT_REFUSED(layer_norm(x, {2}), "layer_norm: the input [2, 3] does not end in normalized_shape [2]");
  EXPECT_REFUSED(rms_norm(x, {3}, x), "rms_norm: the weight is f32[2, 3], and must be f32[3]");
  EXPECT_REFUSED(matmul(x, x), "matmul: cannot multiply [2, 3] by [2, 3]: inner sizes 3 and 2 differ");
  EXPECT_REFUSED(matmul(x, ints.t()), "matmul: cannot multiply f32[2, 3] by i64[3, 2]");
  EXPECT_REFUSED(matmul(x, ones({})), "each needs a dimension");
  EXPECT_REFUSED(matmul(ones({2, 1, 1}), ones({3, 1, 1})), "matmul: cannot broadcast [2] with [3]");
  EXPECT_REFUSED(linear(x, x.t()), "linear: the input [2, 3] does not fit the weight [3, 2]");
  EXPECT_REFUSED(linear(x, x, x[0]), "linear: the bias is f32[3], and must be f32[2]");
  EXPECT_REFUSED(scaled_dot_product_attention(x, x.t(), x), "query [2, 3], key [3, 2] and value [2, 3] are not");
  EXPECT_REFUSED(scaled_dot_product_attention(x, x, x, {.attn_mask = flags}), "attn_mask is bool[2, 3]");
  const Tensor two_heads = ones({2, 1, 1});
  EXPECT_REFUSED(scaled_dot_product_attention(ones({3, 1, 1}), two_heads, two_heads, {.enable_gqa = true}),
                 "3 query heads cannot share 2 heads");
}

TEST_F(Refusals, Layout) {
  EXPECT_REFUSED(x.reshape({4, -1}), "reshape: cannot make [4, -1] from [2, 3], which has 6 elements");
  EXPECT_REFUSED(x.view({-1, -1}), "view: only one size of [-1, -1] may be -1");
  EXPECT_REFUSED(x.reshape({0, -1}), "reshape: cannot infer");
  EXPECT_REFUSED(x.reshape({-2, -3}), "negative size");
  EXPECT_REFUSED(x.flatten(1, 0), "flatten: start_dim 1 comes after end_dim 0");
  EXPECT_REFUSED(ones(Shape::filled(max_rank, 1)).unsqueeze(0), "unsqueeze: cannot add a dimension");
  EXPECT_REFUSED(x.permute({0, 0}), "permute: dimension 0 comes twice");
  EXPECT_REFUSED(x.permute({0}), "permute: [0] does not list each dimension of [2, 3]");
  EXPECT_REFUSED(x.expand({4, 3}), "expand: cannot broadcast [2, 3] to [4, 3]");
  EXPECT_REFUSED(x.slice(0, 0, 2, 0), "slice: the step 0 must be positive");
  EXPECT_REFUSED(narrow(x, 1, 2, huge), "do not lie within dimension 1 of [2, 3]");
  EXPECT_REFUSED(x[2], "select: index 2 is out of range for dimension 0 of [2, 3]");
  EXPECT_REFUSED(x.split(0), "split: cannot cut [2, 3] into parts of size 0");
  EXPECT_REFUSED(split_with_sizes(x, {3, -1}), "split_with_sizes: [3, -1] do not add up");
  EXPECT_REFUSED(x.chunk(0), "chunk: cannot cut [2, 3] into 0 chunks");
  EXPECT_REFUSED(cat({}), "cat: needs at least one tensor");
  EXPECT_REFUSED(cat({x, x.t()}), "cat: cannot join [2, 3] and [3, 2] along dimension 0");
  EXPECT_REFUSED(stack({x, x[0]}), "stack: shapes [2, 3] and [3] differ");
  EXPECT_REFUSED(pad(x, {1}), "pad: [1] must hold pairs");
  EXPECT_REFUSED(pad(x, {-2, -2}), "pad: widths -2 and -2 crop more");
  EXPECT_REFUSED(pad(x, {huge, huge}), "too many elements");
  EXPECT_REFUSED(repeat(x, {1, -1}), "repeat: cannot repeat -1 times");
  EXPECT_REFUSED(repeat(x, {huge, 1}), "too many elements");
}

TEST_F(Refusals, IndicesAndTargets) {
  const Tensor labels = tensor<std::int64_t>({0, 3});
  EXPECT_REFUSED(gather(x, 0, x), "gather: indices must be integers, got f32[2, 3]");
  EXPECT_REFUSED(gather(x, 1, ints.t()), "gather: the index [3, 2] does not fit within the input [2, 3]");
  EXPECT_REFUSED(gather(x, 1, -ints), "gather: ");
  EXPECT_REFUSED(index_select(x, 1, labels), "index_select: ");
  EXPECT_REFUSED(index_select(x, 1, ints), "index_select: the index must have one dimension");
  EXPECT_REFUSED(scatter_add(x, 0, ints * 2, x), "scatter_add: ");
  EXPECT_REFUSED(scatter_add(x, 0, ints, ints), "scatter_add: cannot put a source of i64 into f32");
  EXPECT_REFUSED(index_add(x, 1, labels, x), "index_add: the source is [2, 3]");
  EXPECT_REFUSED(embedding(labels, x), "embedding: ");
  EXPECT_REFUSED(topk(x, 4), "topk: cannot take 4 elements from dimension -1 of [2, 3]");
  EXPECT_REFUSED(masked_select(x, x), "masked_select: the mask must be bool");
  EXPECT_REFUSED(cross_entropy(x, labels), "cross_entropy: ");
  EXPECT_REFUSED(cross_entropy(x, ints), "cross_entropy: the target is [2, 3], but an input of [2, 3] needs [2]");
  EXPECT_REFUSED(cross_entropy(x, x, {.label_smoothing = 2}), "label_smoothing 2 is not between 0 and 1");
  EXPECT_REFUSED(nll_loss(x, labels * 0, {.weight = x}), "nll_loss: the weight is [2, 3], but there are 3 classes");
  EXPECT_REFUSED(binary_cross_entropy_with_logits(x, x[0]), "the target is [3], but the input is [2, 3]");
  EXPECT_REFUSED(huber_loss(x, x, Reduction::Mean, 0), "huber_loss: delta 0 must be positive");
}

TEST_F(Refusals, InPlaceUpdatesChangeNothing) {
  EXPECT_REFUSED(x.add_(ones({4, 2, 3})), "add_: cannot broadcast [4, 2, 3] to [2, 3]");
  EXPECT_REFUSED(x.copy_(x.t()), "copy_: cannot broadcast [3, 2] to [2, 3]");
  EXPECT_REFUSED(x.assign_slice_(1, 0, 2, x), "assign_slice_: cannot broadcast [2, 3] to [2, 2]");
  EXPECT_REFUSED(x[0].expand({2, 3}).zero_(), "zero_: cannot write to a view that repeats elements");
  EXPECT_REFUSED(ints.div_(2), "div_: cannot store a result of f32[2, 3] in i64[2, 3]");
  EXPECT_REFUSED(ints.fill_(not_a_number), "fill_: nan does not fit in i64");
  expect_values(x, {1, 1, 1, 1, 1, 1});
  expect_values(ints, {1, 1, 1, 1, 1, 1});
}

}  // namespace
}  // namespace warmfuse::test
