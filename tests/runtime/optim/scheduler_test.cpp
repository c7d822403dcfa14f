#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "warmfuse/lr_scheduler.h"
#include "warmfuse/ops.h"

namespace warmfuse::optim::lr_scheduler {
namespace {

SGD optimizer_at(double lr) { return SGD({zeros({1}).requires_grad_()}, {.lr = lr, .momentum = 0.5}); }

void expect_rates(LRScheduler& scheduler, const std::vector<double>& rates) {
  for (const double rate : rates) {
    EXPECT_NEAR(scheduler.get_last_lr()[0], rate, 1e-12) << "at epoch " << scheduler.last_epoch();
    scheduler.step();
  }
}

template <class Scheduler, class... Options>
void expect_schedule(const std::vector<double>& rates, const Options&... options) {
  SGD optimizer = optimizer_at(8);
  Scheduler scheduler(optimizer, options...);
  expect_rates(scheduler, rates);
}

TEST(Scheduler, EachFollowsItsFormula) {
  expect_schedule<LambdaLR>({0, 8, 16}, [](std::int64_t epoch) { return static_cast<double>(epoch); });
  expect_schedule<StepLR>({8, 8, 4, 4, 2}, 2, 0.5);
  expect_schedule<MultiStepLR>({8, 4, 4, 2}, std::vector<std::int64_t>{1, 3}, 0.5);
  expect_schedule<ExponentialLR>({8, 4, 2}, 0.5);
  expect_schedule<ConstantLR>({2, 2, 8}, 0.25, 2);
  expect_schedule<LinearLR>({4, 6, 8, 8}, 0.5, 1.0, 2);
  expect_schedule<PolynomialLR>({8, 2, 0, 0}, 2, 2.0);
  expect_schedule<CosineAnnealingLR>({8, 5, 2, 5, 8}, 2, 2.0);
  expect_schedule<CosineAnnealingWarmRestarts>({8, 8, 4, 8}, 1, 2);
  expect_schedule<MultiplicativeLR>({8, 8, 16, 48}, [](std::int64_t epoch) { return static_cast<double>(epoch); });
  expect_schedule<CyclicLR>({1, 5, 3, 1, 3, 2}, 1.0, 5.0,
                            CyclicOptions{.step_size_up = 1, .step_size_down = 2, .mode = CyclicMode::Triangular2});
}

TEST(Scheduler, AChainMultipliesItsFactors) {
  SGD optimizer = optimizer_at(8);
  ChainedScheduler scheduler(
      optimizer, {std::make_shared<ConstantLR>(optimizer, 0.5, 2), std::make_shared<ExponentialLR>(optimizer, 0.5)});
  expect_rates(scheduler, {4, 2, 2, 1});
}

TEST(Scheduler, OneCycleMovesTheMomentumAgainstTheRate) {
  Adam optimizer({zeros({1}).requires_grad_()});
  OneCycleLR scheduler(optimizer, 4, 4, {.pct_start = 0.5, .div_factor = 2, .final_div_factor = 2});
  expect_rates(scheduler, {2});
  EXPECT_DOUBLE_EQ(optimizer.hyperparameter("beta1"), 0.85);
  expect_rates(scheduler, {4, 2.5, 1});
  EXPECT_THROW(scheduler.step(), Error);
}

TEST(Scheduler, ASequenceResumesFromItsStateAndTheOptimizers) {
  const auto sequence = [](Optimizer& optimizer) {
    return SequentialLR(
        optimizer, {std::make_shared<LinearLR>(optimizer, 0.25, 1, 3), std::make_shared<ExponentialLR>(optimizer, 0.5)},
        {3});
  };
  SGD optimizer = optimizer_at(8);
  SequentialLR scheduler = sequence(optimizer);
  expect_rates(scheduler, {2, 4});

  SGD later = optimizer_at(1);
  SequentialLR resumed = sequence(later);
  EXPECT_THROW(resumed.load_state_dict({}), Error);
  later.load_state_dict(optimizer.state_dict());
  resumed.load_state_dict(scheduler.state_dict());
  expect_rates(resumed, {6, 8, 4, 2});
}

TEST(Scheduler, APlateauLowersTheRateOnceThePatienceIsOver) {
  SGD optimizer = optimizer_at(8);
  ReduceLROnPlateau first(optimizer, {.factor = 0.5, .patience = 1});
  ReduceLROnPlateau resumed(optimizer, {.factor = 0.5, .patience = 1});
  for (const double loss : {2.0, 1.0, 1.5}) first.step(loss);
  EXPECT_EQ(optimizer.lr(), 8);
  resumed.load_state_dict(first.state_dict());
  resumed.step(1.2);
  EXPECT_EQ(optimizer.lr(), 4);
}

}  // namespace
}  // namespace warmfuse::optim::lr_scheduler
