#include <limits>

#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

TEST(GradScalerOnGpu, FollowsTheLossThereAndSkipsStepsWithoutAWait) {
  const DeviceScope on_cpu(Device::cpu());
  const Tensor weight = ones({4}).to(gpu).requires_grad_();
  optim::SGD optimizer({weight}, {.lr = 1});
  GradScaler scaler({.init_scale = 64});
  const auto step = jit(
      [&](const Tensor& x) {
        optimizer.zero_grad();
        scaler.scale((weight * x).sum()).backward();
        scaler.step(optimizer);
        scaler.update();
      },
      {.capture = Capture::Once});
  const Tensor good = tensor({1.0F, 2.0F, 3.0F, 4.0F}).to(gpu);
  const Tensor bad = tensor({1.0F, std::numeric_limits<float>::quiet_NaN(), 3.0F, 4.0F}).to(gpu);
  step(bad);
  const Calls calls;
  for (const Tensor& x : {good, bad, good, bad}) step(x);
  if (calls) {
    using simulator::Counters;
    EXPECT_EQ(calls.of(&Counters::synchronizations) + calls.of(&Counters::downloads) + calls.of(&Counters::uploads), 0);
  }
  EXPECT_EQ(step.stats().misses, 1);
  EXPECT_EQ(scaler.get_scale(), 8);
  expect_values(weight, {-1, -3, -5, -7});
}

}  // namespace
}  // namespace warmfuse::test
