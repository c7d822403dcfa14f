#include "jit/cpu/packed_weights.h"

#include <functional>
#include <vector>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using exec::cpu::packed_weight_bytes;

/// Multiplies until the weight is kept packed, and expects the same bits each time.
Tensor settled_product(const Tensor& x, const Tensor& weight) {
  const Tensor first = linear(x, weight);
  for (int i = 0; i < 4; ++i) expect_close(linear(x, weight), first, 0);
  return first;
}

TEST(PackedWeights, AreKeptForFewRowsUntilTheWeightGoesOnCpu) {
  const std::int64_t before = packed_weight_bytes();
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float64}) {
    const Tensor weight = randn({301, 1000}).to(dtype);
    settled_product(randn({200, 1000}).to(dtype), weight);
    EXPECT_EQ(packed_weight_bytes(), before);
    settled_product(randn({20, 1000}).to(dtype), weight);
    const std::int64_t one_way = packed_weight_bytes() - before;
    EXPECT_GE(one_way, weight.numel() * size_of(dtype));
    settled_product(randn({30, 1000}).to(dtype), weight);
    EXPECT_EQ(packed_weight_bytes() - before, one_way);
    settled_product(randn({20, 301}).to(dtype), t(weight));
    EXPECT_GT(packed_weight_bytes() - before, one_way);
  }
  EXPECT_EQ(packed_weight_bytes(), before);
}

TEST(PackedWeights, FollowEveryKindOfWriteOnCpu) {
  const GradMode off(false);
  const Tensor x = randn({16, 512});
  nn::Linear layer(512, 256);
  const Tensor weight = layer.weight;
  const auto twice = jit([&] {
    weight.mul_(2);
    return linear(x, weight);
  });
  const std::vector<std::function<void()>> writes = {
      [&] { weight.mul_(-1); },
      [&] { weight.data().add_(1); },
      [&] { select(weight, 0, 3).fill_(5); },
      [&] { weight.set_data(randn({256, 512})); },
      [&] { layer.load_state_dict(nn::Linear(512, 256).state_dict()); },
      [&] {
        const NamedTensors snapshot = layer.state_dict();
        weight.add_(1);
      },
      [&] {
        const Tensor product = twice();
        expect_close(product, linear(x, clone(weight)), 0);
      },
      [&] { *static_cast<float*>(share_memory(weight).data) = 100; },
      [&] { *static_cast<float*>(share_memory(weight).data) = -100; },
  };
  for (const auto& write : writes) {
    SCOPED_TRACE(&write - writes.data());
    settled_product(x, weight);
    write();
    expect_close(settled_product(x, weight), linear(x, clone(weight)), 0);
  }
}

}  // namespace
}  // namespace warmfuse::test
