#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using optim::Adam;
using optim::AdamW;
using optim::SGD;

Tensor make_parameter(DType dtype = DType::Float64) { return tensor({1.0, -2.0, 0.5}).to(dtype).requires_grad_(); }

void descend(optim::Optimizer& optimizer, const Tensor& p) {
  optimizer.zero_grad();
  (sin(p) * p).sum().backward();
  optimizer.step();
}

/// Five steps, eager and in both capture modes, against what PyTorch 2.14 reaches in float64.
template <class Optimizer, class Options>
void expect_five_steps(const Options& options, const std::vector<double>& expected) {
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    for (int mode = 0; mode < 3; ++mode) {
      const Tensor p = make_parameter(dtype);
      Optimizer optimizer({p}, options);
      std::function<void()> step = [&] { descend(optimizer, p); };
      if (mode > 0) step = jit(step, {.capture = mode == 1 ? Capture::Always : Capture::Once});
      for (int i = 0; i < 5; ++i) step();
      expect_values(p, expected, dtype == DType::Float64 ? 1e-12 : 1e-6);
    }
  }
}

TEST(Optimizers, SgdMatchesPyTorch) {
  using Options = optim::SGDOptions;
  expect_five_steps<SGD>(Options{.lr = 0.1}, {0.40955425336106, -1.9352839202207, 0.17268993867384});
  expect_five_steps<SGD>(Options{.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.1},
                         {-0.25458303973244, -1.5667785813684, -0.20692959068138});
  expect_five_steps<SGD>(Options{.lr = 0.1, .momentum = 0.9, .nesterov = true},
                         {-0.35428003495777, -1.6659468948974, -0.20184880573457});
}

TEST(Optimizers, AdamMatchesPyTorch) {
  using Options = optim::AdamOptions;
  expect_five_steps<Adam>(Options{.lr = 0.1, .betas = {0.8, 0.9}, .eps = 0.01, .weight_decay = 0.5},
                          {0.50728741709246, -1.5012785859611, 0.03283318268258});
  expect_five_steps<Adam>(Options{.lr = 0.1, .betas = {0, 0}}, {0.50000000404419, -1.500000020112, 1.1676848058e-08});
}

TEST(Optimizers, AdamWMatchesPyTorch) {
  expect_five_steps<AdamW>(optim::AdamWOptions{.lr = 0.1, .weight_decay = 0.5},
                           {0.32788118257798, -1.1340597158277, -0.029563978274792});
}

TEST(Optimizers, AParameterWithoutAGradientKeepsItsValueAndItsCount) {
  const Tensor early = make_parameter();
  const Tensor late = make_parameter();
  AdamW optimizer({early, late}, {.lr = 0.1, .weight_decay = 0.5});
  for (int i = 0; i < 3; ++i) descend(optimizer, early);
  expect_values(late, {1, -2, 0.5}, 0);
  for (int i = 0; i < 3; ++i) descend(optimizer, late);
  expect_close(late, early, 0);
}

TEST(Optimizers, BFloat16ParametersKeepFloat32State) {
  const Tensor p = make_parameter(DType::BFloat16);
  Adam optimizer({p}, {.lr = 0.25});
  p.sum().backward();
  optimizer.step();
  expect_values(p, {0.75, -2.25, 0.25}, 0);
  EXPECT_EQ(optimizer.state_dict().back().second.dtype(), DType::Float32);
}

TEST(Optimizers, ACapturedStepSeesNewRatesOptionsAndGroups) {
  const Tensor a = ones({2}).requires_grad_();
  const Tensor b = ones({2}).requires_grad_();
  SGD optimizer({a}, {.lr = 1});
  const auto step = jit(
      [&] {
        optimizer.zero_grad();
        b.set_grad({});
        (a + b).sum().backward();
        optimizer.step();
      },
      {.capture = Capture::Once});
  step();
  step();
  const Stats before = step.stats();
  optimizer.set_lr(2);
  step();
  expect_values(a, {-3, -3});
  EXPECT_EQ(step.stats().replays, before.replays + 1);

  optimizer.set_hyperparameter("weight_decay", 0.5);
  step();
  expect_values(a, {-2, -2});

  optimizer.add_param_group({b}, {.lr = 0.25});
  optimizer.set_lr(0, 0);
  step();
  expect_values(a, {-2, -2});
  expect_values(b, {0.75, 0.75});
  EXPECT_EQ(optimizer.lr(1), 0.25);
}

