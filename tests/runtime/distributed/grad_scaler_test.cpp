#include <limits>

#include "ranks.h"

namespace warmfuse::test {
namespace {

using ScaledBackward = std::function<void(GradScaler& scaler, const Tensor& x)>;

/// Every other step overflows, where `overflow` says. All ranks must skip those, and only those.
void expect_skips_together(const Tensors& parameters, const Tensor& overflow, bool compiled,
                           const ScaledBackward& backward) {
  optim::SGD optimizer(parameters, {.lr = 0.1, .momentum = 0.5});
  GradScaler scaler({.init_scale = 64});
  std::function<void(const Tensor&)> step = [&](const Tensor& x) {
    optimizer.zero_grad();
    backward(scaler, x);
    scaler.step(optimizer);
    scaler.update();
  };
  if (compiled) step = jit(step, {.capture = Capture::Once});
  const auto counts = [&] {
    double total = 0;
    for (const auto& [name, state] : optimizer.state_dict())
      total += name.ends_with(".step") ? state.item<double>() : 0;
    return total;
  };
  for (const double scale : {32, 16, 8}) {
    const double before = counts();
    step(overflow);
    EXPECT_EQ(counts(), before);
    EXPECT_EQ(scaler.get_scale(), scale);
    step(ones(overflow.shape()));
    EXPECT_EQ(scaler.get_scale(), scale);
  }
  EXPECT_GT(all_reduce(full({1}, counts())).item<double>(), 0);
}

Tensor nan_on_first_rank() { return full({1, 2}, own_rank() == 0 ? std::numeric_limits<double>::quiet_NaN() : 1.0); }

TEST(GradScalerOnAnyDevice, DataParallelRanksSkipAStepTogether) {
  for (const bool compiled : {false, true}) {
    const nn::Linear layer(2, 2);
    const dist::DataParallel parallel(layer);
    expect_skips_together(layer.parameters(), nan_on_first_rank(), compiled,
                          [&](GradScaler& scaler, const Tensor& x) { scaler.scale(layer(x).sum()).backward(); });
    const Tensor weight = layer.parameters()[0].detach();
    expect_close(all_reduce(weight), weight * rank_count());
  }
}

TEST(GradScaler, ShardsSkipAStepTogether) {
  const dist::ColumnParallelLinear layer(1, 2 * rank_count(), ProcessGroup());
  expect_skips_together(layer.parameters(), nan_on_first_rank(), true, [&](GradScaler& scaler, const Tensor& x) {
    scaler.scale((layer(ones({1, 1})) * x).sum()).backward();
  });
}

TEST(GradScaler, StagesSkipAStepTogether) {
  const Tensors weights = {ones({}).requires_grad_(), ones({}).requires_grad_()};
  GradScaler* own = nullptr;
  dist::Pipeline pipeline([&](const Tensors& batch) {
    const Tensor hidden = weights[0] * ones({1, 2});
    const dist::ChunkScope last(rank_count() - 1);
    return own->scale((hidden + batch[0] * weights[1]).sum());
  });
  // Only the last stage's gradient is infinite.
  expect_skips_together(weights, full({1, 2}, 1e38), false, [&](GradScaler& scaler, const Tensor& x) {
    own = &scaler;
    pipeline.run({x});
  });
}

}  // namespace
}  // namespace warmfuse::test
