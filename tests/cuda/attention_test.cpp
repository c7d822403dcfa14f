// Attention's tiles. CTest runs these again with the plain twin of the tensor-core products, and for sm_75.

#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

struct Case {
  std::string name;
  DType dtype;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t key_width;
  std::int64_t value_width;
  bool causal = false;
  bool masked = false;  ///< With dropout, and a mask that empties one row.
};

void PrintTo(const Case& given, std::ostream* stream) { *stream << given.name; }

class Tiles : public OnGpu, public ::testing::WithParamInterface<Case> {};

INSTANTIATE_TEST_SUITE_P(Attention, Tiles,
                         ::testing::Values(Case{"Causal", DType::Float32, 70, 70, 32, 32, true},
                                           Case{"OddWidths", DType::Float32, 5, 77, 7, 19, false, true},
                                           Case{"Doubles", DType::Float64, 66, 20, 8, 8, true},
                                           Case{"SplitByColumns", DType::Float32, 18, 35, 136, 72},
                                           Case{"TooWideForOnePass", DType::Float32, 3, 5, 576, 576},
                                           Case{"Bf16Causal", DType::BFloat16, 130, 130, 64, 64, true},
                                           Case{"Bf16MoreKeysThanQueries", DType::BFloat16, 20, 150, 64, 64, true},
                                           Case{"Bf16OddWidths", DType::BFloat16, 67, 9, 20, 5, false, true},
                                           Case{"Float16", DType::Float16, 70, 70, 32, 32, true},
                                           Case{"Bf16Wide", DType::BFloat16, 17, 70, 256, 128}),
                         ::testing::PrintToStringParamName());

TEST_P(Tiles, GiveTheCpusResultAndGradients) {
  const Case& size = GetParam();
  const auto body = [&](const Tensors& in) {
    const AttentionOptions options{
        .attn_mask = size.masked ? in[4] : Tensor(), .dropout_p = size.masked ? 0.3 : 0, .is_causal = size.causal};
    return with_gradients(scaled_dot_product_attention(in[0].transpose(1, 2), in[1], in[2], options), in[3], in);
  };
  const Tensor mask = [&] {
    const DeviceScope on_cpu(Device::cpu());
    return logical_and(rand({size.queries, size.keys}) < 0.8, arange(size.queries).unsqueeze(1) != 2);
  }();
  expect_as_on_cpu(body,
                   {sample({1, size.queries, 2, size.key_width}, size.dtype).requires_grad_(),
                    sample({1, 2, size.keys, size.key_width}, size.dtype).requires_grad_(),
                    sample({1, 2, size.keys, size.value_width}, size.dtype).requires_grad_(),
                    sample({1, 2, size.queries, size.value_width}, size.dtype), mask},
                   is_half(size.dtype)            ? 2e-2
                   : size.dtype == DType::Float64 ? 1e-12
                                                  : default_tolerance);
}

TEST(Attention, ItsMemoryIsLinearInTheLength) {
  const DeviceScope scope(gpu);
  const auto workspace = [](std::int64_t length) {
    const auto f = jit([](const Tensor& x) {
      return grad(scaled_dot_product_attention(x, x, x, {.is_causal = true}).to(DType::Float32).sum(), x);
    });
    EXPECT_EQ(f(sample({1, length, 16}, DType::BFloat16).requires_grad_()).to_vector<float>().size(), length * 16);
    return f.stats().workspace_bytes;
  };
  EXPECT_LE(workspace(512), 4 * workspace(128) + 4096);
}

}  // namespace
}  // namespace warmfuse::test