TEST(Optimizers, LoadedStateContinuesBitForBit) {
  const Tensor p = make_parameter();
  AdamW original({p}, {.lr = 0.1, .betas = {0.5, 0.7}});
  descend(original, p);
  const NamedTensors state = original.state_dict();
  const Tensor copy = p.detach().clone().requires_grad_();
  descend(original, p);

  AdamW restored({copy});
  restored.load_state_dict(state);
  descend(restored, copy);
  expect_close(copy, p, 0);
  EXPECT_EQ(restored.hyperparameter("beta2"), 0.7);
}

TEST(Optimizers, BadStateLoadsNothing) {
  const Tensor p = make_parameter();
  AdamW optimizer({p}, {.lr = 0.5});
  NamedTensors state = Adam({p}, {.lr = 0.1}).state_dict();
  std::ranges::find(state, "param_groups.0.beta2", &NamedTensors::value_type::first)->second = full({}, 1.0);
  expect_error([&] { optimizer.check_state_dict(state); }, "AdamW: beta2 1 is not in [0, 1)");
  expect_error([&] { optimizer.load_state_dict(state); }, "AdamW: beta2 1 is not in [0, 1)");
  expect_error([&] { optimizer.load_state_dict(SGD({p}).state_dict()); }, "unexpected tensor");
  EXPECT_EQ(optimizer.lr(), 0.5);
  EXPECT_EQ(optimizer.hyperparameter("weight_decay"), 0.01);
}

TEST(Optimizers, AStateDictKeepsItsRuleAndTheGroupsKeys) {
  const Tensor p = make_parameter();
  Adam saved({p});
  saved.group_keys() = {{"initial_lr", "0.5"}, {"a.b", ""}};
  Adam same({p});
  same.load_state_dict(saved.state_dict());
  EXPECT_EQ(same.group_keys(), saved.group_keys());
  AdamW other({p});
  expect_error([&] { other.load_state_dict(saved.state_dict()); }, "AdamW: this is the state of Adam");
  EXPECT_TRUE(other.group_keys().empty());
}

TEST(Optimizers, OneRateIsSetOnlyForGroupsThatHaveOne) {
  AdamW optimizer({make_parameter()}, {.lr = 1e-3});
  optimizer.add_param_group({make_parameter()}, {.lr = 1e-5});
  const NamedTensors apart = optimizer.state_dict();
  expect_error([&] { optimizer.set_lr(5e-4); }, "groups that have 0.001 and 1e-05; call set_lr(lr, group)");
  EXPECT_EQ(optimizer.lr(0), 1e-3);
  optimizer.set_lr(1e-3, 1);
  optimizer.set_lr(5e-4);
  EXPECT_EQ(optimizer.lr(1), 5e-4);
  optimizer.load_state_dict(apart);
  expect_error([&] { optimizer.set_lr(5e-4); }, "call set_lr(lr, group)");
}

TEST(Optimizers, ARefusedGroupLeavesItsParametersFree) {
  const Tensor p = make_parameter();
  const Tensor q = make_parameter();
  SGD optimizer({p});
  expect_error([&] { optimizer.add_param_group({q, p}, {}); }, "parameter 1 was given before");
  optimizer.add_param_group({q}, {});
  EXPECT_TRUE(optimizer.parameters(1).at(0).is_same(q));
}

TEST(Optimizers, StateFollowsAConvertedParameter) {
  for (const DType dtype : {DType::Float64, DType::BFloat16}) {
    for (int mode = 0; mode < 3; ++mode) {
      nn::Linear model(2, 2);
      Adam optimizer(model.parameters(), {.lr = 0.1});
      std::function<void()> step = [&] { descend(optimizer, model.weight); };
      if (mode > 0) step = jit(step, {.capture = mode == 1 ? Capture::Always : Capture::Once});
      step();
      step();
      nn::Linear twin(2, 2);
      twin.to(dtype);
      twin.load_state_dict(model.state_dict());
      Adam made_after(twin.parameters());
      made_after.load_state_dict(optimizer.state_dict());

      model.to(dtype);
      for (int i = 0; i < 3; ++i) {
        step();
        descend(made_after, twin.weight);
      }
      expect_close(model.weight, twin.weight, 0);
      const TensorFile state{.tensors = optimizer.state_dict()};
      for (const auto& [name, tensor] : made_after.state_dict()) expect_close(state.at(name), tensor, 0);
    }
  }
}

TEST(Optimizers, RefuseBadArguments) {
  const Tensor p = make_parameter();
  expect_error([] { SGD(Tensors{}); }, "SGD: there are no parameters");
  expect_error([&] { Adam({p, p}); }, "Adam: parameter 1 was given before");
  expect_error([&] { Adam({p * 2}); }, "Adam: parameter 0 is not a leaf");
  expect_error([&] { Adam({arange(2)}); }, "Adam: parameter 0 is i64");
  expect_error([&] { AdamW({p}, {.lr = -1}); }, "AdamW: lr -1 is not in [0, inf)");
  expect_error([&] { SGD({p}, {.nesterov = true}); }, "SGD: nesterov needs momentum");
  SGD optimizer({p});
  expect_error([&] { optimizer.set_lr(not_a_number); }, "SGD: lr nan");
  expect_error([&] { optimizer.set_lr(1, 1); }, "SGD: there is no group 1");
  expect_error([&] { optimizer.set_hyperparameter("beta1", 0.5); }, "SGD: there is no hyperparameter \"beta1\"");
  expect_error([&] { optimizer.set_hyperparameter("momentum", -1); }, "SGD: momentum -1 is not in");
}

class Clipping : public ::testing::Test {
 protected:
  Clipping() {
    a.set_grad(tensor({3.0F, -4.0F}));
    b.set_grad(full({}, -12.0));
  }

  Tensor a = zeros({2}).requires_grad_();
  Tensor b = zeros({}).requires_grad_();
  Tensors parameters = {a, zeros({1}).requires_grad_(), b};
};

TEST_F(Clipping, ScalesOnlyANormThatIsTooLarge) {
  expect_values(optim::clip_grad_norm_(parameters, 14), {13});
  expect_values(a.grad(), {3, -4}, 0);
  expect_values(optim::clip_grad_norm_(parameters, 6.5), {13});
  expect_values(a.grad(), {1.5, -2});
  expect_values(b.grad(), {-6});
  EXPECT_FALSE(parameters[1].grad().defined());
}

TEST_F(Clipping, TakesOtherNorms) {
  expect_values(optim::clip_grad_norm_(parameters, 100, 1), {19});
  expect_values(optim::clip_grad_norm_(parameters, 100, 3), {std::cbrt(27 + 64 + 1728)});
  expect_values(optim::clip_grad_norm_(parameters, 3, inf), {12});
  expect_values(a.grad(), {0.75, -1});
  expect_values(optim::clip_grad_norm_({}, 1), {0});
  expect_error([&] { optim::clip_grad_norm_(parameters, -1); }, "clip_grad_norm_: max_norm -1 must not be negative");
}

TEST_F(Clipping, LimitsEachValue) {
  optim::clip_grad_value_(parameters, 3.5);
  expect_values(a.grad(), {3, -3.5});
  expect_values(b.grad(), {-3.5});
}

}  // namespace
}  // namespace warmfuse::test
